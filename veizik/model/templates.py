"""The chat templates that a `template` setting can name, and the rule that chat needs one."""

import hashlib
import json
import re

from veizik.model.gguf_header import Header, read_header
from veizik.model.kinds import CHAT
from veizik.model.model import CHECKPOINT, Model
from veizik_base.errors import UsageError
from veizik_base.report import Reporter

# What stands before a turn and after it. Gemma calls its own turns "model", and has no system role.
_TURNS = {
    "chatml": ("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "gemma": ("<start_of_turn>ROLE\n", "<end_of_turn>\n"),
    "llama3": ("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>"),
    "phi3": ("<|ROLE|>\n", "<|end|>\n"),
}


def chosen_template(model: Model) -> str:
    """Return the Jinja text that replaces the template in the weights, or "" if none does."""
    chosen: str = model.settings.get("template", "")
    if chosen not in _TURNS:
        return chosen
    before, after = map(json.dumps, _TURNS[chosen])
    own = "model" if chosen == "gemma" else "assistant"
    role = '("model" if it.role == "assistant" else "user")' if chosen == "gemma" else "it.role"
    opening = before.replace("ROLE", f'" + {role} + "')
    turns = "{% for it in messages %}{{ " + f"{opening} + it.content + {after}" + " }}{% endfor %}"
    return (
        turns + "{% if add_generation_prompt %}{{ " + before.replace("ROLE", own) + " }}{% endif %}"
    )


def mentions_tools(template: str) -> bool:
    return bool(re.search(r"\{[{%][^{}]*\btools\b", template))


def template_digest(model: Model) -> str:
    return hashlib.sha256(text.encode()).hexdigest() if (text := chosen_template(model)) else ""


def warn_if_no_template(model: Model, reporter: Reporter) -> None:
    """Say at an import or a pull what `chat` would otherwise be the first to say."""
    if model.kind == CHAT and (first := model.variants[0]).type != CHECKPOINT:
        try:
            require_template(model, read_header(first.paths[0]))
        except UsageError as error:
            reporter.warn(f"{error.message} {error.hint}")


def require_template(model: Model, header: Header) -> None:
    """Raise UsageError if nothing says how to write a conversation. The engine would guess."""
    if not (chosen_template(model) or header.chat_template):
        raise UsageError(
            f"{model.key} has no chat template, so it can only continue a text.",
            f'In config.toml, under [models."{model.key}"], set `template` to a .jinja file or to '
            f"one of {', '.join(_TURNS)}. If it is an embedding model, set `pooling` instead.",
        )
