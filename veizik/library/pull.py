"""Downloads what a mode needs, and prepares it to run."""

import logging
from contextlib import suppress
from pathlib import Path

from veizik.guard.engine import CheckedEngine, check_engine
from veizik.library import repository
from veizik.library.choice import choose, choose_download, choose_projector
from veizik.library.folder import WeightsFolder
from veizik.library.library import Entry, downloads, find_entry, repository_named
from veizik.library.originals import CHECKPOINT, PinnedWeights, import_command
from veizik.library.packages import Packages
from veizik.library.permission import require_allowed
from veizik.library.resolve import CheckedFile, Resolver, Vision, Weights
from veizik.library.store import WeightsStore
from veizik.model.catalogue import find_model, names_of
from veizik.model.kinds import first_command
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, mode_for
from veizik.site.config import load_policy
from veizik.site.home import Home
from veizik_base.errors import UnavailableError, UsageError
from veizik_base.report import Reporter
from veizik_installer.weights import hub
from veizik_installer.weights.digest_cache import Pin
from veizik_manifests.catalogue import Catalogue, Model

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 5


def pull(
    engine: CheckedEngine,
    store: WeightsStore,
    model: Model,
    mode: Mode,
    reporter: Reporter,
    folder: WeightsFolder | None = None,
) -> Weights:
    """Get the mode's weights. Files already here are checked, and replaced if they have changed."""
    digests, checked = store.digest_cache(reporter), _sound_derived(store, model.key, reporter)
    for original in _wanted(model, store, mode):
        _LOG.debug("Mode %s needs the %s weights at %s.", mode.name, original.type, original.path)
        places = [path for path, _ in original.files]
        paths = hub.fetch(
            list(zip(original.hub, places, strict=True)),
            digests,
            reporter,
            folder.find if folder else None,
        )
        fetched = original.with_first_file(paths[0])
        store.save_pulled(model.key, fetched)
        checked += fetched.files
    resolver = Resolver(engine, store, Entry(model, in_catalogue=True), reporter, checked=checked)
    weights = resolver.resolve(mode, None, mode_named=True, vision=_vision(model))
    _forget_import(store, model, reporter)
    return weights


def _pull_package(
    home: Home, key: str, mode: Mode | None, reporter: Reporter, folder: WeightsFolder | None
) -> Weights:
    store = WeightsStore(home)
    checked = Packages(home, reporter).pull(key, mode, folder)
    checked += _sound_derived(store, key, reporter)
    engine = check_engine(home)  # Its catalogue now has the version that was pulled.
    model = find_model(engine.catalogue.models, key)
    resolver = Resolver(engine, store, Entry(model, in_catalogue=True), reporter, checked=checked)
    weights = resolver.resolve(
        mode or MODES[DEFAULT_MODE], None, mode_named=mode is not None, vision=_vision(model)
    )
    _forget_import(store, model, reporter)
    return weights


def _sound_derived(store: WeightsStore, key: str, reporter: Reporter) -> list[tuple[Path, Pin]]:
    """Return the model's derived files that are unchanged, and delete the others."""
    digests, checked = store.digest_cache(reporter), []
    for made in store.derived(key):
        path, pin = made.file.files[0]
        if digests.matches(path, pin):
            checked.append((path, pin))
        else:
            reporter.warn(f"{path} has changed since it was made, so it is discarded.")
            path.unlink()
    return checked


def _forget_import(store: WeightsStore, model: Model, reporter: Reporter) -> None:
    if not model.private and (imported := store.imported(model.key)):
        store.forget_import(model.key)
        reporter.note(
            f"{model.key} now means the catalogue's weights. "
            f"To go back to yours: {import_command(model.key, imported.originals)}"
        )


def obstacle(store: WeightsStore, model: Model, mode: Mode) -> str | None:
    """Return why `pull` could not fetch the model, or None. This takes a few seconds at most."""
    try:
        absent = [each for each in _wanted(model, store, mode) if not each.present]
    except UnavailableError as error:
        return error.message
    return hub.obstacle(absent[0].hub[0], _TIMEOUT_SECONDS) if absent else None


def _wanted(model: Model, store: WeightsStore, mode: Mode) -> list[PinnedWeights]:
    originals, derived = downloads(model, store), store.derived(model.key)
    mode = mode_for(mode, model.kind)
    download = choose_download(mode, originals)
    if download is None:
        raise UnavailableError(
            f"The engine's catalogue pins no weights for {model.key}.",
            f"Run `veizik update`, or use your own: veizik import {model.key} PATH",
        )
    available = choose(mode, originals, derived)
    # A mode that speculates is worth a download for the sake of the MTP layer.
    if available and available.exact and (available.original.mtp or not download.mtp):
        wanted = [available.original] if available.original.present else []
    else:
        wanted = [download]
    if _vision(model) == "no":
        return wanted
    projector = choose_projector(originals, derived)
    if projector and projector.original.role == "projector":
        return [*wanted, projector.original]
    if projector or any(original.type == CHECKPOINT for original in wanted):
        return wanted
    return wanted + [original for original in originals if original.role == "projector"][:1]


