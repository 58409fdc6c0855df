"""Records what is installed. Every start reads this, so reading writes nothing and imports little.

    source.json             the publisher in use: where its releases are, and its root's digest
    publishers/DIGEST/
        installed.json      the versions of the engine and the models; replacing it switches them
        packs/NAME/         one unpacked version of the engine
        clients/NAME/       one unpacked version of the client
        client              a link to the client in use; replacing it switches the client
        archives/           the archives that they came from
        models/             the signed catalogues of the publisher's own models
        trust/              TUF metadata

No record holds the store's own path, so the whole folder can be moved or copied.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from msgspec import field
from msgspec.structs import asdict, replace

from veizik_base.errors import UnavailableError, VeizikError, explaining
from veizik_base.hints import (
    Hint,
    InstallCommand,
    ask_vendor,
    run,
    sentences,
)
from veizik_base.platform.files import read_link
from veizik_base.platform.layouts import HERE
from veizik_base.platform.locks import mark_in_use
from veizik_base.records import RecordFormat
from veizik_base.schema import CHANNEL as CHANNEL
from veizik_base.schema import STABLE as STABLE
from veizik_base.schema import Digest, Schema
from veizik_installer.model_records import AcceptedModel
from veizik_installer.slots import CLIENT_KEY, Slot, VersionId, Withdrawals
from veizik_manifests.catalogue import ModelKey
from veizik_manifests.keys import PublicKey
from veizik_manifests.manifest import PackId
from veizik_manifests.product import Product

REPAIR = run(InstallCommand("repair"), " to restore it.")
HOW_TO_INSTALL = run(
    InstallCommand("install --source SOURCE --root-sha256 HEX"),
    " with the values from your publisher, or `veizik quickstart` to get and sign an engine here.",
)

CLIENT_PROGRAM = HERE.client


class Origin(Schema, frozen=True):
    """A source, and the SHA-256 of the `1.root.json` that it must serve."""

    source: str
    root_sha256: Digest


class AcceptedPack(Schema, frozen=True):
    """A pack's digests and signer as the index gave them. Later key rotations don't change them."""

    pack: PackId
    sha256: Digest
    manifest_sha256: Digest
    signer: PublicKey

    @property
    def id(self) -> VersionId:
        key = CLIENT_KEY if self.pack.is_client else ""
        return VersionId(key, self.pack.version, self.manifest_sha256)


class Licensor(Schema, frozen=True, kw_only=True):
    """What licensing needs to know of a publisher."""

    root_sha256: str = ""  # always read from the name of the publisher's folder
    licence_service: str
    licence_key: PublicKey
    revoked_signing_keys: tuple[str, ...] = ()
    product: Product = Product()


class PublisherRecord(Licensor, frozen=True, kw_only=True):
    """The contents of installed.json: all that a start needs to know of one publisher."""

    engine: Slot[AcceptedPack] = Slot()
    models: dict[ModelKey, Slot[AcceptedModel]] = field(default_factory=dict, name="model_slots")
    withdrawals: Withdrawals = Withdrawals()
    channel: str = STABLE
    held: bool = False  # whether `update` leaves the engine as it is
    allow_import: bool = True
    stock_models: bool = True
    client: Slot[AcceptedPack] = Slot()
    commands: tuple[str, ...] = ()  # the links in PREFIX/bin that lead to the client

    @property
    def kept_models(self) -> list[AcceptedModel]:
        return [model for slot in self.models.values() for model in slot.kept]

    @property
    def models_in_use(self) -> list[AcceptedModel]:
        """The version of each of the publisher's own models that a start or a listing means."""
        return [slot.in_use for slot in self.models.values() if slot.in_use]

    @property
    def model_versions(self) -> dict[str, str]:
        """The version of each of the publisher's own models that has been pulled."""
        return {key: slot.current.version for key, slot in self.models.items() if slot.current}

    def slot(self, key: str) -> Slot[AcceptedModel]:
        return self.models.get(key, Slot())

    def any_slot(self, key: str) -> Slot[Any]:
        """Return a model's slot, the client's, or the engine's if `key` is empty."""
        if key == CLIENT_KEY:
            return self.client
        return self.slot(key) if key else self.engine

    def with_slot(self, key: str, slot: Slot[Any]) -> Self:
        if key == CLIENT_KEY:
            return replace(self, client=slot)
        if not key:
            return replace(self, engine=slot)
        slots = sorted({**self.models, key: slot}.items())
        return replace(self, models={name: each for name, each in slots if each.kept})

    def model_id(self, key: str, version: str) -> VersionId:
        """Name a version of a model, with its digest if this machine has its catalogue."""
        kept = (it.id for it in self.slot(key).kept if it.version == version)
        return next(kept, VersionId(key, version))

    def require_model(self, key: str, version: str) -> None:
        """Raise UnavailableError if the publisher has withdrawn that version of its model."""
        self.refuse_withdrawn(self.model_id(key, version))

    def refuse_withdrawn(self, version: VersionId) -> None:
        update = InstallCommand("update")
        hint = ask_vendor("Run ", update, ". If nothing replaces it, ask the vendor.")
        if self.any_slot(version.key).previous:
            rollback = InstallCommand(f"rollback {version.key}".rstrip())
            hint = Hint("Run ", update, ", or ", rollback, " for the version before it.")
        self.withdrawals.refuse(version, hint)


