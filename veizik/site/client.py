"""Tells whether this veizik is a vendor's client, and what the vendor built into it."""

import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from veizik_base.errors import IntegrityError
from veizik_base.records import RecordFormat
from veizik_base.schema import Digest, Schema

RECORD_NAME = "client.json"
_REINSTALL = "Run the vendor's install script again."


class ClientRecord(Schema, frozen=True):
    version: str
    source: str
    root_sha256: Digest
    name: str


RECORD_FORMAT = RecordFormat(ClientRecord, hint=_REINSTALL)


@dataclass(frozen=True)
class Client:
    """A client's record is read only when asked for, so a damaged record stops no start."""

    path: Path  # the pack's folder

    @property
    def version(self) -> str:
        return self._record.version

    @property
    def source(self) -> str:
        """Where the vendor releases. It is empty if only the install script says so."""
        return self._record.source

    @property
    def root_sha256(self) -> str:
        return self._record.root_sha256

    @property
    def name(self) -> str:
        """The product's name, or empty text if the vendor set none."""
        return self._record.name

    @cached_property
    def _record(self) -> ClientRecord:
        record = RECORD_FORMAT.read(self.path / RECORD_NAME)
        if record is None:
            raise IntegrityError(f"{self.path / RECORD_NAME} is missing.", _REINSTALL)
        return record


@cache
def running_client() -> Client | None:
    """Return the client that this process runs from, or None in an install by pip."""
    # Only a client lacks the vendor's code. Any folder could hold a file named client.json.
    if (Path(__file__).parents[1] / "vendor").is_dir():
        return None
    return Client(Path(sys.prefix).resolve().parent)
