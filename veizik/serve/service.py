"""Runs the server: passes the guard, opens the port, and shuts down."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from veizik.device.lease import require_lease
from veizik.device.watcher import LeaseWatcher
from veizik.engine import devices
from veizik.engine.server import check_system_config
from veizik.guard.verify import VerifiedModel, guard
from veizik.model.modes import find_mode
from veizik.prompt.thinking import cannot_think
from veizik.serve import control
from veizik.serve.app import App, with_cors
from veizik.serve.chat import Reasoning
from veizik.serve.library import Library, LibraryReader
from veizik.serve.listener import base_url, listen
from veizik.serve.loader import Loader, in_thread
from veizik.serve.options import ServeOptions
from veizik.serve.pool import Pool
from veizik.serve.resident import Wanted
from veizik.serve.sizing import sole_load
from veizik.serve.supervisor import Supervisor
from veizik.site.home import Home
from veizik_base.errors import UsageError, VeizikError
from veizik_base.http_server import DeadlineProtocol
from veizik_base.report import SILENT, Reporter, plural
from veizik_manifests.catalogue import Model

_LOG = logging.getLogger(__name__)
_SHUTDOWN_TIMEOUT_SECONDS = 300
# Longer than clients keep a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """What `serve` reports once it is listening. The field names are the keys of --json."""

    url: str
    model: str | None = None  # This and the next five are for a server of one model.
    mode: str | None = None
    placement: str | None = None
    context: int | None = None
    slots: int | None = None
    vision: bool | None = None
    models: dict[str, str]  # the kind of each model on offer, by name
    pid: int


def serve(
    home: Home,
    options: ServeOptions,
    reporter: Reporter,
    on_started: Callable[[ServerInfo], None],
    log: Callable[[str], None] | None,
) -> None:
    """Serve until a signal or `veizik stop` comes, then let open requests finish.

    Raise KeyboardInterrupt after Ctrl-C.
    """

    def verify_sole(reporter: Reporter = SILENT) -> VerifiedModel:
        assert options.model is not None
        return guard(
            home,
            options.model,
            weights=options.weights,
            mode=options.mode,
            vision="if-present",
            kind=None,
            use_settings=True,
            check_options=lambda model: _check_reasoning(model, options.reasoning),
            reporter=reporter,
        )

    def verify(wanted: Wanted) -> VerifiedModel:
        return guard(
            home, wanted.key, kind=None, mode=wanted.mode, vision="if-present", reporter=reporter
        )

    source: Library | LibraryReader
    if options.model is None:
        verified, source = None, _check_machine(home, options, reporter)
        lease = LeaseWatcher(home, source.engine.installed, (), reporter.warn)
    else:
        verified = verify_sole(reporter)
        source, load = Library.of_one(verified, options.model), sole_load(verified, options)
        lease = LeaseWatcher(home, verified.engine.installed, verified.licensed_as, reporter.warn)
        _LOG.debug("The server has %s slots of %s tokens each.", load.slots, load.context)

    lease.require()  # The metrics show this lease until the first periodic check.

    with ExitStack() as stack:
        # A client that comes while the only model loads waits in the port's backlog.
        listener = stack.enter_context(listen(home, options.access.address, options.port))
        private = stack.enter_context(
            control.listening(home, _LOG.debug if verified else reporter.warn)
        )
        stack.enter_context(closing(lease))
        loader = stack.enter_context(closing(Loader(options, verify, reporter)))
        pool = Pool(options, source, loader, lease, reporter)
        if verified:
            pool.keep(supervisor := Supervisor(verified, load, reporter))
        url = base_url(options.access.address, listener.getsockname()[1])
        app = with_cors(App(pool, options.access, reporter, log), options.access.origins)
        http = _HttpServer(app, pool, url, private, reporter, on_started)
        http.run_beside(lambda: lease.watch(lambda error: _report_lease(error, reporter)))
        if verified:
            http.run_beside(lambda: supervisor.keep_running(verify_sole, lease))
        gc.freeze()  # A full collection would otherwise stall every stream.
        gc.set_threshold(2000)
        http.run([listener])
    if http.failure:
        raise http.failure
    if http.interrupted:
        raise KeyboardInterrupt


def _check_machine(home: Home, options: ServeOptions, reporter: Reporter) -> LibraryReader:
    """Make the guard's checks that hold for every model, so that a start fails at once."""
    if options.mode is not None:
        find_mode(options.mode)
    reader = LibraryReader(home, lru_cache(reporter.warn))
    if options.gpu is not None:
        devices.probe(reader.engine, home, options.gpu).choose_gpus(options.gpu)
    require_lease(home, reader.engine.installed, (), reporter)
    check_system_config()
    return reader


