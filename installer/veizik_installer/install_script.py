"""Writes `install.sh` and `install.ps1`, which pin the root and the newest stable clients."""

import json
import re
from collections.abc import Container, Mapping
from importlib.resources import files
from pathlib import Path

from veizik_base.files import write_atomically
from veizik_base.platform.layouts import LAYOUTS, LINUX, WINDOWS, layout_of
from veizik_base.report import Reporter
from veizik_installer.index import Index, IndexEntry
from veizik_installer.machine import version_key
from veizik_installer.store import STABLE

_SLACK_KIB = 32 << 10  # Each of some thousands of files takes up whole blocks.


def newest_clients(index: Index) -> dict[str, IndexEntry]:
    """Return the newest client on offer for each platform."""
    ordered = sorted(index.offered_clients, key=lambda it: version_key(it.pack.version))
    return {entry.pack.platform: entry for entry in ordered}


def install_scripts(index: Index, root_sha256: str, source: str) -> dict[str, bytes]:
    """Return the script for each system that has a stable client, by its name.

    `source` is where a copy that lies outside a release's folder fetches from. It may be empty.
    """
    values = {
        "product": index.product.name or "veizik",
        "source": source,
        "root_sha256": root_sha256,
    }
    scripts: dict[str, bytes] = {}
    rows = "\n"
    for platform, it in sorted(newest_clients(index.in_channel(STABLE)).items()):
        if layout_of(platform) is WINDOWS:
            # As ASCII, it means the same in any code page, and PowerShell finds no quote in it.
            pinned = json.dumps(
                values | {"tag": it.tag, "file": it.pack.file_name, "sha256": it.sha256}
            )
            scripts |= _filled(WINDOWS.install_script, {"pinned": pinned.replace("'", r"\u0027")})
        else:
            kib = (it.size + it.unpacked_size) // 1024 + _SLACK_KIB
            rows += f"{platform} {it.tag} {it.pack.file_name} {it.sha256} {kib}\n"
    if rows.strip():
        quoted = {name: _quoted(text) for name, text in (values | {"clients": rows}).items()}
        scripts |= _filled(LINUX.install_script, quoted)
    return scripts


def write_scripts(folder: Path, scripts: Mapping[str, bytes], reporter: Reporter) -> None:
    """Write the scripts, setting aside any of the same name that a person wrote."""
    for name, script in scripts.items():
        if (path := folder / name).is_file() and not _is_ours(path):
            reporter.warn(f"veizik did not write {path}, so it is now {name}.old.")
            path.replace(f"{path}.old")
        write_atomically(path, script)


def remove_other_scripts(folder: Path, kept: Container[str]) -> None:
    for path in (folder / it.install_script for it in LAYOUTS):
        if path.name not in kept and path.is_file() and _is_ours(path):
            path.unlink()


def _filled(name: str, values: Mapping[str, str]) -> dict[str, bytes]:
    template = files("veizik_installer").joinpath(name).read_text("utf-8")
    return {name: re.sub(r"@(\w+)@", lambda found: values[found[1]], template).encode()}


def _is_ours(script: Path) -> bool:
    return b"Installs a signed veizik client" in script.read_bytes()


def _quoted(text: str) -> str:
    """Quote even a plain word, which shellcheck could otherwise take for a command."""
    return "'" + text.replace("'", "'\\''") + "'"
