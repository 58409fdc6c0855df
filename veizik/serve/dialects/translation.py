"""Builds a chat request from another API's, and remembers where the client wrote each field."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from veizik.engine.protocol import Json
from veizik.serve.answers.bodies import ChatRequest, TextRequest, validate
from veizik.serve.answers.chat import prepare_chat
from veizik.serve.answers.reply import Generate, Reply
from veizik.serve.answers.text import prepare_text
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError, required
from veizik.serve.pool.pool import HeldModel

# These fields have the same name and meaning in every API that the server speaks.
_SHARED_FIELDS = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repeat_penalty",
    "repetition_penalty",
    "seed",
    "logit_bias",
    "ignore_eos",
    "chat_template_kwargs",
    "reasoning_budget_tokens",
    "parallel_tool_calls",
)


class ChatBuilder:
    """A chat request in the making. Each `where` is a field's path in the client's own body."""

    def __init__(self, body: Json, messages_field: str) -> None:
        self.skipped_tools = False
        self._messages: list[Json] = []
        self._tools: list[Json] = []
        self._fields = {name: body[name] for name in _SHARED_FIELDS if name in body}
        self._origins = {"messages": messages_field}

    def set(self, name: str, value: object, where: str) -> None:
        self._fields[name] = value
        self._origins[name] = where

    def set_schema(self, schema: object, where: str) -> None:
        wanted = {"type": "json_schema", "json_schema": {"schema": required(schema, where)}}
        self.set("response_format", wanted, where)
        self._origins["response_format.json_schema.schema"] = where

    def force_tool(self, name: str) -> None:
        self.set("tool_choice", _named_function(name), "tool_choice")
        self._origins["tool_choice.function"] = "tool_choice"

    def allow_tools(self, mode: str, names: list[str], where: str) -> None:
        """`where` is the list that names the tools."""
        allowed = {"mode": mode, "tools": [_named_function(name) for name in names]}
        self.set("tool_choice", {"type": "allowed_tools", "allowed_tools": allowed}, "tool_choice")
        for number in range(len(names)):
            path = f"tool_choice.allowed_tools.tools[{number}].function"
            self._origins[path] = f"{where}[{number}]"

    def add_tool(self, function: Json, where: str, schema_field: str) -> None:
        path = f"tools[{len(self._tools)}].function"
        self._origins |= {path: where, f"{path}.parameters": f"{where}.{schema_field}"}
        self._tools.append({"function": function})

    def begin(self, role: str, where: str, call_id: str = "") -> None:
        """Start a message. What the assistant says and calls in a row stays in one message."""
        if role == "assistant" and self._messages and self._messages[-1]["role"] == role:
            return
        self._origins[f"messages[{len(self._messages)}]"] = where
        self._messages.append(
            {"role": role, "content": [], "tool_calls": [], "tool_call_id": call_id}
        )

    def add_text(self, text: str) -> None:
        self._messages[-1]["content"].append({"type": "text", "text": text})

    def add_thinking(self, text: str) -> None:
        self._messages[-1].setdefault("thoughts", []).append(text)

    def add_image(self, url: str, detail: str, where: str, url_field: str) -> None:
        path = self._append(
            "content", {"type": "image_url", "image_url": {"url": url, "detail": detail}}
        )
        self._origins |= {path: where, f"{path}.image_url": f"{where}.{url_field}"}

    def add_unreadable(self, kind: str, where: str) -> None:
        """Add a part that no model here can take, such as a PDF."""
        self._origins[self._append("content", {"type": kind})] = where

    def add_call(self, call_id: str, name: str, arguments: object, where: str) -> None:
        """`where` is the field that holds the arguments."""
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._origins[f"{self._append('tool_calls', call)}.function.arguments"] = where

    def build(self) -> ChatRequest:
        for message in self._messages:
            message["reasoning_content"] = "\n\n".join(filter(None, message.pop("thoughts", ())))
        with _renaming(self._origins):
            body = self._fields | {"messages": self._messages, "tools": self._tools}
            return validate(ChatRequest, body)

    def translation(
        self, request: ChatRequest, new_reply: Callable[[EngineInfo], Reply]
    ) -> "Translation":
        return Translation(request, new_reply, self._origins, self.skipped_tools)

    def _append(self, field: str, entry: Json) -> str:
        """Add an entry to a list in the last message, and return the entry's path."""
        entries = self._messages[-1][field]
        entries.append(entry)
        return f"messages[{len(self._messages) - 1}].{field}[{len(entries) - 1}]"


@dataclass(frozen=True)
class Translation:
    """A request of any API for text, and how to make its reply."""

    request: ChatRequest | TextRequest
    new_reply: Callable[[EngineInfo], Reply]
    origins: dict[str, str] = field(default_factory=dict)  # the client's path, where it differs
    skipped_tools: bool = False  # The request has a tool that only the API's vendor can provide.

    async def prepare(self, model: HeldModel, reply: Reply) -> Generate:
        if isinstance(self.request, ChatRequest):
            return await prepare_chat(self.request, model.engine, reply)
        return await prepare_text(self.request, model.engine, reply)

    @contextmanager
    def in_use(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Make any error of the block name its field as the client wrote it."""
        if self.skipped_tools:
            warn(
                "A request offered a built-in tool, such as web search. This server has none, so "
                "the model is told only of the client's own functions."
            )
        with _renaming(self.origins):
            yield


def _named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


@contextmanager
def _renaming(origins: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if path := error.param:
            error.rename(_origin(path, origins))
        if error.code == "context_length_exceeded" and "max_tokens" in origins:
            error.message = error.message.replace("max_tokens", origins["max_tokens"])
        raise


def _origin(path: str, origins: dict[str, str]) -> str:
    """Replace the longest start of `path` whose origin is known."""
    for end in range(len(path), 0, -1):
        if path[end : end + 1] in ".[" and path[:end] in origins:
            return origins[path[:end]] + path[end:]
    return path
