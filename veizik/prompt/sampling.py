"""Fills in sampling settings from the catalogue, and keeps penalties off the prompt."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from veizik.model.model import Model
from veizik.site.config import SAMPLING_NAMES


def sampling_settings(
    model: Model, chosen: Mapping[str, Any], *, thinking: bool = False, prose: bool = True
) -> dict[str, Any]:
    """Return `chosen`, with the catalogue's advice for each setting that is absent or None."""
    advice = model.sampling.get("thinking" if thinking else "plain", {})
    settings = {name: advice[name] for name in SAMPLING_NAMES if name in advice}
    if not prose or chosen.get("temperature") == 0:
        # Code and JSON must repeat themselves, and temperature 0 asks for the likeliest token.
        settings.pop("presence_penalty", None)
    return settings | {name: value for name, value in chosen.items() if value is not None}


def penalises_prompt(settings: Mapping[str, Any]) -> bool:
    """Return True if a request with these settings needs a `PromptBias`."""
    return bool(settings.get("presence_penalty") or settings.get("frequency_penalty"))


@dataclass(frozen=True)
class PromptBias:
    """Cancels the presence and frequency penalties that the engine gives the prompt's tokens.

    They are meant for generated tokens. On a prompt they would discourage quoting it, and ending
    the turn. A bias is constant, so a token of the prompt never gets the presence penalty, even
    once it has been generated. Every other case comes out as in OpenAI's API.
    """

    repeat_penalty: float  # the engine's default, which a weights file may set
    media_marker: str  # the text that stands for an image in a rendered prompt

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> Self:
        defaults = properties["default_generation_settings"]["params"]
        return cls(defaults["repeat_penalty"], properties["media_marker"])

    def tokenize_request(self, prompt: str) -> dict[str, Any]:
        """Return the body that asks the engine for the tokens that it counts in a prompt."""
        return {"content": prompt.split(self.media_marker), "add_special": True}

    def fields(self, settings: Mapping[str, Any], prompt: list[int]) -> dict[str, Any]:
        """Return the request's logit_bias, with the bias for the prompt added."""
        presence = settings.get("presence_penalty", 0)
        frequency = settings.get("frequency_penalty", 0)
        # The engine adds the bias, divides by the repeat penalty, and then subtracts the others.
        scale = settings.get("repeat_penalty", self.repeat_penalty)
        bias = dict(settings.get("logit_bias", {}))
        for token, count in Counter(prompt).items():
            bias[str(token)] = bias.get(str(token), 0) + scale * (presence + frequency * count)
        return {"logit_bias": bias}
