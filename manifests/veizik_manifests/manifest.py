"""The signed list of everything in a pack."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated

from veizik_base.platform.layouts import WINDOWS, layout_of
from veizik_base.schema import JsonReader, Schema, matching
from veizik_manifests.envelope import EnvelopeType
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.tree import TreeFile, folders_of

# An engine pack's product is the first of these, or a vendor's own name followed by the second.
ENGINE_PRODUCT, ENGINE_SUFFIX = "qwen", "-engine"
CLIENT = "client"  # the back end in the name of a pack that holds veizik itself
MANIFEST_NAME = "manifest.dsse.json"
MAX_MANIFEST_BYTES = 8 << 20
VERSION = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")
# A pack's engine interface says what a client must know to drive it. A client that drives this one
# drives every lower one, so a manifest that names none is read as having this one.
NEWEST_INTERFACE = 2
LIBRARY_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+-]{0,99}")

_Word = Annotated[str, matching(r"[a-z0-9][a-z0-9_-]{0,39}", "a plain lower-case word")]


class Requirements(Schema, frozen=True):
    """What a machine needs to run a pack. An empty value asks for nothing."""

    cpu_features: tuple[str, ...] = ()  # as /proc/cpuinfo spells them
    glibc: str = ""
    glibcxx: str = ""
    # Without these two, a GPU pack still runs, on the CPU.
    cuda_driver: str = ""  # the CUDA version that the driver must support
    gpu_architectures: tuple[str, ...] = ()  # such as "86", "90a", or "75-virtual" for PTX
    # The system's shared libraries that it loads, besides those of C, C++ and NVIDIA's driver.
    libraries: tuple[Annotated[str, matching(LIBRARY_NAME.pattern, "a library's name")], ...] = ()
    engine_interface: int = NEWEST_INTERFACE


class PackId(Schema, frozen=True):
    """The name of one pack. A reader accepts only parts that are safe in a file name."""

    product: _Word
    backend: _Word
    version: Annotated[str, matching(VERSION.pattern, "X.Y.Z")]
    platform: _Word

    @property
    def file_name(self) -> str:
        suffix = layout_of(self.platform).client_suffix if self.is_client else "vzpack"
        return f"veizik-{self.product}-{self.backend}-{self.version}-{self.platform}.{suffix}"

    @property
    def is_client(self) -> bool:
        return self.backend == CLIENT

    @property
    def is_engine(self) -> bool:
        named = self.product == ENGINE_PRODUCT or self.product.endswith(ENGINE_SUFFIX)
        return named and not self.is_client

    @property
    def unbranded(self) -> PackId:
        """The name without the vendor's, which is the same before and after a change of name."""
        product = ENGINE_PRODUCT if self.is_engine or self.is_client else self.product
        return PackId(product, self.backend, self.version, self.platform)


class Manifest(Schema, frozen=True):
    pack: PackId
    engine: str  # what it was built from, such as "llama-cpp-python 0.3.38"
    requires: Requirements = Requirements()
    files: tuple[TreeFile, ...] = ()

    def sign(self, key: PrivateKey) -> bytes:
        return _ENVELOPE.sign(self.to_json(), key)

    @classmethod
    def open(cls, data: bytes, keys: Iterable[PublicKey]) -> tuple[Manifest, PublicKey]:
        """Return the manifest, and which of `keys` signed it."""
        manifest, signer = _ENVELOPE.open(data, keys)
        spelling = str.lower if layout_of(manifest.pack.platform) is WINDOWS else str
        taken = set(map(spelling, folders_of(manifest.files)))
        for path in (MANIFEST_NAME, *(file.path for file in manifest.files)):
            if spelling(path) in taken:
                _ENVELOPE.reader.fail(f"it lists {path} twice")
            taken.add(spelling(path))
        return manifest, signer


_ENVELOPE = EnvelopeType("manifest", Manifest, JsonReader("The pack's manifest"))
