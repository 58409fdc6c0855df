"""Records which versions of a publisher's own models this machine knows, and which it uses."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from veizik_base.schema import Digest, Schema
from veizik_manifests.keys import PublicKey
from veizik_manifests.model_package import MAX_PACKAGE_BYTES, ModelKey, Version


class Part(Schema, frozen=True):
    size: Annotated[int, Meta(ge=1)]
    sha256: Digest


class Blob(Part, frozen=True):
    """A weights file. A release holds a public one in `parts`, each small enough for GitHub."""

    parts: tuple[Part, ...] = ()

    @property
    def released_as(self) -> dict[str, Part]:
        """The files that make it up in a release, in order."""
        if not self.parts:
            return {f"{self.sha256}.gguf": self}
        return {f"{self.sha256}.gguf.{n:03}": part for n, part in enumerate(self.parts, 1)}


class AcceptedModel(Schema, frozen=True, kw_only=True):
    """One version of a model as the index gave it. The size and digest are its catalogue's."""

    key: ModelKey
    version: Version
    size: Annotated[int, Meta(ge=1, le=MAX_PACKAGE_BYTES)]
    sha256: Digest
    signer: PublicKey
    min_engine: Version
    private: bool
    blobs: tuple[Blob, ...]

    @property
    def label(self) -> str:
        return model_label(self.key, self.version)

    @property
    def file_name(self) -> str:
        return f"veizik-model-{self.key}-{self.version}.catalogue.json"

    @property
    def tag(self) -> str:
        """The GitHub release that holds its files."""
        return f"model-{self.key}-v{self.version}"


def model_label(key: str, version: str) -> str:
    return f"{key} {version}"


class ModelSlot(Schema, frozen=True):
    key: ModelKey
    offered: AcceptedModel | None = None  # what `pull` and `update` would fetch
    current: AcceptedModel | None = None  # set once its weights have been fetched whole
    previous: AcceptedModel | None = None  # what `rollback` returns to

    @property
    def in_use(self) -> AcceptedModel | None:
        return self.current or self.offered

    @property
    def kept(self) -> list[AcceptedModel]:
        return [model for model in (self.offered, self.current, self.previous) if model]


class ModelRecords(Schema, frozen=True):
    slots: tuple[ModelSlot, ...] = ()
    withdrawn: tuple[str, ...] = ()  # each as "KEY X.Y.Z"
    delisted: tuple[Digest, ...] = ()  # catalogues, once kept here, that the index does not list

    @property
    def kept(self) -> list[AcceptedModel]:
        return list(dict.fromkeys(model for slot in self.slots for model in slot.kept))

    def slot(self, key: str) -> ModelSlot:
        return next((slot for slot in self.slots if slot.key == key), ModelSlot(key))

    def is_usable(self, model: AcceptedModel) -> bool:
        return model.label not in self.withdrawn and model.sha256 not in self.delisted

    def is_withdrawn(self, key: str, version: str) -> bool:
        in_use = self.slot(key).in_use
        if in_use and in_use.version == version:
            return not self.is_usable(in_use)
        return model_label(key, version) in self.withdrawn

    def with_slot(self, slot: ModelSlot) -> ModelRecords:
        slots = {it.key: it for it in (*self.slots, slot)}
        return replace(self, slots=tuple(slots[key] for key in sorted(slots) if slots[key].kept))
