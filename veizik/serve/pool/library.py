"""Lists the models that a server offers, and notices when another command changes them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from veizik.guard.engine import CheckedEngine, check_engine
from veizik.guard.permission import require_allowed
from veizik.guard.verify import VerifiedModel
from veizik.model.lookup import KnownModels, Names
from veizik.model.model import ROLES, Local, Model, Variant, with_role
from veizik.model.settings import ModelSettings, settings_for
from veizik.model.store import WeightsStore
from veizik.serve.errors import NoSuchModelError, for_log, quoted
from veizik.site import Site
from veizik.site.config import WEIGHTS_SETTINGS, Config
from veizik.site.folders import POLICY_FILE
from veizik_base.errors import UnavailableError, UsageError, VeizikError
from veizik_base.hints import run
from veizik_installer.store import Store


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A model that a request may name."""

    model: Model
    settings: ModelSettings
    files: Sequence[Variant]  # those that are here, with the model's own first
    revision: object = None  # It changes when the model's weights or the engine are replaced.


@dataclass(frozen=True)
class Library:
    """What is on offer at one moment."""

    offers: Mapping[str, Offer]  # by the names that are listed: keys and config.toml's aliases
    by_key: Mapping[str, Offer]
    faults: Mapping[str, VeizikError]  # by the keys of the models that can't be offered
    revisions: Mapping[str, object]  # by key
    names: Names
    config: Config
    sole: Offer | None = None  # for a request that names no model

    @classmethod
    def of_one(cls, verified: VerifiedModel, name: str) -> Library:
        """Offer one model under any of its names, with the settings that `name` has."""
        weights, config = verified.weights, verified.config
        files = [*filter(None, (weights.model, weights.projector, weights.adapter))]
        offer = Offer(model=verified.model, settings=verified.settings, files=files)
        names = KnownModels(verified.engine.catalogue, verified.site).names
        library = cls._with_aliases(names, config, [offer], {})
        # Only the key and the name that the server was started with are listed.
        named = (offer.model.key, config.alias(name))
        listed = {each: library.offers[each] for each in named if each in library.offers}
        return replace(library, offers=listed, sole=offer)

    @classmethod
    def read(cls, site: Site, engine: CheckedEngine) -> Library:
        """Offer every model that has weights on this machine. The weights are not checked."""
        known = KnownModels(engine.catalogue, site)
        config, policy = known.config, site.policy
        offers: list[Offer] = []
        faults: dict[str, VeizikError] = {}
        for model in known.named:
            try:
                found = known.get(model.key)
                policy.require_engine(engine.installed)
                require_allowed(found, engine.catalogue, known.store)
                if (alias := config.alias(model.key)) and model not in known.names.meanings(
                    config.target(alias)
                ):
                    # The pool loads a model by its key, which would start the alias's model.
                    raise UnavailableError(
                        f"config.toml's alias {alias!r} hides the model of that name.",
                        "Rename the alias.",
                    )
                offers.append(_offer(engine, config, known.store, found))
            except VeizikError as fault:
                faults[model.key] = fault.with_traceback(None)
        return cls._with_aliases(known.names, config, offers, faults)

    @classmethod
    def _with_aliases(
        cls, names: Names, config: Config, offers: list[Offer], faults: dict[str, VeizikError]
    ) -> Library:
        names.meanings("")  # This reads the records now, and not later in the event loop.
        by_key = {offer.model.key: offer for offer in offers}
        revisions = {key: offer.revision for key, offer in by_key.items()}
        library, listed = cls(by_key, by_key, faults, revisions, names, config), dict(by_key)
        for alias in config.aliases:
            with suppress(VeizikError):
                listed[alias] = library.find(alias)
        return replace(library, offers=listed)

    def find(self, name: str) -> Offer:
        """Return the offer of that name. Raise NoSuchModelError, or the model's fault."""
        if name not in self.offers and name.removesuffix(":latest") in self.offers:
            name = name.removesuffix(":latest")  # as Ollama's API lists it
        try:
            offer = self._offer_of(self.config.target(name))
            if not (alias := self.config.alias(name)):
                return offer
            return replace(offer, settings=settings_for(self.config, alias, offer.model))
        except VeizikError as fault:
            alias = self.config.alias(name)
            cause = f"config.toml's alias {alias!r} can't be used. " * bool(alias)
            raise type(fault)(cause + fault.message, fault.hint) from None

    def _offer_of(self, name: str) -> Offer:
        if not name.strip() and self.sole:
            return self.sole
        keys = [model.key for model in self.names.meanings(name)]
        # A name that several models share is clear to a server that offers only one of them.
        if len(offered := [key for key in keys if key in self.by_key]) == 1:
            return self.by_key[offered[0]]
        if len(keys) == 1 and (fault := self.faults.get(keys[0])):
            raise type(fault)(fault.message, fault.hint)
        has = f"This server has {', '.join(self.offers) or 'none yet'}."
        if not name.strip():
            raise UsageError("The request names no model.", has)
        raise NoSuchModelError(f"There is no model {quoted(name)} here.", has)


def _offer(engine: CheckedEngine, config: Config, store: WeightsStore, model: Model) -> Offer:
    if not with_role("model", here := store.here(model)):
        raise NoSuchModelError(
            f"There are no weights for {model.key} on this machine.",
            "Import them again."
            if isinstance(model.source, Local)
            else run(store.pull_command(model)),
        )
    variants = [(each.sha256, each.present) for each in model.variants]
    return Offer(
        model=model,
        settings=settings_for(config, "", model),
        files=sorted(here, key=lambda each: ROLES.index(each.role)),
        revision=(
            engine.installed.path,
            model.version,
            variants,
            [model.settings.get(name) for name in WEIGHTS_SETTINGS],
        ),
    )


class LibraryReader:
    """Reads the library again when its records have changed. Telling that takes microseconds."""

    def __init__(self, site: Site, warn: Callable[[str], None]) -> None:
        self._site, self._warn = site, warn
        self._installs, self._records = self._times()
        self.engine = check_engine(site)
        site.policy.require_engine(self.engine.installed)
        self.engine_usable = True
        self._read_library()

    @property
    def outdated(self) -> bool:
        return self._times() != (self._installs, self._records)

    def read(self) -> None:
        """Read the library again. If that fails, the last one stays."""
        installs, records = self._times()
        try:
            if installs != self._installs or not self.engine_usable:
                self.engine, self.engine_usable = self._check_engine(), True
            self._read_library()
        except VeizikError as error:
            self._warn(for_log("The list of models was not read again.", error))
        self._installs, self._records = installs, records

    def _read_library(self) -> None:
        self.library = library = Library.read(self._site, self.engine)
        for warning in library.names.idle_tables(library.config):
            self._warn(warning)

    def _check_engine(self) -> CheckedEngine:
        try:
            return check_engine(self._site)
        except VeizikError:
            self.engine_usable = False
            raise

    def _times(self) -> tuple[list[object], list[object]]:
        # Records are replaced by renaming, which changes their folder's time.
        site = self._site
        installs = [_time(site.data), *_times_in(Store(site.data).publisher("").path)]
        stores = map(WeightsStore, dict.fromkeys((site, site.install)))
        models = [time for store in stores for time in _times_in(store.records_folder(""))]
        return installs, [_time(site.config_folder / "config.toml"), _time(POLICY_FILE), *models]


def _time(path: Path | os.DirEntry[str]) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size
    return None


def _times_in(folder: Path) -> list[object]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [_time(entry) for entry in entries]
    return []
