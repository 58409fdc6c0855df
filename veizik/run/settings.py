"""Holds a run's options, fills in their defaults, and compares them with a checkpoint's."""

from __future__ import annotations

import os
from typing import Any

from msgspec.structs import asdict, replace

from veizik.engine.launch import DEFAULT_IMAGE_PIXELS
from veizik.engine.memory.plan import GpuChoice
from veizik.model.model import Model
from veizik.prompt.sampling import sampling_settings
from veizik_base.errors import UsageError
from veizik_base.schema import Schema

_DEFAULTS = {"tokens": 128, "ignore_eos": False, "chat": False}
_MEDIA_DEFAULTS = {
    "image_max_pixels": DEFAULT_IMAGE_PIXELS,
    "video_max_pixels": 1 << 18,
    "video_fps": 2.0,
}
_MEDIA_OPTIONS = ("image", "video", *_MEDIA_DEFAULTS)
_SAMPLING_DEFAULTS = {"temperature": 0.7, "top_p": 0.95, "top_k": 40}
# Files may move before a run is resumed, so the weights are compared by digest instead.
_MAY_CHANGE_ON_RESUME = ("weights", "image", "video", "gpu")
MAX_SEED = (1 << 63) - 1


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def does_not_apply(option: str, hint: str) -> UsageError:
    return UsageError(f"{option} does not apply to this model", hint)


class RunSettings(Schema, frozen=True):
    """The options of one run. None means that the user did not give that option."""

    prompt: str | None = None
    tokens: int | None = None
    ignore_eos: bool | None = None
    chat: bool | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    mode: str | None = None
    weights: str | None = None
    context: int | None = None
    threads: int | None = None
    gpu: GpuChoice = None
    checkpoint_every: int | None = None
    image: list[str] | None = None
    video: str | None = None
    image_max_pixels: int | None = None
    video_max_pixels: int | None = None
    video_fps: float | None = None

    @property
    def has_media(self) -> bool:
        return bool(self.image or self.video)

    @property
    def uses_sampling(self) -> bool:
        return any(getattr(self, name) is not None for name in ("seed", *_SAMPLING_DEFAULTS))

    def check_applies(self, model: Model) -> None:
        for name in _MEDIA_OPTIONS:
            if getattr(self, name) is not None and flag(name) not in model.options:
                reads = "text and images" if "--image" in model.options else "text"
                raise does_not_apply(flag(name), f"{model.key} reads {reads} only.")

    def with_defaults(self, model: Model) -> RunSettings:
        """Fill in every default, so that a saved run records what was really used."""
        defaults: dict[str, Any] = dict(_DEFAULTS)
        if self.has_media:
            defaults |= {**_MEDIA_DEFAULTS, "chat": True}
        if self.uses_sampling:
            advice = sampling_settings(model, {})
            defaults |= {
                name: advice.get(name, usual) for name, usual in _SAMPLING_DEFAULTS.items()
            }
            defaults["seed"] = int.from_bytes(os.urandom(4)) >> 1
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def resumed_from(self, recorded: RunSettings, mode_used: str) -> RunSettings:
        """Return the recorded settings. Raise UsageError if any that were given again differ."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        earlier = asdict(recorded) | {"mode": mode_used}
        differences = [
            _describe(name, earlier[name])
            for name, value in given.items()
            if name not in _MAY_CHANGE_ON_RESUME and value != earlier[name]
        ]
        if differences:
            raise UsageError(
                f"The checkpoint was made with other settings: it has {', '.join(differences)}.",
                "Leave those out to continue it, or leave out --resume to start again.",
            )
        return replace(
            recorded, **{name: given[name] for name in _MAY_CHANGE_ON_RESUME if name in given}
        )


def _describe(name: str, value: object) -> str:
    if name == "prompt":
        return "another prompt"
    return f"no {flag(name)}" if value is None or value is False else f"{flag(name)} {value}"
