"""Finds the settings that config.toml gives a model, under any of its names or an alias."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from veizik.model.model import Model
from veizik.model.modes import find_mode
from veizik.site.config import SAMPLING_NAMES, Config
from veizik_base.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The defaults of `chat` and `serve` for one model. A flag or a request overrides them."""

    context: int | None = None
    mode: str | None = None
    system: str = ""
    sampling: Mapping[str, float] = field(default_factory=dict)


def settings_for(config: Config, name: str, model: Model) -> ModelSettings:
    """Return the model's settings. If `name` is an alias, the alias's values take precedence."""
    values: dict[str, Any] = {}
    for known_as in reversed(model.names):
        values |= config.settings_of(known_as)
    values |= config.models.get(config.alias(name), {})
    try:
        mode = find_mode(values["mode"]).name if "mode" in values else None
    except UsageError as cause:
        raise UsageError(f"config.toml, for {model.key}: {cause.message}", cause.hint) from cause
    return ModelSettings(
        context=values.get("context"),
        mode=mode,
        system=values.get("system", ""),
        sampling={setting: values[setting] for setting in SAMPLING_NAMES if setting in values},
    )


def with_sampling(model: Model, settings: ModelSettings) -> Model:
    """Return the model with the user's sampling values in place of the catalogue's advice."""
    if not settings.sampling:
        return model
    advice = {
        way: {**model.sampling.get(way, {}), **settings.sampling} for way in ("plain", "thinking")
    }
    return structs.replace(model, sampling=advice)
