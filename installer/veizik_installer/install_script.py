"""Writes `install.sh`, which pins the root and each platform's newest stable client."""

import re
from importlib.resources import files
from pathlib import Path

from veizik_base.files import write_atomically
from veizik_base.report import Reporter
from veizik_installer.index import Index, IndexEntry
from veizik_installer.machine import version_key
from veizik_installer.store import STABLE

SCRIPT_NAME = "install.sh"
_SLACK_KIB = 32 << 10  # Each of some thousands of files takes up whole blocks.


def newest_clients(index: Index) -> dict[str, IndexEntry]:
    """Return the newest client on offer for each platform."""
    ordered = sorted(index.offered_clients, key=lambda it: version_key(it.pack.version))
    return {entry.pack.platform: entry for entry in ordered}


def install_script(index: Index, root_sha256: str, source: str) -> bytes | None:
    """Return the script, or None if no client is stable.

    `source` is where a copy that lies outside a release's folder fetches from. It may be empty.
    """
    rows = [
        f"{platform} {it.tag} {it.pack.file_name} {it.sha256} "
        f"{(it.size + it.unpacked_size) // 1024 + _SLACK_KIB}\n"
        for platform, it in sorted(newest_clients(index.in_channel(STABLE)).items())
    ]
    if not rows:
        return None
    values = {
        "product": index.product.name or "veizik",
        "source": source,
        "root_sha256": root_sha256,
        "clients": "\n" + "".join(rows),
    }
    template = files("veizik_installer").joinpath(SCRIPT_NAME).read_text("utf-8")
    return re.sub(r"@(\w+)@", lambda found: _quoted(values[found[1]]), template).encode()


def write_script(folder: Path, script: bytes, reporter: Reporter) -> None:
    """Write the script, setting aside any script of that name that a person wrote."""
    path = folder / SCRIPT_NAME
    if path.is_file() and not _is_ours(path):
        reporter.warn(f"veizik did not write {path}, so it is now {SCRIPT_NAME}.old.")
        path.replace(f"{path}.old")
    write_atomically(path, script)


def remove_script(folder: Path) -> None:
    if (path := folder / SCRIPT_NAME).is_file() and _is_ours(path):
        path.unlink()


def _is_ours(script: Path) -> bool:
    return b"install-client --archive" in script.read_bytes()


def _quoted(text: str) -> str:
    """Quote even a plain word, which shellcheck could otherwise take for a command."""
    return "'" + text.replace("'", "'\\''") + "'"
