"""Runs one command again and again, stopping it at each of its writes in turn.

    python -m tests.installer.interrupt kill|full COMMAND HOME COPIES SOURCE ROOT

Try N works on a copy of HOME in COPIES/N. Each is a fork, so the imports are paid for once.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from veizik_base.errors import MachineError
from veizik_base.report import SILENT
from veizik_installer import install as installer
from veizik_installer.clients import Clients
from veizik_installer.store import Origin, Store

TAKES_SPACE = {"BufferedWriter.write", "pwrite", "fsync", "mkdir", "symlink"}
# The functions of `os` have no class in their names, so "replace" is not a string's.
CHANGES = TAKES_SPACE | {"rename", "replace", "unlink", "remove", "rmdir"}
NOT_REACHED, STOPPED = 0, 3


def attempt(fault, command, home, point):
    """In a child: fail just before the call into the system with that number."""
    calls, struck = itertools.count(), []

    def watch(frame, event, function):
        names = CHANGES if fault == "kill" else TAKES_SPACE
        if event == "c_call" and function.__qualname__ in names and next(calls) == point:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            struck.append(True)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.setprofile(watch)
    threading.setprofile(watch)
    try:
        command(Store(home / "data"))
    except MachineError as error:
        (home / "error.txt").write_text(str(error))
    return STOPPED if struck else NOT_REACHED


def told(store):
    """The file that stands for a rollback's message to the user."""
    return store.folder.parent / "told"


def main(fault, name, home, copies, source, root):
    def install(store):
        installer.install(store, source, root)

    def rollback(store):
        installer.rollback(store, report=lambda _: told(store).touch())

    def update_client(store):
        Clients(store, Origin(source, root), SILENT).update(None)

    def rollback_client(store):
        Clients(store, Origin(source, root), SILENT).rollback(lambda _: told(store).touch())

    def repair_client(store):
        Clients(store, Origin(source, root), SILENT).repair()

    commands = (install, rollback, update_client, rollback_client, repair_client)
    own = {it.__name__: it for it in commands}
    command = own.get(name) or getattr(installer, name)
    for point in itertools.count():
        copy = shutil.copytree(home, Path(copies, str(point)), symlinks=True)
        if not (child := os.fork()):
            os._exit(attempt(fault, command, copy, point))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code not in (STOPPED, -signal.SIGKILL):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
