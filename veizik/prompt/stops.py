"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopFinder:
    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = [string for string in strings if string]
        self._first_letters = {string[0] for string in self._strings}
        self._held = ""
        self.found = ""

    def feed(self, piece: str) -> str:
        """Return the text that can no longer be part of a stop string."""
        if not self._strings:
            return piece
        text = self._held + piece
        hits = [
            (at + len(stop), at, stop) for stop in self._strings if (at := text.find(stop)) >= 0
        ]
        if hits:
            # The one that ends first, so that the result does not depend on the pieces.
            _, start, self.found = min(hits)
            self._held = ""
            return text[:start]
        for start, letter in enumerate(text):
            if letter in self._first_letters:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._strings):
                    self._held = tail
                    return text[:start]
        self._held = ""
        return text

    def flush(self) -> str:
        """Return the text that was held back as the possible start of a stop string."""
        held, self._held = self._held, ""
        return held
