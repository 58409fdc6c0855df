"""Groups an answer's events into blocks, as both the Responses API and the Messages API do."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from veizik.engine.protocol import Json, encode
from veizik.serve.answers.conversation import parse_arguments
from veizik.serve.answers.reply import CallPiece, Reply, Usage
from veizik.serve.errors import ApiError

Kind = Literal["thinking", "text", "call"]


@dataclass(kw_only=True)
class Block:
    """A run of thinking, a run of text, or one call."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    logprobs: list[Json] = field(default_factory=list)
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json:
        """Return a call's arguments, or as much of them as there is if it was cut short."""
        try:
            return dict(parse_arguments(self.text))
        except ValueError as cause:
            if not self.complete:
                return {}
            message = f"The model wrote a call that can't be read: {cause}. Send the request again."
            raise ApiError(500, "engine_error", message) from cause


class BlockReply(Reply):
    """A reply with one choice. The `_send` methods are called only for a stream."""

    counts_thinking = True

    def __init__(self, *, streamed: bool, logprobs: int | None = None) -> None:
        super().__init__(streamed=streamed, logprobs=logprobs)
        self._blocks: list[Block] = []
        self._current: Block | None = None
        self._reason = ""
        self._stop = ""
        self._after_calls: list[str] = []

    def keep_alive(self) -> None:
        if self.streamed and self.accepted:
            self._send_keep_alive()
        else:
            self._start()

    def add_thinking(self, index: int, text: str) -> None:
        self._extend("thinking", text, [])

    def add_text(self, index: int, text: str, tokens: list[Json] | None = None) -> None:
        if self._current and self._current.kind == "call":
            # A new block would end the call, before it is known whether that was cut short.
            self._after_calls.append(text)
        else:
            self._extend("text", text, self._logprob_entries(tokens))

    def add_call(self, index: int, piece: CallPiece) -> None:
        if piece.id:
            self._open("call", piece.id, piece.name)
        if piece.arguments:
            self._extend("call", piece.arguments, [])

    def finish(self, index: int, reason: str, usage: Usage, stop: str = "") -> None:
        self.usage, self._reason, self._stop = usage, reason, stop
        self._start()
        self._close(complete=reason != "length")
        if late := "".join(self._after_calls):
            self._extend("text", late, [])
            self._close(complete=reason != "length")

    def _start(self) -> None:
        if self.streamed and not self.accepted:
            self._send_start()

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        self._start()
        self._close(complete=True)
        block = Block(kind=kind, index=len(self._blocks), call_id=call_id, name=name)
        self._blocks.append(block)
        self._current = block
        if self.streamed:
            self._note_token()
            self._send_open(block)
        return block

    def _extend(self, kind: Kind, text: str, logprobs: list[Json]) -> None:
        block = self._current
        if block is None or block.kind != kind:
            block = self._open(kind)
        block.pieces.append(text)
        block.logprobs += logprobs
        if self.streamed:
            self._send_delta(block, text, logprobs)

    def _close(self, *, complete: bool) -> None:
        if block := self._current:
            self._current, block.complete = None, complete
            if self.streamed:
                self._send_close(block)

    @abstractmethod
    def _send_start(self) -> None: ...

    @abstractmethod
    def _send_keep_alive(self) -> None: ...

    @abstractmethod
    def _send_open(self, block: Block) -> None: ...

    @abstractmethod
    def _send_delta(self, block: Block, text: str, logprobs: list[Json]) -> None: ...

    @abstractmethod
    def _send_close(self, block: Block) -> None: ...


def named_event(kind: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
