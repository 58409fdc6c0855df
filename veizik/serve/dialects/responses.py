"""Translates a request of OpenAI's Responses API to a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from veizik.engine.protocol import Json
from veizik.serve.answers.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonList,
    JsonObject,
    ToolName,
    as_choice,
    as_parts,
    decode,
    validate,
)
from veizik.serve.dialects.responses_reply import CUSTOM_INPUT, CalledTool, ResponsesReply
from veizik.serve.dialects.translation import ChatBuilder, Translation
from veizik.serve.errors import invalid, required

_STATELESS = (
    'This server stores nothing. Send the whole conversation in input, with "store": false.'
)
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal")
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_MESSAGES = ("message", "agent_message")
_READ_ITEMS = (*_MESSAGES, *_CALLS, *_OUTPUTS, "reasoning", "additional_tools")
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


class _Part(JsonObject):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str = "auto"


_Parts = Annotated[JsonList[_Part] | None, BeforeValidator(as_parts)]


class _Grammar(JsonObject):
    definition: str = ""


class _Tool(JsonObject):
    type: str
    # It is checked here too, since a namespace's name is copied into each of its functions'.
    name: ToolName | None = None
    description: str = ""
    parameters: Any = None
    strict: Any = None
    format: _Grammar | None = None


class _ToolOrNamespace(_Tool):
    tools: JsonList[_Tool] = Field(default=[], max_length=MAX_TOOLS)


class _Item(JsonObject):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts = None
    summary: JsonList[_Part] = []
    call_id: str = ""
    name: str | None = None
    namespace: str = ""
    arguments: Any = ""
    input: str = ""
    output: _Parts = []
    tools: JsonList[_ToolOrNamespace] = Field(default=[], max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _without_foreign_fields(cls, value: object) -> object:
        """Other items record the work of OpenAI's own tools, in fields of other forms."""
        kind = value.get("type") if isinstance(value, dict) else None
        return {"type": kind} if kind and kind not in _READ_ITEMS else value


