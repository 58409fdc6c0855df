"""Reads the user's config.toml."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from veizik.site.spelling import plain_name
from veizik.site.toml_file import TomlError, parse_toml
from veizik_base.errors import InputError, UsageError
from veizik_base.files import read_text
from veizik_base.pace import DEFAULT_CONNECTIONS, MAX_CONNECTIONS, Limits

_MAX_BYTES = 1 << 20
MAX_THREADS = 1024
MIN_CONTEXT = 16
# The lowest and highest value of each number that a model's table may have.
_RANGES = {
    "context": (MIN_CONTEXT, 1 << 24),
    "max_tokens": (1, 1 << 30),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repeat_penalty": (0.01, 100),
}
SAMPLING_NAMES = tuple(name for name in _RANGES if name not in ("context", "max_tokens"))
_WHOLE_NUMBERS = ("context", "max_tokens", "top_k")
_NUMBERS = {"threads", "download_connections", "download_rate"}  # the numbers outside the tables
_TEXTS = ("model", "mode", "system")
# These say how to read the weights, so they hold in every command, and no alias can have its own.
WEIGHTS_SETTINGS = ("template", "pooling")
TEMPLATE_NAMES = ("chatml", "gemma", "llama3", "phi3")
_POOLINGS = ("mean", "cls", "last", "rank")
# A test of each other setting's value, and what it must be.
_FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "stop": (
        lambda it: _is_list(it, lambda stop: isinstance(stop, str) and 0 < len(stop) <= 1024, 64),
        'a list of up to 64 short texts, as in ["User:"]',
    ),
    "messages": (
        lambda it: _is_list(it, _is_message, 1024),
        'a list such as [{role = "user", content = "Hi"}, {role = "assistant", content = "Ahoy"}]',
    ),
    "template": (
        lambda it: isinstance(it, str) and (it in TEMPLATE_NAMES or _is_jinja(it)),
        f"a .jinja file, Jinja text that uses `messages`, or one of {', '.join(TEMPLATE_NAMES)}",
    ),
    "pooling": (lambda it: it in _POOLINGS, f"one of {', '.join(_POOLINGS)}, in quotes"),
    "truncate": (lambda it: isinstance(it, bool), "true or false"),
}


@dataclass(frozen=True)
class Config:
    weights_check: str = "full"
    threads: int | None = None
    unified_memory: bool = False
    report_versions: bool = True
    save_prompts: bool = True  # whether chat and serve keep the engine's state on disk
    sandbox: bool = True  # whether the engine is confined
    download_connections: int = DEFAULT_CONNECTIONS
    download_rate: float | None = None  # megabytes a second
    gpu: str | int | None = None  # the default of --gpu
    # Variables for the GPU's driver and the engine's GPU code, such as GGML_VK_DISABLE_F16.
    gpu_variables: Mapping[str, str] = field(default_factory=dict)
    # The tables under [models], by name in lower case. One that has the key "model" is an alias.
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Config:
        if not path.exists():
            return cls()

        def wrong(reason: str) -> UsageError:
            return UsageError(f"{path}: {reason}.", "Correct that line, or remove it.")

        try:
            values = parse_toml(read_text(path, "settings file", _MAX_BYTES))
            values["models"] = _read_models(values.get("models", {}), path.parent)
            values["gpu_variables"] = _read_variables(values.get("gpu_variables", {}))
            if "gpu" in values:
                values["gpu"] = _read_gpu(values["gpu"])
        except (TomlError, ValueError) as cause:
            raise wrong(str(cause)) from cause
        for name in values.keys() & _NUMBERS:
            values[name] = _as_number(name, values[name])
        known = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in known:
                settings = ", ".join(known)
                raise wrong(f"there is no setting {name[:60]!r}; the settings are {settings}")
        config = cls(**values)
        if config.weights_check not in ("full", "quick"):
            raise wrong('weights_check must be "full" or "quick"')
        for name, most in ("threads", MAX_THREADS), ("download_connections", MAX_CONNECTIONS):
            if type(count := values.get(name, 1)) is not int or not 1 <= count <= most:
                raise wrong(f"{name} must be a whole number from 1 to {most}")
        if (
            type(rate := values.get("download_rate", 1)) not in (int, float)
            or not 0.01 <= rate < 1e6
        ):
            raise wrong("download_rate must be a number of megabytes a second, from 0.01 up")
        for name in ("unified_memory", "report_versions", "save_prompts", "sandbox"):
            if type(getattr(config, name)) is not bool:
                raise wrong(f"{name} must be true or false")
        return config

    @property
    def download_limits(self) -> Limits:
        rate = self.download_rate
        return Limits(self.download_connections, round(rate * 1e6) if rate else None)

    @cached_property
    def aliases(self) -> dict[str, str]:
        return {name: table["model"] for name, table in self.models.items() if "model" in table}

    def alias(self, name: str) -> str:
        """Return the alias that `name` is a spelling of, or else ""."""
        return next((it for it in self._tables.get(plain_name(name), ()) if it in self.aliases), "")

    def target(self, name: str) -> str:
        """Return the name of the model that the alias `name` stands for, or else `name` itself."""
        return self.aliases.get(self.alias(name), name)

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return the settings under any spelling of a model's name. An alias's are left out."""
        tables = (it for it in self._tables.get(plain_name(name), ()) if it not in self.aliases)
        return {setting: value for it in tables for setting, value in self.models[it].items()}

    @cached_property
    def _tables(self) -> dict[str, list[str]]:
        by_plain_name: dict[str, list[str]] = {}
        for name in self.models:
            by_plain_name.setdefault(plain_name(name), []).append(name)
        return by_plain_name


