"""Looks up the models on this machine for a chat."""

import re
from contextlib import suppress

from veizik.guard.engine import current_catalogue
from veizik.guard.verify import LicensedModel
from veizik.library.library import find_entry, known_models, local_weights
from veizik.library.store import WeightsStore
from veizik.model.gguf_header import Header
from veizik.model.kinds import CHAT
from veizik.site.config import Config
from veizik.site.home import Home
from veizik_base.errors import MachineError, UsageError, VeizikError

_LIKE_A_MODEL = re.compile(r"[a-z][a-z.-]*[0-9_/][\w./:-]*", re.ASCII | re.IGNORECASE)


def means_a_model(home: Home, argument: str) -> bool:
    """Return whether the only argument of `--continue` is a model's name, and not a question."""
    if _LIKE_A_MODEL.fullmatch(argument):  # A mistyped name should get an error, not an answer.
        return True
    if len(argument.split()) != 1:
        return False
    name, catalogue = Config.load(home).target(argument), current_catalogue(home)
    try:
        find_entry(catalogue, WeightsStore(home), name)
    except UsageError:
        return name != argument
    return True


def chat_models(licensed: LicensedModel) -> list[str]:
    """Return the chat models that have weights on this machine, and then the aliases."""
    catalogue, store, keys = licensed.engine.catalogue, WeightsStore(licensed.home), []
    for model in known_models(catalogue, store):
        with suppress(VeizikError):  # A damaged record stops only its own model.
            entry = find_entry(catalogue, store, model.key)
            if entry.model.kind == CHAT and local_weights(entry, store):
                keys.append(model.key)
    return list(dict.fromkeys([*keys, *licensed.config.aliases]))


def header_of(licensed: LicensedModel, sha256: str) -> Header:
    """Return the header of the model's weights that a server has loaded."""
    store = WeightsStore(licensed.home)
    for weights in local_weights(licensed.entry, store):
        if weights.id == sha256:
            return store.header(weights)
    raise MachineError("it has other weights under that name.")