class Installed(PublisherRecord, frozen=True, kw_only=True):
    """A publisher's record, and one unpacked pack with what is needed to verify it."""

    source: str
    accepted: AcceptedPack
    path: Path

    @property
    def pack(self) -> PackId:
        return self.accepted.pack

    @property
    def manifest_sha256(self) -> str:
        return self.accepted.manifest_sha256

    @property
    def withdrawn(self) -> bool:
        return bool(self.withdrawals.reason(self.accepted.id))

    def catalogue(self, model: AcceptedModel) -> Path:
        return PublisherFolder(self.path.parents[1]).catalogue(model)


class _ListedSlot(Slot[AcceptedModel], frozen=True, kw_only=True):
    key: ModelKey


class _ListedModels(Schema, frozen=True):
    slots: tuple[_ListedSlot, ...] = ()
    withdrawn: tuple[str, ...] = ()
    delisted: tuple[Digest, ...] = ()


class _StoredRecord(PublisherRecord, frozen=True, kw_only=True):
    """installed.json as it is read. Format 1 has these keys, in place of slots and withdrawals."""

    format: int
    current: AcceptedPack | None = None
    previous: AcceptedPack | None = None
    withdrawn: tuple[str, ...] = ()
    delisted: AcceptedPack | None = None
    listed: _ListedModels = field(default=_ListedModels(), name="models")

    def record(self) -> PublisherRecord:
        record = PublisherRecord(
            **{it: getattr(self, it) for it in PublisherRecord.__struct_fields__}
        )
        if self.format > 1:
            return record
        delisted = [self.delisted.manifest_sha256] if self.delisted else []
        withdrawals = Withdrawals(
            (*self.withdrawn, *self.listed.withdrawn), (*delisted, *self.listed.delisted)
        )
        return replace(
            record,
            engine=Slot(None, self.current, self.previous).without_withdrawn(withdrawals),
            models={it.key: Slot(it.offered, it.current, it.previous) for it in self.listed.slots},
            withdrawals=withdrawals,
        )


_ORIGIN = RecordFormat(Origin, hint=HOW_TO_INSTALL)
_RECORD = RecordFormat(PublisherRecord, 2)
_STORED_RECORD = RecordFormat(_StoredRecord, 2, hint=REPAIR)


