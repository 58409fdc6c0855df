"""Decides which model a name means, among the catalogue's models and the user's imports."""

import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from veizik.model.catalogue import NO_IMPORTS, Catalogue, find_model
from veizik.model.model import CHECKPOINT, SHAPE_KEYS, Model, Repository, vision_options, with_role
from veizik.model.settings import with_weights_settings
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik.site.config import Config
from veizik.site.spelling import HUB_PREFIX, plain_name, split_hub_name
from veizik_base.errors import InputError, UsageError
from veizik_base.hints import Hint, InstallCommand, sentences

_LOG = logging.getLogger(__name__)


class Names:
    """The names of some models. The imports' records are read only for a name that is no key."""

    def __init__(self, models: Sequence[Model], store: WeightsStore | None) -> None:
        """`store` is None where imports are not allowed."""
        self._models, self._store = models, store
        self.listed = {name: model for model in models for name in model.names}

    def meanings(self, name: str) -> list[Model]:
        """Return the models that a name can mean, if it is not one of config.toml's aliases."""
        wanted = plain_name(name)
        if model := self.listed.get(name.strip().casefold()) or self.listed.get(wanted):
            return [model]
        exact, loose = self._of_imports
        found = exact.get(wanted) or loose.get(wanted, [])
        return [model for model in found if model.key.endswith(":latest")] or found

    def resolve(self, name: str, config: Config) -> Model:
        """Return the model that a user means. An unknown name gets the command that adds it."""
        target = config.target(name)
        alias = f" config.toml makes {name} an alias of {target}." * (target != name)
        if len(found := self.meanings(target)) > 1:
            choices = ", ".join(model.key for model in found)
            raise UsageError(f"{target} could mean any of {choices}.{alias}", "Name one.")
        try:
            return found[0] if found else find_model(self._models, target)
        except UsageError as unknown:
            closed = f"{unknown.hint} {NO_IMPORTS}"
            hint = _how_to_add(target.strip(), unknown.hint) if self._store else closed
            raise UsageError(unknown.message + alias, hint) from None

    def idle_tables(self, config: Config) -> Iterator[str]:
        """Yield a warning for each table in config.toml that is about no model."""
        for name in config.models:
            if not self.meanings(target := config.target(name)):
                from difflib import get_close_matches

                known = (*self.listed, *self._of_imports[0])
                near = get_close_matches(plain_name(target)[:100], known, n=1)
                yield (
                    f"config.toml's table for {name[:100]!r} has no effect, since there is no "
                    f"model {target[:100]!r}.{f' Did you mean {near[0]}?' if near else ''}"
                )

    @cached_property
    def _of_imports(self) -> tuple[dict[str, list[Model]], dict[str, list[Model]]]:
        """The imports by their origins and untagged names, and by their files' names."""
        exact, loose = defaultdict(list), defaultdict(list)
        by_key = {model.key: model for model in self._models}
        for imported in self._store.readable_imports() if self._store else ():
            if model := by_key.get(imported.key):
                for name in other_names(imported):
                    exact[name].append(model)
                for name in _loose_names(imported):
                    loose[name].append(model)
        return dict(exact), dict(loose)


class KnownModels:
    """The models as they were when this was made. A damaged record stops no other model."""

    def __init__(self, catalogue: Catalogue, site: Site) -> None:
        self.catalogue, self.store = catalogue, WeightsStore(site)
        self._listed = {model.key: model for model in catalogue.models}
        taken = {*self._listed, *catalogue.private_names}
        imports = self.store.imports() if catalogue.allow_import else []
        absent = catalogue.left_out and catalogue.left_out.difference(self.store.recorded())
        named = [model for model in catalogue.models if model.key not in absent]
        # For an import, this has only the key.
        named += [Model(key, key) for key in imports if key not in taken]
        self.names = Names(named, self.store if catalogue.allow_import else None)
        self.named = sorted(named, key=lambda model: not model.release)  # the vendor's own first

    @cached_property
    def config(self) -> Config:
        return self.store.site.config

    def find(self, name: str) -> Model:
        """Return the model that a user means by any name or alias, as `get` does."""
        return self.get(self.names.resolve(name, self.config).key)

    def get(self, key: str) -> Model:
        """Return the model that has this key, with the paths of its variants."""
        model = self._located(key)
        # The commands that start a model have already reported a mistake in config.toml.
        with suppress(InputError, UsageError):
            return with_weights_settings(self.config, model)
        return with_weights_settings(Config(), model)

    def _located(self, key: str) -> Model:
        if damage := self.catalogue.damaged.get(key):
            raise type(damage)(damage.message, damage.hint)
        listed = self._listed.get(key)
        may_import = self.catalogue.allow_import and not (listed and listed.private)
        if not (imported := self.store.imported(key) if may_import else None):
            return self.store.locate(listed or Model(key, key))
        _LOG.debug("The name %s means the imported %s.", key, imported.variants[0].path)
        model, names = with_namesake(imported, listed), self.names
        # The policy and config.toml go by a model's aliases, so none may be another model's name.
        free = [name for name in other_names(imported) if name not in names.listed]
        free += [n for n in _loose_names(imported) if key in (it.key for it in names.meanings(n))]
        return replace(model, aliases=(*model.aliases, *free))


