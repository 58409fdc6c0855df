"""The device id: a keyed hash of the machine id, which itself never leaves the machine."""

from __future__ import annotations

import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from veizik_base.errors import NotActivatedError
from veizik_base.hints import Hint, LicenceCommand
from veizik_base.platform.machine import (
    MACHINE_ID_FILES,
    machine_id,
)
from veizik_base.records import RecordFormat
from veizik_base.schema import Digest, Schema

_SALT_FILE = "identity.json"


class _Salt(Schema, frozen=True):
    salt: Digest


_START_AFRESH = Hint("Delete that file, then run ", LicenceCommand("activate"), ".")
_SALT = RecordFormat(_Salt, error=NotActivatedError, hint=_START_AFRESH)


@dataclass(frozen=True)
class Identity:
    id: str
    folder: Path  # each machine has its own, so that several can share a home folder

    @classmethod
    def locate(
        cls,
        state: Path,
        machine_id_files: Iterable[Path] = MACHINE_ID_FILES,
        *,
        create: bool = True,
    ) -> Identity:
        """Find the id. A machine with no machine id is given a random one, if `create` is set."""
        machine = machine_id(machine_id_files)
        folder = (
            state / "machines" / (_keyed_hash(machine, "folder") if machine else "unidentified")
        )
        salt = _read_salt(folder)
        if create and not machine and not salt:
            salt = _create_salt_once(folder)
        return cls(_keyed_hash(machine, f"device {salt}"), folder)


def regenerate_id(state: Path) -> Identity:
    _write_salt(Identity.locate(state).folder)
    return Identity.locate(state)


def _keyed_hash(machine: bytes, purpose: str) -> str:
    return hmac.digest(machine, f"veizik {purpose}".encode(), "sha256")[:8].hex()


def _read_salt(folder: Path) -> str:
    record = _SALT.read(folder / _SALT_FILE)
    return record.salt if record else ""


def _write_salt(folder: Path) -> None:
    _SALT.write(folder / _SALT_FILE, _Salt(os.urandom(32).hex()))


def _create_salt_once(folder: Path) -> str:
    from veizik_base.platform.locks import locked

    # Every account must be able to read the salt of a system install, but not to hold its lock.
    with locked(folder / "private"):
        if not _read_salt(folder):
            _write_salt(folder)
        return _read_salt(folder)
