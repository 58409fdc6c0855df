"""Rewrites a client's messages in a form that every chat template accepts."""

from __future__ import annotations

import asyncio
import base64
import itertools
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from veizik.engine.launch import DEFAULT_IMAGE_PIXELS
from veizik.prompt.images import Picture, load_picture
from veizik.prompt.turns import Call, Turn, keep_thinking
from veizik.serve.answers.bodies import ChatRequest, Part, ToolCall, check_depth, parse_json
from veizik.serve.engine import CALL_TAG, EngineInfo
from veizik.serve.errors import ApiError, invalid, quoted, required
from veizik_base.errors import InputError

_THINKING = re.compile(r"\s*<think>\n?(.*?)(\n?</think>\s*|\Z)", re.DOTALL)
_INSTRUCTING = ("system", "developer")
_MAX_IMAGES = 256
_LOW_DETAIL_PIXELS = 512 * 512
# Images are decoded one at a time, since a large photo takes hundreds of megabytes to decode.
_DECODER = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class _Image:
    place: str  # in the request
    url: str
    detail: str
    may_refuse: bool
    part: dict[str, Any] = field(default_factory=lambda: {"type": "image_url"})  # for the engine


class Conversation:
    """Checked and escaped messages.

    A client sends its whole history at every turn, so refusing any of it would end the session.
    What the model can't take is refused only in the last message of a chat with no tools, where
    someone can still change it. Anywhere else, a line of text stands in its place.
    """

    def __init__(self, request: ChatRequest, engine: EngineInfo, instruction: str = "") -> None:
        """`instruction` is for this answer alone, so it goes last."""
        self.images: list[_Image] = []
        self._engine = engine
        given = request.messages
        uses_tools = bool(request.tools) or any(message.role == "tool" for message in given)
        system: list[str] = []
        turns: list[Turn] = []
        for number, message in enumerate(given):
            where, role = f"messages[{number}]", message.role
            may_refuse = not uses_tools and (number == len(given) - 1 or role in _INSTRUCTING)
            if role == "user":
                required(message.content, f"{where}.content")
            parts: list[Any] = [
                self._part(part, role, f"{where}.content[{place}]", may_refuse=may_refuse)
                for place, part in enumerate(message.content or ())
            ]
            if role == "assistant":
                calls = [_call(call) for call in message.tool_calls]
                turns.append(Turn(role, parts, message.reasoning_content, calls))
            elif role not in _INSTRUCTING:
                # A system message among a turn's results must not part them from their calls.
                place = len(turns)
                while role == "tool" and place and turns[place - 1].parts[:1] == ["<system>"]:
                    place -= 1
                turns.insert(place, Turn(role, parts, call_id=message.tool_call_id))
            elif not turns:
                system.append("\n".join(parts))
            elif any(parts):
                # Few templates take one here, and at the front it would change the whole prompt.
                turns.append(Turn("user", ["<system>", *parts, "</system>"]))
        turns[:0] = [Turn(it["role"], [it["content"]]) for it in engine.settings.messages]
        turns = engine.rules.arrange(
            [*turns, Turn("user", [instruction])] if instruction else turns
        )
        if uses_tools and engine.rules.drops_thinking:
            keep_thinking(turns)
        if leading := "\n\n".join(filter(None, system or [engine.settings.system])):
            turns.insert(0, Turn("system", [leading]))
        self.messages = [_message(turn, engine.escape) for turn in turns]

    def continue_last(self, *, thinking: bool, as_json: bool) -> tuple[str | None, bool]:
        """Return which field of the assistant's last message to continue, and whether to think.

        The field is None for a new turn. A message with nothing to continue is dropped.
        """
        last = self.messages[-1]
        if "tool_calls" in last or CALL_TAG in last["content"]:
            return None, thinking
        closed = False
        if self._engine.thinks is not None and (tagged := _THINKING.match(last["content"])):
            last |= {"reasoning_content": tagged[1], "content": last["content"][tagged.end() :]}
            closed = bool(tagged[2])
        if as_json and last["content"] and not _is_unfinished_json(last["content"]):
            return None, thinking  # Agents ask for their last, finished answer again as JSON.
        if last["content"] or (closed and last["reasoning_content"]):
            return "content", False
        if thinking and last.get("reasoning_content"):
            return "reasoning_content", True
        self.messages.pop()
        return None, thinking and not closed

    async def load_images(self) -> None:
        """Decode and re-encode each image, so that the engine never parses a client's file."""
        loop, engine, tokens = asyncio.get_running_loop(), self._engine, 0
        for image in self.images:
            try:
                picture = await loop.run_in_executor(_DECODER, _decode, image)
            except ApiError:
                if image.may_refuse:
                    raise
                image.part.update(type="text", text=_left_out("image", "it could not be opened"))
                continue
            image.part["image_url"] = {"url": picture.data_url}
            tokens += picture.tokens
            if tokens > engine.context:
                raise engine.too_long("messages", f"its images alone take at least {tokens}")

    def _part(self, part: Part, role: str, place: str, *, may_refuse: bool) -> str | dict[str, Any]:
        if part.text is not None or part.type in ("text", "refusal"):
            return required(part.text, f"{place}.text")
        if part.type != "image_url":
            reason = f"{quoted(part.type)} is not supported here. Send text, or an image in base64."
            fault = invalid(f"{place}.type", reason)
        elif not self._engine.vision:
            fault = invalid(place, _no_vision(self._engine), "images_not_supported")
        elif part.image_url is None or role not in ("user", "tool"):
            fault = invalid(place, "an image needs an image_url, in a user or tool message.")
        elif len(self.images) == _MAX_IMAGES:
            fault = invalid(place, f"a request may have at most {_MAX_IMAGES} images.")
        else:
            self.images.append(_Image(place, part.image_url.url, part.image_url.detail, may_refuse))
            return self.images[-1].part
        if may_refuse:
            raise fault
        return _left_out(part.type.removesuffix("_url"), "this model can't be shown it")


