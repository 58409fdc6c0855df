"""Looks up the models on this machine for a chat."""

import re
from contextlib import suppress

from veizik.guard.engine import known_models
from veizik.guard.verify import Selection
from veizik.model.gguf_header import Header, read_model_header
from veizik.model.kinds import CHAT
from veizik.model.lookup import KnownModels
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base.errors import MachineError, UsageError, VeizikError

_LIKE_A_MODEL = re.compile(r"[a-z][a-z.-]*[0-9_/][\w./:-]*", re.ASCII | re.IGNORECASE)


def means_a_model(site: Site, argument: str) -> bool:
    """Return whether the only argument of `--continue` is a model's name, and not a question."""
    if _LIKE_A_MODEL.fullmatch(argument):  # A mistyped name should get an error, not an answer.
        return True
    if len(argument.split()) != 1:
        return False
    name, known = site.config.target(argument), known_models(site)
    try:
        known.find(name)
    except UsageError:
        return name != argument
    return True


def chat_models(licensed: Selection) -> list[str]:
    """Return the chat models that have weights on this machine, and then the aliases."""
    known, keys = KnownModels(licensed.engine.catalogue, licensed.site), []
    for named in known.named:
        with suppress(VeizikError):  # A damaged record stops only its own model.
            model = known.get(named.key)
            if model.kind == CHAT and known.store.here(model):
                keys.append(model.key)
    return list(dict.fromkeys([*keys, *licensed.config.aliases]))


def header_of(licensed: Selection, sha256: str) -> Header:
    """Return the header of the model's weights that a server has loaded."""
    store = WeightsStore(licensed.site)
    for weights in store.here(licensed.model):
        if weights.sha256 == sha256:
            return store.cached_header(sha256) or read_model_header(weights.paths[0])
    raise MachineError("it has other weights under that name.")
