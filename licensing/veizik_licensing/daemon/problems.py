"""The daemon's refusals. Each has an HTTP status and a code beside its message."""

from __future__ import annotations

from veizik_manifests.errors import NotAllowedError, UsageError, VeizikError


class Problem(VeizikError):
    def __init__(self, status: int, code: str, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.status, self.code = status, code
        self.headers: dict[str, str] = {}
        self.extra: dict[str, object] = {}

    def as_json(self) -> dict[str, object]:
        """The form of an OAuth error, which every route uses."""
        hint = {"hint": self.hint} if self.hint else {}
        return {"error": self.code, "error_description": self.message, **hint, **self.extra}


class Denied(Problem, NotAllowedError):
    """`code` is one of protocol.DENIALS."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(403, code, message, hint)


class NotFound(Problem, UsageError):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(404, "not_found", message, hint)


def wrong_credentials() -> Problem:
    """One answer for an unknown key and a wrong password."""
    return Problem(
        401,
        "wrong_credentials",
        "The licence key or the password is wrong.",
        "Check both. The vendor can reset the password.",
    )


def unknown_device() -> Problem:
    return Problem(
        401,
        "unknown_device",
        "The licence service does not know this device's key.",
        "Run `veizik activate`.",
    )
