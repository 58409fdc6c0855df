"""Checks every byte of the installed engine."""

import hashlib
from dataclasses import InitVar, dataclass
from pathlib import Path

from msgspec.structs import replace

from veizik.model.catalogue import BUNDLED_CATALOGUE, read_catalogue
from veizik.site.home import Home
from veizik_base.errors import UnavailableError
from veizik_installer.store import Installed, Store
from veizik_installer.verify import verify_model, verify_pack
from veizik_manifests.catalogue import CATALOGUE_NAME, Catalogue, Model
from veizik_manifests.manifest import NEWEST_INTERFACE, Manifest

_PROOF = object()


@dataclass(frozen=True)
class CheckedEngine:
    """An engine that `check_engine` has just checked. Code that loads an engine takes this."""

    installed: Installed
    manifest: Manifest
    catalogue: Catalogue
    proof: InitVar[object]

    def __post_init__(self, proof: object) -> None:
        if proof is not _PROOF:
            raise TypeError("Only check_engine makes a CheckedEngine.")

    @property
    def binaries(self) -> Path:
        return self.installed.path / "bin"

    @property
    def bindings(self) -> Path:
        return self.installed.path / "python"

    @property
    def sha256(self) -> str:
        """A digest of the programs alone, so that a new catalogue does not change it."""
        digests = (file.sha256 for file in self.manifest.files if file.path.startswith("bin/"))
        return hashlib.sha256("".join(digests).encode()).hexdigest()


def check_engine(home: Home) -> CheckedEngine:
    store = Store(home.data)
    installed = store.require()
    with store.reading(installed):
        manifest = verify_pack(installed)
        _check_interface(installed, manifest)
        catalogue = checked_catalogue(store, installed)
    return CheckedEngine(installed, manifest, catalogue, _PROOF)


def checked_catalogue(store: Store, installed: Installed) -> Catalogue:
    """Join the catalogue of a pack that has been checked with those of the publisher's own models.

    Raises IntegrityError if one of those has changed.
    """
    base = read_catalogue(installed.path / CATALOGUE_NAME)
    own = (verify_model(installed.catalogue(it), it).model for it in installed.models_in_use)
    models = {model.key: model for model in (*base.models, *own)}
    allow_import = base.allow_import and installed.allow_import
    return replace(base, models=tuple(models.values()), allow_import=allow_import)


def require_runnable(installed: Installed, model: Model) -> None:
    """Raise UnavailableError if a publisher's own model is withdrawn, or needs a newer engine."""
    if model.version:
        installed.require_model(model.key, model.version)
        require_new_enough(installed, model)


def require_new_enough(installed: Installed, model: Model) -> None:
    if _numbers(installed.pack.version) < _numbers(model.min_engine):
        raise UnavailableError(
            f"{model.key} {model.version} needs engine {model.min_engine} or later, and this is "
            f"{installed.pack.version}.",
            f"Run `veizik {'install --no-hold' if installed.held else 'update'}`.",
        )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _check_interface(installed: Installed, manifest: Manifest) -> None:
    if (interface := manifest.requires.engine_interface) > NEWEST_INTERFACE:
        raise UnavailableError(
            f"Engine {installed.pack.version} has interface {interface}, and this veizik drives "
            f"up to {NEWEST_INTERFACE}.",
            "Upgrade veizik, or run `veizik install` for an engine that this one can drive.",
        )


def current_catalogue(home: Home) -> Catalogue:
    """Return the checked catalogue, or the bundled one if no engine is installed."""
    store = Store(home.data)
    installed = store.installed()
    if installed is None:
        return read_catalogue(BUNDLED_CATALOGUE)
    with store.reading(installed):
        verify_pack(installed)
        return checked_catalogue(store, installed)
