"""Prepares a request to /v1/completions. A prompt with no suffix is used as written."""

from veizik.engine.protocol import Json, encode
from veizik.prompt.infill import infill_layout
from veizik.prompt.sampling import penalises_prompt
from veizik.prompt.stops import StopFinder
from veizik.serve.answers.bodies import MAX_CHOICES, TextRequest
from veizik.serve.answers.reply import Generate, Reply, Usage
from veizik.serve.answers.sampling import sampling, seed, spare_prompt, with_defaults
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import invalid

_ADDED_TOKENS = 4  # such as the one that begins a text
_FIELDS = ["content", "stop", "stop_type", "timings", "prompt_progress", "completion_probabilities"]


async def prepare_text(request: TextRequest, engine: EngineInfo, reply: Reply) -> Generate:
    request, engine = with_defaults(request, engine)
    if request.choices > MAX_CHOICES:
        raise invalid("n", f"n times the number of prompts may be at most {MAX_CHOICES}.")
    if request.best_of > request.n:
        raise invalid("best_of", "this is not supported. Use n.", "unsupported_parameter")
    if request.echo and request.logprobs is not None:
        reason = "the engine gives no logprobs for a prompt. Leave out echo or logprobs."
        raise invalid("echo", reason, "unsupported_parameter")
    prompts = [_prompt(each, request.suffix, engine) for each in request.prompt]
    limits = [await _output_limit(prompt, request.token_limit, engine) for prompt in prompts]
    echoes = [await _as_text(prompt, engine) if request.echo else "" for prompt in request.prompt]
    # The engine's own stop strings lose the end of a stream that merely begins like one.
    streamed = request.stream or bool(request.stop)
    common = sampling(request, engine.model, thinking=False, prose=False) | {
        "stream": streamed,
        "timings_per_token": bool(request.stop),
        "n_probs": 0 if request.logprobs is None else max(1, request.logprobs),
        "response_fields": _FIELDS,
    }

    async def generate(index: int) -> None:
        which, choice = divmod(index, request.n)
        echo, stops = echoes[which], StopFinder(request.stop)

        def on_event(event: Json) -> bool:
            nonlocal echo
            if not event:
                reply.keep_alive()
                return False
            text = stops.feed(event["content"])
            tokens = None if stops.found and not text else event.get("completion_probabilities")
            ended = bool(stops.found or event["stop"])
            text, echo = echo + text + (stops.flush() if ended else ""), ""
            if text or tokens:
                reply.add_text(index, text, tokens)
            if ended:
                cut = not stops.found and event["stop_type"] == "limit"
                reply.finish(index, "length" if cut else "stop", Usage.read(event["timings"]))
            return ended

        own = {"prompt": prompts[which], "n_predict": limits[which]}
        body = common | own | seed(request, choice)
        if penalises_prompt(body):
            body |= await spare_prompt(body, prompts[which], engine)
        if streamed or engine.is_long(body):
            await engine.generate("/completion", body | {"stream": True}, on_event)
        else:
            on_event(await engine.generate("/completion", body))

    return generate


def _prompt(given: str | list[int], suffix: str, engine: EngineInfo) -> str | list[int]:
    if not suffix:
        return engine.normalise(given) if isinstance(given, str) else given
    if not (layout := infill_layout(engine.weights.header)):
        reason = f"{engine.model.key} has no fill-in-the-middle tokens. Use a model for code."
        raise invalid("suffix", reason, "unsupported_parameter")
    if not isinstance(given, str):
        raise invalid("prompt", "it must be text when there is a suffix.")
    return layout.format(before=engine.escape(given), after=engine.escape(suffix))


async def _output_limit(prompt: str | list[int], limit: int | None, engine: EngineInfo) -> int:
    if not prompt:
        raise invalid("prompt", "it is empty.")
    if isinstance(prompt, list):
        if max(prompt) >= engine.vocabulary:
            raise invalid("prompt", f"this model's token ids are below {engine.vocabulary}.")
        return engine.output_limit("prompt", len(prompt), limit)
    size = len(encode(prompt))
    engine.check_size("prompt", size)
    if engine.surely_fits(size + _ADDED_TOKENS, limit):
        return limit or engine.context
    counted = await engine.post("/tokenize", {"content": prompt, "add_special": True})
    return engine.output_limit("prompt", len(counted["tokens"]), limit)


async def _as_text(prompt: str | list[int], engine: EngineInfo) -> str:
    if isinstance(prompt, str):
        return prompt
    return str((await engine.post("/detokenize", {"tokens": prompt}))["content"])
