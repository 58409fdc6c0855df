"""Signs JSON in DSSE envelopes. A payload is returned only after its signature is verified."""

import base64
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from veizik_base.schema import JsonReader, Schema, canonical_json
from veizik_manifests.keys import PrivateKey, PublicKey

_Payload = TypeVar("_Payload", bound=Schema)


class Signature(Schema, frozen=True):
    sig: str
    keyid: str = ""  # It is not signed, so nothing may be trusted for it.


class Envelope(Schema, frozen=True, rename="camel"):
    payload_type: str
    payload: str
    signatures: Annotated[tuple[Signature, ...], Meta(max_length=16)] = ()


class _SelfSigned(Schema, frozen=True):
    key: PublicKey


class EnvelopeType(Struct, Generic[_Payload], frozen=True):
    """One type of signed statement. The type is signed too, so one can't pass for another.

    A damaged or untrusted envelope raises the error of `reader`.
    """

    name: str
    kind: type[_Payload]
    reader: JsonReader
    format: int = 1

    @property
    def payload_type(self) -> str:
        return f"application/vnd.veizik.{self.name}+json"

    def sign(self, values: Mapping[str, object], key: PrivateKey) -> bytes:
        payload = canonical_json({"format": self.format, **values})
        signature = base64.b64encode(key.sign(self._signed_bytes(payload))).decode()
        signatures = (Signature(signature, PublicKey.of(key).fingerprint),)
        envelope = Envelope(self.payload_type, base64.b64encode(payload).decode(), signatures)
        return json.dumps(envelope.to_json(), indent=1).encode() + b"\n"

    def open(self, data: bytes, keys: Iterable[PublicKey]) -> tuple[_Payload, PublicKey]:
        """Return the payload, and which of `keys` signed it."""
        payload, signatures = self._unwrap(data)
        message = self._signed_bytes(payload)
        for key in keys:
            if any(key.verifies(signature, message) for signature in signatures):
                return self.reader.parse(payload, self.kind, newest=self.format), key
        reader = self.reader
        raise reader.error(f"{reader.what} is not signed by a trusted key.", reader.hint)

    def open_self_signed(self, data: bytes) -> _Payload:
        """Open a statement signed by the `key` in it. That proves only who holds the key."""
        payload, _ = self._unwrap(data)
        return self.open(data, [self.reader.parse(payload, _SelfSigned).key])[0]

    def _unwrap(self, data: bytes) -> tuple[bytes, list[bytes]]:
        envelope = self.reader.parse(data, Envelope)
        if envelope.payload_type != self.payload_type:
            self.reader.fail(f"its type is not {self.payload_type}")
        signatures = [self._decode(each.sig, "sig") for each in envelope.signatures]
        return self._decode(envelope.payload, "payload"), signatures

    def _decode(self, text: str, key: str) -> bytes:
        try:
            # DSSE allows both base64 alphabets.
            return base64.b64decode(text, altchars=b"-_", validate=True)
        except ValueError:
            self.reader.fail(f"'{key}' is not base64")

    def _signed_bytes(self, payload: bytes) -> bytes:
        kind = self.payload_type.encode()
        return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
