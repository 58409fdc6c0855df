"""Finds which of the DLLs that a pack needs are missing from this system."""

from collections.abc import Collection
from pathlib import Path

import win32api


def missing(names: Collection[str]) -> list[str]:
    return sorted(it for it in set(names) if not Path(win32api.GetSystemDirectory(), it).exists())


def folder_on_path(library: str) -> str:
    return ""  # The engine takes nothing from PATH.


def how_to_install(names: Collection[str]) -> str:
    return f"Install or update the GPU's driver, or the program that brings {', '.join(names)}."


def glibcxx() -> str:
    return ""
