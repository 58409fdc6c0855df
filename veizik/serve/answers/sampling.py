"""Turns a request's sampling settings into the engine's fields."""

from veizik.engine.protocol import Json
from veizik.model.model import Model
from veizik.prompt.sampling import sampling_settings
from veizik.serve.answers.bodies import Request
from veizik.serve.engine import EngineInfo
from veizik.site.config import SAMPLING_NAMES

_SEEDS = 2**32 - 1  # The engine reads this value itself as "choose at random".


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
