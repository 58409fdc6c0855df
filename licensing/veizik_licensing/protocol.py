"""The constants, requests and checks that a device and the daemon share."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from veizik_base.addresses import is_loopback
from veizik_base.errors import InputError, UsageError
from veizik_base.files import read_text
from veizik_base.schema import Digest, JsonReader, Schema, matching
from veizik_manifests.envelope import EnvelopeType
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.product import UNPRINTABLE

CLIENT_ID = "veizik"
DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
AUTHORITY_FORMAT = 1
MAX_NAME = 100
MAX_PASSWORD = 1024
MAX_FILE_BYTES = 256 << 10
DEVICE_ID = "[0-9a-f]{16}"
NONCE = "[A-Za-z0-9_-]{0,64}"
ALL_PUBLIC = "all"  # Among a licence's models, it stands for every public one.
TOKEN_LIFETIME = "90d"  # of an enrolment token, unless its maker chooses another

_CAUSES = {
    "switched_off": "switched off",
    "air_gap": "from a returned air-gap seat",
    "stale_copy": "from a clone or a restored copy",
}

# A device must know that a token is ephemeral before it chooses its id, so the text says it.
_ORDINARY, _EPHEMERAL = "vze_", "vzx_"
_TOKEN = re.compile(f"({_ORDINARY}|{_EPHEMERAL})[0-9a-f]{{32}}")


class Description(Schema, frozen=True):
    """The id, name and operating system that a device reports when it activates."""

    id: str
    name: str
    system: str

    def __post_init__(self) -> None:
        if not re.fullmatch(DEVICE_ID, self.id):
            raise UsageError("A device id is 16 hexadecimal digits.", "See `veizik device-id`.")
        checked_name(self.name, "A device's name")
        checked_name(self.system, "A device's system")


class Sequence(Schema, frozen=True):
    """Places a request after the one that got the device's lease, which a stale copy can't do.

    The attempts to get one lease share a random `series`, so a lost reply is told from a copy.
    """

    previous: str = ""  # the series that got the lease which the device holds
    series: str = ""
    attempt: int = 0

    def next_attempt(self) -> Sequence:
        return Sequence(self.previous, self.series or secrets.token_urlsafe(16), self.attempt + 1)


class OfflineRequest(Schema, frozen=True):
    """An air-gapped device's request for a lease, signed by the device key that it names."""

    publisher: Digest
    device: Description
    nonce: Annotated[str, matching(NONCE, "a valid nonce")]
    key: PublicKey

    def sign(self, key: PrivateKey) -> bytes:
        return _REQUEST.sign(self.to_json(), key)

    @classmethod
    def load(cls, path: Path) -> OfflineRequest:
        return cls.parse(read_text(path, "request file", MAX_FILE_BYTES).encode())

    @classmethod
    def parse(cls, data: bytes) -> OfflineRequest:
        return _REQUEST.open_self_signed(data)


_ANOTHER_REQUEST = "Make another with `veizik activate --offline-request FILE`."
_REQUEST = EnvelopeType(
    "lease-request", OfflineRequest, JsonReader("The request file", hint=_ANOTHER_REQUEST)
)


class Authority(Schema, frozen=True):
    """The public key that a publisher pins, as authority.json and /v1/authority give it."""

    authority_key: PublicKey
    signing_key: str = ""  # the fingerprint of the key in use, which only the route gives


def read_authority_key(path: Path) -> PublicKey:
    text = read_text(path, "authority key", MAX_FILE_BYTES)
    hint = "Use the authority.json that `veizik licensing init` wrote."
    reader = JsonReader(str(path), InputError, hint)
    return reader.parse(text, Authority, newest=AUTHORITY_FORMAT).authority_key


def show_unreturned(by_cause: Mapping[str, int]) -> str:
    """Return a count of unreturned leases with its causes, such as "3 (2 deactivated, 1 …)"."""
    causes = ", ".join(f"{n:,} {_CAUSES.get(cause, cause)}" for cause, n in by_cause.items() if n)
    return f"{sum(by_cause.values()):,} ({causes})" if causes else "0"


def new_token(*, ephemeral: bool, secret: str = "") -> str:
    return (_EPHEMERAL if ephemeral else _ORDINARY) + (secret or secrets.token_hex(16))


def parse_token(text: str) -> str:
    """Return the enrolment token in `text`. Raises UsageError, without quoting it, if none is."""
    token = text.strip()
    if not _TOKEN.fullmatch(token):
        raise UsageError(
            f"That is not an enrolment token, which is {_ORDINARY} or {_EPHEMERAL} and then "
            "32 letters and digits.",
            "Use the one line that `veizik enrolment create` printed.",
        )
    return token


def is_ephemeral(token: str) -> bool:
    return token.startswith(_EPHEMERAL)


def checked_name(text: str, what: str) -> str:
    name = text.strip()
    if not name or len(text) > MAX_NAME or UNPRINTABLE.search(text):
        raise UsageError(
            f"{what} must be 1 to {MAX_NAME} characters, with no control characters.",
            "Choose another.",
        )
    return name


def checked_service_url(url: str) -> str:
    """Return the address with no final slash.

    Passwords are sent to it, so anything but HTTPS or loopback raises UsageError.
    """
    try:
        parts = urlsplit(url.strip())
        host, _ = parts.hostname or "", parts.port
    except ValueError as cause:
        raise UsageError(f"That is not a web address: {cause}.", "Check it.") from cause
    private = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(host))
    plain = re.fullmatch(r"[\w.:\[\]-]+(/[\w./~%-]*)?", parts.netloc + parts.path, re.ASCII)
    if not (host and private and plain) or parts.query or parts.fragment:
        raise UsageError(
            "A licence service's address must be https://HOST[:PORT][/PATH]; "
            "plain HTTP is allowed on loopback only.",
            "Give one such as https://licences.example.com.",
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
