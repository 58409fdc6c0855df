"""Bounds on a conversation's length, so that few need counting.

Counting costs the engine as much as reading a cached prompt does, and most requests are an earlier
one with a little more at its end.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

_REMEMBERED = 1024
# A token is at least one byte. Twice that allows for what a template adds to each message.
_TOKENS_FOR_A_BYTE = 2


class Lengths:
    def __init__(self, template_tokens: int) -> None:
        """`template_tokens` is what the template makes of the shortest conversation with a tool."""
        self._template_tokens = template_tokens
        self._known: dict[bytes, int] = {}

    def at_most(self, parts: Sequence[bytes]) -> tuple[int, bytes]:
        """The bound for these settings and messages, and the key to `remember` the truth by."""
        tokens, digest = self._template_tokens, hashlib.sha256()
        for part in parts:
            digest.update(part)
            tokens = self._known.get(digest.digest(), tokens + _TOKENS_FOR_A_BYTE * len(part))
        return tokens, digest.digest()

    def remember(self, key: bytes, tokens: int) -> None:
        self._known.pop(key, None)
        self._known[key] = tokens
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
