"""Turns a request's sampling settings into the engine's fields."""

from dataclasses import replace
from typing import TypeVar

from veizik.engine.protocol import Json
from veizik.model.model import Model
from veizik.prompt.sampling import sampling_settings
from veizik.serve.answers.bodies import ChatRequest, Request
from veizik.serve.engine import EngineInfo
from veizik.site.config import SAMPLING_NAMES

_R = TypeVar("_R", bound=Request)
_SEEDS = 2**32 - 1  # The engine reads this value itself as "choose at random".


def with_defaults(request: _R, engine: EngineInfo) -> tuple[_R, EngineInfo]:
    """Give a request the model's `stop` and `max_tokens`, unless it has its own."""
    settings, given, values = engine.settings, request.model_fields_set, dict[str, object]()
    as_json = isinstance(request, ChatRequest) and request.response_format.type != "text"
    if settings.stop and not (request.stop or as_json):
        values["stop"] = list(settings.stop)
    if settings.max_tokens and not given & {"max_tokens", "max_completion_tokens"}:
        values["max_tokens"] = settings.max_tokens
        engine = replace(engine, limit_is_ceiling=True)  # The client did not ask for that room.
    return request.model_copy(update=values) if values else request, engine


def sampling(request: Request, model: Model, *, thinking: bool, prose: bool) -> Json:
    chosen = {name: getattr(request, name) for name in SAMPLING_NAMES}
    settings = sampling_settings(model, chosen, thinking=thinking, prose=prose)
    if request.logit_bias:
        settings["logit_bias"] = request.logit_bias
    if request.ignore_eos:
        settings["ignore_eos"] = True
    return settings


async def spare_prompt(settings: Json, prompt: str | list[int], engine: EngineInfo) -> Json:
    """Return a logit_bias that keeps the presence and frequency penalties off the prompt."""
    if isinstance(prompt, str):
        text = engine.prompt_bias.tokenize_request(prompt)
        prompt = list((await engine.post("/tokenize", text))["tokens"])
    return engine.prompt_bias.fields(settings, prompt)


def seed(request: Request, choice: int) -> dict[str, int]:
    """Give each of the `n` choices its own seed, or they would all be the same."""
    return {} if request.seed is None else {"seed": (request.seed + choice) % _SEEDS}
