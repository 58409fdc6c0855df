"""Downloads what a mode needs, and prepares it to run."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from veizik.guard.engine import CheckedEngine, check_engine
from veizik.guard.permission import require_allowed
from veizik.guard.weights import WeightsCheck
from veizik.library.deletion import pulling
from veizik.library.folder import WeightsFolder
from veizik.library.packages import Packages
from veizik.library.prepare import prepare_weights
from veizik.library.summary import Summaries
from veizik.model.choice import choose, choose_projector, downloads
from veizik.model.kinds import first_command
from veizik.model.lookup import KnownModels, repository_named
from veizik.model.model import CHECKPOINT, Local, Model, Repository, Variant
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, mode_for
from veizik.model.store import WeightsStore
from veizik.model.templates import warn_if_no_template
from veizik.site import Site
from veizik_base.errors import UnavailableError, UsageError
from veizik_base.hints import InstallCommand, ask_vendor, run, sentences
from veizik_base.report import Reporter
from veizik_installer.weights import hub

if TYPE_CHECKING:
    from veizik.library.repository import Preview

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 5


class Puller:
    """Gets models' weights. Files that are already here are checked, and replaced if changed."""

    def __init__(self, site: Site, reporter: Reporter, folder: Path | None = None) -> None:
        self._site, self._reporter, self._store = site, reporter, WeightsStore(site)
        self._digests = self._store.digest_cache(reporter)
        self._engine = check_engine(site)
        self._folder = WeightsFolder(folder) if folder else None

    def pull(
        self,
        name: str,
        mode: Mode | None = None,
        save_as: str | None = None,
        preview: "Preview" = lambda *arguments: None,
    ) -> tuple[str, Variant]:
        """Pull a catalogue model or a repository. Return its key and its weights.

        A model that this account has from the system install is only checked.
        """
        require_pullable(self._site, name, save_as, self._engine)
        if (named := repository_named(name)) and not self._engine.catalogue.named(name):
            return self._from_repository(*named, mode, save_as, preview)
        if not named and self._may_be_package(name):
            self._packages.look_for_new_models(offline=self._folder is not None)
            self._engine = check_engine(self._site)
            require_pullable(self._site, name, save_as, self._engine)
        model = self._known.find(name)
        key = model.key
        if save_as is not None:
            raise UsageError(
                "--as does not apply to this model.", "It names a model pulled as OWNER/REPO."
            )
        # On the system install, a mode for an import is converted, since no account can do that.
        if self._store.serves_others and isinstance(model.source, Local):
            self._discard_changed_conversions(key)
            return key, self.prepare(model, mode)
        if self._store.is_shared(key):
            return key, self.prepare(model, mode)
        if listed := next((it for it in self._engine.catalogue.models if it.key == key), None):
            with pulling(self._site, key):
                return key, self._from_catalogue(listed, mode)
        if not isinstance(model.source, Repository):
            raise UsageError(
                f"{key} was imported, so there is nothing to fetch.",
                f"Try: {first_command(key, model.kind)}",
            )
        repo, _, quant = model.origin.partition(":")
        return self._from_repository(repo, quant, mode, key, preview)

    def prepare(self, model: Model, mode: Mode | None = None) -> Variant:
        """Check the weights that are here, and convert them for the mode if need be."""
        check = WeightsCheck(self._known, self._digests, model, mode)
        prepare_weights(self._engine, check, self._reporter)
        return check.verify().model

    @property
    def _known(self) -> KnownModels:
        return KnownModels(self._engine.catalogue, self._site)

    @property
    def _packages(self) -> Packages:
        return Packages(self._site, self._reporter, self._digests)

    def _from_catalogue(self, listed: Model, mode: Mode | None) -> Variant:
        key, summaries = listed.key, Summaries(self._known)
        # For a private model the licence service decides, and it knows of a later purchase.
        if not listed.private and summaries.covered(listed) is False:
            self._warn_not_covered(key)
        wanted = self._engine.installed.slot(key).wanted
        if wanted and wanted.version != listed.version and (why := summaries.withdrawal(listed)):
            self._reporter.warn(f"{why} Version {wanted.version} replaces it.")
        self._discard_changed_conversions(key)
        if listed.release:
            listed = self._packages.pull(key, mode, self._folder)
        else:
            mode = mode or MODES[DEFAULT_MODE]
            for variant in _wanted(self._store, listed, mode):
                _LOG.debug("Mode %s needs the %s weights.", mode.name, variant.type)
                assert variant.snapshot
                copy_of = self._folder.find if self._folder else None
                paths = hub.fetch(
                    variant.snapshot, variant.placed, self._digests, self._reporter, copy_of
                )
                self._store.save_pulled(key, variant.with_first_file(paths[0]))
        weights = self.prepare(self._store.locate(listed), mode)
        if not listed.private and (imported := self._store.imported(key)):
            self._store.forget_import(key)
            self._reporter.note(
                f"{key} now means the catalogue's weights. "
                f"To go back to yours: {imported.import_command}"
            )
        return weights

    def _from_repository(
        self,
        repo: str,
        quant: str,
        mode: Mode | None,
        save_as: str | None,
        preview: "Preview",
    ) -> tuple[str, Variant]:
        if self._folder:
            raise UsageError(
                "--from does not apply to this model.",
                "It copies a catalogue model. For other weights: veizik import NAME PATH",
            )
        name = (save_as or repo).strip().casefold()
        if Summaries(self._known).covered(Model(name, name)) is False:
            self._warn_not_covered(name)
        from veizik.library.repository import RepositoryPull  # It imports the converter.

        pull = RepositoryPull(self._known, self._digests, self._reporter)
        with pulling(self._site, repo):
            key = pull.pull(repo, quant, mode, save_as, preview)
            self._discard_changed_conversions(key)
            warn_if_no_template(model := self._known.get(key), self._reporter)
            return key, self.prepare(model, mode)

    def _warn_not_covered(self, name: str) -> None:
        message = f"This device's licence does not cover {name}, so it won't run."
        self._reporter.warn(sentences(message, ask_vendor("Ask the vendor to add it.")))

    def _discard_changed_conversions(self, key: str) -> None:
        for made in self._store.converted(key):
            path, file = made.placed[0]
            if not self._digests.matches(path, file):
                self._reporter.warn(f"{path} has changed since it was made, so it is discarded.")
                path.unlink()

    def _may_be_package(self, name: str) -> bool:
        """Return whether the name is a vendor's own model, or could be a new model's."""
        if listed := self._engine.catalogue.named(name):
            return listed.release is not None
        with suppress(UsageError):
            self._known.find(name)
            return False
        return True


