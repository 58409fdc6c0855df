"""Pulls, updates and rolls back a publisher's own models.

The record of the version in use changes only once the new version's files are whole. The version
before it keeps its files, for a rollback.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from veizik.device.lease import require_lease
from veizik.guard.engine import check_engine, require_new_enough, require_runnable
from veizik.library.choice import choose_download, nearest
from veizik.library.folder import WeightsFolder
from veizik.library.library import Entry
from veizik.library.originals import PinnedWeights
from veizik.library.removal import users_of
from veizik.library.resolve import Resolver
from veizik.library.store import WeightsStore
from veizik.model.catalogue import names_of
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, mode_for
from veizik.site.config import load_policy
from veizik.site.home import Home
from veizik_base import disk
from veizik_base.errors import IntegrityError, MachineError, UnavailableError, VeizikError
from veizik_base.files import sync
from veizik_base.report import Reporter
from veizik_installer import updates
from veizik_installer.download import Remote, download, partial_path
from veizik_installer.model_records import AcceptedModel
from veizik_installer.parts import released_weights
from veizik_installer.sources import open_source
from veizik_installer.store import Installed, Store
from veizik_installer.verify import verify_model
from veizik_installer.weights.digest_cache import Pin
from veizik_licensing.lease import PrivateName
from veizik_manifests.catalogue import Model

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelChange:
    """A switch of version. The field names are keys of `update --json`."""

    key: str
    version: str
    version_before: str


class Packages:
    def __init__(self, home: Home, reporter: Reporter) -> None:
        self._home, self._reporter = home, reporter
        self._store, self._weights = Store(home.data), WeightsStore(home)
        self._digests = self._weights.digest_cache(reporter)

    def look_for_new_models(self, *, offline: bool) -> None:
        """Fetch the newest catalogues. If that fails, those that are here will do."""
        installed = self._store.require()
        if self._home.read_only or (offline and not installed.source.startswith("/")):
            return
        if policy := load_policy():
            policy.require_source(installed)
        try:
            updates.check(self._store, self._reporter)
        except VeizikError as error:
            self._reporter.note(f"Could not look for new models. {error.message}")

    def pull(
        self, key: str, mode: Mode | None, folder: WeightsFolder | None = None
    ) -> list[tuple[Path, Pin]]:
        """Fetch or repair the newest version and switch to it. Return the files that it checked.

        An account that may not write to the data folder gets the version that is in use.
        """
        with self._changing(key) as installed:
            slot, may_switch = installed.slot(key), self._may_change_records()
            target = (slot.offered or slot.current) if may_switch else slot.in_use
            if target is None:
                raise UnavailableError(f"{key} is no longer on offer.", "Ask the publisher.")
            model = self._model(installed, target)
            wanted = [_weights_for(mode, model, self._weights.packaged(model))]
            if slot.current and slot.current != target and folder is None:
                wanted += self._successors(self._model(installed, slot.current), model)
            files = self._fetch(installed, target, wanted, folder)
            if slot.current and slot.current != target:
                self._convert_again(self._model(installed, slot.current), model)
            if may_switch:
                updates.use_model(self._store, target, self._reporter)
            return files

    def update(self) -> tuple[list[ModelChange], list[VeizikError]]:
        """Bring each model that is here to its newest version. One failure stops no other."""
        changes, failures = [], []
        policy = load_policy()
        for key, slot in self._store.require().models.items():
            if slot.current is None:
                continue
            try:
                with self._changing(key) as installed:
                    if policy and not policy.allows(names_of(self._model(installed, slot.current))):
                        self._reporter.note(f"The policy forbids {key}, so it stays as it is.")
                        continue
                    changes += self._update(installed, key)
            except VeizikError as error:
                failures.append(type(error)(f"{key} was not updated. {error.message}", error.hint))
        return changes, failures

    def rollback(self, key: str) -> ModelChange:
        """Swap the current and previous versions, without using the network."""
        with self._changing(key) as installed:
            slot = installed.slot(key)
            if not slot.current or not slot.previous:
                raise UnavailableError(
                    f"There is no earlier version of {key} to go back to.",
                    "A withdrawn one is never kept. `veizik update` fetches the newest on offer.",
                )
            model = self._model(installed, slot.previous)
            require_runnable(installed, model)
            files = [file for each in self._present(model) for file in each.files]
            if not files or not all(self._digests.matches(*file) for file in files):
                raise IntegrityError(
                    f"The kept weights of {slot.previous.label} are damaged or gone.",
                    f"{slot.current.label} stays in use.",
                )
            updates.use_model(self._store, slot.previous, self._reporter)
            return ModelChange(key=key, version=model.version, version_before=slot.current.version)

    def forget_removed(self) -> None:
        """Stop following the models whose weights have all been removed."""
        installed = self._store.installed()
        for key in installed.model_versions if installed else ():
            if not self._weights.packaged_files(key) and self._may_change_records():
                updates.forget_model(self._store, key, self._reporter)

    def _may_change_records(self) -> bool:
        if self._home.read_only:
            return False
        with suppress(MachineError), disk.changing(self._store.folder, self._reporter):
            return True
        return False

    def _update(self, installed: Installed, key: str) -> list[ModelChange]:
        slot = installed.slot(key)
        current, offered = slot.current, slot.offered
        if current is None or current == offered:
            return []
        old = self._model(installed, current)
        if not self._present(old):
            updates.forget_model(self._store, key, self._reporter)
            return []
        if reason := installed.withdrawals.reason(current.id):
            rest = "" if offered else " Nothing replaces it, and it won't start."
            self._reporter.warn(reason + rest)
        if offered is None:
            return []
        new = self._model(installed, offered)
        self._fetch(installed, offered, self._successors(old, new))
        self._convert_again(old, new)
        updates.use_model(self._store, offered, self._reporter)
        return [ModelChange(key=key, version=offered.version, version_before=current.version)]

    def _successors(self, old: Model, new: Model) -> list[PinnedWeights]:
        """Return the new version's weights of each type that is here, or else its default ones."""
        offered = self._weights.packaged(new)
        same = {(each.type, each.mtp): each for each in offered if each.role == "model"}
        default = _weights_for(None, new, offered)
        return [same.get((each.type, each.mtp), default) for each in self._present(old)]

    def _convert_again(self, old: Model, new: Model) -> None:
        """Make the new version's files for the modes in use, since no other account can."""
        if not self._weights.serves_others:
            return
        sources = {each.id for each in self._weights.packaged(old)}
        types = {it.file.type for it in self._weights.derived(old.key) if it.source in sources}
        for mode in (it for it in MODES.values() if mode_for(it, new.kind).types[0] in types):
            engine, entry = check_engine(self._home), Entry(new, in_catalogue=True)
            resolver = Resolver(engine, self._weights, entry, self._reporter)
            resolver.resolve(mode, None, mode_named=True, vision="no")

    def _fetch(
        self,
        installed: Installed,
        target: AcceptedModel,
        wanted: Sequence[PinnedWeights],
        folder: WeightsFolder | None = None,
    ) -> list[tuple[Path, Pin]]:
        model = self._model(installed, target)
        installed.refuse_withdrawn(target.id)
        require_new_enough(installed, model)
        projectors = [each for each in self._weights.packaged(model) if each.role == "projector"]
        files = list(dict.fromkeys(file for each in (*wanted, *projectors) for file in each.files))
        absent = [(path, pin) for path, pin in files if not self._is_sound(path, pin)]
        if absent:
            with self._origin(installed, target, folder) as find:
                remotes = [find(pin) for _, pin in absent]
                needed = sum(pin.size - disk.size_of(partial_path(path)) for path, pin in absent)
                disk.require_space(self._weights.packaged_folder, needed)
                for (path, pin), remote in zip(absent, remotes, strict=True):
                    label = f"Fetching {pin.name} {target.version}"
                    found = download(remote, path, pin.size, pin.sha256, self._reporter, label)
                    sync(path)
                    self._digests.record(path, found)
        return files

    @contextmanager
    def _origin(
        self, installed: Installed, model: AcceptedModel, folder: WeightsFolder | None
    ) -> Iterator[Callable[[Pin], Remote]]:
        """Yield a function that says where each of the model's files comes from."""
        if folder:
            if model.private:
                require_lease(self._home, installed, (PrivateName(model.key),), self._reporter)
            yield lambda pin: folder.find_packaged(model, pin)
        elif model.private:
            from veizik.device.downloads import private_file

            yield lambda pin: private_file(
                self._home, installed, model.key, model.version, pin.sha256
            )
        else:
            if policy := load_policy():
                policy.require_source(installed)
            with open_source(installed.source) as source:
                yield lambda pin: released_weights(source, model, pin.sha256)

    def _is_sound(self, path: Path, pin: Pin) -> bool:
        if not path.is_file():
            return False
        if not (sound := self._digests.matches(path, pin)):
            self._reporter.warn(f"{path} does not match the catalogue, so it is fetched again.")
        return sound

    def _model(self, installed: Installed, accepted: AcceptedModel) -> Model:
        with self._store.reading(installed):
            return verify_model(installed.catalogue(accepted), accepted).model

    def _present(self, model: Model) -> list[PinnedWeights]:
        return [it for it in self._weights.packaged(model) if it.role == "model" and it.present]

    @contextmanager
    def _changing(self, key: str) -> Iterator[Installed]:
        """Lock one model for the block, and afterwards delete its files that nothing needs."""
        with disk.changing(self._weights.packaged_folder / key, self._reporter):
            yield self._store.require()
            with suppress(IntegrityError):  # What a damaged record needs is unknown.
                self._delete_unneeded(key)

    def _delete_unneeded(self, key: str) -> None:
        needed: set[str] = set()
        for publisher in self._store.publishers():  # Two publishers may use one key.
            record = publisher.read()
            for accepted in record.slot(key).kept if record else ():
                model = verify_model(publisher.catalogue(accepted), accepted).model
                needed |= {each.id for each in self._weights.packaged(model)}
        derived = self._weights.derived(key)
        for folder in sorted((self._weights.packaged_folder / key).glob("*/")):
            if folder.name in needed:
                continue
            made = [each for each in derived if each.source == folder.name]
            paths = [*folder.iterdir(), *(each.file.files[0][0] for each in made)]
            if users := users_of(paths):
                _LOG.debug("%s stays, because process %s uses it.", folder, users[0])
                continue
            for each in made:
                self._weights.delete_derived(each)
            self._weights.delete_packaged(key, folder.name)


def _weights_for(mode: Mode | None, model: Model, offered: list[PinnedWeights]) -> PinnedWeights:
    chosen = mode_for(mode or MODES[DEFAULT_MODE], model.kind)
    found = choose_download(chosen, offered) if mode else nearest(chosen, offered)
    if found is None:
        raise IntegrityError(f"The catalogue of {model.key} lists no model.", "Tell the publisher.")
    return found
