"""Rewrites a schema's regular expression in the few forms that the engine enforces.

The engine matches a pattern against the JSON text between the quotes, not against the string, and
ignores a pattern with any syntax that it does not know. So each character becomes a class of code
points that knows JSON's escapes. The result may match fewer strings than the original.
"""

import re
import sys
import warnings
from collections.abc import Iterable
from functools import cache

# The standard library's parser has no public name. It gives lists of (operation, value) pairs.
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MAX_COUNT = 2000  # The engine refuses a larger minimum, and ignores a larger maximum.
_MAX_PATTERN = 2000
_Ranges = list[tuple[int, int]]  # code points, with both ends included

_ANY_TEXT = r"[\s\S]*"
_NAMED_GROUP = re.compile(r"(?<!\\)\(\?<\w+>")  # as JavaScript writes it
_END_OF_TEXT = re.compile(r"(?<!\\)\\z")  # Python knows this form of \Z only from 3.14.
_NEEDS_ESCAPE: _Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0xD800, 0xDFFF)]
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "\n": "n", "\r": "r", "\t": "t"}
_ASCII = {"DIGIT": "[0-9]", "WORD": "[0-9A-Z_a-z]", "SPACE": "[ \t\n\r]"}
# Validators disagree beyond ASCII, so a negated class leaves out whatever any of them counts.
_WIDEST = {"DIGIT": r"\d", "WORD": r"[\w\x80-\U0010ffff]", "SPACE": r"[\s\ufeff]"}
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)
_ASSERTIONS = (_parser.AT, _parser.ASSERT, _parser.ASSERT_NOT, _parser.FAILURE)


class CountTooLargeError(Exception):
    """The pattern or the minimum length repeats something more than MAX_COUNT times."""


def text_pattern(shortest: int, longest: int | None) -> str:
    """Return the engine's pattern for any text of that length."""
    return f"^{_Writer(fold=False).sequence(_within(_parser.parse(_ANY_TEXT), shortest, longest))}$"


def engine_pattern(pattern: str, shortest: int, longest: int | None) -> str | None:
    """Return the engine's form of `pattern`, or None if it has none. Look-arounds are dropped."""
    if len(pattern) > _MAX_PATTERN:
        return None
    pattern = _END_OF_TEXT.sub(r"\\Z", _NAMED_GROUP.sub("(", pattern))
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern)
        writer = _Writer(fold=bool(parsed.state.flags & re.IGNORECASE))
        least, most = parsed.getwidth()
        # Lengths can be kept only while one part varies, so padding must not add a second.
        if least == most or most < shortest or (not shortest and longest is None):
            parsed = _padded(parsed, pattern, shortest)
        return f"^{writer.sequence(_within(parsed, shortest, longest))}$"
    except (re.error, ValueError, OverflowError, RecursionError):
        return None


def _padded(parsed: Any, pattern: str, shortest: int) -> Any:
    """Allow any text at an end that has no anchor.

    With neither anchor, the pattern alone is one way to match, and the one that is usually meant.
    """
    if not parsed:
        return _parser.parse(_ANY_TEXT)
    items, free = list(parsed), list(_parser.parse(_ANY_TEXT))
    operations = _parser.AT_BEGINNING, _parser.AT_BEGINNING_STRING
    anchors = re.sub(r"\\[^AZ]|\[(?:\\.|[^\]\\])*\]", "", pattern)
    starts = items[0][0] is _parser.AT and items[0][1] in operations
    if not re.search(r"\$|\\Z", anchors) and (starts or parsed.getwidth()[1] < shortest):
        items += free
    elif items[-1] == (_parser.AT, _parser.AT_END) and not re.search(r"\^|\\A", anchors):
        items = free + items
    return _parser.SubPattern(parsed.state, items)


