"""Keeps a user's text from turning into the tokens that mark out a conversation."""

from __future__ import annotations

import re
from collections.abc import Callable

from veizik.gguf_header import Header

_ZERO_WIDTH_SPACE = "\u200b"


def defuser(header: Header) -> Callable[[str], str]:
    """Return a function that breaks each spelling of a control token, invisibly.

    The engine tokenises a conversation after its template has joined it up, so nothing else can
    tell the template's `<|im_end|>` from one that was typed.
    """
    spellings = [text for text in header.control_tokens.values() if len(text) > 1]
    if not spellings:
        return lambda text: text
    starts = re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings))})).", re.DOTALL)
    return lambda text: starts.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
