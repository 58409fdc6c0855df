"""Leads the command to the client without symbolic links, which need a privilege.

A link is a file that holds a path. The command is a copy of the client's launcher, with the path
of that client's Python in it, and is written anew whenever the link changes.
"""

import os
import re
import shutil
import subprocess
import winreg
from contextlib import suppress
from pathlib import Path

import win32api
import win32con

from veizik_base.platform.files import replacing
from veizik_base.platform.layouts import WINDOWS
from veizik_base.platform.windows.files import move, read_link
from veizik_base.platform.windows.processes import APART

# A launcher is a program, a line that names Python, and a zip with the script.
_PYTHON = re.compile(rb'#!(?:<launcher_dir>\\)?"([^"\n]+)\\python\\python\.exe"(?= -I\nPK)')
_MAX_LAUNCHER_BYTES = 1 << 20


def link_atomically(path: Path, target: Path) -> None:
    with replacing(path) as partial:
        partial.write_bytes(os.fsencode(target))


def link_command(command: Path, link: Path) -> None:
    client = link.parent / (read_link(link) or "")
    python = b'#!"%b"' % os.fsencode(client / "python/python.exe")
    launcher = _PYTHON.sub(lambda found: python, (client / WINDOWS.client).read_bytes())
    with replacing(fresh := command.with_name(f".{command.name}.new")) as partial:
        partial.write_bytes(launcher)
    try:
        fresh.replace(command)
    except PermissionError:  # It is running.
        aside = _set_aside(command)
        try:
            move(fresh, command)
        except OSError:
            aside.replace(command)
            raise
    _delete_old(command)


def link_of(command: Path) -> Path | None:
    client = _client_of(command)
    return client.parent.parent / "client" if client else None


def refresh_command(command: Path, link: Path) -> None:
    target = read_link(link)
    if target and link_of(command) == link and _client_of(command) != link.parent / target:
        link_command(command, link)


def remove_command(command: Path) -> None:
    _set_aside(command)
    for old in _delete_old(command):
        delete_after_exit(old)
    if not any(command.parent.glob("[!.]*")):
        _save_path([it for it in _saved_path() if Path(it) != command.parent])


def accounts_prefix(home: Path) -> Path:
    return Path(os.environ["LOCALAPPDATA"], "Programs", "veizik")


def put_on_path(command: Path) -> str:
    """Add the command's folder to the account's PATH, as installers on Windows do."""
    if command.parent not in map(Path, entries := _saved_path()):
        _save_path([str(command.parent), *entries])
    if (found := shutil.which(command.name)) and Path(found) == command:
        return ""
    return f"{command.parent} is now on your PATH. Open a new terminal to use it."


def delete_after_exit(path: Path) -> bool:
    """Leave a shell to delete a running program's file or folder, and return True."""
    system = Path(win32api.GetSystemDirectory())
    # In a variable, the path is only text to the shell. A ping is its one way to pause.
    delete = "rmdir /s /q" if path.is_dir() else "del /f /q"
    attempt = f'ping -n 2 127.0.0.1 & {delete} "%GONE%" & if not exist "%GONE%" exit'
    subprocess.Popen(
        f'cmd /d /v:off /c "for /l %i in (1,1,30) do ({attempt})"',
        executable=system / "cmd.exe",
        cwd=system,
        env={**os.environ, "GONE": str(path)},
        **APART,
    )
    return True


def _client_of(command: Path) -> Path | None:
    with suppress(OSError), command.open("rb") as file:
        if found := _PYTHON.search(file.read(_MAX_LAUNCHER_BYTES)):
            return Path(os.fsdecode(found[1]))
    return None


def _set_aside(command: Path) -> Path:
    """Free the command's name. A running program can be renamed, though not deleted."""
    move(command, aside := command.with_name(f".{command.name}.{os.urandom(4).hex()}.old"))
    return aside


def _delete_old(command: Path) -> list[Path]:
    """Delete the commands that were set aside, and return those that are still running."""
    for old in command.parent.glob(pattern := f".{command.name}.*.old"):
        with suppress(OSError):
            old.unlink()
    return list(command.parent.glob(pattern))


def _saved_path() -> list[str]:
    with (
        suppress(FileNotFoundError),
        winreg.OpenKey(winreg.HKEY_CURRENT_USER, "Environment") as key,
    ):
        return [entry for entry in winreg.QueryValueEx(key, "Path")[0].split(";") if entry]
    return []


def _save_path(entries: list[str]) -> None:
    import win32gui

    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
        winreg.SetValueEx(key, "Path", 0, winreg.REG_EXPAND_SZ, ";".join(entries))
    # Explorer then gives the new PATH to the terminals that it starts.
    change = (win32con.HWND_BROADCAST, win32con.WM_SETTINGCHANGE, 0, "Environment")
    with suppress(win32gui.error):
        win32gui.SendMessageTimeout(*change, win32con.SMTO_ABORTIFHUNG, 1000)
