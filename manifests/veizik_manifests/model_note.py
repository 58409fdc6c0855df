"""Tells the licence service what the index says of models, since the service reads no index.

The publisher leaves this note in the weights store.
"""

from __future__ import annotations

from veizik_base.blobs import BlobStore
from veizik_base.fields import Fields
from veizik_base.schema import Schema, canonical_json

_NAME, _FORMAT = "models.json", 1


class ModelNote(Schema, frozen=True):
    public: tuple[str, ...] = ()  # the keys of the models that have no file in the store
    withdrawn: tuple[str, ...] = ()  # files that only withdrawn versions have, as MODEL/SHA256

    @classmethod
    def read_from(cls, store: BlobStore) -> ModelNote:
        if (data := store.read_note(_NAME)) is None:
            return cls()
        fields = Fields.parse(data, f"_{_NAME} in {store.location}")
        fields.expect_format(_FORMAT)
        return cls.read(fields)

    def write_to(self, store: BlobStore) -> None:
        store.write_note(_NAME, canonical_json({"format": _FORMAT, **self.to_json()}))
