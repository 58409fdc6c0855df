"""Kills a pull at every STEPth of its writes in turn, and then pulls again.

    python -m tests.journeys.killed_pull HOME COPIES MODEL STEP

Try N works on a copy of HOME in COPIES/N. For each, it prints how many bytes the kill left in the
partial file. The second pull's debug log is COPIES/N/log.
"""

import itertools
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

import veizik.device.downloads  # noqa: F401  Each try is a fork, so this is imported only once.
from tests.installer.interrupt import attempt
from veizik.library.pull import Puller
from veizik.site import Site
from veizik_base.pace import FIND_LIMITS, Limits
from veizik_base.report import SILENT
from veizik_installer.partial import bytes_held


def in_child(folder, model, point):
    """Pull, and be killed at `point` unless that is None. Return the exit code."""
    if not (child := os.fork()):
        os.environ.update(VEIZIK_HOME=str(folder), VEIZIK_CACHE=str(folder / "cache"))
        if point is None:
            logging.basicConfig(filename=folder / "log", level=logging.DEBUG)
        else:  # What has come is recorded a few times a second.
            FIND_LIMITS.set(lambda: Limits(1, 4_000_000))
        home = Site.locate()
        os._exit(attempt("kill", lambda _: Puller(home, SILENT).pull(model), folder, point))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def copy_or_link(source, target):
    (os.link if "/packs/" in source or "/archives/" in source else shutil.copy2)(source, target)


def main(home, copies, model, step):
    for point in itertools.count(0, int(step)):
        folder = Path(copies, str(point))
        shutil.copytree(home, folder, symlinks=True, copy_function=copy_or_link)
        if (code := in_child(folder, model, point)) != -signal.SIGKILL:
            sys.exit(code)
        begun = (path.with_suffix("") for path in folder.rglob("*.gguf.partial"))
        print(sum(map(bytes_held, begun)), flush=True)
        if code := in_child(folder, model, None):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
