"""/v1/embeddings, in OpenAI's form, and /v1/rerank, in Cohere's and Jina's."""

import base64
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field

from veizik.embed.embedder import Steps, TextError, TooLongError, floats
from veizik.engine.protocol import Json
from veizik.serve.answers.bodies import JsonList, JsonObject
from veizik.serve.errors import ApiError, invalid
from veizik.serve.pool.pool import HeldModel
from veizik_base.errors import MachineError

MAX_TEXTS = 2048  # as at OpenAI
_T = TypeVar("_T")


def _as_texts(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "token ids are not accepted, since they would be another tokenizer's. Send text. "
            "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    return [value] if isinstance(value, str) else value


def _as_text(value: object) -> object:
    return value.get("text") if isinstance(value, dict) else value


_Document = Annotated[str, BeforeValidator(_as_text)]


class _Request(JsonObject):
    model: str = ""
    truncate: bool | None = Field(None, validation_alias=AliasChoices("truncate", "truncation"))

    def cuts(self, model: HeldModel) -> bool:
        return model.engine.settings.truncate if self.truncate is None else self.truncate


class EmbeddingRequest(_Request):
    input: Annotated[
        JsonList[str], Field(min_length=1, max_length=MAX_TEXTS), BeforeValidator(_as_texts)
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class RerankRequest(_Request):
    query: str
    documents: JsonList[_Document] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: int = Field(MAX_TEXTS, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False


async def embed(model: HeldModel, request: EmbeddingRequest) -> Json:
    embedder, dimensions = model.engine.embedder, request.dimensions
    assert embedder is not None
    if (dimensions or 0) > embedder.dimensions:
        raise invalid("dimensions", f"this model gives at most {embedder.dimensions}.")
    steps = embedder.embed(request.input, truncate=request.cuts(model), dimensions=dimensions)
    result = await _run(steps, model, "input")
    encode = floats if request.encoding_format == "float" else _as_base64
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(result.vectors)
    ]
    return _reply(model, result.tokens) | {"data": data}


async def rerank(model: HeldModel, request: RerankRequest) -> Json:
    embedder = model.engine.embedder
    assert embedder is not None
    steps = embedder.rerank(request.query, request.documents, truncate=request.cuts(model))
    result = await _run(steps, model, "documents")
    results: list[Json] = []
    for index, score in sorted(enumerate(result.values), key=lambda pair: -pair[1]):
        results.append({"index": index, "relevance_score": score})
        if request.return_documents:
            # Half a surrogate pair, which JavaScript leaves when it cuts a string, becomes "?".
            text = request.documents[index].encode(errors="replace").decode()
            results[-1]["document"] = {"text": text}
    return _reply(model, result.tokens) | {"results": results[: request.top_n]}


async def _run(steps: Steps[_T], model: HeldModel, param: str) -> _T:
    """Send each of the embedder's requests. Other clients may take the slot between them."""
    answer: Any = None
    while True:
        try:
            path, body = steps.send(answer)
        except StopIteration as done:
            result: _T = done.value
            return result
        except TooLongError as cause:
            message = f'it {cause.message}. Split it, or send "truncate": true to cut it.'
            raise invalid(f"{param}[{cause.index}]", message, "context_length_exceeded") from None
        except TextError as cause:
            raise invalid(f"{param}[{cause.index}]", f"it {cause.message}.") from None
        except MachineError as cause:
            raise ApiError(500, "engine_error", f"{cause.message} {cause.hint}") from None
        async with model.slot():
            answer = await model.engine.post(path, body)


def _reply(model: HeldModel, tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model.engine.model.key, "usage": usage}


def _as_base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
