"""Gives a process a random device id in a temporary folder, and returns its seat at exit.

The folder is marked as in use while the process lives. So the next process can tell that a folder
is a killed one's, and return that seat too: a container that keeps crashing holds only one.
"""

import atexit
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from veizik.site import EPHEMERAL_STATES, TOKEN_FILE
from veizik_base.errors import VeizikError, explaining
from veizik_base.platform.locks import claiming_abandoned, mark_in_use
from veizik_base.platform.machine import boot_id, require_linux
from veizik_licensing.device.client import Client, UnknownDeviceError
from veizik_licensing.device.identity import regenerate_id
from veizik_licensing.device.keystore import KeyStore

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
_SECONDS_BETWEEN_CHECKS = 2
_ASKING = threading.Lock()  # held while a seat is being taken, and for good once exiting
_Connect = Callable[[float], AbstractContextManager[Client]]  # It takes a timeout.
_seats: dict[Path, _Connect] = {}  # those that have been asked for, by the folder of their key


def begin() -> None:
    """Make this process's folder, which `Site.licence_state` gives from now on."""
    require_linux("An ephemeral token")
    with _ASKING:
        if os.environ[TOKEN_FILE] in EPHEMERAL_STATES:
            return
        hint = "Mount a writable /tmp, or set TMPDIR to a writable folder."
        with explaining("make a temporary folder for this process's lease", hint):
            folder = Path(tempfile.mkdtemp(prefix=_prefix()))
        atexit.register(_end, folder, os.getpid())
        mark_in_use(folder)
        regenerate_id(folder)
        EPHEMERAL_STATES[os.environ[TOKEN_FILE]] = folder


def _prefix() -> str:
    """Return how this kernel's folders are named.

    A cluster's nodes may share TMPDIR, and one node does not see the marks that another has made.
    """
    return f"veizik-seat-{boot_id()}-"


@contextmanager
def taking_seat(keys: Path, connect: _Connect, renew_if_due: Callable[[], None]) -> Iterator[None]:
    """Keep the seat that the block gets until exit, which waits for the block to end."""
    with _ASKING:
        _return_abandoned_seats(keys.name, connect)
        if keys not in _seats:
            threading.Thread(target=_keep_renewed, args=(renew_if_due,), daemon=True).start()
        _seats[keys] = connect
        yield


def _keep_renewed(renew_if_due: Callable[[], None]) -> None:
    """Renew for as long as the process runs, since even one `run` can outlast so short a lease."""
    while True:
        renew_if_due()
        time.sleep(_SECONDS_BETWEEN_CHECKS)


def _end(folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child shares its parent's seat.
        return
    # A second signal ends the wait. A seat that is not returned is freed when its lease ends.
    with suppress(KeyboardInterrupt, SystemExit):
        _ASKING.acquire(timeout=_TIMEOUT_SECONDS)
        while _seats:
            try:
                _return_seat(*_seats.popitem())
            except VeizikError as error:
                _LOG.debug("The seat was not returned. %s", error.message)
    shutil.rmtree(folder, ignore_errors=True)


def _return_seat(keys: Path, connect: _Connect) -> None:
    # It takes no lock, since a renewal may be waiting with that for a service that is down.
    if key := KeyStore(keys).load():
        with connect(_TIMEOUT_SECONDS) as client, suppress(UnknownDeviceError):
            client.call("POST", "/v1/deactivate", key)


def _return_abandoned_seats(root_sha256: str, connect: _Connect) -> None:
    # A folder with no key yet may be a new one, which its process has still to mark.
    keys = f"{_prefix()}*/machines/*/{root_sha256}/key.json"
    for key in list(Path(tempfile.gettempdir()).glob(keys)):
        with suppress(OSError, VeizikError), claiming_abandoned(key.parents[3]):
            _return_seat(key.parent, connect)
            shutil.rmtree(key.parents[3])
