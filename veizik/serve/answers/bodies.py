"""The fields that a request may carry. Any other is dropped here, and never reaches the engine."""

import json
import math
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from veizik.serve.errors import ApiError, invalid

MAX_CHOICES = 16
MAX_MESSAGES = 20_000
MAX_TOOLS = 512
_MAX_CONTAINERS = 100_000
_MAX_DEPTH = 64
_LARGEST_INT = 2**31 - 1
_USE_SCHEMA = "Use response_format with a JSON schema."

_T = TypeVar("_T")
# Validation stops at a list's first bad entry, so that a long list gives one error.
JsonList = Annotated[list[_T], Field(fail_fast=True)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_choice(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


def _as_image(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if ids else _as_list(value)


def check_depth(value: _T) -> _T:
    """Return `value`. Raise ValueError if it is nested too deeply to be walked recursively."""
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return value
    raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")


def _as_schema(value: object) -> object:
    return {} if value is True else value


JsonSchema = Annotated[dict[str, Any], BeforeValidator(_as_schema), AfterValidator(check_depth)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True)
    # Fields that are refused, and what to use instead. Ignoring one would give an answer of another
    # kind than the client expects.
    unsupported: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("it must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


class ImageUrl(JsonObject):
    url: str
    detail: str = "auto"


class Part(JsonObject):
    type: str  # Of any type but text and image_url, the model is told only that it was left out.
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_image)] = None


class CalledFunction(JsonObject):
    name: str
    arguments: Any = ""


class ToolCall(JsonObject):
    id: str = ""
    function: CalledFunction


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[JsonList[Part] | None, BeforeValidator(as_parts)] = None
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: JsonList[ToolCall] = []
    tool_call_id: str = ""


class Function(JsonObject):
    name: ToolName
    description: str = ""
    parameters: JsonSchema = {}
    strict: bool = False
    defer_loading: bool = False  # It is described in the conversation, and not before it.


class Tool(JsonObject):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: JsonList[Tool]


class ToolChoice(JsonObject):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class NamedSchema(JsonObject):
    schema_: JsonSchema = Field(default={}, validation_alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(JsonObject):
    include_usage: bool = False


class TemplateOptions(JsonObject):
    enable_thinking: bool | None = None


class Request(JsonObject):
    """The fields that chat requests and text requests share."""

    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice"), _USE_SCHEMA
    )

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Annotated[
        JsonList[Annotated[str, Field(max_length=1024)]],
        Field(max_length=64),
        BeforeValidator(_as_list),
    ] = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=_LARGEST_INT)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repeat_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024)
    ignore_eos: bool = False

    @field_validator("max_tokens", "max_completion_tokens")
    @classmethod
    def _positive(cls, value: int) -> int | None:
        if value < 1 and value != -1:
            raise ValueError("it must be at least 1")
        return None if value == -1 else value  # To clients of llama.cpp, -1 means no limit.

    @property
    def choices(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


class ChatRequest(Request):
    unsupported: ClassVar[dict[str, str]] = Request.unsupported | {
        "functions": "Use tools and tool_choice.",
        "audio": "These models write text only.",
    }

    messages: JsonList[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: JsonList[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: str = ""
    reasoning_budget_tokens: int | None = Field(None, ge=0, le=_LARGEST_INT)
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    continue_final_message: Any = True  # False starts a new turn after an assistant's message.

    @property
    def alternatives(self) -> int | None:
        """How many alternatives to give for each token, or None for no logprobs."""
        return self.top_logprobs if self.logprobs else None


class TextRequest(Request):
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        Request.unsupported, "Use response_format with /v1/chat/completions."
    )

    prompt: Annotated[
        JsonList[str | JsonList[Annotated[int, Field(ge=0, le=_LARGEST_INT)]]],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts),
    ]
    suffix: str = ""  # the text after the gap that the model is to fill
    echo: bool = False
    best_of: int = 1
    logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _from_boolean(cls, value: object) -> object:
        return {True: 0, False: None}[value] if isinstance(value, bool) else value

    @property
    def choices(self) -> int:
        return len(self.prompt) * self.n


_R = TypeVar("_R", bound=JsonObject)


def parse(kind: type[_R], body: bytes) -> _R:
    return validate(kind, decode(body))


def decode(body: bytes) -> Any:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        _check_containers(text)
        return parse_json(text)
    except ValueError as cause:
        raise invalid(None, f"The body is not valid JSON: {cause}.", "invalid_json") from cause


def _check_containers(text: str) -> None:
    """Refuse JSON with too many objects and lists, which cost far more to check than text does."""

    def too_many(text: str) -> bool:
        return text.count("{") + text.count("[") > _MAX_CONTAINERS

    if too_many(text):
        unescaped = text.replace("\\\\", "").replace('\\"', "")
        outside_strings = "".join(unescaped.split('"')[::2])
        if too_many(outside_strings):
            message = f"The body has over {_MAX_CONTAINERS:,} objects and lists. Send fewer."
            raise ApiError(413, "request_too_large", message)


def validate(kind: type[_R], value: Any, where: str = "") -> _R:
    """Check a body, or the part of one at `where`. Raise a 400 that names the faulty field."""
    try:
        request = kind.model_validate(value)
    except ValidationError as cause:
        error = cause.errors(include_url=False, include_input=False)[0]
        path = where + "".join(
            f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in error["loc"]
        )
        reason = error["msg"].removeprefix("Value error, ")
        if not path:
            raise invalid(None, f"The body is wrong: {reason}.") from cause
        code = "missing_required_parameter" if error["type"] == "missing" else "invalid_value"
        raise invalid(path.removeprefix("."), f"{reason[0].lower()}{reason[1:]}.", code) from cause
    for name, instead in kind.unsupported.items():
        if value.get(name):
            raise invalid(name, f"this is not supported. {instead}", "unsupported_parameter")
    return request


def parse_json(data: bytes | str) -> Any:
    """Parse JSON. Raise ValueError if it is malformed or holds a number that is not finite."""
    try:
        return json.loads(data, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number
