"""The command is a symbolic link, which leads through a second link to the client in use."""

import os
import shlex
import shutil
from pathlib import Path

from veizik_base.platform.accounts import make_folder
from veizik_base.platform.layouts import LINUX
from veizik_base.platform.linux.files import read_link, sync


def link_atomically(path: Path, target: Path) -> None:
    """Make `path` a symbolic link to `target`, replacing in one step whatever is there."""
    make_folder(path.parent)
    partial = path.parent / f".{path.name[:50]}.{os.urandom(4).hex()}.partial"
    try:
        partial.symlink_to(target)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def link_command(command: Path, link: Path) -> None:
    """Make `command` run the client that `link` leads to."""
    link_atomically(command, link / LINUX.client)


def link_of(command: Path) -> Path | None:
    """Return the link that `link_command` was given, or None for any other file."""
    target = read_link(command)
    return target.parents[1] if target and target.match(f"*/{LINUX.client}") else None


def refresh_command(command: Path, link: Path) -> None:
    """Make `command` follow a change of `link`, which a symbolic link does by itself."""


def remove_command(command: Path) -> None:
    command.unlink(missing_ok=True)


def accounts_prefix(home: Path) -> Path:
    """Return the folder in whose `bin` an account's own programs go."""
    return home / ".local"


def put_on_path(command: Path) -> str:
    """Return what the user must do for a shell to find `command`, or "" if one does."""
    found, folder = shutil.which(command.name), command.parent
    if found and Path(found).resolve() == command.resolve():
        return ""
    cause = f"{found} comes first on your PATH" if found else f"{folder} is not on your PATH"
    line = f'export PATH={shlex.quote(str(folder))}:"$PATH"'
    return f"{cause}. Run this line, and add it to ~/.profile: {line}"


def delete_after_exit(path: Path) -> bool:
    """Return False, since Linux lets a program delete its own files at once."""
    return False
