"""Keeps processes from changing the same folder at once. A killed process frees its locks."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veizik_base.errors import explaining
from veizik_base.platform.accounts import make_folder
from veizik_base.report import SILENT, Reporter

if sys.platform == "win32":
    from veizik_base.platform.windows.locks import *
else:
    from veizik_base.platform.linux.locks import *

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
