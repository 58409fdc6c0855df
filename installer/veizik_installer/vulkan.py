"""Asks the system's Vulkan loader which GPUs it has, for choices made before a pack is there."""

import ctypes
import logging
import struct
from typing import NamedTuple

from veizik_base.platform.layouts import HERE

_LOG = logging.getLogger(__name__)
_OLDEST_VERSION = 1 << 22 | 2 << 12  # Vulkan 1.2
_INTEGRATED, _SOFTWARE = 1, 4  # values of VkPhysicalDeviceType
_MAX_DEVICES = 64
# VkPhysicalDeviceProperties begins with these: API version, three ids, type and name.
_PROPERTIES = struct.Struct("I3II256s")
_PROPERTIES_BYTES = 1024
# VkInstanceCreateInfo with every field empty but its type.
_CREATE_INFO = struct.pack("I60x", 1)


class Device(NamedTuple):
    name: str
    integrated: bool = False


def gpus() -> list[Device]:
    """Return the GPUs with a driver for Vulkan 1.2. A software device is not one."""
    try:
        loader = ctypes.CDLL(HERE.vulkan_loader)
    except OSError as error:
        _LOG.debug("There is no Vulkan loader: %s.", error)
        return []
    instance = ctypes.c_void_p()
    if status := loader.vkCreateInstance(_CREATE_INFO, None, ctypes.byref(instance)):
        _LOG.debug("No Vulkan driver answers (status %d).", status)
        return []
    count, devices = ctypes.c_uint32(_MAX_DEVICES), (ctypes.c_void_p * _MAX_DEVICES)()
    found = []
    if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
        for device in devices[: count.value]:
            properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
            loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
            version, *_, kind, name = _PROPERTIES.unpack_from(properties)
            if kind != _SOFTWARE and version >= _OLDEST_VERSION:
                text = name.partition(b"\0")[0].decode(errors="replace")
                found.append(Device(text, kind == _INTEGRATED))
    loader.vkDestroyInstance(instance, None)
    return found
