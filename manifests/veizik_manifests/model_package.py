"""The signed catalogue of one version of a vendor's own model.

Each version has a file of its own, so promoting, withdrawing and merging never sign it again.
"""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, field

from veizik_base.hints import ask_vendor
from veizik_base.schema import MODEL_KEY, JsonReader, Schema, matching
from veizik_manifests.catalogue import File, ListedFile, ModelKey
from veizik_manifests.envelope import EnvelopeType
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.manifest import VERSION
from veizik_manifests.tree import is_plain_path

MAX_PACKAGE_BYTES = 16 << 20

Version = Annotated[str, matching(VERSION.pattern, "X.Y.Z")]


class PackagedFile(File, frozen=True):
    """One file of a vendor's own model. Servers hold it under its digest, and not its name."""

    name: Annotated[str, matching(r"[a-z0-9][a-z0-9._-]{0,199}", "a plain name")]
    pieces: str = ""  # as `describe_pieces` writes them


class PackagedWeights(Schema, frozen=True):
    """One quantisation of a vendor's own model, or its projector."""

    files: Annotated[tuple[PackagedFile, ...], Meta(min_length=1)]  # several if it is split
    role: str
    type: str
    mtp: bool = False
    header: str = ""  # the GGUF header for `fit`, as JSON text so that a start need not parse it


class Base(Schema, frozen=True):
    """The model that an adapter was trained on. The adapter's own record pins its weights."""

    key: Annotated[str, matching(rf"{MODEL_KEY.pattern}(:{MODEL_KEY.pattern})?", "a model's key")]
    version: str = ""  # This and the next two are set for a vendor's own model.
    private: bool = False
    entry: dict[str, Any] = field(default_factory=dict)  # the index's, which locates its files
    thinking: bool | None = None
    sampling: dict[str, Any] = field(default_factory=dict)


class BaseWeights(Schema, frozen=True):
    """One form of an adapter's base. Its files are on the Hub, or else in the base's release."""

    files: Annotated[tuple[ListedFile, ...], Meta(min_length=1)]
    role: str
    type: str
    mtp: bool = False
    header: str = ""
    snapshot: tuple[str, str] | None = None  # the repository and the revision

    def __post_init__(self) -> None:
        if not all((*map(is_plain_path, self.snapshot or ()), *(it.sha256 for it in self.files))):
            raise ValueError("the base's files are not pinned")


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
    settings: dict[str, Any] = field(default_factory=dict)  # as in a [models.NAME] table
    base: Base | None = None  # if `weights` is an adapter
    base_weights: tuple[BaseWeights, ...] = ()

    def sign(self, key: PrivateKey) -> bytes:
        return _ENVELOPE.sign(self.to_json(), key)

    @classmethod
    def open(cls, data: bytes, signer: PublicKey) -> ModelPackage:
        return _ENVELOPE.open(data, [signer])[0]


_READER = JsonReader("The model's catalogue", hint=ask_vendor("Tell the publisher."))
_ENVELOPE = EnvelopeType("model", ModelPackage, _READER)
