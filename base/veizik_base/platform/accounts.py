"""Tells which account this process runs as, and which files other accounts can reach."""

import os
import stat
from pathlib import Path


def account_id() -> int:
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


def closed_to_others(path: Path) -> Path | None:
    """Return the file or folder whose permissions keep other accounts from reading `path`."""
    real = path.resolve()
    needs = [(folder, stat.S_IXOTH) for each in (path, real) for folder in each.parents[::-1]]
    needs.append((real, stat.S_IROTH))
    return next((each for each, bit in needs if not each.stat().st_mode & bit), None)


def share_new_files() -> None:
    """Let every account read the files that this process makes from now on."""
    os.umask(0o022)


def share(path: Path) -> None:
    """Let every account read a file or enter a folder, and only its owner change it."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode != (wanted := 0o755 if mode & stat.S_IXUSR else 0o644):
        path.chmod(wanted)
