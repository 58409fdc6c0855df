"""Keeps text from being read as the tokens and tags that give a conversation its structure."""

import re
from collections.abc import Callable

from veizik.model.gguf_header import Header
from veizik.prompt.normalise import normalise

# Qwen's tags are not control tokens, but its template and the engine act on them. The first two
# pairs are escaped only on request, because an API client may write them on purpose.
THINK_TAGS = ("<think>", "</think>")
CALL_TAGS = ("<tool_call>", "</tool_call>")
_RESPONSE_TAGS = ("<tool_response>", "</tool_response>")
_ZERO_WIDTH_SPACE = "\u200b"


def escaper(header: Header, *tags: str) -> Callable[[str], str]:
    """Return a function that normalises text, then escapes its control tokens and `tags`.

    Each gets a zero-width space after its first character. The engine tokenises a conversation
    after the template has joined it, so it can't tell a typed `<|im_end|>` from the template's own.
    """
    spellings = [*_RESPONSE_TAGS, *tags, *(t for t in header.control_tokens.values() if len(t) > 1)]
    starts = re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings))})).", re.DOTALL)
    return lambda text: starts.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", normalise(header, text))
