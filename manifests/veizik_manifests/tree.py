"""Lists a folder's files with their digests, and compares a folder with such a list."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from veizik_base.errors import InputError
from veizik_base.schema import Digest, Natural, Schema, matching
from veizik_manifests.digests import blake3_file, digest_file

_SEGMENT = r"[A-Za-z0-9_+][A-Za-z0-9._+-]*"
_MAX_PATH = 200
_PLAIN_PATH = rf"(?!.{{{_MAX_PATH + 1}}}){_SEGMENT}(/{_SEGMENT})*"


def is_plain_path(path: str) -> bool:
    """Return whether `path` is relative, stays inside its folder and has only one spelling."""
    return re.fullmatch(_PLAIN_PATH, path) is not None


class TreeFile(Schema, frozen=True):
    path: Annotated[str, matching(_PLAIN_PATH, "a plain relative path")]
    size: Natural
    sha256: Digest
    blake3: Digest
    executable: bool


class Difference(Struct, frozen=True, order=True):
    path: str
    problem: str

    def __str__(self) -> str:
        return f"{self.problem}: {self.path}"


def folders_of(files: Sequence[TreeFile]) -> set[str]:
    """Return every folder that holds one of the files, at any depth."""
    return {file.path[:at] for file in files for at, c in enumerate(file.path) if c == "/"}


def describe_tree(root: Path) -> tuple[TreeFile, ...]:
    files = []
    for path, status in sorted(_walk(root, "", None)):
        if not stat.S_ISREG(status.st_mode) or not is_plain_path(path):
            raise InputError(
                f"{root / path} can't go in a pack.",
                "A pack holds regular files named with letters, digits and ._+- only.",
            )
        found = digest_file(root / path)
        executable = bool(status.st_mode & stat.S_IXUSR)
        files.append(TreeFile(path, found.size, found.sha256, found.blake3, executable=executable))
    return tuple(files)


def compare_tree(
    root: Path, files: Sequence[TreeFile], *, ignore: Collection[str] = (), sha256: bool = False
) -> list[Difference]:
    """Read every file under `root`, and return each that is changed, missing or added."""
    found = dict(_walk(root, "", folders_of(files)))
    differences = []
    for file in files:
        problem = _problem(root / file.path, file, found.pop(file.path, None), sha256)
        if problem:
            differences.append(Difference(file.path, problem))
    differences += [Difference(path, "added") for path in found if path not in ignore]
    return sorted(differences)


def _problem(path: Path, file: TreeFile, status: os.stat_result | None, sha256: bool) -> str | None:
    if status is None:
        return "missing"
    if stat.S_ISLNK(status.st_mode):
        return "replaced by a link"
    if not stat.S_ISREG(status.st_mode):
        return "no longer a regular file"
    if status.st_size != file.size:
        return "changed"
    try:
        same = (
            digest_file(path).sha256 == file.sha256 if sha256 else blake3_file(path) == file.blake3
        )
    except OSError:
        return "unreadable"
    if not same:
        return "changed"
    if file.executable and not status.st_mode & stat.S_IXUSR:
        return "no longer executable"
    return None


def _walk(
    root: Path, prefix: str, folders: Collection[str] | None
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each entry under `root`, descending into `folders`, or into every folder if it is None.

    A folder that is not descended into is yielded like a file.
    """
    try:
        entries = list(os.scandir(root / prefix))
    except OSError:
        if folders is None:
            raise
        return  # Its files then count as missing.
    for entry in entries:
        path = prefix + entry.name
        if entry.is_dir(follow_symlinks=False) and (folders is None or path in folders):
            yield from _walk(root, f"{path}/", folders)
        else:
            yield path, entry.stat(follow_symlinks=False)
