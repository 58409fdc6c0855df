"""Measures, cuts and batches texts for an embedding model or a reranker.

The methods do no I/O. Each is a generator that yields requests for the engine and is sent their
answers, so that a command can drive it with blocking calls and the server from its event loop.
"""

import base64
import math
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from veizik.engine.server import Server
from veizik.model.kinds import DOCUMENT_OFFSET, ENCODERS, RERANK, kind_of
from veizik.prompt.control_tokens import escaper
from veizik.prompt.normalise import has_word_pieces, normalise
from veizik_base.errors import MachineError, UsageError

_T = TypeVar("_T")
Steps = Generator[tuple[str, dict[str, Any]], Any, _T]
Prompt = str | list[int]

# Small requests bound the memory, and let another client's query pass a long job.
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE, _CHARACTERS_AT_ONCE = 128, 8192, 1 << 18
# The start of a text almost always shows that it is too long, so the rest is not tokenized.
_CHARACTERS_PER_TOKEN = 16
_SEPARATOR = -1  # The engine passes a number through, so one request tokenizes many texts.
_JOINING_TOKENS = 2  # A text may gain this many where it meets a reranker's template.


class TextError(UsageError):
    """A text that the model can't take. Its message has no subject, which the caller knows."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message, "")
        self.index = index


class TooLongError(TextError):
    pass


@dataclass(frozen=True)
class Embeddings:
    vectors: list[bytes]  # Each holds 32-bit floats.
    tokens: int


@dataclass(frozen=True)
class Scores:
    values: list[float]  # from 0 to 1
    tokens: int


def run(steps: Steps[_T], call: Callable[[str, dict[str, Any]], Any]) -> _T:
    """Drive one of an `Embedder`'s methods with blocking calls, and return its result."""
    answer = None
    while True:
        try:
            request = steps.send(answer)
        except StopIteration as done:
            result: _T = done.value
            return result
        answer = call(*request)


def floats(vector: bytes) -> list[float]:
    return array("f", vector).tolist()


