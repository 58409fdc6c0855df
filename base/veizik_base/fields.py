"""Reads checked values from a JSON object, key by key. `schema` reads a whole class from one."""

from __future__ import annotations

import json
import re
from typing import Any, NoReturn, TypeVar

from veizik_base.errors import IntegrityError, UnavailableError, VeizikError

DIGEST = re.compile(r"[0-9a-f]{64}")

_T = TypeVar("_T")


class Fields:
    """One JSON object. Unknown keys are ignored, so that a later release can add some.

    A wrong or missing value raises `error`, naming `what` and the key, with `hint`.
    """

    def __init__(
        self, value: object, what: str, error: type[VeizikError] = IntegrityError, hint: str = ""
    ) -> None:
        self._what, self._error, self._hint = what, error, hint
        if not isinstance(value, dict):
            self.fail("it is not a JSON object")
        self.raw: dict[str, Any] = value

    @classmethod
    def parse(
        cls, data: bytes | str, what: str, error: type[VeizikError] = IntegrityError, hint: str = ""
    ) -> Fields:
        try:
            value = json.loads(data)
        except (ValueError, RecursionError) as cause:
            raise error(f"{what} is damaged: it is not JSON ({cause}).", hint) from cause
        return cls(value, what, error, hint)

    def fail(self, reason: str) -> NoReturn:
        raise self._error(f"{self._what} is damaged: {reason}.", self._hint)

    def expect_format(self, newest: int) -> int:
        """Return the format version, refusing one that only a later release understands."""
        found = self.integer("format", minimum=1)
        if found > newest:
            raise UnavailableError(
                f"{self._what} is in format {found}; this veizik reads up to format {newest}.",
                "Upgrade veizik.",
            )
        return found

    def has(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, str, "text", default)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, bool, "true or false", default)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 0) -> int:
        value = self._get(key, int, "a whole number", default)
        if value < minimum:
            self.fail(f"'{key}' is below {minimum}")
        return value

    def digest(self, key: str) -> str:
        value = self.text(key)
        if not DIGEST.fullmatch(value):
            self.fail(f"'{key}' is not 64 hexadecimal digits")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        values: list[object] = self._get(key, list, "a list", [])
        texts = tuple(value for value in values if isinstance(value, str))
        if len(texts) != len(values):
            self.fail(f"'{key}' is not a list of text")
        return texts

    def child(self, key: str) -> Fields:
        """Return the object under `key`, or an empty one if the key is absent."""
        return self._wrap(self._get(key, dict, "an object", {}))

    def children(self, key: str) -> list[Fields]:
        values: list[object] = self._get(key, list, "a list", [])
        return [self._wrap(value) for value in values]

    def _wrap(self, value: object) -> Fields:
        return Fields(value, self._what, self._error, self._hint)

    def _get(self, key: str, kind: type[_T], description: str, default: _T | None) -> _T:
        value = self.raw.get(key)
        if value is None:
            value = default
        if value is None:
            self.fail(f"'{key}' is missing")
        # The type must match exactly, because isinstance takes True for an int.
        if type(value) is not kind:
            self.fail(f"'{key}' is not {description}")
        return value
