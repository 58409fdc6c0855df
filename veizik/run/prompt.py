"""A run's prompt in the form that the engine takes, and its length in tokens."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veizik.engine.server import Server
from veizik.model.templates import require_template
from veizik.prompt.control_tokens import escaper
from veizik.prompt.normalise import normalise
from veizik.prompt.thinking import thinking_fields, thinks_by_default
from veizik.run.settings import RunSettings
from veizik_base.errors import UsageError

if TYPE_CHECKING:
    from veizik.prompt.images import Picture

_TEMPLATE_TOKENS = 96
_TOKENS_AROUND_A_PICTURE = 16
_LARGEST_GUESS = 4096


@dataclass(frozen=True)
class Prompt:
    value: Any  # token ids, or text with pictures
    length: int


@dataclass(frozen=True)
class PromptInput:
    """The user's text and pictures, before tokenising. Each picture has a label before it."""

    text: str
    chat: bool
    pictures: tuple[tuple[str, Picture], ...] = ()

    @classmethod
    def load(cls, settings: RunSettings) -> PromptInput:
        pictures: list[tuple[str, Picture]] = []
        if settings.has_media:
            from veizik.prompt.images import load_picture
            from veizik.prompt.video import load_video

            assert settings.image_max_pixels and settings.video_max_pixels and settings.video_fps
            for path in settings.image or ():
                pictures.append(("", load_picture(Path(path), settings.image_max_pixels)))
            if settings.video:
                video = Path(settings.video)
                for at, frame in load_video(video, settings.video_fps, settings.video_max_pixels):
                    pictures.append((f"<{at:.1f} seconds>", frame))
        return cls(settings.prompt or "", bool(settings.chat), tuple(pictures))

    def likely_length(self) -> int:
        """Guess the length in tokens. The guess is capped, so that a long text wastes no memory."""
        text = min(len(self.text.encode()), _LARGEST_GUESS) + (_TEMPLATE_TOKENS if self.chat else 2)
        return text + sum(picture.tokens + _TOKENS_AROUND_A_PICTURE for _, picture in self.pictures)

    def prepare(self, server: Server) -> Prompt:
        """Apply the chat template if it is wanted, and have the engine count the tokens."""
        text = normalise(server.verified.weights.header, self.text)
        if self.chat:
            request = self._conversation(server)
            text = server.call("/apply-template", request)["prompt"]
            if self.pictures:
                length = server.call("/v1/chat/completions/input_tokens", request)["input_tokens"]
                data = [picture.data_url.partition(",")[2] for _, picture in self.pictures]
                return Prompt({"prompt_string": text, "multimodal_data": data}, length)
        tokens = server.call("/tokenize", {"content": text, "add_special": True})["tokens"]
        if not tokens:
            raise UsageError("The prompt is empty.", "Give some text to continue.")
        return Prompt(tokens, len(tokens))

    def _conversation(self, server: Server) -> dict[str, Any]:
        verified = server.verified
        require_template(verified.model, verified.weights.header)
        escape = escaper(verified.weights.header)
        content: Any = escape(self.text)
        if self.pictures:
            parts: list[dict[str, Any]] = []
            for words, picture in self.pictures:
                parts += [{"type": "text", "text": words}] if words else []
                parts.append({"type": "image_url", "image_url": {"url": picture.data_url}})
            content = [*parts, {"type": "text", "text": content}]
        thinking = thinks_by_default(verified.model, server.call)
        opening = [{**it, "content": escape(it["content"])} for it in verified.settings.opening()]
        messages = [*opening, {"role": "user", "content": content}]
        return {"messages": messages, **thinking_fields(thinking)}
