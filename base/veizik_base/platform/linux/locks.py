"""Marks a folder as in use, with flock."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LOG = logging.getLogger(__name__)


def mark_in_use(folder: Path, *, shared: bool = False, wait: bool = True) -> int:
    """Mark an existing folder as in use until the returned descriptor is closed.

    A shared mark waits for an exclusive one to end, or without `wait` raises BlockingIOError. An
    exclusive mark raises that if the folder has any mark. Unlike filelock, this needs no file in
    the folder, which an installed pack may not have, and adds no import to a start.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind if shared and wait else kind | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError as cause:
        _LOG.debug("%s can't be marked as in use: %s.", folder, cause.strerror)
    return descriptor


@contextmanager
def claiming_abandoned(folder: Path) -> Iterator[None]:
    """Mark a folder that a killed process of this account left. Raise OSError for any other.

    Where flock is unsupported this raises too, since the folder's process may be alive.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "It is another account's", str(folder))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
