"""Sends the requests that `bench` and `tune` time."""

import random
import re
import time
from dataclasses import dataclass
from typing import Any

from veizik.embed.embedder import Embedder, run
from veizik.engine.server import Server
from veizik.model.kinds import RERANK

# Speculation guesses from text that it has seen, so the timed answer must not repeat any. It has a
# real opening, is sampled so that a small model does not loop, and is asked of each engine once.
_OPENING = (
    "The ferry left the island at six each morning, and in forty years its captain had turned back "
    "only twice. This is the story of the second time, as the people of the harbour tell it."
)
_SAMPLING = {"samplers": ["top_k", "temperature"], "top_k": 40, "temperature": 1.0, "seed": 1}
OPENING_TOKENS = 256  # enough for _OPENING, even at a token for each byte
_SENTENCE_WORDS = 16


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Sample:
    prompt_rate: float  # tokens a second
    decode_rate: float
    first_token_seconds: float = 0  # from sending the prompt


def warm_up(server: Server) -> None:
    """Generate one token, so that loading the weights is not part of any timed request."""
    _complete(server, "Hello", 1)


def time_requests(server: Server, workload: Workload) -> Sample:
    vocabulary = server.call("/tokenize", {"content": _OPENING})["tokens"]
    prompt = random.Random(1).choices(vocabulary, k=workload.prompt_tokens)
    began = time.perf_counter()
    read = _complete(server, prompt, 1)
    first_token = time.perf_counter() - began
    # Reading the prompt also gives the first token, so one more is asked for.
    wrote = _complete(server, _OPENING, workload.tokens + 1)
    return Sample(
        _rate(read["prompt_n"], read["prompt_ms"]),
        _rate(wrote["predicted_n"] - 1, wrote["predicted_ms"]),
        first_token,
    )


def time_texts(server: Server, workload: Workload) -> tuple[float, float]:
    """Time an embedding model or a reranker, through the same steps as `embed` and `serve`.

    Return the tokens a second for one text of about `prompt_tokens` tokens, and the texts a second
    for a batch of `tokens` sentences.
    """
    embedder, words = Embedder(server), re.findall(r"[a-z]+", _OPENING)
    choose = random.Random(1).choices

    def timed(count: int, length: int) -> tuple[int, float]:
        texts = [" ".join(choose(words, k=length)) for _ in range(count)]
        began = time.perf_counter()
        if embedder.kind == RERANK:
            used = run(embedder.rerank("Why turn back?", texts, truncate=True), server.call).tokens
        else:
            used = run(embedder.embed(texts, truncate=True), server.call).tokens
        return used, time.perf_counter() - began

    timed(1, _SENTENCE_WORDS)  # This loads the weights.
    tokens, seconds = timed(1, min(workload.prompt_tokens, embedder.max_tokens))
    return tokens / seconds, workload.tokens / timed(workload.tokens, _SENTENCE_WORDS)[1]


def _complete(server: Server, prompt: object, tokens: int) -> Any:
    request = {
        "prompt": prompt,
        "n_predict": tokens,
        "ignore_eos": True,
        "cache_prompt": False,
        "response_fields": ["timings"],
    }
    return server.call("/completion", request | _SAMPLING)["timings"]


def _rate(tokens: int, milliseconds: float) -> float:
    return 1000 * tokens / max(milliseconds, 0.001)
