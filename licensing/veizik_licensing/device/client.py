"""Calls the licence daemon, and tells a service that can't be reached from one that refuses."""

import json
import secrets
import time
from typing import Any, Self, TypeVar

import requests
from joserfc import jws
from joserfc.jwk import OKPKey

from veizik_base import errors, https
from veizik_base.hints import Hint, InstallCommand, LicenceCommand, ask_vendor
from veizik_base.schema import JsonReader, Schema
from veizik_licensing import protocol
from veizik_licensing.lease import ACTIVATE, marked_hint
from veizik_manifests.keys import PrivateKey, PublicKey

_T = TypeVar("_T")
_MAX_ANSWER_BYTES = 16 << 20
_CHECK_NETWORK = "Check the network and any proxy, then try again."


class UnreachableError(errors.UnavailableError):
    """No answer came from the daemon itself, so nothing is known about the licence."""


class OAuthError(errors.UnavailableError):
    """The daemon answered with an OAuth device flow code, such as `authorization_pending`."""

    code = ""


class UnknownDeviceError(errors.NotActivatedError):
    """The daemon has no record of this key."""


class _Problem(Schema, frozen=True):
    error: str = ""
    error_description: str = ""
    hint: str = ""
    denial: "_Problem | None" = None  # OAuth has one code for all denials, so this says which.


class _Download(Schema, frozen=True):
    url: str


# Any other refusal is a NotAllowedError if its status is 403, and otherwise an UnavailableError.
_ERRORS: dict[str, type[errors.VeizikError]] = {
    "authorization_pending": OAuthError,
    "slow_down": OAuthError,
    "access_denied": OAuthError,
    "expired_token": OAuthError,
    "invalid_grant": OAuthError,
    "device_exists": errors.NotAllowedError,
    "invalid_request": errors.UsageError,
    "not_found": errors.UsageError,
    "password_needed": errors.UnavailableError,
    "token_ended": errors.UnavailableError,
    "unknown_device": UnknownDeviceError,
}
UPDATE_OR_TELL_VENDOR = ask_vendor(
    "Run ", InstallCommand("update"), ". If that does not help, tell the publisher."
)
# The daemon's hints are plain text, which can't be worded for a system install or a container.
_HINTS = {
    "unknown_device": ACTIVATE,
    "no_such_file": UPDATE_OR_TELL_VENDOR,
    "device_exists": Hint(
        "On a cloned or reimaged machine, run ",
        LicenceCommand("device-id --regenerate"),
        " and enrol again. For many accounts on one machine, use `veizik activate --system`.",
    ),
}


class Client:
    def __init__(self, url: str, timeout: float = 30) -> None:
        self.url = protocol.checked_service_url(url)
        self.date = ""  # the Date header of the last answer
        self._timeout = (min(timeout, 10), timeout)
        self._nonce = ""
        self._session = https.Session()
        # Plain HTTP means a daemon on this machine, which must not be sent a login from ~/.netrc.
        self._login = https.netrc_login(self.url) if self.url.startswith("https:") else None
        what = f"The answer from the licence service at {self.url}"
        self.reader = JsonReader(what, UnreachableError, _CHECK_NETWORK)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._session.close()

    def authority_key(self) -> PublicKey:
        return self.ask(protocol.Authority, "GET", "/v1/authority").authority_key

    def signing_key(self) -> str:
        """Return the fingerprint of the key that signs leases, or "" if the service gives none."""
        return self.ask(protocol.Authority, "GET", "/v1/authority").signing_key

    def download_address(self, key: PrivateKey, wanted: dict[str, str]) -> str:
        """Return a secret address for the file with the `model`, `version` and `sha256` wanted."""
        return self.ask(_Download, "POST", "/v1/downloads", key, json=wanted).url

    def ask(
        self, kind: type[_T], method: str, path: str, key: PrivateKey | None = None, **options: Any
    ) -> _T:
        """Do as `call` does, and read the answer as `kind`."""
        return self.reader.convert(self.call(method, path, key, **options), kind)

    def call(
        self, method: str, path: str, key: PrivateKey | None = None, **options: Any
    ) -> dict[str, Any]:
        """Send a request, signed with `key` if there is one. `options` are those of requests."""
        for _ in range(3):
            proof = {"DPoP": make_proof(key, method, self.url + path, self._nonce)} if key else {}
            status, body = self._send(requests.Request(method, self.url + path, proof, **options))
            if body.get("error") != "use_dpop_nonce":
                break
        if body and (status == 200 or "refusal" in body):
            return body
        raise self._error(status, body)

    def _send(self, request: requests.Request) -> tuple[int, dict[str, Any]]:
        request.auth = request.auth or self._login
        try:
            with self._session.send_once(request, self._timeout) as response:
                data = https.read_body(response, _MAX_ANSWER_BYTES)
        except https.RequestError as cause:
            what = f"Could not reach the licence service at {self.url}"
            raise UnreachableError(cause.describe(what), cause.hint) from cause
        if len(data) > _MAX_ANSWER_BYTES:
            raise self._unreachable("its answer is too long")
        self._nonce = response.headers.get("DPoP-Nonce", self._nonce)
        self.date = response.headers.get("Date", "")
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = None
        return response.status_code, body if isinstance(body, dict) else {}

    def _error(self, status: int, body: dict[str, Any]) -> errors.VeizikError:
        if not body.get("error_description"):
            return self._unreachable(f"it, or a proxy on the way, answered HTTP {status}")
        problem = self.reader.convert(body, _Problem)
        if status >= 500:  # Like a service that is down, it may work when asked again.
            return UnreachableError(problem.error_description, problem.hint)
        denied = status == 403 or problem.denial
        problem = problem.denial or problem
        code = problem.error
        kind = _ERRORS.get(code, errors.NotAllowedError if denied else errors.UnavailableError)
        error = kind(problem.error_description, _HINTS.get(code, marked_hint(code, problem.hint)))
        if isinstance(error, OAuthError):
            error.code = code
        return error

    def _unreachable(self, reason: str) -> UnreachableError:
        return UnreachableError(
            f"Could not reach the licence service at {self.url}: {reason}.", _CHECK_NETWORK
        )


def make_proof(key: PrivateKey, method: str, url: str, nonce: str) -> str:
    """Return a DPoP proof (RFC 9449), which shows that the sender of a request holds `key`."""
    jwk = OKPKey.import_key(key)
    header = {"typ": "dpop+jwt", "alg": "Ed25519", "jwk": jwk.as_dict(private=False)}
    claims = {"jti": secrets.token_urlsafe(16), "htm": method, "htu": url, "iat": int(time.time())}
    if nonce:
        claims["nonce"] = nonce
    return jws.serialize_compact(header, json.dumps(claims), jwk, algorithms=["Ed25519"])
