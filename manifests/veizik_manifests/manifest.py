"""The signed list of everything in a pack."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from veizik_manifests.envelope import Kind
from veizik_manifests.fields import Fields
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.tree import TreeFile, folders_of

MANIFEST_NAME = "manifest.dsse.json"
MAX_MANIFEST_BYTES = 8 << 20
VERSION = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")

_WORD = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")
_KIND = Kind("application/vnd.veizik.manifest+json", "The pack's manifest")


@dataclass(frozen=True)
class Requirements:
    """What a machine needs to run a pack. An empty value asks for nothing."""

    cpu_features: tuple[str, ...] = ()  # as /proc/cpuinfo spells them
    glibc: str = ""
    glibcxx: str = ""
    # Without these two, a GPU pack still runs, on the CPU.
    cuda_driver: str = ""  # the CUDA version that the driver must support
    gpu_architectures: tuple[str, ...] = ()  # such as "86" or "90a"

    @classmethod
    def read(cls, fields: Fields) -> Requirements:
        return cls(
            fields.texts("cpu_features"),
            fields.text("glibc", ""),
            fields.text("glibcxx", ""),
            fields.text("cuda_driver", ""),
            fields.texts("gpu_architectures"),
        )


@dataclass(frozen=True)
class PackId:
    """Names one pack. Each part is safe in a file name."""

    product: str
    backend: str
    version: str
    platform: str

    @classmethod
    def read(cls, fields: Fields) -> PackId:
        for key in ("product", "backend", "platform"):
            if not _WORD.fullmatch(fields.text(key)):
                fields.fail(f"'{key}' is not a plain lower-case word")
        if not VERSION.fullmatch(fields.text("version")):
            fields.fail("'version' is not X.Y.Z")
        return cls(*(fields.text(key) for key in ("product", "backend", "version", "platform")))

    @property
    def file_name(self) -> str:
        return f"veizik-{self.product}-{self.backend}-{self.version}-{self.platform}.vzpack"


@dataclass(frozen=True)
class Manifest:
    pack: PackId
    engine: str  # what it was built from, such as "llama-cpp-python 0.3.38"
    requires: Requirements
    files: tuple[TreeFile, ...]

    def sign(self, key: PrivateKey) -> bytes:
        return _KIND.sign(asdict(self), key)

    @classmethod
    def open(cls, data: bytes, keys: Iterable[PublicKey]) -> tuple[Manifest, PublicKey]:
        """Return the manifest, and which of `keys` signed it."""
        fields, signer = _KIND.open(data, keys)
        files = tuple(TreeFile.read(entry) for entry in fields.children("files"))
        taken = folders_of(files)
        for path in (MANIFEST_NAME, *(file.path for file in files)):
            if path in taken:
                fields.fail(f"it lists {path} twice")
            taken.add(path)
        manifest = cls(
            PackId.read(fields.child("pack")),
            fields.text("engine"),
            Requirements.read(fields.child("requires")),
            files,
        )
        return manifest, signer
