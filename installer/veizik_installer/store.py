"""Records what is installed. Every start reads this, so reading writes nothing and imports little.

    source.json             the publisher in use: where its releases are, and its root's digest
    publishers/DIGEST/
        installed.json      the current and previous packs; replacing it switches versions
        packs/NAME/         one unpacked version
        archives/           the archives that they came from
        models/             the signed catalogues of the publisher's own models
        trust/              TUF metadata

No record holds the store's own path, so the whole folder can be moved or copied.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from veizik_base.errors import IntegrityError, UnavailableError, VeizikError, explaining
from veizik_base.files import read_record, write_record
from veizik_base.locks import mark_in_use
from veizik_base.schema import Digest, Schema
from veizik_installer.model_records import AcceptedModel, ModelRecords
from veizik_manifests.keys import PublicKey
from veizik_manifests.manifest import PackId
from veizik_manifests.product import Product

REPAIR = "Run `veizik repair` to restore it."
HOW_TO_INSTALL = (
    "Run `veizik install --source SOURCE --root-sha256 HEX` with the values from your publisher, "
    "or `veizik quickstart` to get and sign an engine here."
)

STABLE = "stable"
CHANNEL = re.compile(r"[a-z][a-z0-9-]{0,31}")

_FORMAT = 1


@dataclass(frozen=True)
class Origin:
    """A source, and the SHA-256 of the `1.root.json` that it must serve."""

    source: str
    root_sha256: str


class AcceptedPack(Schema, frozen=True):
    """A pack's digests and signer as the index gave them. Later key rotations don't change them."""

    pack: PackId
    sha256: Digest
    manifest_sha256: Digest
    signer: PublicKey


class InstallRecord(Schema, frozen=True):
    """The contents of installed.json: all that a start needs to know of one publisher."""

    licence_service: str
    licence_key: PublicKey
    withdrawn: tuple[str, ...] = ()
    current: AcceptedPack | None = None
    previous: AcceptedPack | None = None
    revoked_signing_keys: tuple[str, ...] = ()
    delisted: AcceptedPack | None = None  # a pack, once in use, that the index does not list
    product: Product = Product()
    channel: str = STABLE
    held: bool = False  # whether `update` leaves the engine as it is
    models: ModelRecords = ModelRecords()
    allow_import: bool = True

    @property
    def kept(self) -> list[AcceptedPack]:
        return [accepted for accepted in (self.current, self.previous) if accepted]


@dataclass(frozen=True)
class Licensor:
    """What licensing needs to know of a publisher."""

    root_sha256: str
    licence_service: str
    licence_key: PublicKey
    revoked_signing_keys: tuple[str, ...] = ()
    product: Product = field(default_factory=Product)


@dataclass(frozen=True, kw_only=True)
class Installed(Licensor):
    """An unpacked pack, with what is needed to verify and license it."""

    path: Path
    pack: PackId
    source: str
    withdrawn: bool  # also true if it is delisted
    delisted: bool = False
    manifest_sha256: str
    signer: PublicKey
    channel: str = STABLE
    held: bool = False
    models: ModelRecords = field(default_factory=ModelRecords)
    allow_import: bool = True

    @property
    def model_versions(self) -> dict[str, str]:
        """The version of each of the publisher's own models that has been pulled."""
        return {slot.key: slot.current.version for slot in self.models.slots if slot.current}

    def require_model(self, key: str, version: str) -> None:
        """Raise UnavailableError if the publisher has withdrawn that version of its model."""
        if self.models.is_withdrawn(key, version):
            hint = _after_withdrawal(f" {key}", bool(self.models.slot(key).previous))
            raise UnavailableError(f"The publisher has withdrawn {key} {version}.", hint)


