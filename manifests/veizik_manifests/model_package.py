"""The signed catalogue of one version of a vendor's own model.

Each version has a file of its own, so promoting, withdrawing and merging never sign it again.
"""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, field

from veizik_base.hints import ask_vendor
from veizik_base.schema import MODEL_KEY, JsonReader, Schema, matching
from veizik_manifests.catalogue import Model, PackagedWeights
from veizik_manifests.envelope import EnvelopeType
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.manifest import VERSION

MAX_PACKAGE_BYTES = 16 << 20

ModelKey = Annotated[str, matching(MODEL_KEY.pattern, "a model's key")]
Version = Annotated[str, matching(VERSION.pattern, "X.Y.Z")]


class ModelPackage(Schema, frozen=True, kw_only=True):
    key: ModelKey
    version: Version
    name: str
    kind: str
    private: bool
    min_engine: Version
    architecture: str
    licence: str = ""
    options: tuple[str, ...] = ()
    shape: dict[str, Any] = field(default_factory=dict)
    weights: Annotated[tuple[PackagedWeights, ...], Meta(min_length=1)]

    def sign(self, key: PrivateKey) -> bytes:
        return _ENVELOPE.sign(self.to_json(), key)

    @classmethod
    def open(cls, data: bytes, signer: PublicKey) -> ModelPackage:
        return _ENVELOPE.open(data, [signer])[0]

    @property
    def model(self) -> Model:
        return Model(
            key=self.key,
            name=self.name,
            kind=self.kind,
            version=self.version,
            private=self.private,
            architecture=self.architecture,
            licence=self.licence,
            options=self.options,
            shape=self.shape,
            packaged=self.weights,
            min_engine=self.min_engine,
        )


_READER = JsonReader("The model's catalogue", hint=ask_vendor("Tell the publisher."))
_ENVELOPE = EnvelopeType("model", ModelPackage, _READER)
