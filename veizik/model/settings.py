"""Combines a model's own settings with those that config.toml gives it or an alias of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from veizik.model.kinds import kind_with
from veizik.model.model import Model
from veizik.model.modes import find_mode
from veizik.site.config import SAMPLING_NAMES, WEIGHTS_SETTINGS, Config
from veizik_base.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The defaults for one model. A flag or a request overrides them."""

    context: int | None = None
    mode: str | None = None
    system: str = ""
    messages: Sequence[Mapping[str, str]] = ()  # They open every conversation.
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    truncate: bool = False
    sampling: Mapping[str, float] = field(default_factory=dict)

    def opening(self, system: Sequence[Mapping[str, Any]] = ()) -> list[Mapping[str, Any]]:
        """Return the start of a conversation, whose own `system` messages replace the default."""
        default = [{"role": "system", "content": self.system}] if self.system else []
        return [*(system or default), *self.messages]


def settings_table(config: Config, name: str, model: Model) -> dict[str, Any]:
    """Return the model's own settings, under the user's, under those of the alias `name`."""
    values = dict(model.settings)
    for known_as in reversed(model.names):
        values |= config.settings_of(known_as)
    values |= config.models.get(config.alias(name), {})
    values.pop("model", None)
    return values


def with_weights_settings(config: Config, model: Model) -> Model:
    """Return the model with the user's `template` and `pooling`, and the kind that follows."""
    table = settings_table(config, "", model)
    own = {**model.settings, **{name: table[name] for name in WEIGHTS_SETTINGS if name in table}}
    kind = kind_with(own["pooling"]) if "pooling" in own else model.kind
    return structs.replace(model, settings=own, kind=kind)


def settings_for(config: Config, name: str, model: Model) -> ModelSettings:
    values = settings_table(config, name, model)
    try:
        mode = find_mode(values["mode"]).name if "mode" in values else None
    except UsageError as cause:
        raise UsageError(f"config.toml, for {model.key}: {cause.message}", cause.hint) from cause
    return ModelSettings(
        context=values.get("context"),
        mode=mode,
        system=values.get("system", ""),
        messages=values.get("messages", ()),
        stop=values.get("stop", ()),
        max_tokens=values.get("max_tokens"),
        truncate=values.get("truncate", False),
        sampling={setting: values[setting] for setting in SAMPLING_NAMES if setting in values},
    )


def with_sampling(model: Model, settings: ModelSettings) -> Model:
    """Return the model with the settings' sampling values in place of the catalogue's advice."""
    if not settings.sampling:
        return model
    advice = {
        way: {**model.sampling.get(way, {}), **settings.sampling} for way in ("plain", "thinking")
    }
    return structs.replace(model, sampling=advice)
