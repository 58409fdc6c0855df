"""Reads and writes the small JSON files in which veizik keeps its state."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Generic, TypeVar

from veizik_base.errors import IntegrityError, MachineError, VeizikError
from veizik_base.files import write_atomically
from veizik_base.schema import JsonReader, Schema

_Record = TypeVar("_Record", bound=Schema)


class RecordFormat(Generic[_Record]):
    """One kind of stored file. It is written at `version`, and read at that or any earlier one.

    A damaged file raises `error` with `hint`.
    """

    def __init__(
        self,
        kind: type[_Record],
        version: int = 1,
        *,
        error: type[VeizikError] = IntegrityError,
        hint: str = "",
    ) -> None:
        self._kind, self._version, self._error, self._hint = kind, version, error, hint

    def read(self, path: Path, hint: str = "") -> _Record | None:
        """Return the record, or None if there is no such file. `hint` replaces the format's."""
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as cause:
            raise MachineError(
                f"Could not read {path}: {cause.strerror}.", "Check its owner and permissions."
            ) from cause
        reader = JsonReader(str(path), self._error, hint or self._hint)
        return reader.parse(data, self._kind, newest=self._version)

    def write(self, path: Path, record: _Record, mode: int = 0o644) -> None:
        write_versioned(path, self._version, record.to_json(), mode)


def write_versioned(
    path: Path, version: int, values: Mapping[str, object], mode: int = 0o644
) -> None:
    """Write a JSON object with its format's version."""
    text = json.dumps({"format": version, **values}, indent=2)
    write_atomically(path, f"{text}\n".encode(), mode)