def _within(parsed: Any, shortest: int, longest: int | None) -> Any:
    """Keep to the lengths, if a single repeat is all that varies the pattern's length."""
    items: list[Any] = []
    for operation, value in parsed:
        plain_group = operation is _parser.SUBPATTERN and not value[1]
        items += value[-1] if plain_group else [(operation, value)]
    widths = [_parser.SubPattern(parsed.state, [item]).getwidth() for item in items]
    varying = [place for place, (low, high) in enumerate(widths) if low != high]
    if len(varying) != 1 or items[varying[0]][0] not in _REPEATS:
        return parsed
    operation, (low, high, body) = items[varying[0]]
    step, widest = body.getwidth()
    if step != widest:
        return parsed
    rest = sum(width for width, _ in widths) - low * step
    low = max(low, -((rest - shortest) // step))
    high = high if longest is None else min(high, (longest - rest) // step)
    if low > high:
        return parsed
    items[varying[0]] = operation, (low, high, body)
    return items


class _Writer:
    """Writes a parsed pattern. It raises ValueError for what a grammar can't express."""

    def __init__(self, *, fold: bool) -> None:
        self._fold = fold

    def sequence(self, items: Any) -> str:
        return "".join(self._item(operation, value) for operation, value in items)

    def _item(self, operation: Any, value: Any) -> str:
        if operation in _ASSERTIONS:
            return ""
        if operation is _parser.SUBPATTERN:
            fold = self._fold or bool(value[1] & re.IGNORECASE)
            return _Writer(fold=fold).sequence(value[-1])
        if operation is _parser.BRANCH:
            return f"({'|'.join(map(self.sequence, value[1]))})"
        if operation not in _REPEATS:
            return _json_characters(self._characters(operation, value))
        low, high, body = value
        if low > MAX_COUNT:
            raise CountTooLargeError
        if high <= MAX_COUNT:
            text, count = self.sequence(body), f"{low},{high}"
        else:
            text = "|".join(self._non_empty(body))
            count = f"{low if body.getwidth()[0] else 0},"
        # With braces the engine makes a rule of the group, so nested counts are not multiplied.
        return f"({text}){{{count}}}" if text and high else ""

    def _non_empty(self, body: Any) -> list[str]:
        """Return alternatives that repeat to the same strings as `body`, and are never empty.

        The engine refuses to repeat without end what may be empty, as in `(a*b?)*`.
        """
        if body.getwidth()[0]:
            return [self.sequence(body)]
        inner = []
        for operation, value in body:
            if operation is _parser.BRANCH:
                inner += value[1]
            elif operation is _parser.SUBPATTERN or (operation in _REPEATS and value[1]):
                inner.append(value[-1])
        return [text for each in inner for text in self._non_empty(each)]

    def _characters(self, operation: Any, value: Any) -> _Ranges:
        if operation is _parser.LITERAL:
            return [(value, value)]
        if operation is _parser.ANY:
            return _complement([(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)])
        if operation is _parser.NOT_LITERAL:
            value = [(_parser.NEGATE, None), (_parser.LITERAL, value)]
        elif operation is not _parser.IN:
            raise ValueError(operation)
        negated = value[0][0] is _parser.NEGATE
        ranges: _Ranges = []
        for kind, member in value[negated:]:
            if kind is _parser.CATEGORY:
                opposite, name = "NOT" in member.name, member.name.rpartition("_")[2]
                found = _matching((_ASCII if opposite == negated else _WIDEST)[name])
                ranges += _complement(found) if opposite else found
            else:
                ranges.append(member if kind is _parser.RANGE else (member, member))
        if negated and self._fold:
            others = [code ^ 0x20 for code in range(0x41, 0x7B) if _has(ranges, code)]
            ranges += [(code, code) for code in others if chr(code).isalpha()]
        return _complement(ranges) if negated else ranges


def _json_characters(ranges: _Ranges) -> str:
    """Return a pattern for the JSON spelling of one character in `ranges`."""
    plain = _complement(_complement(ranges) + _NEEDS_ESCAPE)
    escaped = [ord(letter) for char, letter in _SHORT_ESCAPES.items() if _has(ranges, ord(char))]
    choices = [_class(plain)] if plain else []
    if escaped:
        choices.append(rf"[\\]{_class((code, code) for code in escaped)}")
    if not choices:
        raise ValueError("no character of the class can be written")
    return f"({'|'.join(choices)})" if escaped else choices[0]


def _class(ranges: Iterable[tuple[int, int]]) -> str:
    def spelt(code: int) -> str:
        return f"\\x{code:02x}" if code < 0x100 else f"\\U{code:08x}"

    spans = (spelt(low) if low == high else f"{spelt(low)}-{spelt(high)}" for low, high in ranges)
    return f"[{''.join(spans)}]"


def _has(ranges: _Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _complement(ranges: _Ranges) -> _Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


@cache
def _matching(one_character: str) -> _Ranges:
    count = 0x80 if one_character in _ASCII.values() else sys.maxunicode + 1
    runs = re.finditer(f"{one_character}+", "".join(map(chr, range(count))))
    return [(run.start(), run.end() - 1) for run in runs]