def parse_gpu(text: str) -> int | str | None:
    """Return a GPU's number, several joined by commas, "all" or "none". None means a mistake."""
    choice = text.strip().lower()
    if choice in ("all", "none"):
        return choice
    words = [word.strip() for word in choice.split(",")]
    if not all(word.isdecimal() and len(word) <= 9 for word in words):
        return None
    numbers = list(dict.fromkeys(map(int, words)))
    return numbers[0] if len(numbers) == 1 else ",".join(map(str, numbers))


def _read_gpu(value: object) -> int | str:
    if type(value) not in (int, str) or (choice := parse_gpu(str(value))) is None:
        raise ValueError('gpu must be a GPU\'s number, several as in "0,1", "all" or "none"')
    return choice


def _read_variables(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError("the GPU's variables go under the heading [gpu_variables]")
    for name, value in table.items():
        if not re.fullmatch(r"(?a)[A-Za-z_]\w*", name):
            raise ValueError(f"in [gpu_variables], {name[:60]!r} can't be a variable's name")
        if type(value) not in (int, str) or "\0" in str(value):
            raise ValueError(f"in [gpu_variables], {name[:60]} must be text or a whole number")
    return {name: str(value) for name, value in table.items()}


def _as_number(setting: str, value: Any) -> Any:
    """Take a number in quotes as its flag would. Return any other value as it is."""
    if not isinstance(value, str) or setting not in (*_RANGES, *_NUMBERS):
        return value
    if setting == "context" and (found := re.fullmatch(r"([0-9]{1,9})[kK]", value.strip())):
        return int(found[1]) * 1024
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return value


def _read_models(tables: object, folder: Path) -> dict[str, dict[str, Any]]:
    """Check the tables under [models]. Raise ValueError for the first mistake."""
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        raise ValueError("a model's settings go under a heading such as [models.qwen35_9b]")
    models: dict[str, dict[str, Any]] = {}
    for name, table in tables.items():
        if not name.strip() or not name.isprintable():
            raise ValueError(f"{name[:100]!r} can't be the name of a model")
        if name.strip().casefold() in models:
            raise ValueError(f"the model {name!r} has two tables")
        try:
            models[name.strip().casefold()] = read_settings(table, folder)
        except ValueError as fault:
            raise ValueError(f"for the model {name[:100]!r}, {fault}") from None
    for name, table in models.items():
        target = table.get("model", "").strip().casefold()
        if target != name and "model" in models.get(target, {}):
            raise ValueError(f"the alias {name!r} must name a model, not the alias {target!r}")
        if target and (own := [setting for setting in WEIGHTS_SETTINGS if setting in table]):
            raise ValueError(f"{own[0]} belongs in the table of {target!r}, not of its alias")
    return models


def read_settings(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Check the table of a file in `folder`. Raise ValueError, with a clause, for a mistake."""
    settings = {setting: _as_number(setting, value) for setting, value in table.items()}
    if isinstance(stop := settings.get("stop"), str):
        settings["stop"] = [stop]
    if isinstance(name := settings.get("template"), str) and name.endswith(".jinja"):
        path = folder / os.path.expanduser(name)  # noqa: PTH111 (never raises)
        try:
            settings["template"] = read_text(path, "template", _MAX_BYTES)
        except InputError as cause:
            raise ValueError(f"the template can't be read: {cause.message.rstrip('.')}") from None
    for setting, value in settings.items():
        if fault := setting_fault(setting, value):
            raise ValueError(fault)
    return settings


def _is_list(value: object, fits: Callable[[Any], bool], most: int) -> bool:
    return isinstance(value, list) and len(value) <= most and all(map(fits, value))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {"role", "content"}:
        return False
    return value["role"] in ("user", "assistant") and isinstance(value["content"], str)


def _is_jinja(text: str) -> bool:
    return "messages" in text and ("{{" in text or "{%" in text)


def setting_fault(setting: str, value: Any) -> str:
    """Return what is wrong with this value for a model's setting, or "" if nothing is."""
    if setting in _TEXTS:
        return "" if isinstance(value, str) else f"{setting} must be text in quotes"
    if setting in _RANGES:
        (lowest, highest), whole = _RANGES[setting], setting in _WHOLE_NUMBERS
        if type(value) in ((int,) if whole else (int, float)) and lowest <= value <= highest:
            return ""
        return f"{setting} must be a {'whole ' if whole else ''}number from {lowest} to {highest}"
    if setting in _FORMS:
        fits, form = _FORMS[setting]
        return "" if fits(value) else f"{setting} must be {form}"
    if isinstance(value, dict):
        return 'a name that has a dot needs quotes, as in [models."Qwen3.5-9B"]'
    settings = ", ".join((*_TEXTS, *_RANGES, *_FORMS))
    return f"there is no setting {setting[:60]!r}; the settings are {settings}"
