"""Says which index is a publisher's newest, so that a device knows when to fetch it.

The publisher leaves it in the weights store, and the licence service copies it into each lease.
A device believes only what TUF then gives it, so a wrong hint can cause or put off a check, but
can't withdraw or offer anything.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from veizik_base.fields import Fields
from veizik_base.schema import Digest, Natural, Schema, canonical_json

if TYPE_CHECKING:
    from veizik_base.blobs import BlobStore

_NAME, _FORMAT = "index.json", 1


class IndexHint(Schema, frozen=True):
    root_sha256: Digest  # names the publisher, since several may share one service
    version: Natural  # of TUF's targets metadata, which rises whenever the index changes

    @classmethod
    def read_from(cls, store: BlobStore) -> IndexHint | None:
        if (data := store.read_note(_NAME)) is None:
            return None
        fields = Fields.parse(data, f"{_NAME} in {store.location}")
        fields.expect_format(_FORMAT)
        return cls.read(fields)

    def write_to(self, store: BlobStore) -> None:
        store.write_note(_NAME, canonical_json({"format": _FORMAT, **self.to_json()}))
