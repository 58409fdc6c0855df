"""Builds a reply of Anthropic's Messages API, whole or as its stream of events, and its errors."""

import os
import re

from veizik.engine.protocol import Json
from veizik.serve.answers.bodies import ChatRequest
from veizik.serve.dialects.blocks import Block, BlockReply, named_event
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError

# Nothing checks a signature here, but clients send back only the thinking that has one.
_SIGNATURE = "unsigned"
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_INDEX = re.compile(r"\[([0-9]+)\]")


class MessagesReply(BlockReply):
    def __init__(self, request: ChatRequest, engine: EngineInfo) -> None:
        super().__init__(streamed=request.stream)
        self._limit, self._context = request.token_limit, engine.context
        self._head = {
            "id": f"msg_{os.urandom(12).hex()}",
            "type": "message",
            "role": "assistant",
            "model": engine.model.key,
        }

    def whole(self) -> Json:
        content = [_content(block) for block in self._blocks]
        return self._head | {"content": content, **self._outcome(), "usage": self._usage()}

    def ending(self, error: ApiError | None) -> bytes:
        if error:
            return named_event("error", error_json(error))
        last = named_event("message_delta", {"delta": self._outcome(), "usage": self._usage()})
        return last + named_event("message_stop", {})

    def _send_start(self) -> None:
        # The prompt has not been read yet, so its counts come with message_delta.
        self._send("message_start", message=self.whole())

    def _send_keep_alive(self) -> None:
        self._send("ping")

    def _send_open(self, block: Block) -> None:
        empty = _content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        self._send("content_block_start", index=block.index, content_block=empty)

    def _send_delta(self, block: Block, text: str, logprobs: list[Json]) -> None:
        kind, key = _DELTAS[block.kind]
        self._send("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _send_close(self, block: Block) -> None:
        if block.kind == "thinking":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._send("content_block_delta", index=block.index, delta=delta)
        self._send("content_block_stop", index=block.index)

    def _send(self, kind: str, **fields: object) -> None:
        self._push(named_event(kind, fields))

    def _outcome(self) -> Json:
        reason = _STOP_REASONS.get(self._reason)
        usage = self.usage
        if reason == "end_turn" and self._stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop}
        full = usage.prompt + usage.completion >= self._context
        if reason == "max_tokens" and full and usage.completion != self._limit:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            # Unlike OpenAI's, this count leaves out the cached tokens.
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion,
            "output_tokens_details": {"thinking_tokens": self.usage.thinking},
        }


def error_json(error: ApiError) -> Json:
    """Return an error in Anthropic's form, whose message starts with the field's dotted path."""
    message, path = error.message, error.param
    if error.code == "context_length_exceeded":
        # Agents look for these words, and shorten their conversation on seeing them.
        message = f"prompt is too long: {message}"
    elif path:
        dotted = _INDEX.sub(r".\1", path)
        message = f"{dotted}: {message.removeprefix(f'{path}: ')}"
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": message}}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    call_id = f"toolu_{block.call_id.removeprefix('call_')}"
    return {"type": "tool_use", "id": call_id, "name": block.name, "input": block.arguments()}
