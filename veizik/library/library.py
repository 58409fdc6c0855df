"""Lists the models that can be named here: the catalogue's, and the user's imports."""

import logging
import os
import re
import shlex
from dataclasses import dataclass, replace
from urllib.parse import unquote

from msgspec import structs

from veizik.library.originals import CHECKPOINT, PinnedWeights, catalogue_originals
from veizik.library.store import Import, WeightsStore
from veizik.model.catalogue import find_model, names_of
from veizik_base.errors import UsageError
from veizik_installer.weights.cache import find_in_cache
from veizik_licensing.lease import PrivateName
from veizik_manifests.catalogue import Catalogue, Model

_LOG = logging.getLogger(__name__)

# These dimensions tell one model from another, and both a config.json and a GGUF file have them.
SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
NO_IMPORTS = "This engine's publisher allows the catalogue's weights only."
_IMAGE_OPTIONS = ("--image", "--image-max-pixels")
_VIDEO_OPTIONS = ("--video", "--video-max-pixels", "--video-fps")
_HUB_PREFIX = r"(?i)\A(https://)?(hf|huggingface)\.co/"
_OWNER_REPO = r"(?a)(\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_REPOSITORY = rf"{_OWNER_REPO}/?(?::(.{{1,255}}))?"
_HUB_PAGE = rf"{_OWNER_REPO}/(?:tree/main/?|(?:blob|resolve)/main/([^?]{{1,255}})(?:\?.*)?)"


@dataclass(frozen=True)
class Entry:
    """A model that can be named, with the weights that the user has imported under that name."""

    model: Model
    in_catalogue: bool  # in the catalogue, and not hidden by an import of other shapes
    imported: tuple[PinnedWeights, ...] = ()
    origin: str = ""  # as in `Import`
    revision: str = ""

    @property
    def pull_command(self) -> str:
        words = [self.origin, "--as", self.model.key] if self.revision else [self.model.key]
        return shlex.join(["veizik", "pull", *words])

    def licensed_as(self, catalogue: Catalogue) -> tuple[str, ...]:
        """Return the names that the licence must cover.

        An import that only borrows a catalogue model's name is not covered as that model. One that
        has another catalogue model's very bytes needs that model's licence too. Bytes that are also
        a public model's count as that one's.
        """
        name = self.model.name if self.shadows_catalogue else self.model.key
        names = [PrivateName(name) if self.model.private else name]
        for original in (each for each in self.imported if each.role == "model"):
            digests = {pin.sha256 for pin in original.pins}
            found = [model for model in catalogue.models if _has_weights_of(digests, model)]
            owners = [model.key for model in found if not model.private]
            owners += [PrivateName(model.key) for model in found if model.private]
            names += [] if name in owners else owners[:1]
        return tuple(dict.fromkeys(names))

    @property
    def shadows_catalogue(self) -> bool:
        """Whether this import has a catalogue model's name, but not its shapes."""
        return not self.in_catalogue and self.model.name != self.model.key

    @property
    def trusted(self) -> list[PinnedWeights]:
        return [*self.imported, *catalogue_originals(self.model)]


def _has_weights_of(digests: set[str], model: Model) -> bool:
    """Return whether `digests` has one of the model's GGUF files, or all of its shards."""
    shards = {file.sha256 for file in model.checkpoint if file.name.endswith(".safetensors")}
    files = [{each.file.sha256} for each in model.files if each.role == "model"]
    files += [{f.sha256 for f in each.files} for each in model.packaged if each.role == "model"]
    return any(whole and whole <= digests for whole in (shards, *files))


def private_names(catalogue: Catalogue) -> set[str]:
    """Return the names that no import may have, even one that was made before the model was."""
    return {name for model in catalogue.models if model.private for name in names_of(model)}


def known_models(catalogue: Catalogue, store: WeightsStore) -> list[Model]:
    """List the catalogue's models, then the names of other imports. No record is read."""
    known = {model.key: model for model in catalogue.models}
    imports = store.imports() if catalogue.allow_import else []
    taken = {*known, *private_names(catalogue)}
    return [*known.values(), *(Model(key, key) for key in imports if key not in taken)]


def find_entry(catalogue: Catalogue, store: WeightsStore, name: str) -> Entry:
    """Look a model up. Only its own record is read, so a damaged one stops no other model."""
    known = known_models(catalogue, store)
    # With imports turned off, there is no command to suggest for an unknown name.
    model = find_named(known, store, name) if catalogue.allow_import else _find_listed(known, name)
    imported = store.imported(model.key) if catalogue.allow_import and not model.private else None
    if imported is None:
        return Entry(model, in_catalogue=True)
    _LOG.debug("The name %s means the imported %s.", model.key, imported.originals[0].path)
    entry = entry_for_import(imported, model if model in catalogue.models else None)
    # The server and config.toml go by a model's aliases, so none may be another model's name.
    taken = {each for other in known for each in names_of(other)}
    aliases = (*entry.model.aliases, *(n for n in _other_names(imported) if n not in taken))
    return replace(entry, model=structs.replace(entry.model, aliases=aliases))


