"""The daemon's errors each carry an HTTP status and a code as well as a message."""

from veizik_base.errors import NotAllowedError, UsageError, VeizikError
from veizik_base.hints import ask_vendor


class Problem(VeizikError):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        hint: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message, hint)
        self.status, self.code, self.headers = status, code, dict(headers or {})
        self.extra: dict[str, object] = {}

    def as_json(self) -> dict[str, object]:
        """Return the error in the form that OAuth defines, which every route uses."""
        hint = {"hint": self.hint} if self.hint else {}
        return {"error": self.code, "error_description": self.message, **hint, **self.extra}


class Denied(Problem, NotAllowedError):
    """The licence does not allow the request."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(403, code, message, hint)


class NotFound(Problem, UsageError):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(404, "not_found", message, hint)


class Conflict(Problem, UsageError):
    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(409, code, message, hint)


def wrong_credentials() -> Problem:
    """Return the error that an unknown key and a wrong password share."""
    hint = ask_vendor("Check both. The vendor can reset the password.")
    return Problem(401, "wrong_credentials", "The licence key or the password is wrong.", hint)
