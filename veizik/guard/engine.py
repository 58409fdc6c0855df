"""Checks every byte of the installed engine, and the catalogues of the vendor's own models."""

import hashlib
from dataclasses import InitVar, dataclass
from pathlib import Path

from veizik.model.catalogue import BUNDLED_CATALOGUE, Catalogue, packaged_model, read_catalogue
from veizik.model.lookup import KnownModels
from veizik.model.model import Model, Release, Service, Variant
from veizik.site import Site
from veizik_base.errors import IntegrityError, UnavailableError, explaining
from veizik_base.hints import InstallCommand, run
from veizik_base.platform.layouts import HERE
from veizik_base.platform.open_files import hold_against_writing
from veizik_installer.model_records import AcceptedModel
from veizik_installer.store import Installed, Store
from veizik_installer.verify import verify_model, verify_pack
from veizik_manifests.catalogue import CATALOGUE_NAME, File
from veizik_manifests.manifest import NEWEST_INTERFACE, Manifest

_PROOF = object()
_CLOSE_IT = "Close the program that is writing there, and try again."


@dataclass(frozen=True)
class CheckedEngine:
    """An engine that `check_engine` has just checked. Code that loads an engine takes this."""

    installed: Installed
    manifest: Manifest
    catalogue: Catalogue
    held: list[
        object
    ]  # While these live, nobody can write to its files, if the system allows that.
    proof: InitVar[object]

    def __post_init__(self, proof: object) -> None:
        if proof is not _PROOF:
            raise TypeError("Only check_engine makes a CheckedEngine.")

    @property
    def binaries(self) -> Path:
        return self.installed.path / "bin"

    @property
    def server(self) -> Path:
        return self.binaries / HERE.server

    @property
    def bindings(self) -> Path:
        return self.installed.path / "python"

    @property
    def sha256(self) -> str:
        """A digest of the programs alone, so that a new catalogue does not change it."""
        digests = (file.sha256 for file in self.manifest.files if file.path.startswith("bin/"))
        return hashlib.sha256("".join(digests).encode()).hexdigest()


def check_engine(site: Site) -> CheckedEngine:
    store = Store(site.data)
    installed = store.require()
    with store.reading(installed):
        with explaining(f"hold the files in {installed.path}", _CLOSE_IT, IntegrityError):
            held = hold_against_writing(installed.path)
        manifest = verify_pack(installed)
        _check_interface(installed, manifest)
        catalogue = checked_catalogue(store, installed)
    return CheckedEngine(installed, manifest, catalogue, held, _PROOF)


def known_models(site: Site) -> KnownModels:
    """Return the models of the checked catalogue, or of the bundled one if there is no engine."""
    store = Store(site.data)
    if (installed := store.installed()) is None:
        return KnownModels(read_catalogue(BUNDLED_CATALOGUE), site)
    with store.reading(installed):
        verify_pack(installed)
        return KnownModels(checked_catalogue(store, installed), site)


def checked_catalogue(store: Store, installed: Installed) -> Catalogue:
    """Join a checked pack's catalogue with those of the vendor's own models.

    A model whose catalogue has changed is marked as damaged, and stops no other.
    """
    pack = read_catalogue(installed.path / CATALOGUE_NAME)
    models, damaged = {model.key: model for model in pack.models}, {}
    for accepted in installed.models_in_use:
        try:
            with store.reading(installed):
                package = verify_model(installed.catalogue(accepted), accepted)
            models[accepted.key] = packaged_model(package)
        except IntegrityError as error:
            models[accepted.key], damaged[accepted.key] = _from_record(accepted), error
    allow_import = pack.allow_import and installed.allow_import
    stock = (key for key, model in models.items() if not model.release)
    left_out = frozenset(() if installed.stock_models else stock)
    return Catalogue(tuple(models.values()), allow_import, damaged, left_out)


def _from_record(accepted: AcceptedModel) -> Model:
    """Keep a damaged model's digests, so that no import of its bytes escapes its licence."""
    source = (Service if accepted.private else Release)(accepted.version, accepted.min_engine)
    files = (File(blob.sha256, blob.size, blob.sha256) for blob in accepted.blobs)
    variants = tuple(Variant((file,), "unknown") for file in files)
    return Model(accepted.key, accepted.key, source=source, variants=variants)


def require_runnable(installed: Installed, model: Model) -> None:
    """Raise UnavailableError if a vendor's own model is withdrawn, or needs a newer engine."""
    for key, version in model.versions:
        installed.require_model(key, version)
    require_new_enough(installed, model)


def require_new_enough(installed: Installed, model: Model) -> None:
    release = model.release
    if release and _numbers(installed.pack.version) < _numbers(release.min_engine):
        raise UnavailableError(
            f"{model.key} {release.version} needs engine {release.min_engine} or later, and this "
            f"is {installed.pack.version}.",
            run(InstallCommand("install --no-hold" if installed.held else "update")),
        )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _check_interface(installed: Installed, manifest: Manifest) -> None:
    if (interface := manifest.requires.engine_interface) > NEWEST_INTERFACE:
        raise UnavailableError(
            f"Engine {installed.pack.version} has interface {interface}, and this veizik drives "
            f"up to {NEWEST_INTERFACE}.",
            run(InstallCommand("install"), " for an engine that it can drive, or upgrade veizik."),
        )
