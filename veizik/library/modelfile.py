"""Turns the SYSTEM, PARAMETER, MESSAGE and TEMPLATE of an Ollama model into its settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veizik.library.go_template import to_jinja
from veizik.model.context import trained_context
from veizik.model.gguf_header import Header
from veizik.model.kinds import CHAT, kind_of
from veizik.site.config import SAMPLING_NAMES, setting_fault
from veizik_base.errors import InputError
from veizik_base.files import read_text
from veizik_base.schema import JsonReader, Schema

MODELFILE_LAYERS = ("system", "params", "messages", "template", "prompt")
_MAX_BYTES = 1 << 20
_PARAMETERS = {"num_ctx": "context", "num_predict": "max_tokens"} | {
    name: name for name in (*SAMPLING_NAMES, "stop")
}


class _Message(Schema, frozen=True):
    role: str
    content: str = ""


def read_modelfile(layers: Mapping[str, Path], header: Header) -> tuple[dict[str, Any], list[str]]:
    """Return the settings in a model's layers, and a phrase for each thing that is left out."""
    settings: dict[str, Any] = {}
    left_out: list[str] = []

    def text(layer: str, absent: str = "") -> str:
        path = layers.get(layer)
        return read_text(path, f"{layer} layer", _MAX_BYTES) if path else absent

    def bring(what: str, setting: str, value: object) -> None:
        if fault := setting_fault(setting, value):
            left_out.append(f"{what} ({fault})")
        else:
            settings[setting] = value

    reader = JsonReader("Its Modelfile", InputError)
    for name, value in reader.parse(text("params", "{}"), dict[str, Any]).items():
        if name not in _PARAMETERS:
            left_out.append(f"PARAMETER {name[:60]}")
        elif name == "num_ctx" and isinstance(value, int):  # Ollama lowers it in the same way.
            bring("PARAMETER num_ctx", "context", min(value, trained_context(header)))
        elif not (name == "num_predict" and value in (-1, -2, 0)):  # These mean no limit.
            bring(f"PARAMETER {name}", _PARAMETERS[name], value)
    messages = reader.parse(text("messages", "[]"), list[_Message])
    system = [text("system"), *(each.content for each in messages if each.role == "system")]
    if any(system):
        bring("SYSTEM", "system", "\n\n".join(filter(None, system)))
    if turns := [each.to_json() for each in messages if each.role != "system"]:
        bring("MESSAGE", "messages", turns)

    template = text("template") or text("prompt")
    # Ollama gives this template to every model that has none.
    if kind_of(header) != CHAT or re.fullmatch(r"(\{\{\s*\.Prompt\s*\}\})?", template.strip()):
        return settings, left_out
    uses_tools_or_thinking = re.search(r"\.(Tools|Think|IsThinkSet)\b", template)
    if uses_tools_or_thinking and header.chat_template:
        return settings, [*left_out, "TEMPLATE (the file's own is used, for tools and thinking)"]
    try:
        bring("TEMPLATE", "template", to_jinja(template))
        left_out += ["the tools and thinking of TEMPLATE"] if uses_tools_or_thinking else []
    except ValueError as fault:
        left_out.append(f"TEMPLATE ({fault})")
    return settings, left_out
