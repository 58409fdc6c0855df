"""Builds a reply of /api/chat or /api/generate, whole or as a stream of JSON lines."""

import time
from datetime import UTC, datetime

from veizik.engine.protocol import Json, encode
from veizik.serve.dialects.blocks import Block, BlockReply, Kind
from veizik.serve.dialects.ollama.bodies import Ask, Generate, error_json
from veizik.serve.errors import ApiError


class OllamaReply(BlockReply):
    counts_thinking = False
    stream_type = b"application/x-ndjson"

    def __init__(self, ask: Ask, began: float) -> None:
        """`began` is when the request came. Its model has been loaded since."""
        super().__init__(streamed=ask.stream, logprobs=ask.top_logprobs if ask.logprobs else None)
        self._ask, self._began, self._loaded = ask, began, time.monotonic()

    def whole(self) -> Json:
        logprobs = [entry for block in self._blocks for entry in block.logprobs]
        said = self._text("text"), self._text("thinking"), self._calls(), logprobs
        return line(self._ask, *said) | self._outcome()

    def ending(self, error: ApiError | None) -> bytes:
        return encode(error_json(error) if error else line(self._ask) | self._outcome()) + b"\n"

    def _send_start(self) -> None:
        """The stream has no event that can come before the first token."""

    _send_keep_alive = _send_start

    def _send_open(self, block: Block) -> None:
        """A line says what kind of text it holds."""

    def _send_delta(self, block: Block, text: str, logprobs: list[Json]) -> None:
        if block.kind == "text":
            self._send(line(self._ask, text, logprobs=logprobs))
        elif block.kind == "thinking":
            self._send(line(self._ask, thinking=text))

    def _send_close(self, block: Block) -> None:
        if block.kind == "call" and block.complete:
            self._send(line(self._ask, calls=self._calls()[-1:]))

    def _send(self, fields: Json) -> None:
        self._push(encode(fields) + b"\n")

    def _text(self, kind: Kind) -> str:
        return "".join(block.text for block in self._blocks if block.kind == kind)

    def _calls(self) -> list[Json]:
        """A call that was cut short is left out, since clients run whatever they get."""
        whole = [block for block in self._blocks if block.kind == "call" and block.complete]
        return [
            {
                "id": it.call_id,
                "function": {"index": n, "name": it.name, "arguments": it.arguments()},
            }
            for n, it in enumerate(whole)
        ]

    def _outcome(self) -> Json:
        ask, usage = self._ask, self.usage
        outcome: Json = {
            "done": True,
            "done_reason": "length" if self._reason == "length" else "stop",
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion,
            "eval_duration": nanoseconds(usage.completion_seconds),
            **durations(self._began, self._loaded),
        }
        if isinstance(ask, Generate) and ask.templated:
            outcome["context"] = ask.next_context(self._text("text"))
        return outcome


def line(
    ask: Ask,
    text: str = "",
    thinking: str = "",
    calls: list[Json] | None = None,
    logprobs: list[Json] | None = None,
) -> Json:
    extras = {name: it for name, it in (("thinking", thinking), ("tool_calls", calls)) if it}
    said: Json = {"message": {"role": "assistant", "content": text, **extras}}
    if isinstance(ask, Generate):
        said = {"response": text, **extras}
    head = {"model": ask.model, "created_at": datetime.now(UTC).isoformat()}
    return head | said | {"done": False} | ({"logprobs": logprobs} if logprobs else {})


def durations(began: float, loaded: float) -> Json:
    total, load = time.monotonic() - began, loaded - began
    return {"total_duration": nanoseconds(total), "load_duration": nanoseconds(load)}


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # Clients divide by these.
