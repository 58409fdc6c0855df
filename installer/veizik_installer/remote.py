"""What a download needs of any source of bytes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from veizik_base.errors import IntegrityError
from veizik_base.hints import ask_vendor

TELL_PUBLISHER = ask_vendor(
    "Nothing was installed. Try again or use another mirror; if it persists, tell the publisher."
)


@dataclass(frozen=True)
class Body:
    start: int  # the offset that was asked for, or an earlier one if that was not honoured
    total: int | None  # the whole file's length, if the source says
    chunks: Iterator[bytes]
    end: int | None = None  # where the chunks stop, if they don't run on to the file's end
    local: bool = False  # whether they come from a disk, whose rate is never capped


class Remote(Protocol):
    @property
    def address(self) -> str:
        """Where the file is. It holds no secret, so messages may show it."""

    def open(self, offset: int, end: int | None = None) -> AbstractContextManager[Body]:
        """Ask for the bytes from `offset` up to `end`. Threads may call this at once."""


def require_size(remote: Remote, body: Body, size: int) -> None:
    if body.total not in (None, size):
        raise IntegrityError(
            f"{remote.address} has {body.total:,} bytes, not the {size:,} that were signed for it.",
            TELL_PUBLISHER,
        )


def too_long(remote: Remote, limit: int) -> IntegrityError:
    return IntegrityError(
        f"{remote.address} is longer than the {limit:,} bytes that it may have.", TELL_PUBLISHER
    )
