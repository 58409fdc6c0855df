"""Writes the file that a user sends to support. It holds no secret and no prompt."""

import json
import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from veizik import __version__
from veizik.device.licensee import Licensee
from veizik.device.status import Status
from veizik.site import Site
from veizik_base.errors import VeizikError
from veizik_base.files import write_output
from veizik_base.times import iso_time
from veizik_installer.store import Store

_LEFT_OUT = "[left out]"
_VARIABLES = re.compile("(?i)(VEIZIK|HF|XDG|SSL|CUDA|GGML|VK|GITHUB)_.*|.*_(PROXY|CA_BUNDLE)")
# Any other text in config.toml could be a prompt.
_SHOWN_TEXTS = ("weights_check", "gpu", "model", "mode", "pooling")
# An error may quote an address's password or query, a token given as a path, or a line of TOML.
_PRIVATE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=\w\?)\S+|\b(vz[ex]|hf)_\w{30,}|(?<=not valid TOML ).*"
)


def write_report(site: Site, checks: list[dict[str, str]], path: Path) -> None:
    report = {
        "format": 1,
        "created_at": iso_time(time.time()),
        "version": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "install": _unless_broken(lambda: _install(site)),
        "status": _unless_broken(lambda: _status(site)),
        "settings": _unless_broken(lambda: _with_texts(asdict(site.config), _shown_setting)),
        "variables_set": sorted(filter(_VARIABLES.fullmatch, os.environ)),
        "checks": checks,
    }
    safe = _with_texts(report, lambda _, text: _PRIVATE.sub(_LEFT_OUT, text))
    write_output(path, json.dumps(safe, indent=2, default=str).encode() + b"\n")


def _install(site: Site) -> dict[str, Any]:
    installed = Store(site.data).installed()
    if installed is None:
        return {}
    return {"engine": installed.pack.to_json(), "models": installed.model_versions}


def _status(site: Site) -> dict[str, Any]:
    licensee = Licensee.of(site, Store(site.data).licensor())
    return asdict(Status.of(site, licensee.records.standing(remember=False), licensee))


def _unless_broken(read: Callable[[], object]) -> object:
    """A report is wanted most when something is broken, and its checks then say what is."""
    try:
        return read()
    except (VeizikError, OSError):
        return None


def _shown_setting(name: str, text: str) -> str:
    return text if name in _SHOWN_TEXTS else _LEFT_OUT


def _with_texts(value: object, change: Callable[[str, str], str], name: str = "") -> object:
    """Return nested data with each text replaced by `change(its key, the text)`."""
    if isinstance(value, dict):
        return {key: _with_texts(item, change, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change, name) for item in value]
    return change(name, value) if isinstance(value, str) else value
