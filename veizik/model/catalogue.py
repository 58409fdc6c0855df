"""Reads the signed formats into `Model`s, and finds a model by any of its names."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct, field

from veizik.model.model import CHECKPOINT, Model, Release, Service, Variant
from veizik.site.config import setting_fault
from veizik.site.spelling import plain_name
from veizik_base.errors import IntegrityError, UsageError
from veizik_base.schema import JsonReader
from veizik_installer.weights.cache import Snapshot
from veizik_manifests.catalogue import File, ListedModel, PackCatalogue
from veizik_manifests.model_package import ModelPackage

BUNDLED_CATALOGUE = Path(__file__).parents[1] / "catalogue.json"
NO_IMPORTS = "This engine's publisher allows the catalogue's weights only."


class Catalogue(Struct, frozen=True):
    """The models that a publisher offers."""

    models: tuple[Model, ...]
    allow_import: bool
    # Why a vendor's model can't be used, by key. It stays in `models`, with its files' digests.
    damaged: Mapping[str, IntegrityError] = field(default_factory=dict)
    # The keys of the models that the vendor leaves out. A machine knows one only if it already has
    # the weights. They stay in `models`, so that no import of their bytes escapes their licence.
    left_out: frozenset[str] = frozenset()

    def named(self, name: str) -> Model | None:
        wanted = plain_name(name)
        return next(
            (model for model in self.models if wanted in map(plain_name, model.names)), None
        )

    @property
    def private_names(self) -> set[str]:
        """The names that no import may have, even an import that is older than the model."""
        return {name for model in self.models if model.private for name in model.names}


def read_catalogue(path: Path) -> Catalogue:
    listed = PackCatalogue.parse(path.read_bytes(), JsonReader("The model catalogue"))
    return Catalogue(tuple(map(listed_model, listed.models)), listed.allow_import)


def listed_model(listed: ListedModel) -> Model:
    """Return a model of a pack's catalogue, without the variants that have no digest yet."""
    variants = [
        Variant((file,), it.type, it.role, it.mtp, snapshot=Snapshot(it.repo, it.revision))
        for it in listed.files
        if (file := it.pinned)
    ]
    checkpoint = listed.checkpoint
    files = tuple(file for it in checkpoint.files if (file := it.pinned))
    if files and len(files) == len(checkpoint.files):
        mtp = bool(listed.shape.get("mtp_num_hidden_layers"))
        snapshot = Snapshot(checkpoint.repo, checkpoint.revision)
        variants.append(Variant(files, CHECKPOINT, mtp=mtp, snapshot=snapshot))
    return Model(
        key=listed.key,
        name=listed.name,
        aliases=listed.aliases,
        kind=listed.kind,
        architecture=listed.architecture,
        licence=listed.licence,
        options=listed.options,
        thinking=listed.thinking,
        sampling=listed.sampling,
        shape=listed.shape,
        variants=tuple(variants),
    )


def packaged_model(package: ModelPackage) -> Model:
    """Return one version of a vendor's own model."""
    variants = tuple(
        Variant(
            tuple(File(file.name, file.size, file.sha256) for file in it.files),
            it.type,
            it.role,
            it.mtp,
            header=it.header,
        )
        for it in package.weights
    )
    borrowed = tuple(
        Variant(
            tuple(pin for file in it.files if (pin := file.pinned)),
            *(it.type, it.role, it.mtp),
            snapshot=it.snapshot and Snapshot(*it.snapshot),
            header=it.header,
        )
        for it in package.base_weights
    )
    model = Model(
        key=package.key,
        name=package.name,
        kind=package.kind,
        architecture=package.architecture,
        licence=package.licence,
        options=package.options,
        # A later veizik may sign a setting that this one does not know.
        settings={name: it for name, it in package.settings.items() if not setting_fault(name, it)},
        shape=package.shape,
        source=(Service if package.private else Release)(package.version, package.min_engine),
        variants=borrowed + variants,
    )
    return model.over(package.base)


def find_model(models: Iterable[Model], name: str) -> Model:
    known = {plain_name(known_as): model for model in models for known_as in model.names}
    wanted = plain_name(name)
    if wanted in known:
        return known[wanted]
    from difflib import get_close_matches

    close = get_close_matches(wanted[:100], known, n=1)
    guess = f"Did you mean {known[close[0]].key}? " if close else ""
    raise UsageError(f"There is no model {name[:100]!r}.", f"{guess}`veizik models` lists them.")
