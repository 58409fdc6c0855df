"""Reads a licence's key and password. A password is never an argument."""

import sys
from typing import Annotated

import typer

from veizik_base.errors import UsageError
from veizik_base.files import decode_text

KeyOption = Annotated[str | None, typer.Option("--key", metavar="KEY", help="The licence key.")]
PasswordFlag = Annotated[
    bool, typer.Option("--password-stdin", help="Read the password from standard input.")
]

_MAX_BYTES = 16 << 10
_EXAMPLE = "Pipe it in: `veizik ... --password-stdin < password.txt`."


def read_credentials(key: str | None, from_stdin: bool) -> tuple[str, str] | None:
    """Return the key and password, or None without --key. A mistyped key is refused first."""
    from veizik_licensing.licence_key import parse_key

    if key is None and from_stdin:
        raise UsageError("--password-stdin needs --key.", "Add `--key KEY`.")
    return None if key is None else (parse_key(key), read_password(from_stdin))


def read_password(from_stdin: bool, *, new: bool = False) -> str:
    """Read one line from stdin as it is, spaces included. At a terminal, ask without echo."""
    if sys.stdin and sys.stdin.isatty():
        password = _ask("New password: " if new else "Password: ")
        if new and _ask("The same again: ") != password:
            raise UsageError("The two passwords differ.", "Try again.")
    elif from_stdin and sys.stdin:
        text = decode_text(sys.stdin.buffer.read(_MAX_BYTES + 1), "password", _MAX_BYTES)
        password, _, rest = text.partition("\n")
        if rest.strip():
            raise UsageError("The password has more than one line.", "Remove the other lines.")
    else:
        raise UsageError("A password is needed, and there is no terminal to ask at.", _EXAMPLE)
    if not password:
        raise UsageError("The password is empty.", _EXAMPLE)
    return password


def _ask(prompt: str) -> str:
    import getpass

    try:
        return getpass.getpass(prompt)
    except EOFError:
        return ""
