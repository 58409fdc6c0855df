"""Keeps processes from changing the same folder at once. A killed process frees its locks."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veizik_base.errors import explaining
from veizik_base.platform.accounts import make_folder
from veizik_base.report import SILENT, Reporter

_LOG = logging.getLogger(__name__)
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS = 30  # Every version of veizik must agree on this.


@contextmanager
def locked(
    folder: Path, reporter: Reporter = SILENT, *, name: str = ".lock", mode: int = 0o700
) -> Iterator[None]:
    """Wait for the lock file `name` in `folder`, which is made with `mode` if it is missing."""
    import filelock

    def acquire(lock: filelock.BaseFileLock) -> filelock.BaseFileLock:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            reporter.note(f"Waiting for another veizik command to finish with {folder}")
            lock.acquire()
        return lock

    with explaining(f"change {folder}"):
        make_folder(folder, mode)
        try:
            lock = acquire(filelock.FileLock(folder / name, fallback_to_soft=False))
        except OSError as cause:
            if cause.errno not in _NO_FLOCK:
                raise
            # filelock's own fall-back would wait for ever for a holder that was killed on another
            # host, or in an earlier container. A lease ends once its holder stops renewing it.
            _LOG.debug("%s has no flock (%s), so a lease file is used.", folder, cause.strerror)
            lease = filelock.SoftFileLease(folder / f"{name}.lease", lease_duration=_LEASE_SECONDS)
            lock = acquire(lease)
    try:
        yield
    finally:
        lock.release()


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
