"""The `--state` folder holds the settings and keys, and the database if that is SQLite.

Nothing in it names the folder itself, so it can be moved, or copied to a replica.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from veizik_base.errors import InputError, UsageError, explaining
from veizik_base.platform.files import sync
from veizik_base.records import RecordFormat
from veizik_base.report import Reporter
from veizik_base.schema import Digest, Schema
from veizik_licensing import protocol
from veizik_licensing.lease import Signer
from veizik_manifests.keys import PrivateKey, PublicKey, load_private_key, save_private_key

SETTINGS, AUTHORITY = "service.json", "authority.json"
AUTHORITY_KEY, SIGNING_KEY = "keys/authority.pem", "keys/signing.json"
NEXT_AUTHORITY_KEY = "keys/next-authority.pem"  # It exists only during a rotation.
SQLITE = "licences.sqlite"

_LOCAL_ADDRESS = "http://127.0.0.1:8700"
_RESTORE = "Restore it from your backup."
_ROTATE = "Make another with `veizik licensing rotate-key`."


class Settings(Schema, frozen=True):
    database: str | None = None
    public_url: str | None = None


class _SigningKey(Schema, frozen=True):
    private_key: Digest
    certificate: dict[str, Any]


_SETTINGS = RecordFormat(Settings, error=InputError, hint=_RESTORE)
_SIGNING_KEY = RecordFormat(_SigningKey, error=InputError, hint=_ROTATE)
_AUTHORITY = RecordFormat(protocol.Authority, protocol.AUTHORITY_FORMAT)


@dataclass(frozen=True)
class State:
    folder: Path
    authority: PublicKey
    database_url: str | None
    public_url: str | None

    @classmethod
    def load(cls, folder: Path) -> State:
        record = _SETTINGS.read(folder / SETTINGS)
        if record is None:
            raise InputError(
                f"{folder} holds no licence service.",
                "Check --state, or make one with `veizik licensing init --state DIR`.",
            )
        authority = protocol.read_authority_key(folder / AUTHORITY)
        return cls(folder, authority, record.database or None, record.public_url or None)

    @classmethod
    def with_keys(cls, folder: Path, database_url: str | None, public_url: str | None) -> State:
        """Make whichever keys are missing. The folder counts as a service only after `save`."""
        (folder / AUTHORITY_KEY).parent.mkdir(mode=0o700, exist_ok=True)
        if not (folder / AUTHORITY_KEY).exists():
            save_private_key(folder / AUTHORITY_KEY, PrivateKey.generate())
        authority = PublicKey.of(load_private_key(folder / AUTHORITY_KEY))
        state = cls(folder, authority, database_url, public_url)
        state._write_keys(folder / AUTHORITY_KEY)
        return state

    def finish_rotation(self, authority: str) -> None:
        """Start using the next authority key if it is `authority`, and otherwise delete it."""
        path = self.folder / NEXT_AUTHORITY_KEY
        key = PublicKey.of(load_private_key(path))
        with explaining(f"change {path}"):
            if key == authority:
                replace(self, authority=key)._write_keys(path)
                path.replace(self.folder / AUTHORITY_KEY)
                sync(path.parent)
            else:
                path.unlink()

    def _write_keys(self, authority_file: Path) -> None:
        _AUTHORITY.write(self.folder / AUTHORITY, protocol.Authority(self.authority))
        self.rotate_signing_key(authority_file)

    @property
    def database(self) -> Path | str:
        return self.database_url or self.folder / SQLITE

    def save(self) -> None:
        _SETTINGS.write(self.folder / SETTINGS, Settings(self.database_url, self.public_url), 0o600)

    def link_address(self, reporter: Reporter) -> str:
        """Return the address for a link that is made outside any request."""
        if self.public_url is None:
            reporter.warn(
                "The service has no saved public address, so the link starts with "
                f"{_LOCAL_ADDRESS}. Save one with `veizik licensing init --public-url`."
            )
        return self.public_url or _LOCAL_ADDRESS

    def check_output(self, output: Path) -> None:
        """Raise `UsageError` if `output` is a folder, or if writing it would harm the service."""
        database = (SQLITE + end for end in ("", "-wal", "-shm"))
        own = (SETTINGS, AUTHORITY, AUTHORITY_KEY, SIGNING_KEY, *database)
        paths = [os.path.realpath(self.folder / name) for name in own]
        if output.is_dir() or os.path.realpath(output) in paths:
            message = f"{output} is a folder, or the service's own file."
            raise UsageError(message, "Name a new file.")

    def load_signer(self) -> Signer:
        path = self.folder / SIGNING_KEY
        if (record := _SIGNING_KEY.read(path)) is None:
            raise InputError(f"The signing key {path} is missing.", _ROTATE)
        key = PrivateKey.from_private_bytes(bytes.fromhex(record.private_key))
        signer = Signer(key, record.certificate, self.authority.fingerprint)
        if not signer.is_certified_by(self.authority):
            raise InputError(
                f"The signing key {path} does not belong with {AUTHORITY}.",
                f"On a replica, copy both from the first state folder. {_ROTATE}",
            )
        return signer

    def signing_fingerprint(self) -> str | None:
        """Return the signing key's fingerprint, or None if that key is lost or damaged."""
        try:
            return PublicKey.of(self.load_signer().key).fingerprint
        except InputError:
            return None

    def rotate_signing_key(self, authority_file: Path | None = None) -> PublicKey:
        """Make and certify a new signing key, and return its public half.

        Nothing else needs the authority's private key, so that key can be kept offline.
        """
        path = authority_file or self.folder / AUTHORITY_KEY
        if not os.path.lexists(path):
            raise InputError(
                f"The authority key {path} is missing.",
                "Name it with --authority-key. If it is lost, replace it with --authority.",
            )
        authority = load_private_key(path)
        if PublicKey.of(authority) != self.authority:
            raise InputError(f"{path} is not this service's authority key.", _RESTORE)
        signer = Signer.certified_by(authority)
        record = _SigningKey(signer.key.private_bytes_raw().hex(), signer.certificate)
        _SIGNING_KEY.write(self.folder / SIGNING_KEY, record, 0o600)
        return PublicKey.of(signer.key)
