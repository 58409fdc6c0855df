"""Finds the models that can be named here: the catalogue's, and the user's imports."""

import logging
import os
import re
import shlex
from urllib.parse import unquote

from msgspec.structs import replace

from veizik.model.catalogue import NO_IMPORTS, Catalogue, find_model
from veizik.model.model import SHAPE_KEYS, Model, vision_options, with_role
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base.errors import UsageError
from veizik_base.hints import Hint, InstallCommand, sentences

_LOG = logging.getLogger(__name__)

_HUB_PREFIX = r"(?i)\A(https://)?(hf|huggingface)\.co/"
_OWNER_REPO = r"(?a)(\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_REPOSITORY = rf"{_OWNER_REPO}/?(?::(.{{1,255}}))?"
_HUB_PAGE = rf"{_OWNER_REPO}/(?:tree/main/?|(?:blob|resolve)/main/([^?]{{1,255}})(?:\?.*)?)"


class KnownModels:
    """The models as they were when this was made. Only `find` reads a model's records."""

    def __init__(self, catalogue: Catalogue, site: Site) -> None:
        self.catalogue, self.store = catalogue, WeightsStore(site)
        self._listed = {model.key: model for model in catalogue.models}
        taken = {*self._listed, *catalogue.private_names}
        imports = self.store.imports() if catalogue.allow_import else []
        # For an import, this has only the key.
        self.named = [*catalogue.models, *(Model(key, key) for key in imports if key not in taken)]
        self._by_name = {name: model for model in self.named for name in model.names}

    def find(self, name: str) -> Model:
        """Return a model with the paths of its variants. A damaged record stops no other model."""
        key = (self._by_name.get(name.strip().casefold()) or self._by_other_name(name)).key
        if damage := self.catalogue.damaged.get(key):
            raise type(damage)(damage.message, damage.hint)
        listed = self._listed.get(key)
        may_import = self.catalogue.allow_import and not (listed and listed.private)
        if not (imported := self.store.imported(key) if may_import else None):
            return self.store.locate(listed or Model(key, key))
        _LOG.debug("The name %s means the imported %s.", key, imported.variants[0].path)
        model = with_namesake(imported, listed)
        # The server and config.toml go by a model's aliases, so none may be another model's name.
        free = (each for each in _other_names(imported) if each not in self._by_name)
        return replace(model, aliases=(*model.aliases, *free))

    def _by_other_name(self, name: str) -> Model:
        if self.catalogue.allow_import:
            return find_by_any_name(self.named, self.store, name)
        try:
            return find_model(self.named, name)
        except UsageError as unknown:
            raise UsageError(unknown.message, f"{unknown.hint} {NO_IMPORTS}") from None


def find_by_any_name(models: list[Model], store: WeightsStore, name: str) -> Model:
    """Find a model, by its origin too. An unknown name gets the command that would add it."""
    try:
        return find_model(models, name)
    except UsageError as unknown:
        wanted = _without_hub(name).casefold()
        keys = [each.key for each in store.readable_imports() if wanted in _other_names(each)]
        found = [model for model in models if model.key in keys]
        found = [model for model in found if model.key.endswith(":latest")] or found
        if len(found) == 1:
            return found[0]
        if found:
            choices = ", ".join(model.key for model in found)
            raise UsageError(f"{name} could mean any of {choices}.", "Name one.") from None
        raise UsageError(unknown.message, _how_to_add(name.strip(), unknown.hint)) from None


def with_namesake(imported: Model, namesake: Model | None) -> Model:
    """Treat an import as the catalogue model of its name, but only if it has the same shapes."""
    model = imported
    if (
        namesake
        and (namesake.architecture, namesake.kind) == (imported.architecture, imported.kind)
        and all(namesake.shape.get(key) == imported.shape.get(key) for key in SHAPE_KEYS)
    ):
        model = replace(namesake, source=model.source, variants=model.variants, replaces=namesake)
    elif namesake:
        aliases = (namesake.name, *namesake.aliases)
        model = replace(model, name=f"{model.key} (other shapes)", aliases=aliases)
    if with_role("projector", model.variants):
        options = dict.fromkeys((*model.options, *vision_options(model.architecture)))
        model = replace(model, options=tuple(options))
    return model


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


def _other_names(imported: Model) -> tuple[str, ...]:
    """Return the import's origin, and its names without their tags."""
    origins = (imported.origin.casefold(), _without_hub(imported.origin).casefold())
    names = (*origins, *(name.partition(":")[0] for name in (imported.key, *origins)))
    return tuple(name for name in dict.fromkeys(names) if name not in ("", imported.key))


def _how_to_add(name: str, otherwise: str) -> str:
    if len(name) > 1000:
        return otherwise
    pull = InstallCommand("pull OWNER/REPO")
    on_hub = name != _without_hub(name) or not (name.endswith(".gguf") or os.path.lexists(name))
    if on_hub and repository_named(name):
        return f"{otherwise} If it is a GGUF repository: veizik pull {shlex.quote(name)}"
    if "://" in name:
        return Hint(pull, " fetches from Hugging Face. Import any other download.")
    if name.casefold().endswith(".gguf") or "/" in name:
        return f"Give these weights a name first: veizik import my-model {shlex.quote(name)}"
    if " " in name:
        return f"A model's name comes before the text. {otherwise}"
    if ":" in name:
        ollama = "`veizik import --from ollama` adds the models that Ollama has here, and"
        return sentences(otherwise, ollama, pull, "fetches one from Hugging Face.")
    return otherwise
