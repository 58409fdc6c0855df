"""Tells the licence service what the index says of models, since the service reads no index.

The publisher leaves this note in the weights store.
"""

from __future__ import annotations

from typing import Protocol

from msgspec import field

from veizik_base.schema import JsonReader, Schema, canonical_json

_NAME, _FORMAT = "models.json", 1


class _Store(Protocol):
    location: str

    def read_note(self, name: str) -> bytes | None: ...
    def write_note(self, name: str, data: bytes) -> None: ...


class ModelNote(Schema, frozen=True):
    public: tuple[str, ...] = ()  # the keys of the models that have no file in the store
    withdrawn: tuple[str, ...] = ()  # files that only withdrawn versions have, as MODEL/SHA256
    # The channels that offer each private file, which is named likewise.
    channels: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def read_from(cls, store: _Store) -> ModelNote:
        if (data := store.read_note(_NAME)) is None:
            return cls()
        return JsonReader(f"_{_NAME} in {store.location}").parse(data, cls, newest=_FORMAT)

    def write_to(self, store: _Store) -> None:
        store.write_note(_NAME, canonical_json({"format": _FORMAT, **self.to_json()}))
