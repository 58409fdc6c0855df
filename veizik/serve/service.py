"""Runs the server: opens the port, tends the pool, and shuts down."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from veizik.serve import control
from veizik.serve.errors import for_log
from veizik.serve.http.access import Access
from veizik.serve.http.app import App, with_cors
from veizik.serve.http.listener import base_url, listen
from veizik.serve.pool.loader import in_thread
from veizik.serve.pool.pool import Pool
from veizik.serve.pool.settings import PoolSettings
from veizik.site import Site
from veizik_base.errors import VeizikError
from veizik_base.http_server import DeadlineProtocol
from veizik_base.platform.sockets import new_event_loop, peer_account
from veizik_base.report import Reporter, plural

_LOG = logging.getLogger(__name__)
_SHUTDOWN_TIMEOUT_SECONDS = 300
# Longer than clients keep a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 120
# A wrapper such as `timeout` signals both its child and the process group, which is one request.
_REPEATED_SIGNAL_SECONDS = 0.1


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
    site: Site,
    settings: PoolSettings,
    access: Access,
    port: int,
    reporter: Reporter,
    on_started: Callable[[ServerInfo], None],
    log: Callable[[str], None] | None,
    *,
    listed: bool = True,
) -> None:
    """Serve until a signal or `veizik stop` comes, then let open requests finish.

    Raise KeyboardInterrupt after Ctrl-C. Only a `listed` server is open to `ps`, `stop` and `chat`.
    """
    if settings.model is None and os.environ.pop("VZ_WEIGHTS", ""):
        reporter.note("VZ_WEIGHTS is for one model, so this server ignores it.")
    if not access.address.is_loopback:
        reporter.warn("Keys and prompts cross the network unencrypted, unless a proxy adds TLS.")
    pool = Pool(site, settings, reporter)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(site, access.address, port))
        warn = _LOG.debug if settings.model else reporter.warn
        private = stack.enter_context(control.listening(site, warn)) if listed else None
        stack.enter_context(closing(pool))
        pool.load_pinned()  # A client that comes meanwhile waits in the port's backlog.
        url = base_url(access.address, listener.getsockname()[1])
        app = with_cors(App(pool, access, reporter, log), access.origins)
        protocol = DeadlineProtocol if access.needs_key else _AccountProtocol
        http = _HttpServer(app, protocol, pool, url, private, reporter, on_started, log)
        gc.freeze()  # A full collection would otherwise stall every stream.
        gc.set_threshold(2000)
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.get_loop().run_until_complete(http.serve([listener]))
    if http.failure:
        raise http.failure
    if http.interrupted:
        raise KeyboardInterrupt


def _report_lease(reporter: Reporter, error: VeizikError | None) -> None:
    if error:
        reporter.warn(for_log("No longer taking requests.", error))
    else:
        reporter.note("The licence holds again; taking requests.")


async def _describe(pool: Pool, url: str) -> ServerInfo:
    models = {name: offer.model.kind for name, offer in (await pool.library()).offers.items()}
    info = ServerInfo(url=url, models=models, pid=os.getpid())
    if pool.pinned is None:
        return info
    loaded = pool.pinned.server.describe().to_json()
    shown = {name: loaded[name] for name in ("model", "mode", "placement", "context", "vision")}
    return replace(info, slots=pool.slots, **shown)


class _AccountProtocol(DeadlineProtocol):
    """Puts the account that made the connection in the `state` of each of its requests."""

    def data_received(self, data: bytes) -> None:
        if "account" not in self.app_state:
            ends = [self.transport.get_extra_info(name) for name in ("sockname", "peername")]
            self.app_state = {"account": peer_account(*ends) if all(ends) else None}
        super().data_received(data)


class _HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        protocol: type[DeadlineProtocol],
        pool: Pool,
        url: str,
        private: socket.socket | None,
        reporter: Reporter,
        on_started: Callable[[ServerInfo], None],
        log: Callable[[str], None] | None,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=protocol,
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
        self._reporter, self._on_started, self._log = reporter, on_started, log
        self._signalled = -math.inf
        self.interrupted = False
        self.failure: Exception | None = None  # why the server could not go on

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        pool = self._pool
        if self._private:
            controller = control.Controller(pool, self._url, self.stop, self._log)
            self._control = await asyncio.start_server(
                controller, sock=self._private.dup(), limit=control.LONGEST_REQUEST
            )
        watch = partial(pool.lease.watch, partial(_report_lease, self._reporter))
        chores = (pool.tend(), pool.keep_pinned(), pool.expire_saved_prompts(), in_thread(watch))
        self._chores = [asyncio.create_task(self._stop_if_it_fails(chore)) for chore in chores]
        self._on_started(await _describe(pool, self._url))

    async def _stop_if_it_fails(self, chore: Coroutine[None, None, None]) -> None:
        try:
            await chore
        except Exception as failure:
            if not self.should_exit:
                self.failure = failure
                self.stop()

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
        await self._pool.loader.save_prompts()
        # `veizik stop` returns when its connection closes, and the memory must be free by then.
        await in_thread(self._pool.loader.close)

    def stop(self) -> None:
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig != signal.SIGTERM  # Windows has Ctrl-Break too.
        if time.monotonic() - self._signalled < _REPEATED_SIGNAL_SECONDS:
            return
        self._signalled = time.monotonic()
        if self.should_exit:
            threading.Thread(target=self._stop_now, daemon=True).start()
        self.stop()

    def _stop_now(self) -> None:
        """Stop the engines, and give open requests a moment to send their errors."""
        self._pool.loader.close()
        time.sleep(0.5)
        self.force_exit = True
