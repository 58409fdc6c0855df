"""A request's sampling settings, in the engine's words."""

from __future__ import annotations

from typing import Any

from veizik.serve.bodies import Request
from veizik_manifests.catalogue import Model

_SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repeat_penalty",
)
_SEEDS = 2**32 - 1  # The engine reads the next one as "choose at random".


def sampling(request: Request, model: Model, *, thinking: bool, prose: bool) -> dict[str, Any]:
    """The catalogue's advice fills in what the request leaves open."""
    advice = dict(model.sampling.get("thinking" if thinking else "plain", {}))
    if not prose or request.temperature == 0:
        # Code and JSON must repeat themselves, and temperature 0 asks for the likeliest token.
        advice.pop("presence_penalty", None)
    settings = {name: advice[name] for name in _SETTINGS if name in advice}
    settings |= {name: value for name in _SETTINGS if (value := getattr(request, name)) is not None}
    if request.logit_bias:
        settings["logit_bias"] = request.logit_bias
    if request.ignore_eos:
        settings["ignore_eos"] = True
    return settings


def seed(request: Request, choice: int) -> dict[str, int]:
    """Each of `n` choices has its own, or they would all be the same."""
    return {} if request.seed is None else {"seed": (request.seed + choice) % _SEEDS}
