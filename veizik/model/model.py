"""A `Model` has `Variant`s, such as its quantisations, and each of those has pinned `File`s.

The model's `Source` says who vouches for the digests, and where missing files come from.
"""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from veizik.model.gguf_header import part_paths
from veizik.model.kinds import CHAT
from veizik_base.schema import canonical_json
from veizik_installer.weights.cache import Snapshot
from veizik_manifests.catalogue import File
from veizik_manifests.model_package import Base

CHECKPOINT = "checkpoint"
ADAPTER = "adapter"
ROLES = ("model", "projector", ADAPTER)
# These dimensions tell one model from another, and both a config.json and a GGUF file have them.
SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


class Variant(Struct, frozen=True):
    """One form of a model, its projector or its adapter: GGUF files, or a checkpoint."""

    files: tuple[File, ...]
    type: str  # a GGUF number format, or CHECKPOINT
    role: str = "model"  # one of ROLES
    mtp: bool = False  # whether it has the multi-token prediction layer
    path: Path | None = None  # the first part or the checkpoint's folder, once that is known
    snapshot: Snapshot | None = None  # its place on the Hub
    header: str = ""  # a vendor's catalogue gives the GGUF header as JSON, for `fit`

    @property
    def split(self) -> bool:
        return self.type != CHECKPOINT and len(self.files) > 1

    @property
    def sha256(self) -> str:
        """The digest of a single file, or else a digest of all the files' digests."""
        listing: object
        if self.type == CHECKPOINT:
            listing = {file.name: file.sha256 for file in self.files}
        elif self.split:  # Two models can share a first part, which may hold only the vocabulary.
            listing = [file.sha256 for file in self.files]
        else:
            return self.files[0].sha256
        return hashlib.sha256(canonical_json(listing)).hexdigest()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def paths(self) -> list[Path]:
        assert self.path is not None
        if self.type == CHECKPOINT:
            return [self.path / file.name for file in self.files]
        return part_paths(self.path, len(self.files))

    @property
    def placed(self) -> list[tuple[Path, File]]:
        return list(zip(self.paths, self.files, strict=True))

    @property
    def present(self) -> bool:
        # Path.is_file would raise for a folder that another account has closed.
        return self.path is not None and all(map(os.path.isfile, self.paths))

    def with_first_file(self, first: Path) -> Self:
        """Return a copy whose path is such that its first file is `first`."""
        depth = self.files[0].name.count("/")
        return replace(self, path=first.parents[depth] if self.type == CHECKPOINT else first)

    def summary(self) -> dict[str, object]:
        """Return the keys by which run.json and `pull --json` describe weights."""
        return {"path": str(self.path), "size": self.size, "sha256": self.sha256, "type": self.type}


class Converted(Variant, frozen=True, kw_only=True):
    """A file that was converted or quantised here, from a variant that had just been checked."""

    original: str  # that variant's digest
    converter: int  # the converter's version


class Source(Struct, frozen=True):
    pass


class Hub(Source, frozen=True):
    """The engine's catalogue pins the files, and the Hugging Face Hub serves them."""


class Release(Source, frozen=True):
    """The vendor signed this version of its own model, and its release holds the files."""

    version: str
    min_engine: str


class Service(Release, frozen=True):
    """The vendor's model is private. Its licence service gives it to licences that name it."""


class Import(Source, frozen=True):
    """The user vouches for the files, by an import or by the first pull from a repository."""

    origin: str = ""  # the model's name on the Hub, or in the program that it was taken from


class Local(Import, frozen=True):
    """The files stay where the user keeps them, unless they were copied."""


class Repository(Import, frozen=True, kw_only=True):
    """The files come from one revision of a repository. The origin is OWNER/REPO:QUANT."""

    revision: str


class Model(Struct, frozen=True):
    key: str
    name: str
    aliases: tuple[str, ...] = ()
    kind: str = CHAT
    architecture: str = ""
    licence: str = ""
    options: tuple[str, ...] = ()  # flags beyond those that every model takes
    thinking: bool | None = None  # whether it thinks by default; None if it can't
    sampling: Mapping[str, Any] = field(default_factory=dict)  # under "thinking" and "plain"
    settings: Mapping[str, Any] = field(default_factory=dict)  # as in a [models.NAME] table
    shape: Mapping[str, Any] = field(default_factory=dict)  # named as in config.json
    source: Source = Hub()
    variants: tuple[Variant, ...] = ()  # in the order of ROLES
    base: Base | None = None  # the model whose variants these are, apart from the adapter
    replaces: Model | None = None  # the catalogue's model whose name and shapes an import has

    @property
    def names(self) -> list[str]:
        return [name.casefold() for name in (self.key, self.name, *self.aliases)]

    @property
    def adapter(self) -> Variant | None:
        return next(iter(with_role(ADAPTER, self.variants)), None)

    @property
    def borrowed(self) -> list[Variant]:
        """The variants whose files an adapter shares with its base."""
        return [each for each in self.variants if each.role != ADAPTER] if self.base else []

    @property
    def imported(self) -> bool:
        return isinstance(self.source, Import)

    @property
    def private(self) -> bool:
        return isinstance(self.source, Service)

    @property
    def origin(self) -> str:
        return self.source.origin if isinstance(self.source, Import) else ""

    @property
    def release(self) -> Release | None:
        """The vendor's release of this model, or of the model that this import replaces."""
        source = (self.replaces or self).source
        return source if isinstance(source, Release) else None

    @property
    def version(self) -> str:
        return self.release.version if self.release else ""

    @property
    def versions(self) -> list[tuple[str, str]]:
        """The keys and versions whose withdrawal stops the model: its own and its base's."""
        return [(it.key, it.version) for it in (self, self.base) if it and it.version]

    @property
    def borrows_name(self) -> bool:
        """Whether this import has a catalogue model's name, but not its shapes."""
        return self.imported and not self.replaces and self.name != self.key

    @property
    def sees(self) -> bool:
        return "--image" in self.options

    def over(self, base: Base | None) -> Model:
        """Return a copy that has this base, and that thinks and samples as the base does."""
        if base is None:
            return self
        return replace(self, base=base, thinking=base.thinking, sampling=base.sampling)

    @property
    def import_command(self) -> str:
        """The command that imports all the variants again, since an import replaces the last."""
        if self.adapter:
            words = (str(self.adapter.path), "--base", self.base.key if self.base else "MODEL")
            return shlex.join(["veizik", "import", self.key, *words])
        models = [str(each.path) for each in with_role("model", self.variants)]
        projectors = with_role("projector", self.variants)
        option = ["--projector", str(projectors[0].path)] if projectors else []
        return shlex.join(["veizik", "import", self.key, os.path.commonpath(models), *option])


def with_role(role: str, variants: Iterable[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.role == role]


def vision_options(architecture: str) -> tuple[str, ...]:
    """Return the options of a model that has a projector."""
    images = ("--image", "--image-max-pixels")
    video = ("--video", "--video-max-pixels", "--video-fps")
    # A video's frames are laid out as Qwen3.5 expects them.
    return images + video if architecture.startswith("qwen35") else images
