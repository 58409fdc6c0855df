"""Parses the TOML that people write, and names the line and the character of a mistake."""

import re
from typing import Any

_MAX_DOTS = 8
_TEXT_OR_COMMENT = (
    r'(?s)"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*+"
)
_LONG_KEY = rf"(?a)(?:\.[ \t]*+[\w-]++[ \t]*+){{{_MAX_DOTS}}}"
_CURLY_QUOTE = "[\u2018-\u201f\xab\xbb]"


class TomlError(Exception):
    """The text is not usable TOML. `reason` is a clause."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")
        self.line, self.reason = line, reason


def parse_toml(text: str) -> dict[str, Any]:
    import tomllib

    # tomllib's time and memory grow with the square of the number of parts in a key.
    bare = re.sub(_TEXT_OR_COMMENT, lambda found: "x" + "\n" * found[0].count("\n"), text)
    if key := re.search(_LONG_KEY, bare):
        raise TomlError(bare.count("\n", 0, key.start()) + 1, "a key has too many dots")
    try:
        return tomllib.loads(text)
    except RecursionError as cause:
        line = bare.count("\n", 0, max(0, bare.find("[[["))) + 1
        raise TomlError(line, "a value is nested too deeply") from cause
    except ValueError as cause:
        reason, _, place = str(cause).partition(" (at ")
        found = re.search(r"line (\d+), column (\d+)\)\Z", place)
        lines = (text if found else text.rstrip()).split("\n")
        line, column = map(int, found.groups()) if found else (len(lines), len(lines[-1]) + 1)
        rest = lines[line - 1][column - 1 :][:20]
        reason = reason[:200] + f", at {rest!r}" * bool(rest)
        reason = _stray_character(lines[line - 1], column) or reason
        raise TomlError(line, f"this is not valid TOML ({reason})") from cause


def _stray_character(line: str, column: int) -> str:
    """Name what a word processor or a web page has put in the place of plain punctuation."""
    import unicodedata

    # The parser stops at a stray character, but passes a curly quote that should end a text.
    found = re.match(r"[^\0-\x7f]", line[column - 1 :]) or re.search(_CURLY_QUOTE, line)
    if not found:
        return ""
    name = f"U+{ord(found[0]):04X} {unicodedata.name(found[0], '')}".strip()
    return f"it has the character {name}; use plain spaces, and straight quotes around text"
