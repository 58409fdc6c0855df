"""Translates a request of Anthropic's Messages API to a chat request."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from veizik.engine.protocol import Json
from veizik.serve.answers.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonList,
    JsonObject,
    as_parts,
    decode,
    validate,
)
from veizik.serve.dialects.messages_reply import MessagesReply
from veizik.serve.dialects.translation import ChatBuilder, Translation
from veizik.serve.errors import required

_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
# Claude Code opens its system prompt with this, for Anthropic alone. It differs between sessions.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:( *\w+=[^;\n]*;)*\s*")


class _Source(JsonObject):
    type: str
    data: str | None = None


class _Tool(JsonObject):
    type: str = "custom"
    name: Any = None
    description: Any = None
    input_schema: Any = None
    strict: Any = None
    defer_loading: bool = False


class _ToolReference(JsonObject):
    name: str = ""
    definition: _Tool | None = None


class _Content(JsonObject):
    """A block that may stand in a message or in a tool's result."""

    type: str
    text: str | None = None
    title: str = ""
    tool_name: str = ""
    tool: _ToolReference = _ToolReference()
    # The forms of these depend on the type.
    source: Any = None
    content: Any = None


class _Block(_Content):
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: Any = None
    tool_use_id: str = ""
    is_error: bool = False


class _ToolResult(JsonObject):
    content: Annotated[JsonList[_Content], BeforeValidator(as_parts)] = []


class _Message(JsonObject):
    role: Literal["system", "user", "assistant"]
    content: Annotated[JsonList[_Block] | None, BeforeValidator(as_parts)] = None


class _Text(JsonObject):
    type: Literal["text"]
    text: str


class _SearchResult(JsonObject):
    content: JsonList[_Text]


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Any = None


class _Format(JsonObject):
    type: Literal["json_schema"]
    schema_: Any = Field(None, validation_alias="schema")


class _OutputConfig(JsonObject):
    format: _Format | None = None


