"""Writes files so that a kill leaves either the old or the new one, and reads them back."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from veizik_base.errors import InputError, explaining, reading
from veizik_base.platform.files import replacing


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    with explaining(f"write {path}"), replacing(path, mode) as partial:
        partial.write_bytes(data)


@contextmanager
def producing(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """Yield an empty file, whose contents go to a path that a user named once the block ends.

    A link is followed, and a device or a pipe is written to. Neither is ever replaced. The path is
    opened before the block runs. Raises MachineError for any OSError.
    """
    with explaining(f"write {path}"):
        if not is_stream(path):
            with replacing(link_target(path), mode) as partial:
                yield partial
            return
        import shutil
        import tempfile

        # Opening stdout anew would lose its place in a file, and fails if it is a socket.
        with (
            os.fdopen(os.dup(1), "wb") if is_stdout(path) else path.open("ab") as stream,
            tempfile.TemporaryDirectory() as scratch,
        ):
            partial = Path(scratch, "output")
            partial.touch(mode)
            yield partial
            with partial.open("rb") as filled:
                shutil.copyfileobj(filled, stream)


def write_output(path: Path, data: bytes) -> None:
    """Write to a path that a user named, as `producing` does."""
    with producing(path) as partial:
        partial.write_bytes(data)


def link_target(path: Path) -> Path:
    """Return the file that `path` links to, which need not exist, or else `path` itself."""
    with suppress(FileNotFoundError):
        path.stat()  # This raises OSError for a loop of links.
    return path.resolve() if path.is_symlink() else path


def is_stream(path: Path) -> bool:
    """Return whether `path` exists but can't be replaced, as with a device, a pipe or stdout."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(status.st_mode) or status.st_nlink == 0 or is_stdout(path)


def is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


def read_text(path: Path, what: str, limit: int) -> str:
    """Read a file that a person saved. `what` names it in errors, as in "prompt file"."""
    with reading(f"the {what} {path}"), path.open("rb") as file:
        data = file.read(limit + 1)
    return decode_text(data, f"{what} {path}", limit)


def decode_text(data: bytes, what: str, limit: int) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and make every line end in LF."""
    if len(data) > limit:
        raise InputError(f"The {what} is over the limit of {limit:,} bytes.", "Use a smaller one.")
    save_again = "Save it as UTF-8 text and try again."
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise InputError(
            f"The {what} is not UTF-8 or UTF-16 text (at byte {cause.start}, on line {line}).",
            save_again,
        ) from cause
    if "\0" in text:
        raise InputError(f"The {what} holds NUL bytes, so it is not plain text.", save_again)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def user_path(typed: str | Path) -> Path:
    """Return an absolute path without `..`, fit to be stored. `~draft` may be a plain name."""
    parts = Path(os.path.expanduser(typed)).absolute().parts  # noqa: PTH111 (takes any ~name)
    if ".." not in parts:
        return Path(*parts)
    # Only the disk knows where `..` leads. Links after it stay, as in the Hugging Face cache.
    rest = len(parts) - parts[::-1].index("..")
    return Path(os.path.realpath(Path(*parts[:rest])), *parts[rest:])
