"""What a Python program calls: `veizik.load` and `veizik.Device`. Nothing in it prints."""

from veizik.api.device import Device, Update
from veizik.api.loading import load
from veizik.api.server import Server
from veizik.device.status import Status
from veizik.library.summary import ModelInfo

__all__ = ["Device", "ModelInfo", "Server", "Status", "Update", "load"]
