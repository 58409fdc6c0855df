"""Describes weights whose digests are known.

An "original" is a set of weights that the signed catalogue lists or that the user imported, as
opposed to a file that veizik derived from one.
"""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from veizik.model.gguf_header import part_paths
from veizik_base.fields import Fields
from veizik_base.schema import canonical_json
from veizik_installer.weights.digest_cache import Pin
from veizik_manifests.catalogue import HubFile, Model, PackagedFile

CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class PinnedWeights:
    """A GGUF file, its parts or a checkpoint, with the size and digest that each file must have."""

    pins: tuple[Pin, ...]
    type: str  # a GGUF number format, or CHECKPOINT
    role: str = "model"
    mtp: bool = False
    hub: tuple[HubFile, ...] = ()  # where to fetch it; empty for an import
    path: Path | None = None  # where it or its first part is, once that is known
    packaged: bool = False  # whether it is of a publisher's own model, and so not on the Hub

    @property
    def listed(self) -> bool:
        """Whether a signed catalogue lists it."""
        return bool(self.hub) or self.packaged

    @property
    def split(self) -> bool:
        return self.type != CHECKPOINT and len(self.pins) > 1

    @property
    def id(self) -> str:
        if self.split:  # Two models can share a first part, which may hold only the vocabulary.
            return hashlib.sha256(canonical_json([pin.sha256 for pin in self.pins])).hexdigest()
        if self.type != CHECKPOINT:
            return self.pins[0].sha256
        listing = {pin.name: pin.sha256 for pin in self.pins}
        return hashlib.sha256(canonical_json(listing)).hexdigest()

    @property
    def size(self) -> int:
        return sum(pin.size for pin in self.pins)

    @property
    def files(self) -> list[tuple[Path, Pin]]:
        assert self.path is not None
        if self.type != CHECKPOINT:
            return list(zip(part_paths(self.path, len(self.pins)), self.pins, strict=True))
        return [(self.path / pin.name, pin) for pin in self.pins]

    @property
    def present(self) -> bool:
        # Path.is_file would raise for a folder that another account has closed.
        return self.path is not None and all(os.path.isfile(path) for path, _ in self.files)  # noqa: PTH113

    def with_first_file(self, first: Path) -> PinnedWeights:
        """Return a copy whose path is such that its first file is `first`."""
        depth = self.pins[0].name.count("/")
        return replace(self, path=first.parents[depth] if self.type == CHECKPOINT else first)

    def to_json(self) -> dict[str, object]:
        pins = [pin.to_json() for pin in self.pins]
        return {"pins": pins, "type": self.type, "role": self.role, "mtp": self.mtp}

    @classmethod
    def read(cls, fields: Fields, path: Path) -> PinnedWeights:
        pins = tuple(Pin.read(pin) for pin in fields.children("pins"))
        if not pins:
            fields.fail("it pins no file")
        return cls(pins, fields.text("type"), fields.text("role"), fields.flag("mtp"), path=path)


def import_command(key: str, originals: Sequence[PinnedWeights]) -> str:
    """Return the command that imports all of these again, since an import replaces the last."""
    models = [str(each.path) for each in originals if each.role == "model"]
    projectors = [str(each.path) for each in originals if each.role == "projector"]
    option = ["--projector", projectors[0]] if projectors else []
    return shlex.join(["veizik", "import", key, os.path.commonpath(models), *option])


def catalogue_originals(model: Model) -> list[PinnedWeights]:
    def pins(*files: HubFile | PackagedFile) -> tuple[Pin, ...]:
        return tuple(Pin(file.name, file.size, file.sha256) for file in files)

    originals = [PinnedWeights(pins(w.file), w.type, w.role, w.mtp, (w.file,)) for w in model.files]
    originals += [
        PinnedWeights(pins(*w.files), w.type, w.role, w.mtp, packaged=True) for w in model.packaged
    ]
    if model.checkpoint:
        mtp = bool(model.shape.get("mtp_num_hidden_layers"))
        originals.append(
            PinnedWeights(pins(*model.checkpoint), CHECKPOINT, mtp=mtp, hub=model.checkpoint)
        )
    return originals
