"""The errors that cross a package's edge. Each class has its own exit code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from veizik_base.hints import sentences


class VeizikError(Exception):
    """The base of all errors. `message` says what happened, and `hint` what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return sentences(self.message, self.hint, separator="\n")


class MachineError(VeizikError):
    """The engine or the machine failed: out of memory, a full disk, a busy port."""


class UsageError(VeizikError):
    """The request itself is wrong: an unknown model, a bad value."""


class InputError(VeizikError):
    """An input is missing or unreadable."""


class IntegrityError(VeizikError):
    """A digest, signature or file list does not match."""


class UnavailableError(VeizikError):
    """No usable engine is installed, a service can't be reached, or it refused the credentials."""


class NotActivatedError(VeizikError):
    """This device holds no usable lease."""


class NotAllowedError(VeizikError):
    """The licence does not allow what was asked."""


@contextmanager
def explaining(
    action: str,
    hint: str = "Check the folder's owner, permissions and free space, then try again.",
    error: type[VeizikError] = MachineError,
) -> Iterator[None]:
    """Turn an OSError in the block into `error`, with the message "Could not ACTION: reason."."""
    try:
        yield
    except OSError as cause:
        raise error(f"Could not {action}: {cause.strerror}.", hint) from cause


def reading(what: object) -> AbstractContextManager[None]:
    """Turn an OSError from reading one of the user's files into an InputError."""
    return explaining(f"read {what}", "Check the path and its permissions.", InputError)