class PublisherFolder:
    """The folder that holds one publisher's record, packs, archives and TUF metadata."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.packs = folder / "packs"
        self.archives = folder / "archives"
        self.models = folder / "models"
        self.trust = folder / "trust"
        self._record = folder / "installed.json"

    def pack_folder(self, accepted: AcceptedPack) -> Path:
        pack = accepted.pack
        return self.packs / f"{pack.version}-{pack.backend}-{accepted.manifest_sha256[:12]}"

    def archive(self, sha256: str) -> Path:
        return self.archives / f"{sha256}.vzpack"

    def catalogue(self, model: AcceptedModel) -> Path:
        return self.models / f"{model.sha256}.json"

    def read(self) -> InstallRecord | None:
        fields = read_record(self._record, _FORMAT, IntegrityError, REPAIR)
        return InstallRecord.read(fields) if fields else None

    def write(self, record: InstallRecord) -> None:
        write_record(self._record, _FORMAT, record.to_json())

    def licensor(self) -> Licensor | None:
        if (record := self.read()) is None:
            return None
        revoked = record.revoked_signing_keys
        return Licensor(
            self.path.name, record.licence_service, record.licence_key, revoked, record.product
        )

    def delete_record(self) -> None:
        self._record.unlink(missing_ok=True)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.normpath(folder.absolute()))
        self._origin = self.folder / "source.json"
        self._publishers = self.folder / "publishers"

    def publisher(self, root_sha256: str) -> PublisherFolder:
        return PublisherFolder(self._publishers / root_sha256)

    def publishers(self) -> list[PublisherFolder]:
        return [PublisherFolder(folder) for folder in sorted(self._publishers.glob("*/"))]

    def origin(self) -> Origin | None:
        """Return the source in use, which is remembered after an uninstall."""
        fields = read_record(self._origin, _FORMAT, IntegrityError, HOW_TO_INSTALL)
        if fields is None:
            return None
        source = fields.text("source")
        if source.startswith("."):
            source = os.path.normpath(self.folder / source)
        return Origin(source, fields.digest("root_sha256"))

    def set_origin(self, origin: Origin) -> None:
        source = origin.source
        # A folder that sits beside the store moves with it.
        if Path(source).is_relative_to(self.folder.parent):
            source = f"./{os.path.relpath(source, self.folder)}"
        write_record(self._origin, _FORMAT, {"source": source, "root_sha256": origin.root_sha256})

    def installed(self) -> Installed | None:
        origin = self.origin()
        record = origin and self.publisher(origin.root_sha256).read()
        if not (origin and record and record.current):
            return None
        return self.describe(origin, record, record.current)

    def previous(self) -> PackId | None:
        """Return the pack that a rollback would go back to."""
        origin = self.origin()
        record = origin and self.publisher(origin.root_sha256).read()
        return record.previous.pack if record and record.previous else None

    def licensor(self) -> Licensor:
        """Return the publisher in use. An uninstall keeps it, so that a seat can be given back."""
        origin = self.origin()
        licensor = origin and self.publisher(origin.root_sha256).licensor()
        if not licensor:
            raise self.nothing_installed()
        return licensor

    def describe(self, origin: Origin, record: InstallRecord, accepted: AcceptedPack) -> Installed:
        return Installed(
            root_sha256=origin.root_sha256,
            licence_service=record.licence_service,
            licence_key=record.licence_key,
            revoked_signing_keys=record.revoked_signing_keys,
            product=record.product,
            path=self.publisher(origin.root_sha256).pack_folder(accepted),
            pack=accepted.pack,
            source=origin.source,
            withdrawn=accepted.pack.version in record.withdrawn or accepted == record.delisted,
            delisted=accepted == record.delisted,
            manifest_sha256=accepted.manifest_sha256,
            signer=accepted.signer,
            channel=record.channel,
            held=record.held,
            models=record.models,
            allow_import=record.allow_import,
        )

    def require(self) -> Installed:
        """Return the installed pack. Raises UnavailableError if it is absent or withdrawn."""
        installed = self.installed()
        if installed is None:
            raise self.nothing_installed()
        if not installed.withdrawn:
            return installed
        message = f"The publisher has withdrawn engine {installed.pack.version}."
        if installed.delisted:
            message = (
                f"The publisher no longer lists this copy of engine {installed.pack.version}, "
                "which may have been signed with a stolen key."
            )
        record = self.publisher(installed.root_sha256).read()
        raise UnavailableError(message, _after_withdrawal("", bool(record and record.previous)))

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
        origin = self.origin()
        again = f"`veizik install` installs it again from {origin.source}.\n" if origin else ""
        return UnavailableError("No engine is installed.", again + HOW_TO_INSTALL)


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


def _after_withdrawal(argument: str, can_roll_back: bool) -> str:
    if can_roll_back:
        return f"Run `veizik update`, or `veizik rollback{argument}` for the version before it."
    return "Run `veizik update`. If nothing replaces it, ask the vendor."
