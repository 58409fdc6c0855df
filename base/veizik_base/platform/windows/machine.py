"""Names this machine and its processor."""

import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import win32api

from veizik_base.errors import UsageError
from veizik_base.platform.windows.calls import machine_setting

CAN_PUBLISH = False
MACHINE_ID_FILES: tuple[Path, ...] = ()
_FEATURES = {"sse4_2": 38, "avx": 39, "avx2": 40, "avx512f": 41}  # winnt.h's PF_ numbers
_MEMORY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


def default_home() -> Path | None:
    return Path(os.environ["LOCALAPPDATA"], "veizik")


def require_linux(feature: str) -> None:
    raise UsageError(f"{feature} works only on Linux.")


def machine_id(files: Iterable[Path] = MACHINE_ID_FILES) -> bytes:
    text = machine_setting(r"SOFTWARE\Microsoft\Cryptography", "MachineGuid")
    with suppress(ValueError):
        if len(value := bytes.fromhex(text.replace("-", ""))) == 16 and any(value):
            return value
    return b""


def boot_id() -> str:
    return machine_setting(rf"{_MEMORY}\PrefetchParameters", "BootId")


def host_name() -> str:
    return str(win32api.GetComputerName())


def architecture() -> str:
    return "x86_64"


def platform_name() -> str:
    return f"windows-{architecture()}"


def cpu_name() -> str:
    name = machine_setting(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0", "ProcessorNameString")
    return " ".join(name.split()) or architecture()


def cpu_features() -> frozenset[str]:
    has = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent
    return frozenset(name for name, number in _FEATURES.items() if has(number))


def glibc() -> str:
    return ""
