"""OpenAI's chat completions and text completions, whose requests need no translating."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass, field

from veizik.engine.protocol import Json, encode
from veizik.serve.answers.bodies import ChatRequest, Request, TextRequest, parse
from veizik.serve.answers.reply import CallPiece, Reply, Usage
from veizik.serve.dialects.translation import Translation
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError


def read_chat(data: bytes) -> Translation:
    request = parse(ChatRequest, data)
    return Translation(request, lambda engine: _ChatReply(request, engine, request.alternatives))


def read_text(data: bytes) -> Translation:
    request = parse(TextRequest, data)
    return Translation(request, lambda engine: _TextReply(request, engine, request.logprobs))


@dataclass
class _Choice:
    deltas: list[Json] = field(default_factory=list)  # kept only for a reply that comes whole
    logprobs: list[Json] = field(default_factory=list)
    length: int = 0
    begun: bool = False
    finish: str | None = None


class _ChoicesReply(Reply):
    """Collects the deltas of a request's choices."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, request: Request, engine: EngineInfo, logprobs: int | None) -> None:
        super().__init__(streamed=request.stream, logprobs=logprobs)
        self._request = request
        self._choices: dict[int, _Choice] = defaultdict(_Choice)
        self._head = {
            "id": f"{self.prefix}-{os.urandom(12).hex()}",
            "object": self.chunk_kind if self.streamed else self.whole_kind,
            "created": int(time.time()),
            "model": engine.model.key,
            "system_fingerprint": engine.fingerprint,
        }
        self._opening = b'data: %b, "choices": [' % encode(self._head)[:-1]

    def add_thinking(self, index: int, text: str) -> None:
        self._add(index, {"reasoning_content": text}, [])

    def add_text(self, index: int, text: str, tokens: list[Json] | None = None) -> None:
        self._add(index, {"content": text}, self._logprob_entries(tokens))

    def add_call(self, index: int, piece: CallPiece) -> None:
        function = {"arguments": piece.arguments} | ({"name": piece.name} if piece.name else {})
        part: Json = {"index": piece.number, "function": function}
        if piece.id:
            part |= {"id": piece.id, "type": "function"}
        self._add(index, {"tool_calls": [part]}, [])

    def _add(self, index: int, delta: Json, entries: list[Json]) -> None:
        choice = self._choices[index]
        if self.streamed:
            self._note_token()
            self._send(index, delta, entries, None)
        else:
            choice.deltas.append(delta)
            choice.logprobs += entries

    def finish(self, index: int, reason: str, usage: Usage, stop: str = "") -> None:
        self._choices[index].finish = reason
        self.usage.completion += usage.completion
        if index % self._request.n == 0:  # Choices that share a prompt pay for it once.
            self.usage.prompt += usage.prompt
            self.usage.cached += usage.cached
        if self.streamed:
            self._send(index, {}, [], reason)

    def ending(self, error: ApiError | None) -> bytes:
        """Return a stream's last events: the error, or else any usage and [DONE]."""
        if error:
            return b"data: %b\n\n" % encode(error.to_json())
        last = self._head | {"choices": [], "usage": _usage(self.usage)}
        wanted = self._request.stream_options.include_usage
        return (b"data: %b\n\n" % encode(last) if wanted else b"") + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._whole(choice), "finish_reason": choice.finish}
            for index, choice in sorted(self._choices.items())
        ]
        return self._head | {"choices": choices, "usage": _usage(self.usage)}

    def _send(self, index: int, delta: Json, entries: list[Json], reason: str | None) -> None:
        fields = self._chunk(self._choices[index], delta, entries)
        chunk = encode({"index": index, **fields, "finish_reason": reason})
        self._push(b"%b%b]}\n\n" % (self._opening, chunk))

    def _chunk(self, choice: _Choice, delta: Json, entries: list[Json]) -> Json:
        raise NotImplementedError

    def _whole(self, choice: _Choice) -> Json:
        raise NotImplementedError


class _ChatReply(_ChoicesReply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _chunk(self, choice: _Choice, delta: Json, entries: list[Json]) -> Json:
        if not choice.begun:
            choice.begun, delta = True, {"role": "assistant", **delta}
        return {"delta": delta, "logprobs": _chat_logprobs(entries) if entries else None}

    def _whole(self, choice: _Choice) -> Json:
        def joined(key: str) -> str:
            return "".join(delta.get(key, "") for delta in choice.deltas)

        parts: dict[int, list[Json]] = defaultdict(list)
        for delta in choice.deltas:
            for part in delta.get("tool_calls", ()):
                parts[part["index"]].append(part)
        message: Json = {"role": "assistant", "content": joined("content"), "refusal": None}
        if reasoning := joined("reasoning_content"):
            message["reasoning_content"] = reasoning
        if parts:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_whole_call(pieces) for pieces in parts.values()]
        logprobs = None if self._logprobs is None else _chat_logprobs(choice.logprobs)
        return {"message": message, "logprobs": logprobs}


class _TextReply(_ChoicesReply):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _chunk(self, choice: _Choice, delta: Json, entries: list[Json]) -> Json:
        logprobs = None
        if self._logprobs is not None:
            offsets = []
            for entry in entries:
                offsets.append(choice.length)
                choice.length += len(entry["token"])
            logprobs = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [
                    {other["token"]: other["logprob"] for other in (*entry["top_logprobs"], entry)}
                    for entry in entries
                ],
                "text_offset": offsets,
            }
        return {"text": delta.get("content", ""), "logprobs": logprobs}

    def _whole(self, choice: _Choice) -> Json:
        text = "".join(delta["content"] for delta in choice.deltas)
        return self._chunk(choice, {"content": text}, choice.logprobs)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }


def _chat_logprobs(entries: list[Json]) -> Json:
    return {"content": entries, "refusal": None}


def _whole_call(pieces: list[Json]) -> Json:
    arguments = "".join(piece["function"].get("arguments", "") for piece in pieces)
    function = {"name": pieces[0]["function"]["name"], "arguments": arguments}
    return {"id": pieces[0]["id"], "type": "function", "function": function}
