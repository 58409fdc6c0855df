"""Sends requests to the engine's socket from the event loop.

Events go straight from the parser to their handler: a general HTTP client's work for each token
would slow the engine.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from veizik.engine.protocol import EngineError, Json, Response, request
from veizik.serve.errors import engine_stopped, from_engine_error
from veizik_base.platform.sockets import connect_protocol, key_for

# A handler gets each event, and {} as a keep-alive. It returns True to end the stream.
EventHandler = Callable[[Json], bool]
# Tokens that come within this many seconds are handled together, but the first and last never
# wait. Each time this process wakes, it takes a core from the engine and stalls its threads.
_BATCH_SECONDS = 0.025


async def post(
    socket: Path,
    path: str,
    body: object,
    handler: EventHandler | None = None,
    check: Callable[[], bool] = lambda: True,
) -> Any:
    """Return the reply's JSON, or pass a stream's events to `handler` until it returns True.

    `check` runs before anything that the engine sent counts, and its error ends the request.
    While it returns False, the reply is held back.
    """
    loop = asyncio.get_running_loop()
    connection = _Connection(loop.create_future(), handler, check)
    try:
        key = key_for(socket)
        transport = await connect_protocol(loop, lambda: connection, socket)
    except OSError as cause:
        raise engine_stopped() from cause
    try:
        if not transport.is_closing():
            transport.write(request(path, body, key))
        outcome = await connection.outcome
    finally:
        transport.abort()
    if isinstance(outcome, Exception):
        raise from_engine_error(outcome) if isinstance(outcome, EngineError) else outcome
    return outcome


class _Connection(asyncio.Protocol):
    def __init__(
        self, outcome: asyncio.Future[Any], handler: EventHandler | None, check: Callable[[], bool]
    ) -> None:
        self._check = check
        self.outcome, self._handler, self._response = outcome, handler, Response()
        self._due, self._opened = 0.0, False
        self._timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        opening = not self._response.status
        self._response.feed(data)
        if opening or self._response.complete or time.monotonic() >= self._due:
            self._deliver()
        elif self._timer is None:  # The next token usually comes first.
            self._later(self._deliver)

    def connection_lost(self, error: Exception | None) -> None:
        self._deliver()
        if self._timer:  # The reply is held back.
            self._timer.cancel()
            self._later(lambda: self.connection_lost(error))
            return
        self._end(engine_stopped())
        self._response.close()
        self._handler = None

    def _later(self, step: Callable[[], None]) -> None:
        self._timer = self.outcome.get_loop().call_later(2 * _BATCH_SECONDS, step)

    def _deliver(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self.outcome.done():
            return
        response, handler, due = self._response, self._handler, time.monotonic() + _BATCH_SECONDS
        try:
            if not self._check():
                self._later(self._deliver)
            elif handler:
                if not self._opened and response.status == 200:
                    self._opened = True
                    handler({})
                for event in response.events():
                    if event:  # What follows a report of progress may be the first token.
                        self._due = 0 if "prompt_progress" in event else due
                    if handler(event):
                        self._end(None)
                        return
            elif response.complete:
                self._end(response.whole())
        except Exception as error:
            self._end(error)

    def _end(self, outcome: object) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
