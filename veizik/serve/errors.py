"""Failures of one request, in OpenAI's form."""

from typing import TypeVar

from veizik.engine.protocol import EngineError, Json
from veizik.site import Site
from veizik.site.advice import word
from veizik_base import errors
from veizik_base.hints import Hint, sentences

_TYPES = {401: "authentication_error", 403: "permission_error"}
_LONGEST_QUOTE = 80
_T = TypeVar("_T")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers = headers or {}

    def rename(self, param: str) -> None:
        """Give the faulty field another name, in the message too."""
        if self.message.startswith(f"{self.param}: "):
            self.message = param + self.message[len(self.param or "") :]
        self.param = param

    def to_json(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class NoSuchModelError(errors.InputError):
    """The server offers no model of that name."""


class NoRoomError(errors.MachineError):
    """A model would not fit in memory even if every other were unloaded."""


def from_veizik_error(error: errors.VeizikError) -> ApiError:
    """Return the reply to a request whose model can't be found, licensed or loaded."""
    message = word(Site.locate(), sentences(error.message, error.hint))
    if isinstance(error, errors.NotAllowedError):
        return ApiError(403, "licence_refused", message)
    if isinstance(error, errors.NotActivatedError):
        return ApiError(403, "not_activated", message)
    if isinstance(error, NoSuchModelError):
        return ApiError(404, "model_not_found", message, "model")
    if isinstance(error, errors.UsageError):
        return ApiError(400, "invalid_value", message, "model")
    if isinstance(error, errors.MachineError) and not isinstance(error, NoRoomError):
        # The later lines are the engine's log.
        return try_later("engine_unavailable", error.message.partition("\n")[0])
    if isinstance(error, errors.InputError | errors.IntegrityError):
        # The error's own message has paths, which are not for a client.
        message = (
            "A file of the model or the engine is missing or has changed. "
            "The server's log names it, and says how to repair it."
        )
    elif isinstance(error, errors.UnavailableError):
        message = error.message  # Its hint is for whoever runs the server, and may hold a path.
    code = "insufficient_memory" if isinstance(error, NoRoomError) else "model_unavailable"
    # The OpenAI and Anthropic clients would otherwise repeat a request that got a 503.
    return ApiError(503, code, message, "model", {"x-should-retry": "false"})


def from_engine_error(error: EngineError) -> ApiError:
    if error.fault == "too_long":
        return invalid(None, f"{error.reason} with --context.", "context_length_exceeded")
    if error.fault == "rejected":
        return invalid(None, f"The model can't take this request: {error.reason}")
    if error.fault == "unavailable":
        return try_later("engine_unavailable", f"The engine is not ready ({error.reason}).")
    return ApiError(500, "engine_error", f"The engine failed: {error.reason}")


def for_log(event: str, cause: errors.VeizikError) -> Hint:
    """Join an event and its cause, and keep the marks of the cause's hint."""
    return sentences(f"{event} {cause.message}", cause.hint, separator="\n")


def required(value: _T | None, param: str) -> _T:
    if value is None:
        raise invalid(param, "field required.", "missing_required_parameter")
    return value


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param}: {message}" if param else message, param)


def try_later(code: str, message: str) -> ApiError:
    return ApiError(503, code, f"{message} Try again shortly.", headers={"Retry-After": "1"})


def engine_stopped() -> ApiError:
    return try_later("engine_unavailable", "The engine has stopped.")


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")