def find_by_any_name(models: list[Model], store: WeightsStore, name: str) -> Model:
    """Find the model to remove. Refuse an alias that is also the name of another model."""
    names = Names(models, store)
    model = names.resolve(name, store.site.config)
    if (hidden := names.meanings(name)) and model not in hidden:
        raise UsageError(
            f"{name} is a name of {hidden[0].key}, and config.toml's alias for {model.key}.",
            "Rename the alias, or give another name.",
        )
    return model


def with_namesake(imported: Model, namesake: Model | None) -> Model:
    """Treat an import as the catalogue model of its name, but only if it has the same shapes."""
    model = imported
    if (
        namesake
        and (namesake.architecture, namesake.kind) == (imported.architecture, imported.kind)
        and all(namesake.shape.get(key) == imported.shape.get(key) for key in SHAPE_KEYS)
    ):
        model = replace(namesake, source=model.source, variants=model.variants, replaces=namesake)
        model = replace(model, base=imported.base, settings=imported.settings)
    elif namesake:
        aliases = (namesake.name, *namesake.aliases)
        model = replace(model, name=f"{model.key} (other shapes)", aliases=aliases)
    if with_role("projector", model.variants):
        options = dict.fromkeys((*model.options, *vision_options(model.architecture)))
        model = replace(model, options=tuple(options))
    return model


def repository_named(name: str) -> tuple[str, str] | None:
    """Return the repository and the quantisation that a name gives, unless it is a file's path."""
    return None if os.path.isfile(name) else split_hub_name(name)  # noqa: PTH113


def other_names(imported: Model) -> list[str]:
    """Return an import's origin, the name of its file on the Hub, and those without their tags."""
    origin = plain_name(imported.origin)
    place = origin.partition(":")[0]
    names = [origin, place, imported.key.partition(":")[0]]
    if isinstance(imported.source, Repository) and imported.variants[0].type != CHECKPOINT:
        files = [file.name for each in with_role("model", imported.variants) for file in each.files]
        stem = re.sub(r"(?i).*/|(-\d{5}-of-\d{5})?\.gguf\Z", "", files[0])
        names += [f"{place}:{tag}".casefold() for tag in (*files, stem)]
    return [name for name in dict.fromkeys(names) if name not in ("", imported.key)]


def _loose_names(imported: Model) -> list[str]:
    """Return the names by which `pull` also finds a Hub file, such as Q4_K_XL for UD-Q4_K_XL."""
    if not isinstance(imported.source, Repository):
        return []
    exact, place = other_names(imported), plain_name(imported.origin).partition(":")[0]
    tags = (name.partition(":")[2] for name in exact if not name.endswith(".gguf"))
    endings = (re.search(r"(?:ud-)?([^-./]+)\Z", tag) for tag in tags)
    names = (f"{place}:{tag}" for found in endings if found for tag in (found[0], found[1]))
    return [name for name in dict.fromkeys(names) if name not in exact]


def _how_to_add(name: str, otherwise: str) -> str:
    if len(name) > 1000:
        return otherwise
    pull = InstallCommand("pull OWNER/REPO")
    on_hub = re.match(HUB_PREFIX, name) or not (name.endswith(".gguf") or os.path.lexists(name))
    if on_hub and repository_named(name):
        return f"{otherwise} If it is on Hugging Face: veizik pull {shlex.quote(name)}"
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
