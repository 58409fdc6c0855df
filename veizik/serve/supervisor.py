"""Starts a model's engine for the server, says whether it works, and can restart it."""

import logging
import threading
import time
from collections.abc import Callable

from veizik.device.news import withdrawn
from veizik.device.watcher import LeaseWatcher
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server
from veizik.guard.verify import VerifiedModel
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError, engine_stopped, from_veizik_error, try_later
from veizik_base.errors import (
    MachineError,
    NotActivatedError,
    NotAllowedError,
    UnavailableError,
)
from veizik_base.report import SILENT, Reporter

_LOG = logging.getLogger(__name__)
# A last message from the assistant is history, as at OpenAI, and not text to continue.
_LAUNCH = LaunchOptions(arguments=("--no-prefill-assistant", "--no-slots"), suit_load=False)
_SECONDS_BETWEEN_TRIES = 2
_STARTS_TO_TRY = 3
# The pause before a restart grows for as long as each engine dies before it is stable.
_STABLE_SECONDS, _MAX_PAUSE_SECONDS = 60, 30


class Supervisor:
    def __init__(
        self, verified: VerifiedModel, load: LoadOptions, reporter: Reporter, reserved: int = 0
    ) -> None:
        """Start the engine. `reserved` is the free memory that other models were promised."""
        self._load_options, self._reporter, self._reserved = load, reporter, reserved
        self._closed = threading.Event()
        self._server_lock = threading.Lock()
        self.withdrawal: UnavailableError | None = None  # as of the last check
        self.on_restart: Callable[[], None] = lambda: None
        self.server, self.engine = self._start(verified, reporter)

    @property
    def ended(self) -> bool:
        return self.server.child.ended.is_set()

    def check_withdrawal(self) -> None:
        """Find out whether the publisher has withdrawn the running engine or its model."""
        verified, before = self.server.verified, self.withdrawal
        self.withdrawal = withdrawn(verified.home, verified.engine.installed, verified.model)
        if self.withdrawal and not before:
            self._reporter.warn(f"No longer answering with {verified.model.key}. {self.withdrawal}")

    def refusal(self) -> ApiError | None:
        """Return the error to answer with if the engine can take no request now."""
        if self.withdrawal:
            return from_veizik_error(self.withdrawal)
        if self.server.frozen:
            return try_later("engine_unavailable", "The engine is not responding.")
        return engine_stopped() if self.ended else None

    def keep_running(self, verify: Callable[[], VerifiedModel], lease: LeaseWatcher) -> None:
        """Restart the engine whenever it ends, until closed. `verify` runs the guard again.

        Raise the error that keeps a new engine from starting.
        """
        pause = 0.0
        while True:
            started = time.monotonic()
            self.server.child.ended.wait()
            if self._closed.is_set():
                return
            self._reporter.warn(self.server.child.failure("serving").message)
            with self._server_lock:
                self.server.close()
            if time.monotonic() - started > _STABLE_SECONDS:
                pause = 0
            if self._closed.wait(pause):
                return
            pause = min(2 * pause + 0.5, _MAX_PAUSE_SECONDS)
            self._restart(verify, lease)

    def close(self) -> None:
        self._closed.set()
        with self._server_lock:
            self.server.close()

    def _start(self, verified: VerifiedModel, reporter: Reporter) -> tuple[Server, EngineInfo]:
        server = Server(verified, self._load_options, _LAUNCH, reporter, self._reserved)
        try:
            return server, EngineInfo.inspect(server)
        except BaseException:
            server.close()
            raise

    def _restart(self, verify: Callable[[], VerifiedModel], lease: LeaseWatcher) -> None:
        failures = 0
        while not self._closed.is_set():
            if lease.error:
                self._closed.wait(_SECONDS_BETWEEN_TRIES)
                continue
            try:
                verified = verify()
                server, engine = self._start(verified, SILENT)
            except (NotActivatedError, NotAllowedError):
                pass  # The lease's thread reports this, and the licence may yet come back.
            except MachineError as cause:
                _LOG.debug("The engine could not be restarted: %s", cause.message)
                if (failures := failures + 1) == _STARTS_TO_TRY:
                    raise
            else:
                with self._server_lock:
                    if self._closed.is_set():
                        server.close()
                        return
                    self.on_restart()
                    lease.follow(verified.engine.installed, verified.licensed_as)
                    self.engine, self.server = engine, server
                self._reporter.note("The engine was verified and started again.")
                return
            self._closed.wait(_SECONDS_BETWEEN_TRIES)
