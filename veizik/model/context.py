"""Sets how many tokens of context a command gets when the user does not say, and the most."""

from __future__ import annotations

from typing import TYPE_CHECKING

from veizik_base.errors import UsageError

if TYPE_CHECKING:
    from veizik.model.gguf_header import Header

DEFAULT_CONTEXT = 4096
# A conversation grows, so `chat` starts with more, and `tune` leaves room for that.
CHAT_CONTEXT = 16384
# A coding agent needs room for long instructions, its tools and the files that it reads.
AGENT_CONTEXT = 65536


def trained_context(header: Header) -> int:
    """Return the most tokens that the model was trained to hold."""
    return header.number("context_length") or 1 << 20


def require_trained_context(header: Header, context: int) -> None:
    if context > (longest := trained_context(header)):
        raise UsageError(
            f"--context {context} is more than this model's {longest:,} tokens.",
            "Give a smaller one.",
        )
