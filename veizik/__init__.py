"""Signed, licensed local language models. The names in `__all__` are the whole public interface."""

from typing import TYPE_CHECKING

from veizik_base.errors import (
    InputError,
    IntegrityError,
    MachineError,
    NotActivatedError,
    NotAllowedError,
    UnavailableError,
    UsageError,
    VeizikError,
)

__version__ = "0.2.0"

__all__ = [
    "Device",
    "InputError",
    "IntegrityError",
    "MachineError",
    "ModelInfo",
    "NotActivatedError",
    "NotAllowedError",
    "Server",
    "Status",
    "UnavailableError",
    "Update",
    "UsageError",
    "VeizikError",
    "__version__",
    "load",
]

if TYPE_CHECKING:
    from veizik.api import Device, ModelInfo, Server, Status, Update, load
else:
    # Every command imports this package, and few of them need the guard.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'veizik' has no attribute {name!r}")
        import veizik.api

        return getattr(veizik.api, name)

    def __dir__() -> list[str]:
        return __all__
