"""Decides whether a model thinks, and builds the request field that switches it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from veizik.model.model import Model

_LOG = logging.getLogger(__name__)


def cannot_think(model: Model) -> bool:
    """Return True if the catalogue rules thinking out, which needs no running engine.

    An entry with no sampling advice, such as an import's, says nothing either way.
    """
    return model.thinking is None and bool(model.sampling)


def thinks_by_default(
    model: Model, call_engine: Callable[[str, Mapping[str, object] | None], Any]
) -> bool | None:
    """Return whether the model thinks unless it is told otherwise, or None if it has no switch.

    Where the catalogue gives no default, the model's chat template decides.
    """
    if model.thinking is not None or cannot_think(model):
        return model.thinking
    if "enable_thinking" not in call_engine("/props", None)["chat_template"]:
        return None
    request = {"messages": [{"role": "user", "content": "a"}]}
    thinks = "</think>" not in call_engine("/apply-template", request)["prompt"]
    _LOG.debug("The chat template of %s turns thinking %s.", model.key, "on" if thinks else "off")
    return thinks


def thinking_budget(limit: int) -> int:
    """Return how many of a reply's `limit` tokens may go on thinking. The rest are the answer's."""
    return limit // 2


def thinking_fields(thinking: bool | None) -> dict[str, Any]:
    """Return the fields of a chat request that switch thinking. None stands for no switch."""
    return {} if thinking is None else {"chat_template_kwargs": {"enable_thinking": thinking}}
