"""The events of an answer, which are the same for every API: thinking, text, calls and a finish."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass

from veizik.engine.protocol import Json
from veizik.serve.errors import ApiError

# Writes the choice of that number to a `Reply`. It needs one of the engine's slots.
Generate = Callable[[int], Coroutine[None, None, None]]


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    thinking: int = 0  # part of `completion`; known only to a reply that `counts_thinking`
    prompt_seconds: float = 0
    completion_seconds: float = 0

    @classmethod
    def read(cls, timings: Json) -> Usage:
        cached, ms = timings["cache_n"], (timings["prompt_ms"], timings["predicted_ms"])
        counts = cached + timings["prompt_n"], cached, timings["predicted_n"]
        return cls(*counts, 0, ms[0] / 1000, ms[1] / 1000)


@dataclass(frozen=True, kw_only=True)
class CallPiece:
    """A piece of a tool call. Only a call's first piece has an id and a name."""

    number: int
    id: str
    name: str
    arguments: str


class Reply(ABC):
    """Encodes a request's answers in one API's form. A stream's events are buffered until `take`.

    `index` says which of the request's choices an event belongs to.
    """

    counts_thinking = False
    stream_type = b"text/event-stream; charset=utf-8"

    def __init__(self, *, streamed: bool, logprobs: int | None) -> None:
        """`logprobs` is the number of alternatives for each token, if the client wants any."""
        self.streamed = streamed
        self.usage = Usage()
        self.changed = asyncio.Event()
        self.accepted = False  # The engine has taken the request, so the status is 200.
        self.first_token_at: float | None = None
        self._logprobs = logprobs
        self._waiting: list[bytes] = []

    @abstractmethod
    def add_thinking(self, index: int, text: str) -> None: ...

    @abstractmethod
    def add_text(self, index: int, text: str, tokens: list[Json] | None = None) -> None:
        """`tokens` holds the engine's logprobs for the text."""

    @abstractmethod
    def add_call(self, index: int, piece: CallPiece) -> None: ...

    @abstractmethod
    def finish(self, index: int, reason: str, usage: Usage, stop: str = "") -> None:
        """`reason` is "stop", "length" or "tool_calls". `stop` is any stop string that matched."""

    @abstractmethod
    def ending(self, error: ApiError | None) -> bytes:
        """Return a stream's last events."""

    @abstractmethod
    def whole(self) -> Json:
        """Return the body of a reply that is not streamed."""

    def keep_alive(self) -> None:
        """Add a comment to a stream, so that its client waits while a long prompt is read."""
        if self.streamed:
            self._push(b":\n\n" if self.accepted else b"")

    def begin_with_error(self, error: ApiError) -> bool:
        """Begin the stream and return True, if the API gives `error` as an event, not a status."""
        return False

    def take(self) -> bytes:
        data = b"".join(self._waiting)
        self._waiting.clear()
        return data

    def _push(self, data: bytes) -> None:
        self.accepted = True
        self._waiting.append(data)
        self.changed.set()

    def _note_token(self) -> None:
        self.first_token_at = self.first_token_at or time.monotonic()

    def _logprob_entries(self, tokens: list[Json] | None) -> list[Json]:
        def plain(token: Json) -> Json:
            # OpenAI writes -9999 for "all but impossible".
            logprob = max(token["logprob"], -9999.0)
            return {"token": token["token"], "logprob": logprob, "bytes": token["bytes"]}

        return [
            plain(token)
            | {"top_logprobs": list(map(plain, token["top_logprobs"][: self._logprobs]))}
            for token in tokens or ()
        ]