class Embedder:
    """What a running embedding model or reranker takes, and how to ask it."""

    def __init__(self, server: Server) -> None:
        header = self._header = server.verified.weights.header
        self.kind = kind_of(header)
        self.dimensions = header.number("embedding_length_out") or header.number("embedding_length")
        self._encoder = header.architecture in ENCODERS
        # The engine keeps one place of a cache free for a token that it might generate.
        self.max_tokens = server.load_options.context - (not self._encoder)
        self._offset = header.metadata.get(DOCUMENT_OFFSET, 0)
        bare, framed = (
            server.call("/tokenize", {"content": "a", "add_special": special})["tokens"]
            for special in (False, True)
        )
        start = framed.index(bare[0])
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        self._overhead = len(framed) - len(bare)
        if self._offset:
            self._overhead += len(self._closing)
        elif self.kind == RERANK:
            trial = server.call("/v1/rerank", {"query": "a", "documents": ["a"]})
            self._overhead = trial["usage"]["prompt_tokens"] - 2 * len(bare)
            self._overhead += 0 if self._encoder else 2 * _JOINING_TOKENS
        if self.max_tokens < self._overhead + 2:
            raise UsageError("The context is too small to hold any text.", "Give a larger one.")

    def embed(
        self, texts: Sequence[str], *, truncate: bool = False, dimensions: int | None = None
    ) -> Steps[Embeddings]:
        """Embed each text. Raise TooLongError, before any is embedded, if one is too long."""
        room = self.max_tokens - self._overhead
        prompts: list[Prompt] = list(texts)
        to_count = []
        for index, text in enumerate(texts):
            # WordPiece, like any tokenizer given ASCII, makes at most a token for each character
            # and one for a leading space. So a short text needs no request to count it.
            bounded = text.isascii() or has_word_pieces(self._header)
            if bounded and len(text) < room and text.strip():
                prompts[index] = usual = normalise(self._header, text)  # It may grow or shrink.
                if len(usual) < room and usual.strip():
                    continue
            to_count.append(index)
        found = yield from self._tokenize([texts[index] for index in to_count])
        for index, tokens in zip(to_count, found, strict=True):
            if len(tokens) > room and not truncate:
                raise TooLongError(index, f"is longer than the limit of {self.max_tokens} tokens")
            prompts[index] = [*self._opening, *tokens[:room], *self._closing]
        if not all(prompts):
            # The engine needs a token, so a space stands for no text, or else the first token.
            (space,) = yield from self._tokenize([" "])
            prompts = [prompt or space or [0] for prompt in prompts]
        result = yield from self._vectors(prompts, unit_length=True)
        if dimensions and dimensions < self.dimensions:
            return Embeddings([_shorten(v, dimensions) for v in result.vectors], result.tokens)
        return result

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False
    ) -> Steps[Scores]:
        """Score each document. Raise TooLongError, before any is scored, if a pair is too long."""
        texts = [query, *documents]
        if not self._encoder:  # Such a model's template is made of control tokens.
            texts = list(map(escaper(self._header), texts))
        asked, *found = yield from self._tokenize(texts)
        room, kept = self.max_tokens - self._overhead, []
        for index, tokens in enumerate(found):
            if len(asked) + len(tokens) > room and not truncate:
                limit = f"the limit of {self.max_tokens} tokens"
                raise TooLongError(index, f"is, with the query, longer than {limit}")
            kept.append(_kept_lengths(len(asked), len(tokens), room))
        if not self._offset:
            return (yield from self._rerank_texts(texts, [asked, *found], kept))
        prompts: list[Prompt] = [
            [*self._opening, *asked[:first], *self._closing]
            + [token + self._offset for token in (*tokens[:second], *self._closing)]
            for tokens, (first, second) in zip(found, kept, strict=True)
        ]
        result = yield from self._vectors(prompts, unit_length=False)
        return Scores([_sigmoid(floats(vector)[0]) for vector in result.vectors], result.tokens)

    def _rerank_texts(
        self, texts: Sequence[str], tokens: Sequence[list[int]], kept: Sequence[tuple[int, int]]
    ) -> Steps[Scores]:
        """Use the engine's own route, which knows each reranker's template but takes only text."""
        first = min(first for first, _ in kept)
        query = yield from self._cut(texts[0], len(tokens[0]), first)
        documents = []
        for text, own, (_, second) in zip(texts[1:], tokens[1:], kept, strict=True):
            documents.append((yield from self._cut(text, len(own), second)))
        values, used = [], 0
        for batch in _batches(documents, _TOKENS_AT_ONCE):
            answer = yield "/v1/rerank", {"query": query, "documents": batch}
            ranked = sorted(answer["results"], key=lambda result: result["index"])
            values += [result["relevance_score"] for result in ranked]
            used += answer["usage"]["prompt_tokens"]
        if None in values:
            raise _not_numbers()
        # The engine gives a probability for these two, and a logit for the others.
        if self._header.architecture not in ("qwen3", "qwen3vl"):
            values = list(map(_sigmoid, values))
        return Scores(values, used)

    def _cut(self, text: str, length: int, most: int) -> Steps[str]:
        """Cut `text`, which has `length` tokens, to its longest start of at most `most` tokens."""
        fits, too_long = 0, len(text)
        while length > most and too_long - fits > 1:
            middle = min((fits + too_long) // 2, 2 * fits + _CHARACTERS_PER_TOKEN * most + 1)
            (tokens,) = yield from self._tokenize([text[:middle]])
            fits, too_long = (middle, too_long) if len(tokens) <= most else (fits, middle)
        return normalise(self._header, text[:fits] if length > most else text)

    def _tokenize(self, texts: Sequence[str]) -> Steps[list[list[int]]]:
        """Return each text's tokens, up to one more than could ever fit."""
        enough = self.max_tokens + 1
        found: list[list[int]] = [[] for _ in texts]
        pending, characters = list(range(len(texts))), _CHARACTERS_PER_TOKEN * enough
        while pending:
            starts, indexes = [texts[index][:characters] for index in pending], iter(pending)
            for batch in _batches(starts, _CHARACTERS_AT_ONCE):
                content = [
                    it for text in batch for it in (normalise(self._header, text), _SEPARATOR)
                ]
                # The engine's rerank route reads the name of a special token as plain text.
                special = self.kind != RERANK or bool(self._offset)
                answer = yield "/tokenize", {"content": content, "parse_special": special}
                tokens, start = answer["tokens"], 0
                for _ in batch:
                    end = tokens.index(_SEPARATOR, start)
                    found[next(indexes)], start = tokens[start : min(end, start + enough)], end + 1
            pending = [i for i in pending if len(found[i]) < enough and len(texts[i]) > characters]
            characters *= 8
        return found

    def _vectors(self, prompts: Sequence[Prompt], *, unit_length: bool) -> Steps[Embeddings]:
        vectors, used = [], 0
        options = {"encoding_format": "base64", "embd_normalize": 2 if unit_length else -1}
        for batch in _batches(prompts, _TOKENS_AT_ONCE):
            answer = yield "/v1/embeddings", {"input": batch, **options}
            vectors += [base64.b64decode(item["embedding"]) for item in answer["data"]]
            used += answer["usage"]["prompt_tokens"]
        # One value that is not a number spreads to all the others, so the first one tells.
        if not all(math.isfinite(floats(vector[:4])[0]) for vector in vectors):
            raise _not_numbers()
        return Embeddings(vectors, used)


def _batches(items: Sequence[Prompt], budget: int) -> Iterator[list[Any]]:
    batch: list[Prompt] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item)
        if size >= budget or len(batch) == _TEXTS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _kept_lengths(query: int, document: int, room: int) -> tuple[int, int]:
    """Return how many tokens of each to keep. The longer one is cut first, as in transformers."""
    shorter = min(query, document, room // 2)
    longer = min(max(query, document), room - shorter)
    return (longer, shorter) if query > document else (shorter, longer)


def _shorten(vector: bytes, dimensions: int) -> bytes:
    kept = floats(vector)[:dimensions]
    length = math.hypot(*kept) or 1
    return array("f", [value / length for value in kept]).tobytes()


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))


def _not_numbers() -> MachineError:
    return MachineError(
        "The model gave values that are not numbers.",
        "`veizik selftest MODEL` checks each device, and `--gpu none` runs it on the CPU.",
    )
