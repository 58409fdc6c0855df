"""Imports llama-cpp-python from a checked pack, and from nowhere else."""

import ctypes
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from veizik_base.errors import UsageError
from veizik_base.platform.layouts import HERE

_NAME = "llama_cpp"
_SETTING_PREFIXES = ("GGML_", "LLAMA_", "MTMD_")
# Each needs those before it. A library that is already loaded is not searched for, so
# LD_LIBRARY_PATH or PATH can't put another in its place.
_LIBRARIES = ("ggml-base", "ggml-cpu", "ggml", "llama", "mtmd")


class _SourceOnly(SourceFileLoader):
    """Neither reads nor writes bytecode, which would be files that nobody signed."""

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError


class _WithLibraries(_SourceOnly):
    """Loads the module with which the bindings open libraries, and hands it those already open.

    Left to itself it tries only libllama.so, and a sealed pack has libllama.so.1.
    """

    def __init__(self, name: str, path: str, libraries: Mapping[str, ctypes.CDLL]) -> None:
        super().__init__(name, path)
        self._libraries = libraries

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        usual = module.load_shared_library
        vars(module)["load_shared_library"] = lambda name, folder: (
            self._libraries.get(name) or usual(name, folder)
        )


class _PackFinder:
    def __init__(self, folder: Path, libraries: Mapping[str, ctypes.CDLL]) -> None:
        self.folder, self._libraries = folder, libraries

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _NAME:
            return None
        base = self.folder.joinpath(*name.split("."))
        for file in (base / "__init__.py", base.with_suffix(".py")):
            if file.is_file():
                loader = _SourceOnly(name, str(file))
                if name == f"{_NAME}._ctypes_extensions":
                    loader = _WithLibraries(name, str(file), self._libraries)
                return importlib.util.spec_from_file_location(name, file, loader=loader)
        raise ModuleNotFoundError(f"The pack has no module {name}", name=name)


def import_from(bindings: Path, binaries: Path, switches: Mapping[str, str] = {}) -> ModuleType:
    """Import `llama_cpp` from a checked engine's folders. Raise UsageError if another is loaded."""
    if loaded := sys.modules.get(_NAME):
        origin = Path(getattr(loaded, "__file__", None) or "an unknown place")
        if origin.parent.parent == bindings:
            return loaded
        raise UsageError(
            f"Another copy of llama_cpp is already imported, from {origin}.",
            "Call veizik.load() before anything imports llama_cpp; later imports get the pack's.",
        )
    # The engine reads these as it runs, so they can't be put back afterwards.
    for name in [name for name in os.environ if name.startswith(_SETTING_PREFIXES)]:
        if name != "GGML_VK_VISIBLE_DEVICES":  # This only says which GPUs are the user's.
            del os.environ[name]
    os.environ.update(switches)
    os.environ["LLAMA_CPP_LIB_PATH"] = os.environ["MTMD_CPP_LIB"] = str(binaries)
    for path in binaries.iterdir():
        if re.fullmatch(HERE.runtimes, path.name):
            ctypes.CDLL(str(path))
    loaded_libraries = {
        name: ctypes.CDLL(str(path))
        for name in _LIBRARIES
        for path in binaries.glob(f"{HERE.library(name)}*")
    }
    # Left to itself, it would look for back ends beside Python and in the current folder.
    loaded_libraries["ggml"].ggml_backend_load_all_from_path(os.fsencode(binaries))
    sys.meta_path.insert(0, _PackFinder(bindings, loaded_libraries))
    return importlib.import_module(_NAME)
