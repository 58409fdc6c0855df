"""One version of a publisher's own model, as the index lists it and a machine keeps it."""

from typing import Annotated

from msgspec import Meta

from veizik_base.schema import Digest, Schema
from veizik_installer.slots import VersionId
from veizik_manifests.catalogue import ModelKey
from veizik_manifests.keys import PublicKey
from veizik_manifests.model_package import MAX_PACKAGE_BYTES, Version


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
    def id(self) -> VersionId:
        return VersionId(self.key, self.version, self.sha256)

    @property
    def label(self) -> str:
        return self.id.label

    @property
    def file_name(self) -> str:
        return f"veizik-model-{self.key}-{self.version}.catalogue.json"

    @property
    def tag(self) -> str:
        """The GitHub release that holds its files."""
        return f"model-{self.key}-v{self.version}"