def _report_lease(error: VeizikError | None, reporter: Reporter) -> None:
    if error:
        reporter.warn(f"No longer taking requests. {error}")
    else:
        reporter.note("The licence holds again; taking requests.")


async def _describe(pool: Pool, url: str) -> ServerInfo:
    models = {name: offer.model.kind for name, offer in (await pool.library()).offers.items()}
    info = ServerInfo(url=url, models=models, pid=os.getpid())
    if pool.sole is None:
        return info
    server, engine = pool.sole.supervisor.server, pool.sole.supervisor.engine
    return replace(
        info,
        model=engine.model.key,
        mode=server.verified.mode.name,
        placement=server.placement.description,
        context=engine.context,
        slots=pool.slots,
        vision=engine.vision,
    )


class _HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        pool: Pool,
        url: str,
        private: socket.socket | None,
        reporter: Reporter,
        on_started: Callable[[ServerInfo], None],
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            loop="uvloop",
            http=DeadlineProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            workers=1,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        self._pool, self._url, self._private = pool, url, private
        self._reporter, self._on_started = reporter, on_started
        self.interrupted = False
        self.failure: Exception | None = None  # why the server could not go on

    def run_beside(self, work: Callable[[], None]) -> None:
        """Run `work` in a thread. If it raises, the server stops with that error."""

        def run() -> None:
            try:
                work()
            except Exception as failure:
                self._fail(failure)

        threading.Thread(target=run, daemon=True).start()

    def _fail(self, failure: Exception) -> None:
        if not self.should_exit:
            self.failure = failure
            self.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._private:
            controller = control.Controller(self._pool, self._url, self.stop)
            self._control = await asyncio.start_unix_server(controller, sock=self._private.dup())
        self._tending = asyncio.create_task(self._tend())
        self._on_started(await _describe(self._pool, self._url))

    async def _tend(self) -> None:
        try:
            await self._pool.tend()
        except Exception as failure:
            self._fail(failure)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := self._pool.open:
            self._reporter.note(
                f"Finishing {plural(count, 'open request')}. "
                "Press Ctrl-C, or send the signal again, to stop at once."
            )
        self._pool.stopping = True
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        await super().shutdown(sockets)
        # uvicorn does not know of the answers that `chat` is getting.
        while self._pool.open and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        # `veizik stop` returns when its connection closes, and the memory must be free by then.
        await in_thread(self._pool.loader.close)

    def stop(self) -> None:
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig == signal.SIGINT
        if self.should_exit:
            threading.Thread(target=self._stop_now, daemon=True).start()
        self.stop()

    def _stop_now(self) -> None:
        """Stop the engines, and give open requests a moment to send their errors."""
        self._pool.loader.close()
        time.sleep(0.5)
        self.force_exit = True


def _check_reasoning(model: Model, reasoning: Reasoning) -> None:
    if cannot_think(model) and (reasoning.default or reasoning.budget):
        flag = "--reasoning on" if reasoning.default else "--reasoning-budget"
        raise UsageError(f"{flag} does not apply to this model.", f"{model.key} does not think.")
