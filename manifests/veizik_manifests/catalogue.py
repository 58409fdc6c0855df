"""The models that a pack offers, and the exact bytes of their weights.

The JSON is laid out differently from these classes, so they read it by hand and not as a Schema.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from veizik_base.fields import Fields
from veizik_base.schema import MODEL_KEY, Digest, Natural, Schema, matching
from veizik_manifests.tree import is_plain_path

CATALOGUE_NAME = "catalogue.json"
CATALOGUE_FORMAT = 1
# Release 0.1.0 offers every entry of "models" for chat, so other kinds have a list of their own.
MODEL_LISTS = ("models", "retrieval_models")


class HubFile(Struct, frozen=True):
    """One file on the Hugging Face Hub. Its size and digest are pinned, as a name can be reused."""

    repo: str
    revision: str
    name: str
    size: int
    sha256: str

    @classmethod
    def read(cls, file: Fields, origin: Fields) -> HubFile:
        repo, revision, name = origin.text("repo"), origin.text("revision"), file.text("name")
        for part in (repo, revision, name):
            if not is_plain_path(part):
                file.fail(f"{part!r} is not a plain name")
        return cls(repo, revision, name, size=file.integer("size"), sha256=file.digest("sha256"))


class WeightsFile(Struct, frozen=True):
    file: HubFile
    role: str  # "model", or "projector" for the vision tower
    type: str  # the number format, such as "q4_k_m"
    mtp: bool  # whether it has the multi-token prediction layer


class PackagedFile(Schema, frozen=True):
    """One file of a vendor's own model. Servers hold it under its digest, and not its name."""

    name: Annotated[str, matching(r"[a-z0-9][a-z0-9._-]{0,199}", "a plain name")]
    size: Natural
    sha256: Digest


class PackagedWeights(Schema, frozen=True):
    """One quantisation of a vendor's own model, or its projector."""

    files: Annotated[tuple[PackagedFile, ...], Meta(min_length=1)]  # several if it is split
    role: str
    type: str
    mtp: bool = False
    header: str = ""  # the GGUF header for `fit`, as JSON text so that a start need not parse it


class Model(Struct, frozen=True):
    key: str
    name: str
    aliases: tuple[str, ...] = ()
    kind: str = "chat"  # or "embedding" or "rerank"
    version: str = ""  # empty for an import, and for a model of a pack's own catalogue
    private: bool = False  # whether only a licence that names it covers it
    architecture: str = ""
    licence: str = ""
    options: tuple[str, ...] = ()  # flags beyond those that every model takes
    thinking: bool | None = None  # whether it thinks by default; None if it can't
    sampling: Mapping[str, Any] = field(default_factory=dict)  # under "thinking" and "plain"
    shape: Mapping[str, Any] = field(default_factory=dict)  # named as in config.json
    files: tuple[WeightsFile, ...] = ()
    checkpoint: tuple[HubFile, ...] = ()  # the safetensors folder; empty unless all is pinned
    packaged: tuple[PackagedWeights, ...] = ()  # a vendor's own weights, which are not on the Hub
    min_engine: str = ""  # the oldest engine that runs it

    @classmethod
    def read(cls, fields: Fields) -> Model:
        """Read one model, leaving out the files that are named but have no digest yet."""
        key = fields.text("key")
        if not MODEL_KEY.fullmatch(key):
            fields.fail(f"{key!r} is not a model key")
        origin = fields.child("checkpoint")
        parts = origin.children("files")
        complete = all(part.has("sha256") for part in parts)
        return cls(
            key=key,
            name=fields.text("name"),
            aliases=fields.texts("aliases"),
            kind=fields.text("kind", "chat"),
            architecture=fields.text("architecture"),
            licence=fields.text("licence", ""),
            options=fields.texts("options"),
            thinking=fields.flag("thinking") if fields.has("thinking") else None,
            sampling=fields.child("sampling").raw,
            shape=fields.child("shape").raw,
            files=tuple(
                WeightsFile(
                    HubFile.read(entry, entry),
                    role=entry.text("role", "model"),
                    type=entry.text("type"),
                    mtp=entry.flag("mtp", False),
                )
                for entry in fields.children("files")
                if entry.has("sha256")
            ),
            checkpoint=tuple(HubFile.read(part, origin) for part in parts) if complete else (),
        )


class Catalogue(Struct, frozen=True):
    models: tuple[Model, ...]
    allow_import: bool

    @classmethod
    def read(cls, fields: Fields) -> Catalogue:
        fields.expect_format(CATALOGUE_FORMAT)
        models = tuple(Model.read(entry) for key in MODEL_LISTS for entry in fields.children(key))
        if len({model.key for model in models}) != len(models):
            fields.fail("two models have the same key")
        return cls(models, fields.flag("allow_import", True))