class _Request(JsonObject):
    unsupported: ClassVar[dict[str, str]] = {
        "container": "This server runs no code. Offer your own function in tools.",
        "mcp_servers": "This server connects to no other. Offer their functions in tools.",
        "output_format": "Use output_config.format.",
    }

    messages: JsonList[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[JsonList[_Text], BeforeValidator(as_parts)] = []
    tools: JsonList[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    # Clients that don't ask for thinking expect the text in the first block.
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()


def translate(data: bytes) -> Translation:
    body = decode(data)
    given = validate(_Request, body)
    chat = ChatBuilder(body, "messages")
    if given.system:
        chat.begin("system", "system")
        for block in given.system:
            if text := _BILLING.sub("", block.text):
                chat.add_text(text)
    tools = _add_tools(chat, _all_tools(given), given.tool_choice)
    for number, message in enumerate(given.messages):
        _add_message(chat, message, f"messages[{number}]", tools)
    chat.set("max_tokens", body.get("max_tokens"), "max_tokens")
    chat.set("stop", body.get("stop_sequences"), "stop_sequences")
    effort = "none" if given.thinking.type == "disabled" else "medium"
    chat.set("reasoning_effort", effort, "thinking.type")
    if given.thinking.budget_tokens is not None:
        chat.set("reasoning_budget_tokens", given.thinking.budget_tokens, "thinking.budget_tokens")
    if given.output_config.format:
        chat.set_schema(given.output_config.format.schema_, "output_config.format.schema")
    request = chat.build()
    return chat.translation(request, lambda engine: MessagesReply(request, engine))


def _add_message(chat: ChatBuilder, message: _Message, where: str, tools: dict[str, Json]) -> None:
    """Add a message. Each tool result in a user's becomes a message of its own."""
    begun = False
    if message.role != "system":  # That may only change a setting.
        required(message.content, f"{where}.content")
    for number, block in enumerate(message.content or ()):
        place = f"{where}.content[{number}]"
        if block.type == "tool_result" and message.role == "user":
            chat.begin("tool", place, block.tool_use_id)
            if block.is_error:
                chat.add_text("The tool failed.")  # Chat templates have no other way to say so.
            result = validate(_ToolResult, {"content": block.content}, place)
            for position, part in enumerate(result.content):
                _add_content(chat, part, f"{place}.content[{position}]", tools)
            begun = False
            continue
        if not begun:
            chat.begin(message.role, where)
            begun = True
        # An assistant's other blocks record the work of Anthropic's own tools, and are left out.
        if message.role != "assistant" or block.type == "text":
            _add_content(chat, block, place, tools)
        elif block.type == "tool_use":
            name = required(block.name, f"{place}.name")
            chat.add_call(block.id, name, block.input, f"{place}.input")
        elif block.type == "thinking":
            chat.add_thinking(block.thinking)
    if not message.content:
        chat.begin(message.role, where)


def _add_content(chat: ChatBuilder, block: _Content, where: str, tools: dict[str, Json]) -> None:
    if block.type == "text":
        chat.add_text(required(block.text, f"{where}.text"))
    elif block.type in ("image", "document"):
        _add_source(chat, block, where)
    elif block.type == "search_result":
        found = validate(_SearchResult, {"content": block.content}, where).content
        chat.add_text("\n".join([block.title, *(part.text for part in found)]))
    elif block.type in ("tool_reference", "tool_addition"):
        name = block.tool_name or str((block.tool.definition or block.tool).name)
        # Taking it out describes a tool only once, however often it is found.
        tool = json.dumps(tools.pop(name, None) or {"name": name}, ensure_ascii=False)
        chat.add_text(f"This tool can now be called: {tool}")
    elif block.type == "tool_removal":
        chat.add_text(f"This tool can no longer be called: {block.tool.name}")
    else:
        chat.add_unreadable(block.type, where)


def _add_source(chat: ChatBuilder, block: _Content, where: str) -> None:
    place = f"{where}.source"
    source = validate(_Source, required(block.source, place), place)
    if (block.type, source.type) == ("image", "base64"):
        url = f"data:;base64,{required(source.data, f'{place}.data')}"
        chat.add_image(url, "auto", where, "source.data")
    elif source.type == "text":
        text = required(source.data, f"{place}.data")
        chat.add_text(f"{block.title}\n{text}" if block.title else text)
    elif block.type == "image":
        chat.add_unreadable(source.type, place)
    else:
        chat.add_unreadable(block.type, where)


def _all_tools(given: _Request) -> list[_Tool]:
    """Return the request's tools, and then those that a message defines."""
    blocks = (block for message in given.messages for block in message.content or ())
    later = {str(tool.name): tool for block in blocks if (tool := block.tool.definition)}
    first = [tool for tool in given.tools if str(tool.name) not in later]
    return first + [tool.model_copy(update={"defer_loading": True}) for tool in later.values()]


def _add_tools(chat: ChatBuilder, tools: list[_Tool], choice: _ToolChoice) -> dict[str, Json]:
    """Offer the client's tools. Return those that are described only where it loads them."""
    deferred = {}
    # Anthropic's own search for tools does not run here, so nothing would load them.
    defers = not any(tool.type.startswith("tool_search") for tool in tools)
    for number, tool in enumerate(tools):
        if tool.type != "custom":
            chat.skipped_tools = True
            continue
        where = f"tools[{number}]"
        function = {
            "name": tool.name,
            "description": tool.description,
            "parameters": required(tool.input_schema, f"{where}.input_schema"),
        }
        options = {"strict": tool.strict, "defer_loading": defers and tool.defer_loading}
        chat.add_tool(function | options, where, "input_schema")
        if options["defer_loading"]:
            deferred[str(tool.name)] = function
    if choice.type == "tool":
        chat.force_tool(required(choice.name, "tool_choice.name"))
    else:
        chat.set("tool_choice", _CHOICES[choice.type], "tool_choice")
    where = "tool_choice.disable_parallel_tool_use"
    chat.set("parallel_tool_calls", not choice.disable_parallel_tool_use, where)
    return deferred
