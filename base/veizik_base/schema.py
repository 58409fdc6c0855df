"""Classes whose annotations describe a JSON format, so that msgspec reads and writes them.

These are msgspec Structs: copy one with `msgspec.structs.replace`, and not with `dataclasses`.
Values are checked by `JsonReader` alone, and not when an instance is built in code.
"""

import json
import re
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from veizik_base.errors import IntegrityError, UnavailableError, VeizikError

DIGEST = re.compile(r"[0-9a-f]{64}")
MODEL_KEY = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
CHANNEL = re.compile(r"[a-z][a-z0-9-]{0,31}")
STABLE = "stable"  # the channel that every machine follows
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")

_T = TypeVar("_T")

# Plain words for what msgspec's errors say that they expected.
_EXPECTED = {
    "`str`": "text",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "an object",
}


def matching(pattern: str, description: str) -> msgspec.Meta:
    """Return the constraint that the whole text matches. Errors say "is not `description`"."""
    anchored = rf"\A(?:{pattern})\Z"
    _EXPECTED[f"`str` matching regex {anchored!r}"] = description
    return msgspec.Meta(pattern=anchored)


Natural = Annotated[int, msgspec.Meta(ge=0)]
Digest = Annotated[str, matching(DIGEST.pattern, "64 hexadecimal digits")]


class Schema(msgspec.Struct, frozen=True):
    """A JSON object with known keys. Other keys are ignored, and null counts as absent."""

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.to_builtins(self, enc_hook=str)
        return values


def compile_schemas(base: type[msgspec.Struct] = Schema) -> None:
    """Have msgspec read every imported schema's annotations now, and not at its first use."""
    for kind in base.__subclasses__():
        msgspec.json.Decoder(kind)
        compile_schemas(kind)


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class JsonReader(msgspec.Struct, frozen=True):
    """Reads checked values from JSON. A wrong one raises `error`, naming `what`, with `hint`."""

    what: str
    error: type[VeizikError] = IntegrityError
    hint: str = ""

    def parse(self, data: bytes | str, kind: type[_T], *, newest: int | None = None) -> _T:
        """Decode JSON text as `kind`. With `newest`, its `format` must be no higher than that."""
        value = self.decode(data)
        head = {"format": value.get("format")} if isinstance(value, dict) else value
        if newest and (found := self.convert(head, _Versioned).format) > newest:
            raise UnavailableError(
                f"{self.what} is in format {found}; this veizik reads up to format {newest}.",
                "Upgrade veizik.",
            )
        return self.convert(value, kind)

    def decode(self, data: bytes | str) -> Any:
        """Decode JSON text exactly as it is, with its nulls, and check nothing more."""
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as cause:
            self.fail(f"it is not JSON ({cause})")

    def convert(self, value: object, kind: type[_T]) -> _T:
        """Check decoded JSON against `kind`, and build that."""
        try:
            return msgspec.convert(_without_nulls(value), kind, dec_hook=_read_key)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as cause:
            self.fail(_explain(str(cause)))

    def fail(self, reason: str) -> NoReturn:
        raise self.error(f"{self.what} is damaged: {reason}.", self.hint)


def canonical_json(value: object) -> bytes:
    """Encode `value` so that equal values give equal bytes, as signing and hashing need."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _read_key(kind: type[Any], value: object) -> object:
    """Read a PublicKey, which is the one type here that msgspec does not know."""
    if not (isinstance(value, str) and DIGEST.fullmatch(value)):
        raise ValueError("Expected 64 hexadecimal digits")
    return kind(value)


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: _without_nulls(item)
            for key, item in value.items()
            # msgspec fails on a key that is not valid Unicode.
            if item is not None and (key.isascii() or not _HALF_A_CHARACTER.search(key))
        }
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _explain(error: str) -> str:
    """Reword one of msgspec's errors in plain words."""
    if re.fullmatch(r"Expected `object`, got `\w+`", error):
        return "it is not a JSON object"
    if missing := re.match(r"Object missing required field `(\w+)`", error):
        return f"'{missing[1]}' is missing"
    if over := re.fullmatch(r"Expected `(?:int|float)` <= (\S+) - at `.*\.(.*)`", error):
        return f"'{over[2]}' is over the limit of {over[1]}"
    if wrong := re.fullmatch(r"Expected (.*?)(, got `\w+`)? - at `.*\.(.*)`", error):
        expected = wrong[1].replace(" | null", "").replace("`int` >=", "a whole number from")
        expected = expected.replace("`float` >=", "a number from")
        expected = expected.replace("`array` of length <=", "a list of at most")
        return f"'{wrong[3]}' is not {_EXPECTED.get(expected, expected)}"
    return error
