"""Reads and publishes a publisher's state, which is one folder:

publisher.json      where it has released to, and whether new offline keys are encrypted
metadata/           the TUF files and the index, as last signed
packs/              signed packs
models/             signed models, and their weights
keys/online/        the timestamp and snapshot keys
keys/offline/       the root, targets and pack keys, which may be kept elsewhere
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec import field
from msgspec.structs import replace
from tuf.api.metadata import Root  # type: ignore[attr-defined]

from veizik_base import disk
from veizik_base.blobs import open_store
from veizik_base.errors import InputError, IntegrityError, UnavailableError, UsageError, VeizikError
from veizik_base.platform.accounts import keep_private
from veizik_base.records import RecordFormat
from veizik_base.report import SILENT, Reporter
from veizik_base.schema import Schema
from veizik_installer.addresses import GITHUB_PREFIX, normalise
from veizik_installer.index import Index, IndexEntry, ModelEntry
from veizik_installer.install_script import install_scripts
from veizik_installer.publish.destinations import Destination, open_destinations
from veizik_installer.publish.draft import Draft, check_agrees, check_not_before, is_due
from veizik_installer.publish.keys import Keys, Passphrase, no_passphrase
from veizik_installer.publish.metadata import MetadataSet, Signer, keys_of, parse
from veizik_installer.publish.models import Models, note_for_service
from veizik_installer.publish.packs import Packs
from veizik_installer.publish.shipment import Shipment
from veizik_installer.sources import Folder
from veizik_installer.store import STABLE
from veizik_manifests.product import Product

_RESTORE = "Restore the state from your backup."

DestinationName = str | Path | None  # None means every destination released to so far.


class _Settings(Schema, frozen=True):
    encrypt: bool = False
    destinations: tuple[str, ...] = ()
    weights_to: str = ""
    channels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # where each one's files go


_SETTINGS = RecordFormat(_Settings, error=InputError, hint=_RESTORE)


@dataclass(frozen=True, kw_only=True)
class RoleStatus:
    role: str
    version: int
    expires: datetime
    due: bool
    keys: int
    threshold: int
    keys_here: int


class PublisherState:
    """A state folder, and the one way in which a change to it is signed and sent.

    With `overwrite`, a destination's metadata is replaced and not merged.
    """

    def __init__(
        self,
        folder: Path,
        *,
        offline_keys: Sequence[Path] = (),
        passphrase: Passphrase = no_passphrase,
        overwrite: bool = False,
        reporter: Reporter = SILENT,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.folder = folder.absolute()
        self.packs = Packs(self.folder / "packs", reporter)
        self.models = Models(self.folder / "models", reporter)
        self._metadata_dir = self.folder / "metadata"
        self._settings_file = self.folder / "publisher.json"
        self._keys = Keys(self.folder, offline_keys, passphrase)
        self._overwrite, self._reporter, self._clock = overwrite, reporter, clock
        if self.exists:
            self._keep_private()

    def _keep_private(self) -> None:
        """Close the state's parts. The folder is the user's, and may also hold a served release."""
        parts = (self.folder / name for name in ("keys", "packs", "models"))
        keep_private(*parts, self._metadata_dir, self._settings_file)

    @property
    def exists(self) -> bool:
        return self._metadata_dir.is_dir()

    @property
    def root_sha256(self) -> str:
        return hashlib.sha256(self._read_metadata().roots[0]).hexdigest()

    @property
    def index(self) -> Index:
        return Index.parse(self._read_metadata().index)

    @property
    def product(self) -> Product:
        return self.index.product

    @property
    def destinations(self) -> tuple[str, ...]:
        return self._settings().destinations

    @property
    def weights_location(self) -> str:
        """Where private models' weights were last sent, or "" if none were."""
        return self._settings().weights_to

    def status(self) -> list[RoleStatus]:
        metadata, now, found = self._read_metadata(), self._clock(), []
        root = parse(metadata.roots[-1], Root).signed
        for role, signed in metadata.signed.items():
            keys, threshold = keys_of(root, role), root.roles[role].threshold
            here = sum(self._keys.find(role, key) is not None for key in keys)
            found.append(
                RoleStatus(
                    role=role,
                    version=signed.version,
                    expires=signed.expires,
                    due=is_due(role, signed.expires, now),
                    keys=len(keys),
                    threshold=threshold,
                    keys_here=here,
                )
            )
        return found

    def pack_states(self) -> list[tuple[IndexEntry, str]]:
        """Return each pack with its state: "released", "withdrawn" or "waiting"."""
        index = self.index
        released = (*index.packs, *index.clients)
        return [
            *((it, "withdrawn" if index.is_withdrawn(it.pack) else "released") for it in released),
            *((it, "waiting") for it in self.packs.entries() if not index.find(it.pack)),
        ]

    def model_states(self) -> list[tuple[ModelEntry, str]]:
        """Return each version of each model with its state, as `pack_states` does."""
        index = self.index
        offered = index.offered_models
        signed = [it for it in self.models.entries() if it.label not in index.withdrawn_models]
        return [
            *((it, "released" if it in offered else "withdrawn") for it in index.models),
            *((it, "waiting") for it in signed if not index.find_model(it.key, it.version)),
        ]

    def near_expiry(self) -> bool:
        """Return True if any metadata has expired, or is in the last third of its lifetime."""
        return any(role.due for role in self.status())

    @contextmanager
    def _publishing(
        self, to: DestinationName, *, required: bool = False, releasing: str | None = None
    ) -> Iterator[tuple[Draft, dict[str, Destination]]]:
        """Yield a draft to change; then sign it, save it, and send it.

        `releasing` is the channel of a release. Every destination gets the same index, but only
        those that a channel was released to get its files.
        """
        self._require_state()  # Locking would create the folder.
        with (
            disk.changing(self.folder, self._reporter),
            open_destinations(self._destination_names(to, required), self._reporter) as opened,
        ):
            now, ours = self._clock(), self._read_metadata()
            if not self._overwrite:
                check_not_before(now, ours.signed_at, f"in {self.folder}")
            draft = Draft(ours, Signer(self._keys, now), now, self._reporter)
            for name, destination in opened.items():
                if their_time := destination.time():
                    check_agrees(now, their_time, name)
                if current := destination.current():
                    draft.merge(name, current, overwrite=self._overwrite)
            yield draft, opened
            for name in draft.merged_from:
                self._reporter.note(f"Took in the index at {name}.")
            metadata = draft.sign()
            # It is saved before it is sent, so that no version number is ever signed twice.
            metadata.write(self._metadata_dir)
            if releasing and releasing != STABLE:
                self._carry(releasing, list(opened), chosen=to is not None)
            self._tell_service(draft.index)
            for name, destination in opened.items():
                shipment = Shipment(
                    draft.index,
                    self.packs,
                    self.models,
                    scripts=self.scripts_at(name),
                    channels=self.channels_at(name),
                    thorough=releasing is not None,
                    reporter=self._reporter,
                )
                destination.send(metadata, shipment)
                if name not in self.destinations:
                    self._remember(destinations=[*self.destinations, name])

    def _tell_service(self, index: Index) -> None:
        """Leave what the index says of models in the weights store, for the licence service."""
        if not (index.models and (location := self.weights_location)):
            return
        try:
            if location[0] == "/" and not Path(location).is_dir():
                raise InputError(f"{location} is not there.")
            note_for_service(index).write_to(open_store(location))
        except VeizikError as error:
            self._reporter.warn(
                f"The licence service was not told which models are withdrawn. {error.message} "
                "Run `veizik publish refresh` where the weights store can be written."
            )

    def _carry(self, channel: str, names: list[str], *, chosen: bool) -> None:
        """Remember where a channel's files go: where they went before, and any place now chosen."""
        channels = self._settings().channels
        if chosen or not channels.get(channel):
            carriers = tuple(dict.fromkeys((*channels.get(channel, ()), *names)))
            self._remember(channels={**channels, channel: carriers})

    def channels_at(self, name: str) -> set[str]:
        """Return the channels whose files go to a destination."""
        return {STABLE, *(it for it, names in self._settings().channels.items() if name in names)}

    def scripts_at(self, name: str) -> dict[str, bytes]:
        """Return a destination's install scripts, by name."""
        index = self.index
        source = name if name.startswith(GITHUB_PREFIX) else index.mirror
        return install_scripts(index, self.root_sha256, source)

    def _remember(self, **values: object) -> None:
        _SETTINGS.write(self._settings_file, replace(self._settings(), **values), 0o600)

    def _destination_names(self, to: DestinationName, required: bool) -> list[str]:
        if to is None:
            names = [it for it in self.destinations if it[0] != "/" or Path(it).is_dir()]
            for gone in sorted(set(self.destinations) - set(names)):
                self._reporter.warn(f"{gone} is not there, so it is left as it was.")
        else:
            names = [normalise(str(to))]
        if required and not names:
            raise UsageError(
                "There is nowhere to publish.", "Add --to FOLDER or github:OWNER/REPO."
            )
        for folder in (Path(name).resolve() for name in names if name[0] == "/"):
            secret = (*self._keys.folders, self._metadata_dir)
            if any(path.resolve().is_relative_to(folder) for path in secret):
                raise UsageError(
                    f"{folder} holds the publisher's state or keys, which must never be served.",
                    "Give --to a folder of its own.",
                )
            if weights := self.weights_location:
                refuse_served(weights, [str(folder)])
        return names

    def _require_state(self) -> None:
        if not self.exists:
            raise InputError(
                f"There is no publisher in {self.folder}.",
                "Check --state, or make one with `veizik publish init`.",
            )

    def _read_metadata(self) -> MetadataSet:
        self._require_state()
        self._settings()
        try:
            metadata = MetadataSet.read(Folder(self._metadata_dir))
            if not metadata.roots:
                raise IntegrityError("1.root.json is missing.")
        except (IntegrityError, UnavailableError) as cause:
            message = f"{self._metadata_dir} is damaged. {cause.message}"
            raise InputError(message, _RESTORE) from cause
        return metadata

    def _settings(self) -> _Settings:
        return _SETTINGS.read(self._settings_file) or _Settings()


def refuse_served(weights: str, destinations: Sequence[str]) -> None:
    """Raise UsageError if private weights would lie in a folder that anyone may download from."""
    for name in destinations:
        if name[0] == weights[0] == "/" and Path(weights).resolve().is_relative_to(
            Path(name).resolve()
        ):
            raise UsageError(
                f"The private weights in {weights} would be served with the release in {name}.",
                "Give --to and --weights-to separate folders.",
            )
