"""Reads the user's config.toml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from veizik_base.errors import UsageError
from veizik_base.files import read_text

_MAX_BYTES = 1 << 20
MAX_THREADS = 1024
MIN_CONTEXT = 16
# The lowest and highest value of each number that a model's table may have.
_RANGES = {
    "context": (MIN_CONTEXT, 1 << 24),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repeat_penalty": (0.01, 100),
}
SAMPLING_NAMES = tuple(name for name in _RANGES if name != "context")
_WHOLE_NUMBERS = ("context", "top_k")
_TEXTS = ("model", "mode", "system")


@dataclass(frozen=True)
class Config:
    weights_check: str = "full"
    threads: int | None = None
    unified_memory: bool = False
    report_versions: bool = True
    sandbox: bool = True  # whether the engine is confined
    gpu: str | int | None = None  # the default of --gpu
    # Variables for the GPU's driver and the engine's GPU code, such as GGML_VK_DISABLE_F16.
    gpu_variables: Mapping[str, str] = field(default_factory=dict)
    # The tables under [models], by name in lower case. One that has the key "model" is an alias.
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Config:
        if not path.exists():
            return cls()
        import tomllib

        def wrong(reason: str) -> UsageError:
            return UsageError(f"{path}: {reason}.", "Correct that line, or remove it.")

        try:
            values = tomllib.loads(read_text(path, "settings file", _MAX_BYTES))
            values["models"] = _read_models(values.get("models", {}))
        except ValueError as cause:
            raise wrong(str(cause)) from cause
        except RecursionError as cause:
            raise wrong("a value is nested too deeply") from cause
        known = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in known:
                raise wrong(f"there is no setting {name!r}; the settings are {', '.join(known)}")
        config = cls(**values)
        if config.weights_check not in ("full", "quick"):
            raise wrong('weights_check must be "full" or "quick"')
        threads = config.threads
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
            raise wrong(f"threads must be a whole number from 1 to {MAX_THREADS}")
        for name in ("unified_memory", "report_versions", "sandbox"):
            if type(getattr(config, name)) is not bool:
                raise wrong(f"{name} must be true or false")
        return config

    @property
    def aliases(self) -> dict[str, str]:
        return {name: table["model"] for name, table in self.models.items() if "model" in table}

    def target(self, name: str) -> str:
        """Return the name of the model that the alias `name` stands for, or else `name` itself."""
        return self.aliases.get(name.strip().casefold(), name)


def _read_models(tables: object) -> dict[str, dict[str, Any]]:
    """Check the tables under [models]. Raise ValueError for the first mistake."""
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        raise ValueError("a model's settings go under a heading such as [models.qwen35_9b]")
    models: dict[str, dict[str, Any]] = {}
    for name, table in tables.items():
        if not name.strip() or not name.isprintable():
            raise ValueError(f"{name!r} can't be the name of a model")
        if name.strip().casefold() in models:
            raise ValueError(f"the model {name!r} has two tables")
        for setting, value in table.items():
            if fault := setting_fault(setting, value):
                raise ValueError(f"for the model {name!r}, {fault}")
        models[name.strip().casefold()] = table
    for name, table in models.items():
        target = table.get("model", "").strip().casefold()
        if target != name and "model" in models.get(target, {}):
            raise ValueError(f"the alias {name!r} must name a model, not the alias {target!r}")
    return models


def setting_fault(setting: str, value: Any) -> str:
    """Return what is wrong with this value for a model's setting, or "" if nothing is."""
    if setting in _TEXTS:
        return "" if isinstance(value, str) else f"{setting} must be text in quotes"
    if setting in _RANGES:
        (lowest, highest), whole = _RANGES[setting], setting in _WHOLE_NUMBERS
        if type(value) in ((int,) if whole else (int, float)) and lowest <= value <= highest:
            return ""
        return f"{setting} must be a {'whole ' if whole else ''}number from {lowest} to {highest}"
    if isinstance(value, dict):
        return 'a name that has a dot needs quotes, as in [models."Qwen3.5-9B"]'
    return f"there is no setting {setting!r}; the settings are {', '.join((*_TEXTS, *_RANGES))}"
