"""Pulls, updates and rolls back a publisher's own models.

The record of the version in use changes only once the new version's files are whole. The version
before it keeps its files, for a rollback.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from veizik.device.lease import obtain_lease
from veizik.guard.engine import check_engine, require_new_enough, require_runnable
from veizik.guard.weights import WeightsCheck
from veizik.library.deletion import Remover, pulling
from veizik.library.folder import WeightsFolder
from veizik.library.prepare import prepare_weights
from veizik.library.sharing import release_of
from veizik.model.catalogue import packaged_model
from veizik.model.choice import downloads
from veizik.model.lookup import KnownModels
from veizik.model.model import ADAPTER, Model, Variant, with_role
from veizik.model.modes import MODES, Mode, mode_for
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base import disk
from veizik_base.errors import (
    IntegrityError,
    MachineError,
    UnavailableError,
    UsageError,
    VeizikError,
)
from veizik_base.hints import Hint, InstallCommand, ask_vendor
from veizik_base.platform.files import sync
from veizik_base.platform.processes import users_of
from veizik_base.report import Reporter
from veizik_installer import updates
from veizik_installer.addresses import is_folder
from veizik_installer.download import download
from veizik_installer.installer import finish_rollback, open_installer
from veizik_installer.model_records import AcceptedModel
from veizik_installer.partial import bytes_held
from veizik_installer.parts import released_weights
from veizik_installer.remote import Remote
from veizik_installer.reuse import Reusable
from veizik_installer.sources import open_source
from veizik_installer.store import Installed, Store
from veizik_installer.verify import verify_model
from veizik_installer.weights import hub
from veizik_installer.weights.digest_cache import DigestCache
from veizik_licensing.lease import PrivateName
from veizik_manifests.catalogue import File
from veizik_manifests.pieces import Piece, parse_pieces

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelChange:
    """A switch of version. The field names are keys of `update --json`."""

    key: str
    version: str
    version_before: str


class Packages:
    def __init__(self, site: Site, reporter: Reporter, digests: DigestCache | None = None) -> None:
        self._site, self._reporter = site, reporter
        self._store, self._weights = Store(site.data), WeightsStore(site)
        self._digests = digests or self._weights.digest_cache(reporter)

    def look_for_new_models(self, *, offline: bool) -> None:
        """Fetch the newest catalogues. If that fails, those that are here will do."""
        installed = self._store.require()
        if self._site.read_only or (offline and not is_folder(installed.source)):
            return
        self._site.policy.require_source(installed)
        try:
            updates.check(self._store, self._reporter)
        except VeizikError as error:
            self._reporter.note(f"Could not look for new models. {error.message}")

    def pull(self, key: str, mode: Mode | None, folder: WeightsFolder | None = None) -> Model:
        """Fetch or repair the newest version, switch to it, and return it.

        An account that may not write to the data folder gets the version that is in use.
        """
        with self._changing(key) as installed:
            slot, may_switch = installed.slot(key), self._may_change_records()
            target = (slot.wanted or slot.current) if may_switch else slot.in_use
            if target is None:
                raise UnavailableError(
                    f"{key} is no longer on offer.", ask_vendor("Ask the publisher.")
                )
            model = self._model(installed, target)
            wanted = _downloads(model, mode)
            if slot.current and slot.current != target and folder is None:
                wanted += self._successors(self._model(installed, slot.current), model)
            self._fetch(installed, target, wanted, folder)
            if slot.current and slot.current != target:
                self._convert_again(self._model(installed, slot.current), model)
            if may_switch:
                updates.use_model(self._store, target, self._reporter)
            return model

    @contextmanager
    def choosing(self, key: str, version: str, hold: bool | None) -> Iterator[None]:
        """Have a pull in the block fetch that version of a model.

        The version stays held afterwards if `hold` is true, or if it is None and the model is held.
        """
        self._site.policy.require_source(installed := self._store.require())
        after = installed.slot(key).held
        chosen = updates.choose_model(self._store, key, version, self._reporter)
        try:
            yield
            after = chosen if hold or (hold is None and after) else None
        finally:
            updates.hold_model(self._store, key, after, self._reporter)

    def update_size(self, installed: Installed, key: str) -> int:
        """Return the bytes that going to the newest version of a pulled model would download."""
        slot = installed.slot(key)
        if not (slot.current and slot.offered):
            return 0
        old, new = (self._model(installed, it) for it in (slot.current, slot.offered))
        files = {path: pin for each in self._successors(old, new) for path, pin in each.placed}
        absent = [pin for path, pin in files.items() if not path.exists()]
        return sum(pin.size - self._reusable(installed, key, pin).listed_bytes for pin in absent)

    def update(self) -> tuple[list[ModelChange], list[VeizikError]]:
        """Bring each model that is here to its newest version. One failure stops no other."""
        changes, failures = [], []
        policy = self._site.policy
        for key, slot in self._store.require().models.items():
            if slot.current is None:
                continue
            try:
                with self._changing(key) as installed:
                    if not policy.allows(self._model(installed, slot.current).names):
                        self._reporter.note(f"The policy forbids {key}, so it stays as it is.")
                        continue
                    changes += self._update(installed, key)
            except VeizikError as error:
                failures.append(type(error)(f"{key} was not updated. {error.message}", error.hint))
        return changes, failures

    def rollback(
        self, name: str, report: Callable[[ModelChange], None] = lambda change: None
    ) -> None:
        """Swap the current and previous versions, as the engine's rollback does."""
        found = KnownModels(check_engine(self._site).catalogue, self._site).find(name)
        self._site.policy.require_model(key := found.key, found.names)
        if not found.release:
            raise UsageError(f"{key} has no versions.", "Only a publisher's own models have.")
        with self._changing(key) as installed:
            slot = installed.slot(key)
            if not slot.current or not (target := slot.rollback_target):
                raise UnavailableError(
                    f"There is no earlier version of {key} to go back to.",
                    Hint(
                        "A withdrawn one is never kept. ",
                        InstallCommand("update"),
                        " fetches the newest on offer.",
                    ),
                )
            model = self._model(installed, target)
            require_runnable(installed, model)
            kept = self._present(model)
            kept += with_role(ADAPTER, model.variants) if kept else []
            if not kept or not all(self._digests.is_sound(*it) for v in kept for it in v.placed):
                raise IntegrityError(
                    f"The kept weights of {target.label} are damaged or gone.",
                    f"{slot.current.label} stays in use.",
                )
            with open_installer(self._store, self._reporter, keep_downloads=True) as installer:
                installer.roll_back(target.id)
        report(ModelChange(key=key, version=model.version, version_before=slot.current.version))
        finish_rollback(self._store, installed.root_sha256, key, self._reporter)

    def forget_removed(self, removed: str, left: Collection[Path]) -> None:
        """Stop following the models whose weights have all gone.

        The files of the model `removed` that are `left` stay only for the sake of other models.
        """
        installed = self._store.installed()
        for key in installed.model_versions if installed else ():
            files = {*self._weights.packaged_files(key)}.difference(left if key == removed else ())
            if not files and self._may_change_records():
                updates.forget_model(self._store, key, self._reporter)

    def _may_change_records(self) -> bool:
        if self._site.read_only:
            return False
        with suppress(MachineError), disk.changing(self._store.folder, self._reporter):
            return True
        return False

    def _update(self, installed: Installed, key: str) -> list[ModelChange]:
        slot = installed.slot(key)
        current, offered = slot.current, slot.wanted
        if slot.held and slot.held != slot.offered:
            free = InstallCommand(f"install {key} --no-hold")
            self._reporter.note(Hint(f"{slot.held.label} is held. ", free, " lets it go."))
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

    def _successors(self, old: Model, new: Model) -> list[Variant]:
        """Return the new version's weights of each type that is here, or else its default ones."""
        same = {(each.type, each.mtp): each for each in with_role("model", new.variants)}
        default, *others = _downloads(new, None)
        return [same.get((each.type, each.mtp), default) for each in self._present(old)] + others

    def _convert_again(self, old: Model, new: Model) -> None:
        """Make the new version's files for the modes in use, since no other account can."""
        if not self._weights.serves_others:
            return
        originals = {each.sha256 for each in old.variants}
        types = {it.type for it in self._weights.converted(old.key) if it.original in originals}
        for mode in (it for it in MODES.values() if mode_for(it, new.kind).types[0] in types):
            engine = check_engine(self._site)
            known = KnownModels(engine.catalogue, self._site)
            check = WeightsCheck(known, self._digests, new, mode, vision="no")
            prepare_weights(engine, check, self._reporter)

    def _fetch(
        self,
        installed: Installed,
        target: AcceptedModel,
        wanted: Sequence[Variant],
        folder: WeightsFolder | None = None,
    ) -> None:
        model = self._model(installed, target)
        installed.refuse_withdrawn(target.id)
        require_new_enough(installed, model)
        # The adapter is first, so that a customer with no licence for it downloads nothing.
        borrowed = [each for each in dict.fromkeys(wanted) if each in model.borrowed]
        self._download(installed, target, [it for it in wanted if it not in borrowed], folder)
        for each in borrowed:
            if each.snapshot:
                copy_of = folder.find if folder else None
                paths = hub.fetch(
                    each.snapshot, each.placed, self._digests, self._reporter, copy_of
                )
                self._weights.save_pulled(model.key, each.with_first_file(paths[0]))
            else:
                installed.refuse_withdrawn((base := release_of(model, each, target)).id)
                with disk.changing(self._weights.packaged_folder / base.key, self._reporter):
                    self._download(installed, base, [each], folder)

    def _download(
        self,
        installed: Installed,
        target: AcceptedModel,
        wanted: Sequence[Variant],
        folder: WeightsFolder | None,
    ) -> None:
        files = dict.fromkeys(file for each in wanted for file in each.placed)
        absent = [(path, pin) for path, pin in files if not self._digests.is_sound(path, pin)]
        if absent:
            with self._origin(installed, target, folder) as find:
                remotes = [find(pin) for _, pin in absent]
                needed = sum(pin.size - bytes_held(path) for path, pin in absent)
                disk.require_space(self._weights.packaged_folder, needed)
                for (path, pin), remote in zip(absent, remotes, strict=True):
                    label = f"Fetching {pin.name} {target.version}"
                    reusable = self._reusable(installed, target.key, pin)
                    found = download(
                        remote, path, pin.size, pin.sha256, self._reporter, label, reusable=reusable
                    )
                    sync(path)
                    self._digests.record(path, found)

    def _reusable(self, installed: Installed, key: str, pin: File) -> Reusable:
        """Return the pieces of a model's file, and the files here that may hold some of them."""
        pieces: list[Piece] = []
        held: dict[Path, list[Piece]] = {}
        for other in dict.fromkeys((key, *installed.model_versions)):
            for accepted in installed.slot(other).kept:
                with suppress(IntegrityError):  # A damaged catalogue only means more to fetch.
                    package = verify_model(installed.catalogue(accepted), accepted)
                    for file in (file for each in package.weights for file in each.files):
                        own = parse_pieces(file.pieces, file.size)
                        pieces = own if own and file.sha256 == pin.sha256 else pieces
                        path = self._weights.packaged_folder / other / file.sha256 / file.name
                        if path.is_file() and (own or other == key):
                            held[path] = own
        return Reusable(pieces, held)

    @contextmanager
    def _origin(
        self, installed: Installed, model: AcceptedModel, folder: WeightsFolder | None
    ) -> Iterator[Callable[[File], Remote]]:
        """Yield a function that says where each of the model's files comes from."""
        if folder:
            if model.private:
                obtain_lease(self._site, installed, (PrivateName(model.key),), self._reporter)
            yield lambda pin: folder.find_packaged(model, pin)
        elif model.private:
            from veizik.device.downloads import private_file

            yield lambda pin: private_file(
                self._site, installed, model.key, model.version, pin.sha256
            )
        else:
            self._site.policy.require_source(installed)
            with open_source(installed.source) as source:
                yield lambda pin: released_weights(source, model, pin.sha256)

    def _model(self, installed: Installed, accepted: AcceptedModel) -> Model:
        with self._store.reading(installed):
            package = verify_model(installed.catalogue(accepted), accepted)
        return self._weights.locate(packaged_model(package))

    def _present(self, model: Model) -> list[Variant]:
        return [each for each in with_role("model", model.variants) if each.present]

    @contextmanager
    def _changing(self, key: str) -> Iterator[Installed]:
        """Lock one model for the block, and afterwards delete its files that nothing needs."""
        with (
            pulling(self._site, key),
            disk.changing(self._weights.packaged_folder / key, self._reporter),
        ):
            yield self._store.require()
            with suppress(IntegrityError):  # What a damaged record needs is unknown.
                self._delete_unneeded(key)

    def _delete_unneeded(self, key: str) -> None:
        needed: set[str] = set()
        for publisher in self._store.publishers():  # Two publishers may use one key.
            record = publisher.read()
            for accepted in record.slot(key).kept if record else ():
                model = packaged_model(verify_model(publisher.catalogue(accepted), accepted))
                needed |= {each.sha256 for each in model.variants}
        converted, remover = self._weights.all_converted(key), Remover(self._weights, key)
        for folder in sorted((self._weights.packaged_folder / key).glob("*/")):
            if folder.name in needed:
                continue
            made = [each for each in converted if each.original == folder.name]
            if users := users_of([*folder.iterdir(), *(each.paths[0] for each in made)]):
                _LOG.debug("%s stays, because process %s uses it.", folder, users[0])
                continue
            for each in made:
                remover.delete(each)
            remover.delete_packaged(self._weights.packaged_files(key, folder.name))


def _downloads(model: Model, mode: Mode | None) -> list[Variant]:
    if wanted := downloads(model, mode):
        return wanted
    hint = ask_vendor("Tell the publisher.")
    raise IntegrityError(f"The catalogue of {model.key} lists no model.", hint)
