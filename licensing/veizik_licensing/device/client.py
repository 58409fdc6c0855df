"""Calls the licence daemon, and tells a service that can't be reached from one that refuses."""

import json
import secrets
import time
from collections.abc import Mapping
from typing import Any, Self

import requests
from joserfc import jws
from joserfc.jwk import OKPKey

from veizik_base import errors, https
from veizik_base.fields import Fields
from veizik_licensing import protocol
from veizik_manifests.keys import PrivateKey, PublicKey

_MAX_ANSWER_BYTES = 16 << 20
_CHECK_NETWORK = "Check the network and any proxy, then try again."


class UnreachableError(errors.UnavailableError):
    """No answer came from the daemon itself, so nothing is known about the licence."""


class OAuthError(errors.UnavailableError):
    """The daemon answered with an OAuth device flow code, such as `authorization_pending`."""

    code = ""


class UnknownDeviceError(errors.NotActivatedError):
    """The daemon has no record of this key."""


_OAUTH_CODES = (
    "authorization_pending",
    "slow_down",
    "access_denied",
    "expired_token",
    "invalid_grant",
)
_ERRORS: dict[str, type[errors.VeizikError]] = {
    "wrong_credentials": errors.UnavailableError,
    "wrong_token": errors.UnavailableError,
    "token_ended": errors.UnavailableError,
    "device_exists": errors.NotAllowedError,
    "too_many_attempts": errors.UnavailableError,
    "invalid_dpop_proof": errors.UnavailableError,
    "invalid_request": errors.UsageError,
    "not_found": errors.UsageError,
    "no_such_file": errors.UnavailableError,
    "model_not_covered": errors.NotAllowedError,
    "unknown_device": UnknownDeviceError,
    **dict.fromkeys(protocol.DENIALS, errors.NotAllowedError),
    **dict.fromkeys(_OAUTH_CODES, OAuthError),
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._session.close()

    def authority_key(self) -> PublicKey:
        return PublicKey.read(self.call("GET", "/v1/authority"), "authority_key")

    def call(self, method: str, path: str, key: PrivateKey | None = None, **options: Any) -> Fields:
        """Send a request, signed with `key` if there is one. `options` are those of requests."""
        for _ in range(3):
            proof = {"DPoP": make_proof(key, method, self.url + path, self._nonce)} if key else {}
            status, body = self._send(method, path, proof, options)
            if body.get("error") != "use_dpop_nonce":
                break
        what = f"The answer from the licence service at {self.url}"
        answer = Fields(body, what, UnreachableError, _CHECK_NETWORK)
        if body and (status == 200 or "refusal" in body):
            return answer
        raise self._error(status, answer)

    def _send(
        self, method: str, path: str, headers: Mapping[str, str], options: Mapping[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        request = requests.Request(method, self.url + path, headers, **options)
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

    def _error(self, status: int, answer: Fields) -> errors.VeizikError:
        code = str(answer.raw.get("error"))
        # OAuth has only one code for all denials, so the daemon sends a precise one beside it.
        if answer.raw.get("denial"):
            answer = answer.child("denial")
            code = answer.text("error")
        if code == "no_such_route":
            return UnreachableError(
                f"The licence service at {self.url} does not know this request (HTTP {status}).",
                "Its vendor may have to upgrade it, or to correct its address.",
            )
        if code not in _ERRORS or not answer.has("error_description"):
            return self._unreachable(f"it, or a proxy on the way, answered HTTP {status}")
        error = _ERRORS[code](answer.text("error_description"), answer.text("hint", ""))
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
