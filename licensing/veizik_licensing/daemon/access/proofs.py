"""A DPoP proof (RFC 9449) shows that a request comes from the holder of a device's key.

A proof's age is judged by the daemon's nonce in it, so the device's clock does not matter.
"""

import base64
import hashlib
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from joserfc import jwk, jws
from joserfc.errors import JoseError

from veizik_base.times import HOUR, MINUTE
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage.database import Transaction, digest
from veizik_licensing.daemon.storage.schema import spent_proofs
from veizik_manifests.keys import PublicKey

ALGORITHMS = ("Ed25519", "EdDSA", "ES256")
TOKEN_SECONDS = HOUR

_NONCE_SECONDS = 5 * MINUTE
_MAX_PROOF_LENGTH = 4096


class _Registry(jws.JWSRegistry):
    max_header_length = _MAX_PROOF_LENGTH

    def get_alg(self, name: str) -> Any:
        """Accept "EdDSA", which is the name that many libraries give to Ed25519."""
        return super().get_alg("Ed25519" if name == "EdDSA" else name)


_REGISTRY = _Registry(algorithms=ALGORITHMS, strict_check_header=False)


@dataclass(frozen=True)
class Proof:
    thumbprint: str
    jti: str
    period: int  # The time period in which its nonce was made.

    def spend(self, tx: Transaction) -> None:
        """Record the proof as used. Raises `Problem` if it has been used before.

        Call this only once the sender is known, so that strangers can't fill the table.
        """
        until = (self.period + 3) * _NONCE_SECONDS
        name = digest(self.thumbprint, self.jti)[:32]
        if not tx.insert_new(spent_proofs, keep_until=until, digest=name):
            raise invalid_proof("it has been used before")


def current_nonce(service: Service) -> str:
    period = str(int(service.clock()) // _NONCE_SECONDS)
    return f"{period}.{service.mac('nonce', period)}"


def check_proof(service: Service, text: str, method: str, url: str, token: str = "") -> Proof:
    """Verify a proof for this request and return it. Raises `Problem` if it is not valid.

    The signature is checked after the nonce, so a request that only fetches a nonce is cheap.
    """
    try:
        if len(text) > _MAX_PROOF_LENGTH:
            raise invalid_proof("it is too long")
        signed = jws.extract_compact(text.encode(), registry=_REGISTRY)
        header, claims = signed.protected, json.loads(signed.payload)
        _check_claims(header, claims, method, url, token)
        period = _nonce_period(service, claims.get("nonce"))
        key = _public_key(header["jwk"])
        if not jws.validate_compact(signed, key, registry=_REGISTRY):
            raise invalid_proof("its signature does not hold")
    except (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
        raise invalid_proof("it is not a JWT signed with Ed25519 or ES256") from cause
    proof = Proof(key.thumbprint(), claims["jti"], period)
    if token:
        _check_token(service, token, proof)
    return proof


def access_token(service: Service, proof: Proof) -> str:
    """Return an access token that works only together with the proof's key."""
    until = int(service.clock()) + TOKEN_SECONDS
    return f"{until}.{service.mac('token', f'{until} {proof.thumbprint}')}"


def thumbprint_of(key: PublicKey) -> str:
    return jwk.thumbprint({"kty": "OKP", "crv": "Ed25519", "x": _base64(bytes.fromhex(key.hex))})


def invalid_proof(reason: str, hint: str = "") -> Problem:
    return Problem(401, "invalid_dpop_proof", f"The DPoP proof is not valid: {reason}.", hint)


def _check_claims(
    header: dict[str, Any], claims: dict[str, Any], method: str, url: str, token: str
) -> None:
    if header.get("typ") != "dpop+jwt":
        raise invalid_proof("its typ is not dpop+jwt")
    if not isinstance(claims.get("jti"), str) or not claims["jti"]:
        raise invalid_proof("it has no jti")
    if type(claims.get("iat")) not in (int, float):
        raise invalid_proof("it has no iat")
    if claims.get("htm") != method:
        raise invalid_proof("it is for another method")
    if claims.get("htu") != url and _normalised_url(claims.get("htu", "")) != _normalised_url(url):
        hint = "The service's --public-url must be the address that devices use."
        raise invalid_proof(f"it is not for {url}", hint)
    if token and claims.get("ath") != _base64(hashlib.sha256(token.encode()).digest()):
        raise invalid_proof("its ath does not match the access token")


def _nonce_period(service: Service, nonce: object) -> int:
    """Return the period in which the nonce was made. Raises `Problem` if it is stale or forged.

    The previous period is accepted, and so is the next, since replicas' clocks differ a little.
    """
    period, _, tag = str(nonce).partition(".")
    current = int(service.clock()) // _NONCE_SECONDS
    if not service.verify_mac("nonce", period, tag) or abs(int(period) - current) > 1:
        raise Problem(401, "use_dpop_nonce", "Put the DPoP-Nonce header's value in the proof.")
    return int(period)


def _public_key(members: dict[str, Any]) -> jwk.OKPKey | jwk.ECKey:
    if "d" in members:
        raise invalid_proof("it holds a private key")
    # Other members are dropped, because the key's `alg` may also be "EdDSA".
    bare = {name: value for name, value in members.items() if name in ("kty", "crv", "x", "y")}
    return (jwk.OKPKey if bare["kty"] == "OKP" else jwk.ECKey).import_key(bare)


def _check_token(service: Service, token: str, proof: Proof) -> None:
    until, _, tag = token.partition(".")
    bound = service.verify_mac("token", f"{until} {proof.thumbprint}", tag)
    if not bound or int(until) <= service.clock():
        raise Problem(401, "invalid_token", "The access token has expired or is another key's.")


def _normalised_url(url: str) -> tuple[object, ...]:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return parts.scheme, parts.hostname, port, parts.path


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
