"""Runs a server for one program, in a child process.

The child reads its key from a pipe. It answers with JSON lines: the level and text of each log
record, and once either "url" and the address, or an error's class, message and hint.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from veizik.api.reporting import LOG, LoggingReporter, documented_errors
from veizik.site import Site
from veizik.site.installed_client import hold_client
from veizik_base import errors
from veizik_base.platform.processes import APART, end_with_parent, python_command

_QUEUE = 1000
_EXIT_TIMEOUT_SECONDS = 30


class Server:
    """A model behind the APIs of OpenAI and Anthropic. `close` or the program's end stops it."""

    url: str
    key: str

    def __init__(self, home: Path | None, **settings: object) -> None:
        self.key = secrets.token_hex(32)
        self._process = subprocess.Popen(
            python_command(_serve, os.getpid(), json.dumps(settings)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "VEIZIK_HOME": str(home)} if home else None,
            **APART,  # Ctrl-C is for the program to interpret.
        )
        started: Future[str] = Future()
        threading.Thread(target=self._listen, args=(started,), daemon=True).start()
        try:
            self._tell(self.key)
            self.url = started.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Cut off any open request, and return once the model's memory is free."""
        self._tell("")
        try:
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # The server has already ended.
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def _listen(self, started: Future[str]) -> None:
        assert self._process.stdout
        failure = None
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # A kill can cut a line short.
                    kind, *texts = json.loads(line)
                    if isinstance(kind, int):
                        LOG.log(kind, texts[0])
                    elif kind == "url":
                        started.set_result(texts[0])
                    else:
                        failure = getattr(errors, kind)(*texts)
        message = f"The server ended as it started, with status {self._process.wait()}."
        if not started.done():
            hint = "Check that the machine has memory free, and run `veizik doctor`."
            started.set_exception(failure or errors.MachineError(message, hint))
        elif failure:
            LOG.error("The server has stopped. %s", failure)


def _serve(parent: str, settings: str) -> None:
    # An exception clears away the engine's folder, and gives back an ephemeral seat.
    signal.signal(signal.SIGTERM, _exit_once)
    with open(0, "rb", buffering=0, closefd=False) as pipe:  # A buffer could swallow the next line.
        key = pipe.readline().decode().strip()
    if not key:  # The program has already ended, and a server must never run without a key.
        return
    end_with_parent(int(parent))
    hold_client()

    from veizik.serve import service
    from veizik.serve.http.access import Access
    from veizik.serve.pool.settings import PoolSettings

    try:
        site = Site.locate()
        reporter = LoggingReporter(site, log=_send)
        with documented_errors(site, "start the server"):
            pool, access = PoolSettings(**json.loads(settings), queue=_QUEUE), Access(keys=[key])
            service.serve(
                site, pool, access, 0, reporter, lambda it: _send("url", it.url), None, listed=False
            )
    except errors.VeizikError as error:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        _send(public.__name__, error.message, error.hint)
    except Exception as error:
        _send("MachineError", f"Unexpected {type(error).__name__}: {error}", "Please report it.")


def _exit_once(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)
    sys.exit()


def _send(*message: Any) -> None:
    with suppress(OSError):  # The program has ended.
        os.write(sys.stdout.fileno(), f"{json.dumps(message)}\n".encode())
