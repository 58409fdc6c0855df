"""Translates a request of Anthropic's Messages API to a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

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
from veizik.serve.dialects.translation import ChatBuilder, Translation, unsupported_type
from veizik.serve.errors import required

_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


class _Source(JsonObject):
    type: str
    data: str | None = None


class _Content(JsonObject):
    """A block that may stand in a message or in a tool's result."""

    type: str
    text: str | None = None
    title: str = ""
    source: Any = None  # Its form depends on the type.


class _Block(_Content):
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: Any = None
    tool_use_id: str = ""
    is_error: bool = False
    content: Any = None  # Its form depends on the type.


class _ToolResult(JsonObject):
    content: Annotated[JsonList[_Content], BeforeValidator(as_parts)] = []


class _Message(JsonObject):
    role: Literal["system", "user", "assistant"]
    content: Annotated[JsonList[_Block], BeforeValidator(as_parts)]


class _Text(JsonObject):
    type: Literal["text"]
    text: str


class _Tool(JsonObject):
    type: str = "custom"
    name: Any = None
    description: Any = None
    input_schema: Any = None
    strict: Any = None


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
            chat.add_text(block.text)
    for number, message in enumerate(given.messages):
        _add_message(chat, message, f"messages[{number}]")
    _add_tools(chat, given.tools, given.tool_choice)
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


def _add_message(chat: ChatBuilder, message: _Message, where: str) -> None:
    """Add a message. Each tool result in a user's becomes a message of its own."""
    begun = False
    for number, block in enumerate(message.content):
        place = f"{where}.content[{number}]"
        if block.type == "tool_result" and message.role == "user":
            _add_result(chat, block, place)
            begun = False
            continue
        if not begun:
            chat.begin(message.role, where)
            begun = True
        if message.role == "user" or block.type == "text":
            _add_content(chat, block, place)
        elif message.role == "system":
            raise unsupported_type(block.type, place, "A system message holds only text.")
        elif block.type == "tool_use":
            name = required(block.name, f"{place}.name")
            chat.add_call(block.id, name, block.input, f"{place}.input")
        elif block.type in ("thinking", "redacted_thinking"):
            chat.add_thinking(block.thinking)
        else:
            instead = "An assistant's message holds text, thinking and tool_use."
            raise unsupported_type(block.type, place, instead)
    if not message.content:
        chat.begin(message.role, where)


def _add_result(chat: ChatBuilder, block: _Block, where: str) -> None:
    chat.begin("tool", where, block.tool_use_id)
    if block.is_error:
        chat.add_text("The tool failed.")  # Chat templates have no other way to say so.
    for number, part in enumerate(validate(_ToolResult, {"content": block.content}, where).content):
        _add_content(chat, part, f"{where}.content[{number}]")


def _add_content(chat: ChatBuilder, block: _Content, where: str) -> None:
    if block.type == "text":
        chat.add_text(required(block.text, f"{where}.text"))
    elif block.type == "image":
        instead = "This server fetches no address and stores no file. Send the image as base64."
        data = _source_data(block, "base64", where, instead)
        chat.add_image(f"data:;base64,{data}", "auto", where, "source.data")
    elif block.type == "document":
        text = _source_data(block, "text", where, "Send the document's plain text.")
        chat.add_text(f"{block.title}\n{text}" if block.title else text)
    else:
        raise unsupported_type(block.type, where, "Send text, an image or a plain-text document.")


def _source_data(block: _Content, kind: str, where: str, instead: str) -> str:
    where = f"{where}.source"
    source = validate(_Source, required(block.source, where), where)
    if source.type != kind:
        raise unsupported_type(source.type, where, instead)
    return required(source.data, f"{where}.data")


def _add_tools(chat: ChatBuilder, tools: list[_Tool], choice: _ToolChoice) -> None:
    for number, tool in enumerate(tools):
        if tool.type != "custom":
            chat.skipped_tools = True
            continue
        where = f"tools[{number}]"
        function = {
            "name": tool.name,
            "description": tool.description,
            "parameters": required(tool.input_schema, f"{where}.input_schema"),
            "strict": tool.strict,
        }
        chat.add_tool(function, where, "input_schema")
    if choice.type == "tool":
        chat.force_tool(required(choice.name, "tool_choice.name"))
    else:
        chat.set("tool_choice", _CHOICES[choice.type], "tool_choice")
    where = "tool_choice.disable_parallel_tool_use"
    chat.set("parallel_tool_calls", not choice.disable_parallel_tool_use, where)
