"""Knows accounts by their numbers, and keeps them apart by the modes of files."""

import os
import stat
from contextlib import suppress
from pathlib import Path

Account = int
ADMINISTRATORS_ROOT = Path("/")  # Its etc and var are closed to other accounts.


def account_id() -> Account:
    return os.geteuid()


def account_name() -> str:
    """Return the account's name, or "" if it has none, as in many containers."""
    import pwd

    try:
        return pwd.getpwuid(account_id()).pw_name
    except KeyError:
        return ""


def group_ids() -> list[int]:
    return os.getgroups()


def is_administrator() -> bool:
    return account_id() == 0


def is_private(status: os.stat_result) -> bool:
    """Return whether a file or folder is this account's, and closed to the others."""
    return status.st_uid == account_id() and not status.st_mode & 0o077


def is_anothers(path: Path) -> bool:
    """Return whether `path` exists and belongs to another account."""
    with suppress(OSError):
        return path.stat().st_uid != account_id()
    return False


def close_to_others(path: Path, *, spare_chosen_group: bool = False) -> bool:
    """Take other accounts' permissions from a path that this account owns. Return whether it did.

    A chosen group is any but this process's, since someone gave the path to that group.
    """
    with suppress(OSError):  # It is absent, or its disk is read-only or has no permissions.
        status = path.stat()
        bits = 0o007 if spare_chosen_group and status.st_gid != os.getegid() else 0o077
        if status.st_uid == account_id() and status.st_mode & bits:
            path.chmod(stat.S_IMODE(status.st_mode) & ~bits)
            return True
    return False


def closed_to_others(path: Path) -> Path | None:
    """Return the file or folder whose permissions keep other accounts from reading `path`."""
    real = path.resolve()
    needs = [(folder, stat.S_IXOTH) for each in (path, real) for folder in each.parents[::-1]]
    needs.append((real, stat.S_IROTH))
    return next((each for each, bit in needs if not each.stat().st_mode & bit), None)


def others_may_write(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IWOTH)


def share_new_files() -> None:
    """Let every account read the files that this process makes from now on."""
    os.umask(0o022)


def share(path: Path) -> None:
    """Let every account read a file or enter a folder, and only its owner change it."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode != (wanted := 0o755 if mode & stat.S_IXUSR else 0o644):
        path.chmod(wanted)
