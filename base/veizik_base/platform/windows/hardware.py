"""Finds the cores and memory that this process may use."""

import ctypes
import struct

import psutil

# Of SYSTEM_CPU_SET_INFORMATION: the group, the processor, its core and its efficiency class.
_CPU_SET = struct.Struct("=12xHBB2xB13x")
_MAX_PROCESSORS = 2048


def default_threads() -> int:
    """Count the performance cores that this process may use."""
    buffer, size = ctypes.create_string_buffer(_CPU_SET.size * _MAX_PROCESSORS), ctypes.c_ulong()
    describe = ctypes.WinDLL("kernel32").GetSystemCpuSetInformation
    describe(buffer, len(buffer), ctypes.byref(size), None, 0)
    allowed = psutil.Process().cpu_affinity()
    sets = _CPU_SET.iter_unpack(buffer.raw[: size.value])
    speeds = {(group, core): speed for group, cpu, core, speed in sets if cpu in allowed}
    return list(speeds.values()).count(max(speeds.values(), default=0)) or 1


def usable_processors() -> int:
    return len(psutil.Process().cpu_affinity())


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def gpu_set_aside() -> tuple[int, int]:
    return 0, 0


def has_nvidia_card() -> bool:
    return False  # Windows installs a card's driver itself, so none is left idle.