class _NamedTool(JsonObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class _ToolChoice(JsonObject):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: JsonList[_NamedTool] = Field(default=[], max_length=MAX_TOOLS)


class _Format(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Any = Field(default=None, validation_alias="schema")


class _Text(JsonObject):
    format: _Format = _Format(type="text")


class _Reasoning(JsonObject):
    effort: Any = None


class _Request(JsonObject):
    unsupported: ClassVar[dict[str, str]] = {
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": "This server stores no prompts. Send the text in instructions.",
        "background": "This server stores nothing. Wait for the answer, or stream it.",
    }

    input: JsonList[_Item] = Field(min_length=1, max_length=MAX_MESSAGES)
    instructions: str | None = None
    tools: JsonList[_ToolOrNamespace] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[_ToolChoice, BeforeValidator(as_choice)] = _ToolChoice(type="auto")
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: JsonList[str] = []
    metadata: dict[str, str] = {}

    @field_validator("input", mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value


def translate(data: bytes) -> Translation:
    body = decode(data)
    given = validate(_Request, body)
    chat = ChatBuilder(body, "input")
    if given.instructions:
        chat.begin("system", "instructions")
        chat.add_text(given.instructions)
    called: dict[str, CalledTool] = {}
    tools = _add_tools(chat, given.tools, "tools", called)
    for number, item in enumerate(given.input):
        _add_item(chat, item, f"input[{number}]")
        _add_tools(chat, item.tools, f"input[{number}].tools", called)
    tool_choice = _choose_tools(chat, given.tool_choice)
    chat.set("max_tokens", body.get("max_output_tokens"), "max_output_tokens")
    chat.set("reasoning_effort", given.reasoning.effort, "reasoning.effort")
    chat.set("continue_final_message", False, "input")
    if "message.output_text.logprobs" in given.include:
        chat.set("logprobs", True, "include")
        chat.set("top_logprobs", body.get("top_logprobs"), "top_logprobs")
    if given.text.format.type == "json_schema":
        chat.set_schema(given.text.format.schema_, "text.format.schema")
    else:
        chat.set("response_format", {"type": given.text.format.type}, "text.format")
    request = chat.build()
    settings = {
        "instructions": given.instructions,
        "max_output_tokens": request.max_tokens,
        "metadata": given.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "temperature": request.temperature,
        "tool_choice": tool_choice,
        "tools": tools,
        "top_p": request.top_p,
    }
    return chat.translation(
        request, lambda engine: ResponsesReply(request, engine, settings, called)
    )


def _add_item(chat: ChatBuilder, item: _Item, where: str) -> None:
    if item.type in _MESSAGES:
        role = item.role if item.type == "message" else "user"
        chat.begin(required(role, f"{where}.role"), where)
        _add_parts(chat, item.content, f"{where}.content")
    elif item.type == "reasoning":
        chat.begin("assistant", where)
        for part in item.content or item.summary:
            chat.add_thinking(part.text or "")
    elif item.type in _CALLS:
        name = _full_name(item.namespace, required(item.name, f"{where}.name"))
        arguments = item.arguments if item.type == "function_call" else {CUSTOM_INPUT: item.input}
        chat.begin("assistant", where)
        chat.add_call(item.call_id, name, arguments, f"{where}.arguments")
    elif item.type in _OUTPUTS:
        chat.begin("tool", where, item.call_id)
        _add_parts(chat, item.output, f"{where}.output")
    elif item.type == "item_reference":
        raise invalid(f"{where}.type", f"'item_reference' is not supported. {_STATELESS}")


def _add_parts(chat: ChatBuilder, parts: list[_Part] | None, where: str) -> None:
    for number, part in enumerate(required(parts, where)):
        place = f"{where}[{number}]"
        if part.type in _TEXT_TYPES:
            text = part.refusal if part.type == "refusal" else part.text
            chat.add_text(required(text, f"{place}.text"))
        elif part.image_url:
            chat.add_image(part.image_url, part.detail, place, "image_url")
        else:
            chat.add_unreadable(part.type, place)


def _add_tools(
    chat: ChatBuilder, tools: list[_ToolOrNamespace], field: str, called: dict[str, CalledTool]
) -> list[Json]:
    """Offer each tool as a function, and note it in `called`. Return the reply's list of tools."""

    def add(tool: _Tool, where: str, namespace: str = "") -> list[Json]:
        if tool.type not in ("function", "custom"):
            chat.skipped_tools = True
            return []
        name, custom = required(tool.name, f"{where}.name"), tool.type == "custom"
        listed: Json = {"type": tool.type, "name": name, "description": tool.description}
        if custom:
            grammar = tool.format and tool.format.definition
            rule = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
            function = {"description": tool.description + rule, "parameters": _CUSTOM_SCHEMA}
        else:
            function = listed = listed | {"parameters": tool.parameters, "strict": tool.strict}
        full_name = _full_name(namespace, name)
        chat.add_tool(function | {"name": full_name}, where, "parameters")
        called[full_name] = CalledTool(name=name, namespace=namespace, custom=custom)
        return [listed]

    offered: list[Json] = []
    for number, tool in enumerate(tools):
        where = f"{field}[{number}]"
        if tool.type != "namespace":
            offered += add(tool, where)
            continue
        name = required(tool.name, f"{where}.name")
        members = [
            listed
            for place, member in enumerate(tool.tools)
            for listed in add(member, f"{where}.tools[{place}]", name)
        ]
        offered.append(
            {"type": tool.type, "name": name, "description": tool.description, "tools": members}
        )
    return offered


def _choose_tools(chat: ChatBuilder, choice: _ToolChoice) -> object:
    """Apply a request's tool_choice, and return it as the reply repeats it."""
    if choice.type in ("function", "custom"):
        name = required(choice.name, "tool_choice.name")
        chat.force_tool(_full_name(choice.namespace, name))
        return {"type": choice.type, "name": name}
    if choice.type == "allowed_tools":
        names = [_full_name(tool.namespace, tool.name) for tool in choice.tools]
        chat.allow_tools(choice.mode, names, "tool_choice.tools")
        listed = [tool.model_dump(exclude_defaults=True) for tool in choice.tools]
        return {"type": choice.type, "mode": choice.mode, "tools": listed}
    chat.set("tool_choice", choice.type, "tool_choice")
    return choice.type


def _full_name(namespace: str, name: str) -> str:
    """Return the name that the model sees, since chat templates have no namespaces."""
    return f"{namespace}.{name}" if namespace else name
