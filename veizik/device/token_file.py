"""Reads an enrolment token from a file. No error quotes the file's text."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from veizik.site import TOKEN_FILE
from veizik_base.errors import InputError, UsageError
from veizik_base.files import read_text, user_path
from veizik_licensing import protocol

_MAX_BYTES = 16 << 10
LIKE_A_TOKEN = re.compile("vz[ex]_[0-9a-f]{16}")
_SAVE = "Save the token that `veizik enrolment create` printed in a file, with nothing else."


@dataclass(frozen=True)
class Token:
    text: str = field(repr=False)

    @property
    def ephemeral(self) -> bool:
        return protocol.is_ephemeral(self.text)


_last_read: dict[str, Token] = {}


def current_token() -> Token:
    """Return the token that VEIZIK_TOKEN_FILE holds now, or else the last that it held.

    A secret can be replaced or removed while a server runs, and a pipe can be read only once.
    """
    name = os.environ[TOKEN_FILE]
    if name not in _last_read:
        _last_read[name] = read_token(name)
    elif os.path.isfile(name):  # noqa: PTH113 (it raises no error)
        with suppress(InputError):
            _last_read[name] = read_token(name)
    return _last_read[name]


def read_token(name: str | Path) -> Token:
    """Return the token in a file, which may also have blank lines and comments.

    Raises InputError if there is not exactly one, and UsageError if `name` is itself a token.
    """
    if LIKE_A_TOKEN.search(str(name)) and not os.path.lexists(name):
        raise UsageError("A token was given in place of the name of its file.", _SAVE)
    path = user_path(name)
    text = read_text(path, "token file", _MAX_BYTES)
    lines = (line.strip().strip("\ufeff\x1a\"'").strip() for line in text.split("\n"))
    found = [line for line in lines if line and not line.startswith("#")]
    if len(found) != 1:
        fault = "has more than one line" if found else "is empty"
        raise InputError(f"The token file {path} {fault}.", _SAVE)
    try:
        return Token(protocol.parse_token(found[0]))
    except UsageError:
        raise InputError(f"The file {path} does not hold an enrolment token.", _SAVE) from None
