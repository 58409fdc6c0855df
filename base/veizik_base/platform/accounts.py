"""Tells which account this process runs as, and which files other accounts can reach."""

import sys
from pathlib import Path

if sys.platform == "win32":
    from veizik_base.platform.windows.accounts import *
else:
    from veizik_base.platform.linux.accounts import *

_PRIVATE: set[Path] = set()


def keep_private(*folders: Path) -> None:
    """Close these folders to other accounts: now if they exist, or else in `make_folder`.

    That hides all that they hold under any umask, and costs one `stat` for each.
    """
    _PRIVATE.update(folders)
    for folder in folders:
        close_to_others(folder)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Make a folder and its parents, closing any that `keep_private` has named."""
    for each in sorted(_PRIVATE.intersection((folder, *folder.parents))):
        each.mkdir(0o700, parents=True, exist_ok=True)
        close_to_others(each)
    folder.mkdir(mode, parents=True, exist_ok=True)
