"""Lays out the text before and after an editor's cursor, for a model to fill in the middle."""

import re

from veizik.model.gguf_header import Header

_LAYOUTS = (
    "<|fim_prefix|>{before}<|fim_suffix|>{after}<|fim_middle|>",  # Qwen
    "<fim_prefix>{before}<fim_suffix>{after}<fim_middle>",  # StarCoder and Granite
    "<｜fim▁begin｜>{before}<｜fim▁hole｜>{after}<｜fim▁end｜>",  # DeepSeek
    "<|code_prefix|>{before}<|code_suffix|>{after}<|code_middle|>",  # GLM
    "[SUFFIX]{after}[PREFIX]{before}",  # Codestral
)


def infill_layout(header: Header) -> str:
    """Return a format with the fields `before` and `after`, or "" if the model lacks the tokens."""
    tokens = {"", *header.control_tokens.values()}
    return next((each for each in _LAYOUTS if tokens.issuperset(re.split(r"{\w+}", each))), "")
