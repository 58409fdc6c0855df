"""Kills a rotation or a restore again and again, before each of its changes to a file in turn.

    python -m tests.licensing.daemon.interrupt rotate|restore STATE|BACKUP COPIES

Try N works in COPIES/N. Each is a fork, so the imports are paid for once.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from veizik_licensing.daemon import backup, rotation
from veizik_licensing.daemon.service import Service


def die_at(point):
    changes = itertools.count()

    def watch(event, arguments):
        if event in ("os.rename", "os.remove") and next(changes) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def attempt(name, source, folder, point):
    if name == "rotate":
        service = Service(shutil.copytree(source, folder))
        die_at(point)
        rotation.rotate_authority(service)
    else:
        die_at(point)
        backup.restore(source, folder, None, 0)


def main(name, source, copies):
    for point in itertools.count():
        if not (child := os.fork()):
            attempt(name, Path(source), Path(copies, str(point)), point)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
