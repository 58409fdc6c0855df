"""The optional part of a request for a lease, in which a device says which versions it has."""

from typing import Annotated

import msgspec

from veizik_base.schema import Schema, matching

MAX_MODELS = 50

_Name = Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9._+!-]{0,63}", "a plain name or version")]


class Versions(Schema, frozen=True, kw_only=True, omit_defaults=True):
    veizik: _Name
    engine: _Name | None = None
    # The versions of the vendor's own models, by key.
    models: Annotated[dict[_Name, _Name], msgspec.Meta(max_length=MAX_MODELS)] = {}  # noqa: RUF012