def _vision(model: Model) -> Vision:
    return "if-present" if "--image" in model.options else "no"


def require_pullable(home: Home, name: str, save_as: str | None = None) -> None:
    """Raise NotAllowedError if the policy forbids the engine, or a model that has this name.

    A name that is unknown passes, since the publisher may have a new model.
    """
    if not (policy := load_policy()):
        return
    engine = check_engine(home)
    policy.require_engine(engine.installed)
    catalogue, wanted = engine.catalogue, name.strip().casefold()
    if listed := next((each for each in catalogue.models if wanted in names_of(each)), None):
        policy.require_model(listed.key, names_of(listed))
    elif named := repository_named(name):
        policy.require_imports()
        policy.require_model(named[0], [":".join(named), (save_as or "").strip()])
    else:
        with suppress(UsageError):
            require_allowed(policy, catalogue, find_entry(catalogue, WeightsStore(home), name))


def pull_by_name(
    home: Home,
    name: str,
    mode: Mode | None,
    reporter: Reporter,
    *,
    save_as: str | None = None,
    folder: Path | None = None,
    before_download: repository.Preview = lambda *arguments: None,
) -> tuple[str, CheckedFile]:
    """Pull a catalogue model or a GGUF repository, and return its key and its weights file.

    A model that this account has from the system install is only checked.
    """
    require_pullable(home, name, save_as)
    engine, store = check_engine(home), WeightsStore(home)
    named, copies = repository_named(name), WeightsFolder(folder) if folder else None
    if not named and _may_be_package(engine.catalogue, store, name):
        Packages(home, reporter).look_for_new_models(offline=folder is not None)
        require_pullable(home, name, save_as)
        engine = check_engine(home)
    catalogue = engine.catalogue
    if named and not any(name.strip().casefold() in names_of(m) for m in catalogue.models):
        _refuse_folder(folder)
        entry = repository.pull(catalogue, store, *named, mode, save_as, reporter, before_download)
        return entry.model.key, prepare(engine, store, entry, mode, reporter).model
    entry = find_entry(catalogue, store, name)
    key = entry.model.key
    if save_as is not None:
        raise UsageError(
            "--as does not apply to this model.", "It names a model pulled as OWNER/REPO."
        )
    # On the system install, a mode for an import is converted, since no account can do that.
    converts = store.serves_others and entry.imported and not entry.revision
    if converts:
        _sound_derived(store, key, reporter)
    if converts or store.is_shared(key):
        return key, prepare(engine, store, entry, mode, reporter).model
    if listed := next((each for each in catalogue.models if each.key == key), None):
        if listed.packaged:
            return key, _pull_package(home, key, mode, reporter, copies).model
        return key, pull(engine, store, listed, mode or MODES[DEFAULT_MODE], reporter, copies).model
    if not entry.revision:
        raise UsageError(
            f"{key} was imported, so there is nothing to fetch.",
            f"Try: {first_command(key, entry.model.kind)}",
        )
    _refuse_folder(folder)
    repo, _, quant = entry.origin.partition(":")
    entry = repository.pull(catalogue, store, repo, quant, None, key, reporter, before_download)
    return key, prepare(engine, store, entry, mode, reporter).model


def prepare(
    engine: CheckedEngine, store: WeightsStore, entry: Entry, mode: Mode | None, reporter: Reporter
) -> Weights:
    """Check the weights that are here, and convert them for the mode if need be."""
    return Resolver(engine, store, entry, reporter).resolve(
        mode or MODES[DEFAULT_MODE], None, mode_named=mode is not None, vision=_vision(entry.model)
    )


def _may_be_package(catalogue: Catalogue, store: WeightsStore, name: str) -> bool:
    """Return whether the name is a publisher's own model, or could be one that is new."""
    try:
        entry = find_entry(catalogue, store, name)
    except UsageError:
        return True
    return any(model.packaged for model in catalogue.models if model.key == entry.model.key)


def _refuse_folder(folder: Path | None) -> None:
    if folder:
        raise UsageError(
            "--from does not apply to this model.",
            "It copies a catalogue model. For other weights: veizik import NAME PATH",
        )