def require_pullable(
    site: Site, name: str, save_as: str | None = None, engine: CheckedEngine | None = None
) -> None:
    """Raise NotAllowedError if the policy forbids the engine, or a model that has this name.

    A name that is unknown passes, since the publisher may have a new model.
    """
    if not (policy := site.policy).path:
        return
    engine = engine or check_engine(site)
    policy.require_engine(engine.installed)
    if listed := engine.catalogue.named(name):
        policy.require_model(listed.key, listed.names)
    elif named := repository_named(name):
        policy.require_imports()
        policy.require_model(named[0], [":".join(named), (save_as or "").strip()])
    else:
        known = KnownModels(engine.catalogue, site)
        with suppress(UsageError):
            require_allowed(known.find(name), engine.catalogue, known.store)


def obstacle(store: WeightsStore, listed: Model, mode: Mode) -> str | None:
    """Return why a pull could not fetch the model, or None. This takes a few seconds at most."""
    try:
        wanted = _wanted(store, listed, mode)
    except UnavailableError as error:
        return error.message
    for variant in wanted:
        if variant.snapshot and not variant.present:
            return hub.obstacle(variant.snapshot, variant.files[0], _TIMEOUT_SECONDS)
    return None


def _wanted(store: WeightsStore, listed: Model, mode: Mode) -> list[Variant]:
    """Return the mode's downloads, or the variants already here that make them needless."""
    model, converted = store.locate(listed), store.converted(listed.key)
    if not (fresh := downloads(model, mode)):
        raise UnavailableError(
            f"The engine's catalogue pins no weights for {model.key}.",
            run(InstallCommand("update"), f", or use your own: veizik import {model.key} PATH"),
        )
    wanted = fresh[:1]
    available = choose(mode_for(mode, model.kind), model.variants, converted)
    # A mode that speculates is worth a download for the sake of the MTP layer.
    if available and available.exact and (available.original.mtp or not fresh[0].mtp):
        wanted = [available.original] if available.original.present else []
    projector = choose_projector(model.variants, converted) if model.sees else None
    if projector and projector.original.role == "projector":
        return [*wanted, projector.original]
    if projector or not model.sees or any(each.type == CHECKPOINT for each in wanted):
        return wanted
    return wanted + [each for each in model.variants if each.role == "projector"][:1]
