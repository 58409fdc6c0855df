"""Reads, signs and writes one consistent set of TUF metadata."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined]
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, TargetFile, Targets, Timestamp  # type: ignore[attr-defined]
from tuf.api.serialization.json import JSONSerializer

from veizik_base.errors import IntegrityError, UnavailableError
from veizik_base.files import write_atomically
from veizik_installer.download import MissingError, read
from veizik_installer.index import INDEX_NAME, MAX_INDEX_BYTES, index_file
from veizik_installer.publish.keys import Keys
from veizik_installer.sources import Folder, Source
from veizik_manifests.keys import PrivateKey, PublicKey

_Signed = TypeVar("_Signed", Root, Targets, Snapshot, Timestamp)

TIMESTAMP_NAME = "timestamp.json"
LIFETIMES = {
    "root": timedelta(days=365),
    "targets": timedelta(days=365),
    "snapshot": timedelta(days=30),
    "timestamp": timedelta(days=30),
}
_MAX_VERSION = 1 << 53
_SUPERSEDED = re.compile(r"[0-9]+\.(snapshot|targets)\.json|[0-9a-f]{64}\.index\.json")
_PARTIAL_FILE = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


@dataclass(frozen=True)
class MetadataSet:
    """The metadata files and the index, as they are served. Their signatures are not checked."""

    roots: tuple[bytes, ...]
    timestamp: bytes
    snapshot: bytes
    targets: bytes
    index: bytes

    @classmethod
    def read(cls, source: Source) -> MetadataSet:
        """Read the current set, starting again if another command replaces it meanwhile."""
        timestamp = _fetch(source, TIMESTAMP_NAME)
        while True:
            try:
                return cls._read_from(source, timestamp)
            except MissingError:
                tried, timestamp = timestamp, _fetch(source, TIMESTAMP_NAME)
                if timestamp == tried:
                    raise

    @classmethod
    def _read_from(cls, source: Source, timestamp: bytes) -> MetadataSet:
        version = parse(timestamp, Timestamp).signed.snapshot_meta.version
        snapshot = _fetch(source, f"{version}.snapshot.json")
        try:
            version = parse(snapshot, Snapshot).signed.meta["targets.json"].version
            targets = _fetch(source, f"{version}.targets.json")
            sha256 = parse(targets, Targets).signed.targets[INDEX_NAME].hashes["sha256"]
        except KeyError as cause:
            raise IntegrityError(f"The metadata does not name {cause}.") from cause
        index = _fetch(source, index_file(sha256)) if sha256.isalnum() else b""
        if hashlib.sha256(index).hexdigest() != sha256:
            raise IntegrityError("The index is not the one that the metadata names.")
        return cls(read_roots(source), timestamp, snapshot, targets, index)

    @property
    def signed(self) -> dict[str, Root | Targets | Snapshot | Timestamp]:
        return {
            "root": parse(self.roots[-1], Root).signed,
            "targets": parse(self.targets, Targets).signed,
            "snapshot": parse(self.snapshot, Snapshot).signed,
            "timestamp": parse(self.timestamp, Timestamp).signed,
        }

    @property
    def signed_at(self) -> datetime:
        return parse(self.timestamp, Timestamp).signed.expires - LIFETIMES["timestamp"]

    def files(self) -> dict[str, bytes]:
        """Return the files in writing order. The timestamp is last, as it leads to the others."""
        signed = self.signed
        return {
            index_file(hashlib.sha256(self.index).hexdigest()): self.index,
            f"{signed['targets'].version}.targets.json": self.targets,
            f"{signed['snapshot'].version}.snapshot.json": self.snapshot,
            **{f"{number}.root.json": root for number, root in enumerate(self.roots, 1)},
            TIMESTAMP_NAME: self.timestamp,
        }

    def write(self, folder: Path, *, served: bool = False) -> None:
        """Write the files, and delete those that they supersede.

        A cache in front of a `served` folder may hold an earlier timestamp, so there the files
        that it leads to stay until it expires.
        """
        files = self.files()
        for name, data in files.items():
            path = folder / name
            if not path.is_file() or path.read_bytes() != data:
                write_atomically(path, data)
        kept = {*files, *(_unexpired_files(folder, self.signed_at) if served else ())}
        for path in folder.iterdir():
            old = _SUPERSEDED.fullmatch(path.name) or _PARTIAL_FILE.fullmatch(path.name)
            if old and path.name not in kept:
                path.unlink()


def _fetch(source: Source, name: str) -> bytes:
    return read(source.file(name), MAX_INDEX_BYTES)


def _unexpired_files(folder: Path, now: datetime) -> Iterator[str]:
    """Yield each snapshot that has not expired, with its targets and index.

    A snapshot expires together with the timestamp that names it.
    """
    source = Folder(folder)
    for path in folder.glob("*.snapshot.json"):
        with suppress(IntegrityError, UnavailableError, KeyError):
            snapshot = parse(_fetch(source, path.name), Snapshot).signed
            if not snapshot.is_expired(now):
                name = f"{snapshot.meta['targets.json'].version}.targets.json"
                targets = parse(_fetch(source, name), Targets).signed
                yield from (
                    path.name,
                    name,
                    index_file(targets.targets[INDEX_NAME].hashes["sha256"]),
                )


def read_roots(source: Source) -> tuple[bytes, ...]:
    roots: list[bytes] = []
    with suppress(MissingError):
        while True:
            roots.append(_fetch(source, f"{len(roots) + 1}.root.json"))
    return tuple(roots)


def parse(data: bytes, kind: type[_Signed]) -> Metadata[_Signed]:
    try:
        document: Metadata[Any] = Metadata.from_bytes(data)
    except RepositoryError as cause:
        raise IntegrityError(f"The {kind.type} metadata is damaged.") from cause
    version = document.signed.version
    if not isinstance(document.signed, kind) or type(version) is not int or version > _MAX_VERSION:
        raise IntegrityError(f"The {kind.type} metadata is damaged.")
    return document


def is_trusted(root: Root, data: bytes, kind: type[_Signed]) -> bool:
    """Return True if enough of the keys that `root` names for that role have signed `data`."""
    document = parse(data, kind)
    result = root.get_verification_result(kind.type, document.signed_bytes, document.signatures)
    return result.verified


def is_next_root(previous: bytes, root: bytes) -> bool:
    """Return True if a client that trusts `previous` would accept `root` as the next."""
    old, new = parse(previous, Root).signed, parse(root, Root).signed
    signed = is_trusted(old, root, Root) and is_trusted(new, root, Root)
    return signed and new.version == old.version + 1


def keys_of(root: Root, role: str) -> list[PublicKey]:
    return [PublicKey(root.keys[keyid].keyval["public"]) for keyid in root.roles[role].keyids]


class Signer:
    def __init__(self, keys: Keys, now: datetime) -> None:
        self._keys, self._now = keys, now

    def root(
        self,
        previous: bytes | None,
        new_keys: Mapping[str, Sequence[PublicKey]],
        threshold: int | None = None,
    ) -> bytes:
        """Sign the next root, in which `new_keys` replace all the keys of their roles."""
        root = parse(previous, Root).signed if previous else Root()
        signers = self.keys_for(root, "root") if previous else []
        root.version += bool(previous)
        root.expires = self._now + LIFETIMES["root"]
        for role, publics in new_keys.items():
            for keyid in list(root.roles[role].keyids):
                root.revoke_key(keyid, role)
            for public in publics:
                root.add_key(_tuf_key(public), role)
        if threshold:
            root.roles["root"].threshold = threshold
        return _sign(root, [*signers, *self.keys_for(root, "root")])

    def targets(self, root: Root, index: bytes, version: int) -> bytes:
        files = {INDEX_NAME: TargetFile.from_data(INDEX_NAME, index, ["sha256"])}
        targets = Targets(version, expires=self._now + LIFETIMES["targets"], targets=files)
        return _sign(targets, self.keys_for(root, "targets"))

    def complete(
        self, roots: Sequence[bytes], targets: bytes, index: bytes, version: int
    ) -> MetadataSet:
        """Complete the set by signing a snapshot and a timestamp, which share one version."""
        root = parse(roots[-1], Root).signed
        named = MetaFile.from_data(parse(targets, Targets).signed.version, targets, ["sha256"])
        listing = Snapshot(
            version, None, self._now + LIFETIMES["snapshot"], {"targets.json": named}
        )
        snapshot = _sign(listing, self.keys_for(root, "snapshot"))
        named = MetaFile.from_data(version, snapshot, ["sha256"])
        stamp = Timestamp(version, None, self._now + LIFETIMES["timestamp"], named)
        timestamp = _sign(stamp, self.keys_for(root, "timestamp"))
        return MetadataSet(tuple(roots), timestamp, snapshot, targets, index)

    def keys_for(self, root: Root, role: str) -> list[PrivateKey]:
        return self._keys.open(role, keys_of(root, role), root.roles[role].threshold)


def _tuf_key(public: PublicKey) -> SSlibKey:
    return SSlibKey.from_crypto(Ed25519PublicKey.from_public_bytes(bytes.fromhex(public.hex)))


def _sign(signed: _Signed, keys: Iterable[PrivateKey]) -> bytes:
    document = Metadata(signed)
    for key in keys:
        document.sign(CryptoSigner(key), append=True)
    return document.to_bytes(JSONSerializer())
