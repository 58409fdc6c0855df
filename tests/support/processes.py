"""Finding the engine that a command has started."""

import psutil

from tests.support.needs import wait_for


def engine_of(process):
    def find():
        assert process.poll() is None, process.stderr.read().decode()
        for child in psutil.Process(process.pid).children():
            if child.name() == "llama-server":
                return child
        return None

    return wait_for(find, "the engine to start")


def has_ended(process):
    """An orphan stays a zombie where the first process reaps nothing, as in many containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
