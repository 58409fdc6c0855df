"""Replaces files atomically, reads and writes at an offset, and asks what a disk allows."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veizik_base.platform.accounts import close_to_others, make_folder

if sys.platform == "win32":
    from veizik_base.platform.windows.files import *
else:
    from veizik_base.platform.linux.files import *


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """Yield an empty file beside `path`, which becomes `path` once the block has filled it."""
    make_folder(path.parent)
    partial = path.parent / f".{path.name[:50]}.{os.urandom(4).hex()}.partial"
    os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    try:
        if not mode & 0o077:  # Windows ignores the mode.
            close_to_others(partial)
        yield partial
        sync(partial)
        move(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)
