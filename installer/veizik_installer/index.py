"""Reads and writes the index: TUF's one target, which names all that a publisher offers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from veizik_base.hints import ask_vendor
from veizik_base.schema import JsonReader, Natural, Schema, matching
from veizik_installer.machine import version_key
from veizik_installer.model_records import AcceptedModel
from veizik_installer.store import CHANNEL, STABLE, AcceptedPack
from veizik_manifests.keys import PublicKey
from veizik_manifests.manifest import PackId, Requirements
from veizik_manifests.product import Product

INDEX_NAME = "index.json"
SUMS_NAME = "SHA256SUMS"
MAX_INDEX_BYTES = 16 << 20

_FORMAT = 1
_READER = JsonReader("The publisher's index", hint=ask_vendor("Tell the publisher."))
_AmendmentId = Annotated[str, matching(r"[0-9a-f]{16}", "16 hexadecimal digits")]
_Tag = Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", "a plain name")]
# Promoting adds a channel and never removes one, so two copies of an index can always be merged.
_Channels = tuple[Annotated[str, matching(CHANNEL.pattern, "a channel's name")], ...]


class IndexEntry(AcceptedPack, frozen=True, kw_only=True):
    size: Annotated[int, Meta(ge=1)]
    unpacked_size: Natural
    requires: Requirements = Requirements()
    tag: _Tag  # the GitHub release that holds it
    channels: _Channels = (STABLE,)

    @property
    def accepted(self) -> AcceptedPack:
        return AcceptedPack(self.pack, self.sha256, self.manifest_sha256, self.signer)


class ModelEntry(AcceptedModel, frozen=True, kw_only=True):
    channels: _Channels = (STABLE,)

    @property
    def accepted(self) -> AcceptedModel:
        return AcceptedModel(**{it: getattr(self, it) for it in AcceptedModel.__struct_fields__})


class Index(Schema, frozen=True):
    licence_service: str
    licence_key: PublicKey
    pack_key: PublicKey  # signs the next pack; each entry names the key that signed it
    packs: tuple[IndexEntry, ...] = ()
    withdrawn: tuple[str, ...] = ()
    revoked_signing_keys: tuple[str, ...] = ()  # fingerprints of the licence service's keys
    # A random id for each `rotate pack` and `amend`, which shows what a copy of the state has seen.
    amendments: tuple[_AmendmentId, ...] = ()
    product: Product = Product()
    models: tuple[ModelEntry, ...] = ()
    withdrawn_models: tuple[str, ...] = ()  # each as "KEY X.Y.Z"
    allow_import: bool = True
    stock_models: bool = True  # whether customers are offered the models of the engine's catalogue
    clients: tuple[IndexEntry, ...] = ()
    withdrawn_clients: tuple[str, ...] = ()
    mirror: str = ""  # the address at which a released folder is served, for its install script

    @classmethod
    def parse(cls, data: bytes) -> Index:
        return _READER.convert(_values(data), cls)

    def to_bytes(self, *earlier: bytes) -> bytes:
        """Write the index, keeping each key of the `earlier` indexes that this version lacks.

        A newer veizik may have written them. If two of them have the same key, the first wins.
        """
        values = replace(
            self,
            packs=_in_order(self.packs),
            clients=_in_order(self.clients),
            withdrawn_clients=tuple(sorted(set(self.withdrawn_clients), key=version_key)),
            withdrawn=tuple(sorted(set(self.withdrawn), key=version_key)),
            models=tuple(sorted(self.models, key=lambda it: (it.key, version_key(it.version)))),
            withdrawn_models=tuple(sorted(set(self.withdrawn_models))),
        ).to_json()
        for data in earlier:
            values = _with_unknown_keys(values, _values(data))
        return json.dumps({"format": _FORMAT, **values}, indent=1).encode() + b"\n"

    @property
    def offered(self) -> list[IndexEntry]:
        return [entry for entry in self.packs if not self.is_withdrawn(entry.pack)]

    @property
    def offered_clients(self) -> list[IndexEntry]:
        return [entry for entry in self.clients if not self.is_withdrawn(entry.pack)]

    @property
    def offered_models(self) -> list[ModelEntry]:
        return [entry for entry in self.models if entry.label not in self.withdrawn_models]

    def in_channel(self, channel: str) -> Index:
        """Return the index without what is neither stable nor in that channel."""
        followed = {STABLE, channel}
        return replace(
            self,
            packs=tuple(entry for entry in self.packs if followed & set(entry.channels)),
            clients=tuple(entry for entry in self.clients if followed & set(entry.channels)),
            models=tuple(entry for entry in self.models if followed & set(entry.channels)),
        )

    def find_model(self, key: str, version: str) -> ModelEntry | None:
        return next((it for it in self.models if (it.key, it.version) == (key, version)), None)

    def find(self, pack: PackId) -> IndexEntry | None:
        entries = self.clients if pack.is_client else self.packs
        return next((entry for entry in entries if entry.pack.unbranded == pack.unbranded), None)

    def is_withdrawn(self, pack: PackId) -> bool:
        return pack.version in (self.withdrawn_clients if pack.is_client else self.withdrawn)


def _in_order(entries: Iterable[IndexEntry]) -> tuple[IndexEntry, ...]:
    return tuple(sorted(entries, key=lambda it: (version_key(it.pack.version), it.pack.file_name)))


def _values(data: bytes) -> dict[str, Any]:
    """Decode an index. Packs that it lists under two other keys move to "packs"."""
    values = _READER.parse(data, dict[str, Any], newest=_FORMAT)
    lists = [values.pop(key, []) for key in ("packs", "later_packs", "channel_packs")]
    return values | {"packs": [*chain(*_READER.convert(lists, list[list[Any]]))]}


def _with_unknown_keys(ours: Any, theirs: Any) -> Any:
    """Add to a JSON value the keys that only `theirs` has. Listed packs are paired by digest."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        known = {key: _with_unknown_keys(value, theirs.get(key)) for key, value in ours.items()}
        return known | {key: value for key, value in theirs.items() if key not in ours}
    if isinstance(ours, list | tuple) and isinstance(theirs, list):
        packs = {it["sha256"]: it for it in theirs if isinstance(it, dict) and "sha256" in it}
        return [
            _with_unknown_keys(it, packs.get(it.get("sha256"))) if isinstance(it, dict) else it
            for it in ours
        ]
    return ours


def index_file(sha256: str) -> str:
    """Return an index's file name. It holds the digest, so that no index replaces one in use."""
    return f"{sha256}.{INDEX_NAME}"


def write_sums(entries: Iterable[IndexEntry]) -> bytes:
    """Return the text of SHA256SUMS, in the form that `sha256sum --check` reads."""
    ordered = sorted(entries, key=lambda entry: entry.pack.file_name)
    return "".join(f"{entry.sha256}  {entry.pack.file_name}\n" for entry in ordered).encode()


def listed_digests(sums: str, name: str) -> set[str]:
    line = rf"^([0-9a-fA-F]{{64}})[ \t]+\*?(?:\./)?{re.escape(name)}[ \t]*$"
    return {digest.lower() for digest in re.findall(line, sums, re.MULTILINE)}
