"""The bodies of Ollama's requests, and their translation to chat, text and embedding requests."""

import math
import re
from array import array
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from veizik.engine.protocol import Json, encode
from veizik.serve.answers.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    JsonList,
    JsonObject,
    TextRequest,
    decode,
    validate,
)
from veizik.serve.dialects.embeddings import EmbeddingRequest
from veizik.serve.dialects.translation import ChatBuilder
from veizik.serve.errors import ApiError, invalid
from veizik.serve.pool.pool import HeldModel
from veizik.site.config import SAMPLING_NAMES

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)(ns|us|µs|ms|s|m|h|\Z)")
# Each option that has an effect, and its name in a chat request.
_OPTIONS = {name: name for name in (*SAMPLING_NAMES, "seed", "stop", "logit_bias", "ignore_eos")}
_OPTIONS["num_predict"] = "max_tokens"
_BARE_TEMPLATE = "{{.Prompt}}"


def _as_seconds(value: object) -> object:
    """Read a number of seconds, or a duration such as "1h30m". A negative one never ends."""
    if isinstance(value, str):
        spans = value.removeprefix("-")
        if not spans or len(spans) > 100 or _SPAN.sub("", spans):
            raise ValueError('give seconds, or a duration such as "10m"')
        seconds = sum(float(number) * _UNITS[unit or "s"] for number, unit in _SPAN.findall(spans))
        value = seconds if spans == value else -seconds
    return math.inf if isinstance(value, int | float) and value < 0 else value


def _whole_numbers(options: object) -> object:
    """Ollama reads 40.0 as 40."""
    if not isinstance(options, dict):
        return options
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in options.items()}


class Named(JsonObject):
    model: str = ""
    name: str = ""  # Ollama's own command sends this in its place.

    def model_post_init(self, context: Any) -> None:
        self.model = self.model or self.name


class Use(Named):
    """A request that uses a model. One with no input only loads or unloads it."""

    keep_alive: Annotated[float | None, BeforeValidator(_as_seconds)] = None
    options: Annotated[dict[str, Any], BeforeValidator(_whole_numbers)] = {}
    truncate: bool = True

    def keep(self, model: HeldModel) -> None:
        if self.keep_alive is not None:
            model.resident.keep_seconds = self.keep_alive


class Embed(Use):
    input: Any = None
    dimensions: int = 0

    def translate(self) -> EmbeddingRequest:
        fields = {"input": self.input, "dimensions": self.dimensions or None}
        return validate(EmbeddingRequest, fields | {"model": self.model, "truncate": self.truncate})


class EmbedOne(Embed):
    """The older route's request, for one text."""

    input: str = Field("", validation_alias="prompt")


class _Function(JsonObject):
    name: str
    arguments: Any = {}


class _Call(JsonObject):
    id: str = ""
    function: _Function


