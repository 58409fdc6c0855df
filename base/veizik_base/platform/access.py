"""Describes what a confined child may use."""

from pathlib import Path

from msgspec import Struct


class Access(Struct, frozen=True):
    """What a confined child may use beside the system's libraries. A folder includes all below."""

    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    listable: tuple[Path, ...] = ()
    gpu: bool = False  # adds the GPUs' devices, and the system folders that drivers read
