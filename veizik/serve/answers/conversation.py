"""Rewrites a client's messages in a form that every chat template accepts."""

from __future__ import annotations

import asyncio
import base64
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from veizik.engine.launch import DEFAULT_IMAGE_PIXELS
from veizik.prompt.images import Picture, load_picture
from veizik.serve.answers.bodies import ImageUrl, Message, ToolCall, check_depth, parse_json
from veizik.serve.engine import CALL_TAG, EngineInfo
from veizik.serve.errors import invalid, required
from veizik_base.errors import InputError

_THINKING = re.compile(r"\s*<think>\n?(.*?)(\n?</think>\s*|\Z)", re.DOTALL)
_MAX_IMAGES = 256
_LOW_DETAIL_PIXELS = 512 * 512
# Images are decoded one at a time, since a large photo takes hundreds of megabytes to decode.
_DECODER = ThreadPoolExecutor(1)


@dataclass
class Conversation:
    messages: list[dict[str, Any]] = field(default_factory=list)
    # Each image's place in the request, and the empty part that `load_images` fills for it.
    images: list[tuple[str, ImageUrl, dict[str, Any]]] = field(default_factory=list)

    @classmethod
    def read(
        cls, messages: list[Message], engine: EngineInfo, instruction: str = ""
    ) -> Conversation:
        """Check and escape messages. System messages and `instruction` are merged, and go first."""
        self, system = cls(), []
        for number, message in enumerate(messages):
            where = f"messages[{number}]"
            content = self._content(message, where, engine)
            if message.role in ("system", "developer"):
                system.append(content)
                continue
            entry: dict[str, Any] = {"role": message.role, "content": content}
            if message.role == "tool":
                entry["tool_call_id"] = engine.escape(message.tool_call_id)
            elif message.role == "assistant":
                if message.reasoning_content:
                    entry["reasoning_content"] = engine.escape(message.reasoning_content)
                if message.tool_calls:
                    entry["tool_calls"] = [
                        _call(call, f"{where}.tool_calls[{place}]", engine.escape)
                        for place, call in enumerate(message.tool_calls)
                    ]
            self.messages.append(entry)
        system = system or [engine.escape(engine.system)]
        if leading := "\n\n".join(filter(None, (*system, instruction))):
            self.messages.insert(0, {"role": "system", "content": leading})
        return self

    def continue_last(
        self, engine: EngineInfo, *, thinking: bool, as_json: bool
    ) -> tuple[str | None, bool]:
        """Return which field of the assistant's last message to continue, and whether to think.

        The field is None for a new turn. A message with nothing to continue is dropped.
        """
        last = self.messages[-1]
        if "tool_calls" in last or CALL_TAG in last["content"]:
            return None, thinking
        closed = False
        if engine.thinks is not None and (tagged := _THINKING.match(last["content"])):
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

    def _content(self, message: Message, where: str, engine: EngineInfo) -> Any:
        if message.role != "assistant":
            required(message.content, f"{where}.content")
        parts: list[dict[str, Any]] = []
        texts: list[str] = []

        # Parts are joined before escaping, or a control token could be spelt across two.
        def joined() -> str:
            text = engine.escape("\n".join(texts))
            texts.clear()
            return text

        for number, part in enumerate(message.content or ()):
            place = f"{where}.content[{number}]"
            if part.type != "image_url":
                texts.append(required(part.text, f"{place}.text"))
                continue
            if not engine.vision:
                raise invalid(place, _no_vision(engine), "images_not_supported")
            if part.image_url is None or message.role not in ("user", "tool"):
                raise invalid(place, "an image needs an image_url, in a user or tool message.")
            if len(self.images) == _MAX_IMAGES:
                raise invalid(place, f"a request may have at most {_MAX_IMAGES} images.")
            parts += [{"type": "text", "text": joined()}] if texts else []
            parts.append({"type": "image_url"})
            self.images.append((place, part.image_url, parts[-1]))
        if not parts:
            return joined()
        return [*parts, {"type": "text", "text": joined()}] if texts else parts

    async def load_images(self, engine: EngineInfo) -> None:
        """Decode and re-encode each image, so that the engine never parses a client's file."""
        loop, tokens = asyncio.get_running_loop(), 0
        for place, image, part in self.images:
            picture = await loop.run_in_executor(_DECODER, _decode, image, place)
            part["image_url"] = {"url": picture.data_url}
            tokens += picture.tokens
            if tokens > engine.context:
                raise engine.too_long("messages", f"its images alone take at least {tokens}")


def escape_json(value: Any, escape: Callable[[str], str]) -> Any:
    """Apply `escape` to every key and string in a JSON value."""
    if isinstance(value, dict):
        return {escape(key): escape_json(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_json(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _call(call: ToolCall, where: str, escape: Callable[[str], str]) -> dict[str, Any]:
    arguments = call.function.arguments
    try:
        if isinstance(arguments, str):
            arguments = parse_arguments(arguments) if arguments.strip() else {}
        if not isinstance(arguments, dict):
            raise ValueError("it is another kind of value")
        check_depth(arguments)
    except ValueError as cause:
        raise invalid(f"{where}.function.arguments", f"not a JSON object: {cause}.") from cause
    text = json.dumps(escape_json(arguments, escape), ensure_ascii=False)
    function = {"name": escape(call.function.name), "arguments": text}
    return {"id": escape(call.id), "type": "function", "function": function}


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


def _decode(image: ImageUrl, place: str) -> Picture:
    head, _, data = image.url.partition(",")
    head, param = head.lower(), f"{place}.image_url"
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
