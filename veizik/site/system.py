"""Lets root change the system install, and sends every other account to its administrator."""

import os
from pathlib import Path

from veizik.site import Site
from veizik.site.folders import SYSTEM_FOLDER, SYSTEM_MARKER
from veizik_base.errors import UsageError, explaining
from veizik_base.platform.accounts import is_administrator, share, share_new_files
from veizik_base.platform.machine import require_linux
from veizik_base.records import RecordFormat
from veizik_base.schema import Schema

_MARKER = RecordFormat(Schema)
_HUB_CACHE = SYSTEM_FOLDER / "hub"


def administer(command: str) -> Site:
    """Make this process write what every account can read, and return the system's folders.

    Raises UsageError unless it runs as root. The hint names `command`, as in "pull qwen35_4b".
    """
    require_linux("A system install")
    if not is_administrator():
        raise left_to_administrator(command)
    share_new_files()
    os.environ["HF_HUB_CACHE"] = str(_HUB_CACHE)
    return Site.of_system()


def left_to_administrator(command: str) -> UsageError:
    return UsageError(
        f"That would change the system install in {SYSTEM_FOLDER}, which every account shares.",
        f"An administrator does it with `sudo veizik {command} --system`.",
    )


def open_to_accounts() -> None:
    """Have every account that has no engine of its own use the system's."""
    share_files()
    _MARKER.write(SYSTEM_MARKER, Schema())


def share_files() -> None:
    """Let every account read the client, engine, weights and lease, but not change them."""
    site = Site.of_system()
    trees = (site.data, site.state / "weights", site.cache / "weights", _HUB_CACHE)
    below = [path for tree in trees for path in tree.rglob("*")]
    # Beside the lease, the key is in a .pem file and the locks are in folders named private.
    for tree in (site.state / "machines", site.state / "news"):
        below += filter(_is_public, (tree, *tree.rglob("*")))
    with explaining(f"set the permissions of {SYSTEM_FOLDER}"):
        for path in (SYSTEM_FOLDER, site.state, site.cache, *trees, *below):
            if path.exists() and not path.is_symlink():
                share(path)


def _is_public(path: Path) -> bool:
    return path.name != "private" if path.is_dir() else path.suffix == ".json"


def close_to_accounts() -> None:
    SYSTEM_MARKER.unlink(missing_ok=True)