class PublisherFolder:
    """The folder that holds one publisher's record, packs, archives and TUF metadata."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.packs = folder / "packs"
        self.clients = folder / "clients"
        self.client_link = folder / "client"
        self.command = self.client_link / CLIENT_PROGRAM  # This path outlasts every update.
        self.archives = folder / "archives"
        self.models = folder / "models"
        self.trust = folder / "trust"
        self._record = folder / "installed.json"

    def pack_folder(self, accepted: AcceptedPack) -> Path:
        pack = accepted.pack
        name = f"{pack.version}-{pack.backend}-{accepted.manifest_sha256[:12]}"
        return (self.clients if pack.is_client else self.packs) / name

    def linked_client(self) -> Path | None:
        target = read_link(self.client_link)
        return self.path / target if target else None

    def has_unrecorded_client(self, record: PublisherRecord | None) -> bool:
        """Return whether the link leads to a client that `record` does not name."""
        named = map(self.pack_folder, record.client.kept if record else ())
        return self.linked_client() not in (None, *named)

    def following_link(
        self, record: PublisherRecord, known: Iterable[AcceptedPack]
    ) -> PublisherRecord:
        """Make the linked client current, since a kill can leave the record behind the link."""
        slot = record.client
        linked = next((it for it in known if self.pack_folder(it) == self.linked_client()), None)
        if linked is None or linked == slot.current:
            return record
        switched = slot.switched_to(linked, record.withdrawals)
        return replace(record, client=replace(switched, unreported=linked == slot.previous))

    def archive(self, sha256: str) -> Path:
        return self.archives / f"{sha256}.vzpack"

    def catalogue(self, model: AcceptedModel) -> Path:
        return self.models / f"{model.sha256}.json"

    def read(self) -> PublisherRecord | None:
        if (stored := _STORED_RECORD.read(self._record)) is None:
            return None
        record = replace(stored.record(), root_sha256=self.path.name)
        return self.following_link(record, record.client.kept)

    def write(self, record: PublisherRecord) -> None:
        _RECORD.write(self._record, record)

    def delete_record(self) -> None:
        self._record.unlink(missing_ok=True)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.normpath(folder.absolute()))
        self._origin = self.folder / "source.json"
        self._publishers = self.folder / "publishers"

    def publisher(self, root_sha256: str) -> PublisherFolder:
        return PublisherFolder(self._publishers / root_sha256)

    def has_client(self) -> bool:
        return any(it.linked_client() for it in self.publishers())

    def publishers(self) -> list[PublisherFolder]:
        return [PublisherFolder(folder) for folder in sorted(self._publishers.glob("*/"))]

    def origin(self) -> Origin | None:
        """Return the source in use, which is remembered after an uninstall."""
        origin = _ORIGIN.read(self._origin)
        if origin and origin.source.startswith("."):
            return replace(origin, source=os.path.normpath(self.folder / origin.source))
        return origin

    def set_origin(self, origin: Origin) -> None:
        # A folder that sits beside the store moves with it.
        if Path(origin.source).is_relative_to(self.folder.parent):
            origin = replace(origin, source=f"./{os.path.relpath(origin.source, self.folder)}")
        _ORIGIN.write(self._origin, origin)

    def installed(self) -> Installed | None:
        origin = self.origin()
        record = origin and self.publisher(origin.root_sha256).read()
        if not (origin and record and record.engine.current):
            return None
        return self.describe(origin, record, record.engine.current)

    def licensor(self) -> Licensor:
        """Return the publisher in use. An uninstall keeps it, so that a seat can be given back."""
        origin = self.origin()
        if record := origin and self.publisher(origin.root_sha256).read():
            return record
        raise self.nothing_installed()

    def describe(self, origin: Origin, record: PublisherRecord, pack: AcceptedPack) -> Installed:
        path = self.publisher(origin.root_sha256).pack_folder(pack)
        return Installed(**asdict(record), source=origin.source, accepted=pack, path=path)

    def require(self) -> Installed:
        """Return the installed pack. Raises UnavailableError if it is absent or withdrawn."""
        if (installed := self.installed()) is None:
            raise self.nothing_installed()
        installed.refuse_withdrawn(installed.accepted.id)
        return installed

    @contextmanager
    def reading(self, installed: Installed) -> Iterator[None]:
        """Don't report a pack as damaged if another command removes it during the block."""
        try:
            yield
        except VeizikError as cause:
            if (now := self.installed()) is None:
                raise self.nothing_installed() from cause
            if now.path != installed.path:
                raise UnavailableError("The engine was replaced just now.", "Try again.") from cause
            if now.models != installed.models:
                raise UnavailableError("A model was replaced just now.", "Try again.") from cause
            raise

    def nothing_installed(self) -> UnavailableError:
        hint: str = HOW_TO_INSTALL
        if origin := self.origin():
            again = Hint(InstallCommand("install"), f" installs it again from {origin.source}.")
            hint = sentences(again, HOW_TO_INSTALL, separator="\n")
        return UnavailableError("No engine is installed.", hint)


def hold(installed: Installed) -> int:
    """Keep this version from being removed until the returned descriptor is closed."""
    with explaining(
        f"open the engine in {installed.path}",
        "It may have been replaced just now. Try again.",
        UnavailableError,
    ):
        descriptor = mark_in_use(installed.path, shared=True)
        try:
            installed.path.stat()  # The mark may have waited for a removal to finish.
        except OSError:
            os.close(descriptor)
            raise
        return descriptor