def find_named(models: list[Model], store: WeightsStore, name: str) -> Model:
    """Find a model by any name. A name that is unknown gets the command that would add it."""
    try:
        return find_model(models, name)
    except UsageError as unknown:
        wanted = _without_hub(name).casefold()
        keys = [each.name for each in store.readable_imports() if wanted in _other_names(each)]
        found = [model for model in models if model.key in keys]
        found = [model for model in found if model.key.endswith(":latest")] or found
        if len(found) == 1:
            return found[0]
        if found:
            choices = ", ".join(model.key for model in found)
            raise UsageError(f"{name} could mean any of {choices}.", "Name one.") from None
        raise UsageError(unknown.message, _how_to_add(name.strip(), unknown.hint)) from None


def _find_listed(models: list[Model], name: str) -> Model:
    try:
        return find_model(models, name)
    except UsageError as unknown:
        raise UsageError(unknown.message, f"{unknown.hint} {NO_IMPORTS}") from None


def repository_named(name: str) -> tuple[str, str] | None:
    """Split `OWNER/REPO[:QUANT]` into its two halves. Return None for any other name.

    The address of a file on the Hub gives its repository and its path.
    """
    found = re.fullmatch(_REPOSITORY, _without_hub(name))
    found = found or re.fullmatch(_HUB_PAGE, unquote(_without_hub(name)))
    if not found or ".." in found[1] or "--" in found[1] or os.path.isfile(name):  # noqa: PTH113
        return None
    return found[1], found[2] or ""


def _without_hub(name: str) -> str:
    return re.sub(_HUB_PREFIX, "", name.strip())


def _other_names(imported: Import) -> tuple[str, ...]:
    """Return the import's origin, and its names without their tags."""
    origins = (imported.origin.casefold(), _without_hub(imported.origin).casefold())
    names = (*origins, *(name.partition(":")[0] for name in (imported.name, *origins)))
    return tuple(name for name in dict.fromkeys(names) if name not in ("", imported.name))


def _how_to_add(name: str, otherwise: str) -> str:
    if len(name) > 1000:
        return otherwise
    on_hub = name != _without_hub(name) or not (name.endswith(".gguf") or os.path.lexists(name))
    if on_hub and repository_named(name):
        return f"{otherwise} If it is a GGUF repository: veizik pull {shlex.quote(name)}"
    if "://" in name:
        return "`veizik pull OWNER/REPO` fetches from Hugging Face. Import any other download."
    if name.casefold().endswith(".gguf") or "/" in name:
        return f"Give these weights a name first: veizik import my-model {shlex.quote(name)}"
    if " " in name:
        return f"A model's name comes before the text. {otherwise}"
    if ":" in name:
        return (
            f"{otherwise} `veizik import --from ollama` adds the models that Ollama has here, and "
            "`veizik pull OWNER/REPO` fetches one from Hugging Face."
        )
    return otherwise


def entry_for_import(imported: Import, namesake: Model | None) -> Entry:
    """Treat an import as the catalogue model of its name only if it has that model's shapes."""
    model = Model(
        key=imported.name,
        name=imported.name,
        kind=imported.kind,
        architecture=imported.architecture,
        shape=imported.shape,
    )
    in_catalogue = False
    if (
        namesake
        and (namesake.architecture, namesake.kind) == (imported.architecture, imported.kind)
        and all(namesake.shape.get(key) == imported.shape.get(key) for key in SHAPE_KEYS)
    ):
        model, in_catalogue = namesake, True
    elif namesake:
        aliases = (namesake.name, *namesake.aliases)
        model = structs.replace(model, name=f"{imported.name} (other shapes)", aliases=aliases)
    options = model.options
    if any(original.role == "projector" for original in imported.originals):
        options = tuple(dict.fromkeys((*options, *vision_options(imported.architecture))))
    model = structs.replace(model, options=options)
    return Entry(model, in_catalogue, imported.originals, imported.origin, imported.revision)


def vision_options(architecture: str) -> tuple[str, ...]:
    """Return the options of a model that has a projector."""
    # A video's frames are laid out as Qwen3.5 expects them.
    return (*_IMAGE_OPTIONS, *(_VIDEO_OPTIONS if architecture.startswith("qwen35") else ()))


def cached_originals(model: Model, store: WeightsStore) -> list[PinnedWeights]:
    """Return the catalogue's weights, each with the path that `pull` would give it."""
    if model.packaged:
        return store.packaged(model)
    return [
        each.with_first_file(find_in_cache(each.hub[0], any_revision=each.type != CHECKPOINT))
        for each in catalogue_originals(model)
    ]


def downloads(model: Model, store: WeightsStore) -> list[PinnedWeights]:
    """Return the catalogue's weights, each with the path where it is or would be.

    A path that `pull` recorded comes first, so that a change of HF_HOME loses nothing.
    """
    pulled = {each.id: each.path for each in store.pulled(model.key) if each.present}
    return [
        replace(each, path=pulled.get(each.id, each.path))
        for each in cached_originals(model, store)
    ]


def originals_of(entry: Entry, store: WeightsStore) -> list[PinnedWeights]:
    """Return the entry's import, or else the catalogue's weights. The two are never mixed."""
    return list(entry.imported) or downloads(entry.model, store)


def local_weights(entry: Entry, store: WeightsStore) -> list[PinnedWeights]:
    """Return the entry's weights that are on this machine, without checking them."""
    originals = originals_of(entry, store)
    sources = {original.id for original in originals}
    derived = [made.file for made in store.derived(entry.model.key) if made.source in sources]
    return [*derived, *(original for original in originals if original.present)]
