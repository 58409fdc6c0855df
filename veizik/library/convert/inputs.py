"""Reads a checkpoint's small files, and recognises what a broken download leaves behind."""

from pathlib import Path

from veizik_base.errors import InputError, reading
from veizik_base.fields import Fields
from veizik_base.files import read_text

FETCH_AGAIN = "Download that file again."
# Qwen's tokenizer.json, the largest of them, is about 20 MB.
TEXT_LIMIT = 128 << 20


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


def read_json(path: Path, *, listed: bool = False) -> Fields:
    """Read a JSON object or, with `listed`, a list, which is put under the key "items"."""
    check_present(path)
    text = read_text(path, "checkpoint file", TEXT_LIMIT)
    text = f'{{"items": {text}}}' if listed else text
    return Fields.parse(text, str(path), InputError, "Correct that file, or download it again.")


def read_float(fields: Fields, key: str, default: float | None = None) -> float:
    """Read a number that is not negative and that a 32-bit float can hold."""
    value = fields.raw[key] if fields.has(key) else default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e38:
        fields.fail(f"'{key}' is {'missing' if value is None else 'not a usable number'}")
    return value
