"""A chat's options, and the settings that can be changed during a chat."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veizik.model.model import Model
from veizik.prompt.thinking import cannot_think
from veizik.site.config import SAMPLING_NAMES, setting_fault
from veizik_base.errors import UsageError

if TYPE_CHECKING:
    from veizik.engine.memory.plan import GpuChoice

_WHOLE = {"seed": (0, (1 << 31) - 1), "max_tokens": (1, 1 << 30), "context": (64, 1 << 24)}
SETTINGS = (*SAMPLING_NAMES, *_WHOLE)


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """A chat's options. None leaves the choice to config.toml, the model and the machine."""

    weights: Path | None = None
    mode: str | None = None
    context: int | None = None
    threads: int | None = None
    gpu: GpuChoice = None
    thinking: bool | None = None
    sampling: Mapping[str, float | None] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    interactive: bool = False
    save: bool = True  # whether the engine's state may be kept on disk
    changed: Mapping[str, Any] = field(default_factory=dict)  # by /set or /think, for --continue

    def change(self, name: str, value: Any) -> ChatOptions:
        """Return these options with one of `SETTINGS`, or "thinking", changed."""
        new = (
            {"sampling": {**self.sampling, name: value}}
            if name in SAMPLING_NAMES
            else {name: value}
        )
        return replace(self, changed={**self.changed, name: value}, **new)

    def keeping(self, changed: Mapping[str, Any], *, same_model: bool) -> ChatOptions:
        """Apply an earlier chat's changes, except where a flag has been given."""
        options = self
        for name in (*SETTINGS, "thinking"):
            given = self.sampling.get(name) if name in SAMPLING_NAMES else getattr(self, name)
            suits = same_model or name not in ("context", "thinking")
            if given is None and suits and (value := changed.get(name)) is not None:
                value = bool(value) if name == "thinking" else read_setting([name, str(value)])[1]
                options = options.change(name, value)
        return options

    def check_applies(self, model: Model) -> None:
        if self.thinking and cannot_think(model):
            raise thinking_error(model)


def thinking_error(model: Model) -> UsageError:
    return UsageError("Thinking does not apply to this model", f"{model.key} has no such switch.")


def read_setting(words: list[str]) -> tuple[str, Any]:
    """Return a setting's name and its value, which is None for the default."""
    name = words[0].lstrip("-").replace("-", "_")
    if name not in SETTINGS:
        raise UsageError(f"There is no setting {name[:100]}.", f"There are {', '.join(SETTINGS)}.")
    if len(words) != 2:
        raise UsageError(f"{name} takes one value.", f"Type /set {name} and a number, or default.")
    if words[1] == "default":
        return name, None
    value: Any = words[1]
    with suppress(ValueError):
        value = int(value) if value.lstrip("-").isdecimal() else float(value)
    if name in _WHOLE:
        lowest, highest = _WHOLE[name]
        fits = type(value) is int and lowest <= value <= highest
        fault = "" if fits else f"{name} must be a whole number from {lowest} to {highest}"
    else:
        fault = setting_fault(name, value)
    if fault:
        raise UsageError(f"{fault}.", f"Type /set {name} and such a number, or default.")
    return name, value