def _left_out(kind: str, reason: str) -> str:
    return f"[An attachment ({kind[:40]}) is left out, because {reason}.]"


def _message(turn: Turn, escape: Callable[[str], str]) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    for is_text, group in itertools.groupby(turn.parts or [""], lambda part: isinstance(part, str)):
        run = list(group)
        # Lines are joined before escaping, or a control token could be spelt across two.
        parts += [{"type": "text", "text": escape("\n".join(run))}] if is_text else run
    only_text = len(parts) == 1 and "text" in parts[0]
    content = parts[0]["text"] if only_text else parts
    message: dict[str, Any] = {"role": turn.role, "content": content}
    if turn.role == "tool":
        message["tool_call_id"] = escape(turn.call_id)
    if turn.thinking:
        message["reasoning_content"] = escape(turn.thinking)
    for call in turn.calls:
        text = json.dumps(escape_json(call.arguments, escape), ensure_ascii=False)
        function = {"name": escape(call.name), "arguments": text}
        entry = {"id": escape(call.id), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    return message


def escape_json(value: Any, escape: Callable[[str], str]) -> Any:
    """Apply `escape` to every key and string in a JSON value."""
    if isinstance(value, dict):
        return {escape(key): escape_json(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_json(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _call(call: ToolCall) -> Call:
    """Templates need an object, so arguments of any other form become its one text field."""
    written = call.function.arguments or {}
    with suppress(ValueError):
        arguments = parse_arguments(written) if isinstance(written, str) else written
        if isinstance(arguments, dict):
            return Call(call.id, call.function.name, check_depth(arguments))
    return Call(call.id, call.function.name, {"arguments": str(written)})


def parse_arguments(text: str) -> Any:
    """Parse a call's arguments. Of a call that was cut short, return what it had so far."""
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        partial = from_json(text.encode(errors="replace"), allow_partial="trailing-strings")
        return parse_json(json.dumps(partial))  # This refuses numbers that are not finite.


def _is_unfinished_json(text: str) -> bool:
    if not (text := text.lstrip()).startswith(("{", "[")):
        return False
    try:
        from_json(text.encode(errors="replace"), allow_partial=True)
        json.JSONDecoder().raw_decode(text)
    except ValueError as cause:
        return isinstance(cause, json.JSONDecodeError)
    return False


def _decode(image: _Image) -> Picture:
    head, _, data = image.url.partition(",")
    head, param = head.lower(), f"{image.place}.image_url"
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise invalid(
            param,
            "this server fetches no address and reads no file. "
            "Send the image inline, as data:image/png;base64,...",
            "invalid_image_url",
        )
    try:
        content = base64.urlsafe_b64decode(f"{data}==")  # It takes either alphabet.
    except ValueError as cause:
        raise invalid(param, "the image is not in base64.", "invalid_image") from cause
    pixels = _LOW_DETAIL_PIXELS if image.detail == "low" else DEFAULT_IMAGE_PIXELS
    try:
        return load_picture(content, pixels)
    except InputError as cause:
        raise invalid(param, f"{cause.message} {cause.hint}", "invalid_image") from cause


def _no_vision(engine: EngineInfo) -> str:
    key = engine.model.key
    if "--image" in engine.model.options:
        return f"the vision projector is missing. Pull {key} again, and restart the server."
    return f"{key} does not take images. Send text alone, or serve a model with vision."
