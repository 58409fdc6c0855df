"""Reads a checkpoint's small files, and recognises what a broken download leaves behind."""

from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta

from veizik_base.errors import InputError, reading
from veizik_base.files import read_text
from veizik_base.schema import JsonReader

FETCH_AGAIN = "Download that file again."
# Qwen's tokenizer.json, the largest of them, is about 20 MB.
TEXT_LIMIT = 128 << 20
Number = Annotated[float, Meta(ge=0, lt=1e38)]  # that a 32-bit float can hold

_T = TypeVar("_T")


def check_present(path: Path) -> None:
    """Raise InputError if a file is missing, empty, a Git LFS pointer or a web page."""
    if not path.is_file():
        fault = "a link to a file that has gone" if path.is_symlink() else "missing"
        raise InputError(f"{path} is {fault}.", "Download the whole checkpoint again.")
    with reading(path), path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f"{path} is cut short: it is empty.", FETCH_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in that repository.",
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, not the file itself.", FETCH_AGAIN)


def read_file(path: Path) -> str:
    check_present(path)
    return read_text(path, "checkpoint file", TEXT_LIMIT)


def reader_of(path: Path) -> JsonReader:
    return JsonReader(str(path), InputError, "Correct that file, or download it again.")


def read_json(path: Path, kind: type[_T]) -> _T:
    return reader_of(path).parse(read_file(path), kind)
