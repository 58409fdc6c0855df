"""Lets root change the system install, and sends every other account to its administrator."""

import os
import re
import stat
from pathlib import Path

from veizik.site.home import SYSTEM_FOLDER, SYSTEM_MARKER, Home
from veizik_base.errors import UsageError, explaining
from veizik_base.files import write_record

_FORMAT = 1
_HUB_CACHE = SYSTEM_FOLDER / "hub"
_CHANGING_COMMAND = re.compile(
    r"`(veizik (?:install|update|rollback|repair|pull|remove|device-id --regenerate)\b"
    r"(?![^`]*--system)[^`]*)`"
)


def administer(command: str) -> Home:
    """Make this process write what every account can read, and return the system's folders.

    Raises UsageError unless it runs as root. The hint names `command`, as in "pull qwen35_4b".
    """
    if os.geteuid() != 0:
        raise left_to_administrator(command)
    os.umask(0o022)
    os.environ["HF_HUB_CACHE"] = str(_HUB_CACHE)
    return Home.of_system()


def left_to_administrator(command: str) -> UsageError:
    return UsageError(
        f"That would change the system install in {SYSTEM_FOLDER}, which every account shares.",
        f"An administrator does it with `sudo veizik {command} --system`.",
    )


def naming_administrator(advice: str) -> str:
    """Rewrite advice so that the commands in it act on the system install."""
    return _CHANGING_COMMAND.sub(r"`sudo \1 --system`", advice)


def open_to_accounts() -> None:
    """Let every account read the engine, weights and lease but not change them, and use them."""
    home = Home.of_system()
    trees = (home.data, home.state / "weights", home.cache / "weights", _HUB_CACHE)
    below = [path for tree in trees for path in tree.rglob("*")]
    # Beside the lease, the key is in a .pem file and the locks are in folders named private.
    for tree in (home.state / "machines", home.state / "news"):
        below += filter(_is_public, (tree, *tree.rglob("*")))
    with explaining(f"set the permissions of {SYSTEM_FOLDER}"):
        for path in (SYSTEM_FOLDER, home.state, home.cache, *trees, *below):
            if path.exists() and not path.is_symlink():
                mode = stat.S_IMODE(path.stat().st_mode)
                if mode != (wanted := 0o755 if mode & stat.S_IXUSR else 0o644):
                    path.chmod(wanted)
    write_record(SYSTEM_MARKER, _FORMAT, {})


def _is_public(path: Path) -> bool:
    return path.name != "private" if path.is_dir() else path.suffix == ".json"


def close_to_accounts() -> None:
    SYSTEM_MARKER.unlink(missing_ok=True)


def closed_to_others(path: Path) -> Path | None:
    """Return the file or folder whose permissions keep other accounts from reading `path`."""
    real = path.resolve()
    needs = [(folder, stat.S_IXOTH) for each in (path, real) for folder in each.parents[::-1]]
    needs.append((real, stat.S_IROTH))
    return next((each for each, bit in needs if not each.stat().st_mode & bit), None)
