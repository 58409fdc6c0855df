"""Reads a catalogue, and finds a model in it by any of its names."""

from collections.abc import Iterable
from pathlib import Path

from veizik_base.errors import UsageError
from veizik_base.fields import Fields
from veizik_manifests.catalogue import Catalogue, Model

BUNDLED_CATALOGUE = Path(__file__).parents[1] / "catalogue.json"


def read_catalogue(path: Path) -> Catalogue:
    return Catalogue.read(Fields.parse(path.read_bytes(), "The model catalogue"))


def names_of(model: Model) -> list[str]:
    return [name.casefold() for name in (model.key, model.name, *model.aliases)]


def find_model(models: Iterable[Model], name: str) -> Model:
    known = {known_as: model for model in models for known_as in names_of(model)}
    wanted = name.strip().casefold()
    if wanted in known:
        return known[wanted]
    from difflib import get_close_matches

    close = get_close_matches(wanted[:100], known, n=1)
    guess = f"Did you mean {known[close[0]].key}? " if close else ""
    raise UsageError(f"There is no model {name[:100]!r}.", f"{guess}`veizik models` lists them.")
