"""Builds a reply of OpenAI's Responses API, whole or as its stream of events."""

import itertools
import os
import time
from dataclasses import dataclass

from veizik.engine.protocol import Json
from veizik.serve.answers.bodies import ChatRequest
from veizik.serve.dialects.blocks import Block, BlockReply, named_event
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError

# A custom tool takes free text, and the model sees it as a function with this one parameter.
CUSTOM_INPUT = "input"
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
# Codex recognises an overlong prompt only by this code in response.failed, never in a 400.
_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True, kw_only=True)
class CalledTool:
    """How the client knows one of the functions that the model may call."""

    name: str
    namespace: str = ""
    custom: bool = False


class ResponsesReply(BlockReply):
    def __init__(
        self, request: ChatRequest, engine: EngineInfo, settings: Json, tools: dict[str, CalledTool]
    ) -> None:
        """`settings` holds the request's fields that a response repeats."""
        super().__init__(streamed=request.stream, logprobs=request.alternatives)
        self._tools = tools
        self._serial = os.urandom(12).hex()
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": int(time.time()),
            "model": engine.model.key,
            **settings,
        }

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.usage.prompt,
            "input_tokens_details": {"cached_tokens": self.usage.cached, "cache_write_tokens": 0},
            "output_tokens": self.usage.completion,
            "output_tokens_details": {"reasoning_tokens": self.usage.thinking},
            "total_tokens": self.usage.prompt + self.usage.completion,
        }
        output = [self._item(block) for block in self._blocks]
        if self._reason != "length":
            return self._response("completed", output=output, usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete", output=output, usage=usage, incomplete_details=details)

    def begin_with_error(self, error: ApiError) -> bool:
        if in_stream := self.streamed and error.code == _TOO_LONG:
            self._start()
        return in_stream

    def ending(self, error: ApiError | None) -> bytes:
        if error is None:
            response = self.whole()
            return self._event(response["status"], {"response": response})
        # OpenAI's library raises an exception only for a nested `error`, though its types have the
        # fields at the top. Codex reads neither, and waits for response.failed.
        fields: Json = {"code": error.code, "message": error.message, "param": error.param}
        fields |= {"sequence_number": next(self._numbers), **error.to_json()}
        code = _TOO_LONG if error.code == _TOO_LONG else "server_error"
        failed = self._response("failed", error={"code": code, "message": error.message})
        return named_event("error", fields) + self._event("failed", {"response": failed})

    def _send_start(self) -> None:
        self._send("created", {"response": self._response("in_progress")})
        self._send_keep_alive()

    def _send_keep_alive(self) -> None:
        if self._blocks:
            self._push(b":\n\n")
        else:
            # A comment would not reset Codex's time-out while a long prompt is read.
            self._send("in_progress", {"response": self._response("in_progress")})

    def _send_open(self, block: Block) -> None:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        elif self._tool(block).custom:
            del item["status"]
        self._send("output_item.added", {"output_index": block.index, "item": item})
        if block.kind != "call":
            self._send("content_part.added", self._place(block) | {"part": _part(block)})

    def _send_delta(self, block: Block, text: str, logprobs: list[Json]) -> None:
        delta = self._place(block) | {"delta": text}
        if block.kind == "text":
            self._send("output_text.delta", delta | {"logprobs": _without_bytes(logprobs)})
        elif block.kind == "thinking":
            self._send("reasoning_text.delta", delta)
        elif not self._tool(block).custom:
            self._send("function_call_arguments.delta", delta)

    def _send_close(self, block: Block) -> None:
        place, item = self._place(block), self._item(block)
        if block.kind == "text":
            logprobs = _without_bytes(block.logprobs)
            self._send("output_text.done", place | {"text": block.text, "logprobs": logprobs})
        elif block.kind == "thinking":
            self._send("reasoning_text.done", place | {"text": block.text})
        elif self._tool(block).custom:
            self._send("custom_tool_call_input.delta", place | {"delta": item["input"]})
            self._send("custom_tool_call_input.done", place | {"input": item["input"]})
        else:
            self._send("function_call_arguments.done", place | {"arguments": block.text})
        if block.kind != "call":
            self._send("content_part.done", place | {"part": _part(block)})
        self._send("output_item.done", {"output_index": block.index, "item": item})

    def _send(self, kind: str, fields: Json) -> None:
        self._push(self._event(kind, fields))

    def _event(self, kind: str, fields: Json) -> bytes:
        return named_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})

    def _response(self, status: str, **fields: object) -> Json:
        empty: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._head | {"status": status} | empty | fields

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._id(block)}
        status = {"status": "completed" if block.complete else "incomplete"}
        if block.kind == "text":
            return (
                item | {"type": "message", "role": "assistant", "content": [_part(block)]} | status
            )
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]} | status
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.custom:
            text = str(block.arguments().get(CUSTOM_INPUT, ""))
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text} | status

    def _tool(self, block: Block) -> CalledTool:
        return self._tools.get(block.name) or CalledTool(name=block.name)

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._serial}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }


def _without_bytes(entries: list[Json]) -> list[Json]:
    """Return logprobs as events have them."""

    def short(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [short(e) | {"top_logprobs": list(map(short, e["top_logprobs"]))} for e in entries]