class Message(JsonObject):
    role: Annotated[
        Literal["system", "user", "assistant", "tool", "developer"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    images: JsonList[str] = []
    tool_calls: JsonList[_Call] = []
    tool_call_id: str = ""
    tool_name: str = ""


class _Tool(JsonObject):
    function: dict[str, Any]


class _History(JsonObject):
    messages: JsonList[Message] = Field([], max_length=MAX_MESSAGES)


class Ask(Use):
    """The fields that /api/chat and /api/generate share."""

    stream: bool = True
    format: Any = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def empty(self) -> bool:
        raise NotImplementedError

    def attempts(self) -> Iterator[ChatRequest | TextRequest]:
        """Yield the request, and then ever shorter forms for a context that it does not fit."""
        raise NotImplementedError

    def _settings(self) -> Json:
        given = {ours: self.options[it] for it, ours in _OPTIONS.items() if it in self.options}
        # To Ollama, these mean no limit and a random seed.
        for name, unset in ("max_tokens", (0, -1, -2)), ("seed", (-1,)):
            if given.get(name) in unset:
                del given[name]
        return given | {"model": self.model, "stream": self.stream}

    def _chats(self, messages: list[Message], tools: list[_Tool]) -> Iterator[ChatRequest]:
        starts = [number for number, message in enumerate(messages) if message.role == "user"]
        yield self._chat(messages, 0, tools)
        # A cut falls at the same few turns each time, so that the next request reuses its prompt.
        dropped = 0
        while self.truncate and dropped < len(starts) - 1:
            dropped = min(dropped + 1 + dropped // 4, len(starts) - 1)
            yield self._chat(messages, starts[dropped], tools)

    def _chat(self, messages: list[Message], start: int, tools: list[_Tool]) -> ChatRequest:
        chat, unanswered = ChatBuilder({}, "messages"), dict[str, str]()
        logprobs = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        for name, value in (self._settings() | logprobs).items():
            chat.set(name, value, name)
        for number, message in enumerate(messages):
            if number >= start or message.role == "system":
                _add_message(chat, message, number, unanswered)
        for number, tool in enumerate(tools):
            where = f"tools[{number}].function"
            chat.add_tool(_with_type_lists(tool.function), where, "parameters")
        if self.think is not None:
            chat.set("reasoning_effort", "medium" if self.think else "none", "think")
        if self.format == "json":
            chat.set("response_format", {"type": "json_object"}, "format")
        elif self.format not in (None, ""):
            chat.set_schema(self.format, "format")
        return chat.build()


class Chat(Ask, _History):
    tools: JsonList[_Tool] = Field([], max_length=MAX_TOOLS)

    @property
    def empty(self) -> bool:
        return not self.messages

    def attempts(self) -> Iterator[ChatRequest]:
        return self._chats(self.messages, self.tools)


class Generate(Ask):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: JsonList[str] = []
    context: JsonList[Annotated[int, Field(ge=0, lt=1 << 32)]] = []

    @property
    def empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def templated(self) -> bool:
        return not (self.raw or self.suffix or self.template)

    def attempts(self) -> Iterator[ChatRequest | TextRequest]:
        if self.templated:
            question = Message(role="user", content=self.prompt, images=self.images)
            return self._chats([*self._earlier(), question], [])
        if "".join(self.template.split()) not in ("", _BARE_TEMPLATE):
            raise invalid("template", 'fill it in yourself, and send the prompt with "raw": true.')
        for name in ("format", "images", "context"):
            if getattr(self, name):
                raise invalid(name, "it can't be used with raw, template or suffix.")
        logprobs = self.top_logprobs if self.logprobs else None
        text = {"prompt": self.prompt, "suffix": self.suffix, "logprobs": logprobs}
        return iter([validate(TextRequest, self._settings() | text)])

    def next_context(self, answer: str) -> list[int]:
        """Return the conversation so far, as numbers that a client sends back in `context`.

        Ollama's are tokens. These are the messages' JSON, which then passes the usual checks.
        """
        said = [(each.role, each.content) for each in self._earlier()]
        said += [("user", self.prompt), ("assistant", answer)]
        data = encode({"messages": [{"role": role, "content": text} for role, text in said]})
        return array("I", data + b" " * (-len(data) % 4)).tolist()

    def _earlier(self) -> list[Message]:
        """Return the messages before the prompt. A new system message replaces the last one."""
        try:
            said = validate(_History, decode(array("I", self.context).tobytes() or b"{}")).messages
        except ApiError:
            raise invalid("context", "it is not from this server. Leave it out.") from None
        if not self.system:
            return said
        return [
            Message(role="system", content=self.system),
            *(it for it in said if it.role != "system"),
        ]


def error_json(error: ApiError) -> Json:
    """Return an error in Ollama's form, with an option named as the client wrote it."""
    for theirs, ours in _OPTIONS.items():
        if error.param == ours:
            error.rename(f"options.{theirs}")
    # Ollama's clients look for these words.
    return {"error": "model not found. " * (error.code == "model_not_found") + error.message}


def _add_message(
    chat: ChatBuilder, message: Message, number: int, unanswered: dict[str, str]
) -> None:
    """Add a message. A result with no id belongs to its tool's first call, or else to the next.

    `unanswered` has each waiting call's tool, by the call's id.
    """
    where, call_id = f"messages[{number}]", message.tool_call_id
    if message.role == "tool":
        named = (key for key, name in unanswered.items() if name == message.tool_name)
        call_id = call_id or next(named, next(iter(unanswered), ""))
        unanswered.pop(call_id, None)
    chat.begin(message.role, where, call_id)
    for place, image in enumerate(message.images):
        url = image if image.startswith("data:") else f"data:;base64,{image}"
        chat.add_image(url, "auto", where, f"images[{place}]")
    chat.add_text(message.content)
    chat.add_thinking(message.thinking)
    if message.tool_calls:
        unanswered.clear()
    for place, call in enumerate(message.tool_calls):
        key = call.id or f"{number:06}{place:03}"  # Mistral's must have nine digits.
        unanswered[key] = call.function.name
        arguments = f"{where}.tool_calls[{place}].function.arguments"
        chat.add_call(key, call.function.name, call.function.arguments, arguments)


def _with_type_lists(function: Json) -> Json:
    """Ollama's Python package writes a parameter of two types as "string, integer"."""
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    for each in properties.values() if isinstance(properties, dict) else ():
        if isinstance(each, dict) and isinstance(each.get("type"), str) and ", " in each["type"]:
            each["type"] = each["type"].split(", ")
    return function
