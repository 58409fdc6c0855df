"""The calls to Windows. Each function does what its namesake in `linux` describes."""

import ctypes

# It tells Windows where pywin32's DLLs are. A Python that ignores .pth files has not run it.
import pywin32_bootstrap  # noqa: F401

# Paths stop at 260 characters unless an administrator has lifted that limit. This bit of the
# process's environment block lifts it for this process, as in every program that is written in Go.
_FLAGS_OFFSET, _LONG_PATHS = 3, 0x80
_environment_block = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
_environment_block.restype = ctypes.c_void_p
ctypes.c_uint8.from_address(_environment_block() + _FLAGS_OFFSET).value |= _LONG_PATHS
