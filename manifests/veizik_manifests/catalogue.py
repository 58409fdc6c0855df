"""The format of a pack's catalogue: the models that it offers, and the bytes of their weights."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import field

from veizik_base.schema import MODEL_KEY, Digest, JsonReader, Natural, Schema, matching
from veizik_manifests.tree import is_plain_path

CATALOGUE_NAME = "catalogue.json"
CATALOGUE_FORMAT = 1

ModelKey = Annotated[str, matching(MODEL_KEY.pattern, "a model's key")]


class File(Schema, frozen=True):
    """A weights file. Its size and digest are pinned, because a name can be reused."""

    name: str
    size: Natural
    sha256: Digest


class ListedFile(Schema, frozen=True):
    """A file on the Hugging Face Hub. A catalogue's source may leave its digest to be filled in."""

    name: str
    size: Natural | None = None
    sha256: Digest | None = None

    def __post_init__(self) -> None:
        _require_plain(self.name)
        if self.sha256 and self.size is None:
            raise ValueError("'size' is missing")

    @property
    def pinned(self) -> File | None:
        return File(self.name, self.size or 0, self.sha256) if self.sha256 else None


class ListedGguf(ListedFile, frozen=True, kw_only=True):
    repo: str
    revision: str
    type: str  # the number format, such as "q4_k_m"
    role: str = "model"  # or "projector", for the vision tower
    mtp: bool = False  # whether it has the multi-token prediction layer

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_plain(self.repo, self.revision)


class ListedCheckpoint(Schema, frozen=True):
    """A folder of safetensors files."""

    repo: str = ""
    revision: str = ""
    files: tuple[ListedFile, ...] = ()

    def __post_init__(self) -> None:
        if self.files:
            _require_plain(self.repo, self.revision)


class ListedModel(Schema, frozen=True, kw_only=True):
    key: ModelKey
    name: str
    aliases: tuple[str, ...] = ()
    kind: str = "chat"
    architecture: str
    licence: str = ""
    options: tuple[str, ...] = ()
    thinking: bool | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    shape: dict[str, Any] = field(default_factory=dict)
    files: tuple[ListedGguf, ...] = ()
    checkpoint: ListedCheckpoint = ListedCheckpoint()


class PackCatalogue(Schema, frozen=True):
    models: tuple[ListedModel, ...] = ()
    retrieval_models: tuple[ListedModel, ...] = ()  # Some catalogues list embedding models here.
    allow_import: bool = True

    @classmethod
    def parse(cls, data: bytes | str, reader: JsonReader) -> PackCatalogue:
        """Return the catalogue with every model under `models`."""
        stored = reader.parse(data, cls, newest=CATALOGUE_FORMAT)
        models = stored.models + stored.retrieval_models
        if len({model.key for model in models}) != len(models):
            reader.fail("two models have the same key")
        return cls(models, allow_import=stored.allow_import)


def _require_plain(*names: str) -> None:
    for name in names:
        if not is_plain_path(name):
            raise ValueError(f"{name[:200]!r} is not a plain name")
