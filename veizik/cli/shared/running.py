"""Shows a run in the terminal, for `run` and `quickstart`."""

import sys
from typing import Any

from veizik.cli import console
from veizik.run import runner
from veizik.run.folders import Folders
from veizik.run.settings import RunSettings
from veizik.site import Site
from veizik_base.errors import MachineError
from veizik_base.report import plural


def stream_run(
    site: Site, model: str, settings: RunSettings, folders: Folders
) -> tuple[dict[str, Any], str]:
    """Stream the text to stdout, then write a summary to stderr. Return run.json and the text."""
    pieces: list[str] = []
    terminal, last = sys.stdout.isatty(), "\n"

    def show(text: str) -> None:
        nonlocal last
        last = text[-1:] or last
        pieces.append(text)
        try:
            sys.stdout.buffer.write((console.clean(text) if terminal else text).encode())
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise
        except OSError as cause:
            raise MachineError(
                f"Could not write to standard output: {cause.strerror}.",
                "Free some space where it is redirected to, or redirect it elsewhere.",
            ) from cause

    try:
        record = runner.run(site, model, settings, folders, show, console.REPORTER)
    finally:
        if last != "\n":
            console.note()  # On stderr, so that stdout stays the same as gen.txt.
    cut = ", stopped by --tokens" if record["finish_reason"] == "length" else ""
    rate = record["tokens_per_second"]  # 0 where nothing was timed.
    speed = f" at {rate:.{0 if rate >= 10 else 1}f} a second" if rate else ""
    console.note(
        f"{plural(record['generated_tokens'], 'token')}{speed}{cut}. Saved in {record['folder']}",
        "dim",
    )
    return record, "".join(pieces)
