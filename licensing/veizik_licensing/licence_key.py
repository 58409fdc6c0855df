"""Licence keys: 105 random bits and a checksum, in Crockford's base 32."""

import binascii
import secrets
import unicodedata

from veizik_base.errors import UsageError

_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_LOOKALIKES = str.maketrans("OIL", "011")
_PREFIX = "VZ"
_RANDOM_SYMBOLS, _LENGTH = 21, 25
_MAX_TYPED_LENGTH = 200


def new_key() -> str:
    body = "".join(secrets.choice(_ALPHABET) for _ in range(_RANDOM_SYMBOLS))
    return _grouped(body + _checksum(body))


def parse_key(typed: str) -> str:
    """Return the key as it was issued, whatever the case, spaces, dashes and quotes."""
    symbols = plain_symbols(typed).translate(_LOOKALIKES)
    if len(symbols) != _LENGTH or not _checksum_matches(symbols):
        symbols = symbols.removeprefix(_PREFIX)
    if len(symbols) != _LENGTH:
        raise UsageError(
            f"That licence key is mistyped: it has {len(symbols)} letters and digits "
            f"after {_PREFIX}, not {_LENGTH}.",
            "A key looks like VZ-XXXXX-XXXXX-XXXXX-XXXXX-XXXXX.",
        )
    if not _checksum_matches(symbols):
        raise UsageError(
            "That licence key is mistyped: its checksum does not match.",
            "Compare it with the one that you were given.",
        )
    return _grouped(symbols)


def plain_symbols(typed: str) -> str:
    """Return the letters and digits of a key or code that was typed or pasted, in upper case."""
    text = unicodedata.normalize("NFKC", typed[:_MAX_TYPED_LENGTH]).upper()
    return "".join(filter(str.isalnum, text))


def _checksum_matches(symbols: str) -> bool:
    return set(symbols) <= set(_ALPHABET) and symbols[_RANDOM_SYMBOLS:] == _checksum(
        symbols[:_RANDOM_SYMBOLS]
    )


def _checksum(body: str) -> str:
    """Return a CRC-16, which catches any one wrong symbol and any two neighbours swapped."""
    crc = binascii.crc_hqx(body.encode(), 0xFFFF)
    return "".join(_ALPHABET[crc >> shift & 31] for shift in (15, 10, 5, 0))


def _grouped(symbols: str) -> str:
    return "-".join([_PREFIX, *(symbols[start : start + 5] for start in range(0, _LENGTH, 5))])
