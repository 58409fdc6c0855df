"""Lists the models that a server offers, and notices when another command changes them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from veizik.guard.engine import CheckedEngine, check_engine
from veizik.guard.permission import require_allowed
from veizik.guard.verify import VerifiedModel
from veizik.model.lookup import KnownModels
from veizik.model.model import Local, Model, with_role
from veizik.model.settings import ModelSettings, settings_for
from veizik.model.store import WeightsStore
from veizik.serve.errors import NoSuchModelError, for_log, quoted
from veizik.site import Site
from veizik.site.config import Config
from veizik.site.folders import POLICY_FILE
from veizik_base.errors import UsageError, VeizikError
from veizik_base.hints import run
from veizik_installer.store import Store


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A model that a request may name."""

    model: Model
    settings: ModelSettings
    revision: object = None  # It changes when the model's weights or the engine are replaced.


@dataclass(frozen=True)
class Library:
    """What is on offer at one moment."""

    offers: Mapping[str, Offer]  # by the names that are listed: keys and config.toml's aliases
    by_name: Mapping[str, Offer]  # by every name, in lower case
    faults: Mapping[str, VeizikError]  # for the names of models that can't be offered
    revisions: Mapping[str, object]  # by key

    @classmethod
    def of_one(cls, verified: VerifiedModel, name: str) -> Library:
        """Offer one model under any of its names, with the settings that `name` has."""
        offer = Offer(model=verified.model, settings=verified.settings)
        library = cls._with_aliases(verified.config, [offer], {})
        named = (offer.model.key, name.strip().casefold())
        listed = {each: library.offers[each] for each in named if each in library.offers}
        return cls(listed, {**library.by_name, "": offer}, {}, library.revisions)

    @classmethod
    def read(cls, site: Site, engine: CheckedEngine) -> Library:
        """Offer every model that has weights on this machine. The weights are not checked."""
        config, policy, known = site.config, site.policy, KnownModels(engine.catalogue, site)
        offers: list[Offer] = []
        faults: dict[str, VeizikError] = {}
        for model in known.named:
            try:
                found = known.find(model.key)
                policy.require_engine(engine.installed)
                require_allowed(found, engine.catalogue, known.store)
                offers.append(_offer(engine, config, known.store, found))
            except VeizikError as fault:
                faults |= dict.fromkeys(model.names, fault.with_traceback(None))
        return cls._with_aliases(config, offers, faults)

    @classmethod
    def _with_aliases(
        cls, config: Config, offers: list[Offer], faults: dict[str, VeizikError]
    ) -> Library:
        listed = {offer.model.key: offer for offer in offers}
        revisions = {offer.model.key: offer.revision for offer in offers}
        by_name = {n: offer for n, offer in _by_name(offers).items() if n not in faults} | listed
        aliases = {}
        for alias, target in config.aliases.items():
            try:
                offer = cls(listed, by_name, faults, revisions).find(target)
                settings = settings_for(config, alias, offer.model)
                aliases[alias] = Offer(
                    model=offer.model, settings=settings, revision=offer.revision
                )
            except VeizikError as fault:
                message = f"config.toml's alias {alias!r} can't be used. {fault.message}"
                faults[alias] = type(fault)(message, fault.hint)
                by_name.pop(alias, None)
        return cls(listed | aliases, by_name | aliases, faults, revisions)

    def find(self, name: str) -> Offer:
        """Return the offer of that name. Raise NoSuchModelError, or the model's fault."""
        wanted = name.strip().casefold()
        if offer := self.by_name.get(wanted):
            return offer
        if fault := self.faults.get(wanted):
            raise type(fault)(fault.message, fault.hint)
        has = f"This server has {', '.join(self.offers) or 'none yet'}."
        if not wanted:
            raise UsageError("The request names no model.", has)
        raise NoSuchModelError(f"There is no model {quoted(name)} here.", has)


def _by_name(offers: list[Offer]) -> dict[str, Offer]:
    """Return the offers by each of their names. A shared name goes to the tag "latest", or none."""
    claims = defaultdict(list)
    for offer in offers:
        for name in set(offer.model.names):
            claims[name].append(offer)
    found = {}
    for name, all_of_them in claims.items():
        best = [each for each in all_of_them if each.model.key.endswith(":latest")] or all_of_them
        if len(best) == 1:
            found[name] = best[0]
    return found


def _offer(engine: CheckedEngine, config: Config, store: WeightsStore, model: Model) -> Offer:
    if not with_role("model", store.here(model)):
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
        revision=(engine.installed.path, model.version, variants),
    )


class LibraryReader:
    """Reads the library again when its records have changed. Telling that takes microseconds."""

    def __init__(self, site: Site, warn: Callable[[str], None]) -> None:
        self._site, self._warn = site, warn
        self._installs, self._records = self._times()
        self.engine = check_engine(site)
        site.policy.require_engine(self.engine.installed)
        self.engine_usable = True
        self.library = Library.read(site, self.engine)

    @property
    def outdated(self) -> bool:
        return self._times() != (self._installs, self._records)

    def read(self) -> None:
        """Read the library again. If that fails, the last one stays."""
        installs, records = self._times()
        try:
            if installs != self._installs or not self.engine_usable:
                self.engine, self.engine_usable = self._check_engine(), True
            self.library = Library.read(self._site, self.engine)
        except VeizikError as error:
            self._warn(for_log("The list of models was not read again.", error))
        self._installs, self._records = installs, records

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
        return status.st_ino, status.st_ctime_ns, status.st_size
    return None


def _times_in(folder: Path) -> list[object]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [_time(entry) for entry in entries]
    return []
