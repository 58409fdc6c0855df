"""Tells which job a model does: it chats, embeds text, or reranks documents."""

from veizik.model.gguf_header import Header
from veizik_base.errors import UsageError

CHAT, EMBEDDING, RERANK = "chat", "embedding", "rerank"

# These architectures read a whole text at once, keep no cache and can't generate.
ENCODERS = frozenset(
    """bert eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 modern-bert
    neo-bert nomic-bert nomic-bert-moe t5encoder
    """.split()  # noqa: SIM905
)
# These are the values of llama.cpp's llama_pooling_type.
POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3, "rank": 4}
# A reranker that veizik converted reads a document's tokens at this distance from their usual ids.
DOCUMENT_OFFSET = "veizik.document_token_offset"


def kind_of(header: Header) -> str:
    """Return the kind of the model in a GGUF file: CHAT, EMBEDDING or RERANK."""
    return kind_with(pooling_of(header))


def kind_with(pooling: str | None) -> str:
    return {None: CHAT, "rank": RERANK}.get(pooling, EMBEDDING)


def with_pooling(header: Header, pooling: str | None) -> Header:
    """Return the header as if it stated the pooling of a model's settings, if they have one."""
    stated = {f"{header.architecture}.pooling_type": POOLING_TYPES[pooling]} if pooling else {}
    return Header({**header.metadata, **stated}, header.tensors)


def first_command(key: str, kind: str) -> str:
    """Return a command with which to try a model."""
    verb = {CHAT: "chat", EMBEDDING: "embed"}.get(kind)
    return f'veizik {verb} {key} "Hello"' if verb else f"veizik serve {key}"


def require_kind(key: str, kind: str, wanted: str) -> None:
    """Raise UsageError, which names the right command, if a model is used for the wrong job."""
    if kind == wanted:
        return
    noun, command = {
        CHAT: ("a chat model", f"Use `veizik chat {key}`."),
        EMBEDDING: ("an embedding model", f'Use `veizik embed {key} "some text"`.'),
        RERANK: ("a reranker", f"Run `veizik serve {key}`, and send requests to /v1/rerank."),
    }.get(kind, ("a newer kind of model", "Upgrade veizik."))
    job = {CHAT: "generate text", EMBEDDING: "embed text", RERANK: "rerank documents"}[wanted]
    if kind == CHAT:  # An embedding model's file may not say what it is.
        pooling = "rank" if wanted == RERANK else "last"
        command += (
            f' If it was trained to {job}, set `pooling` under [models."{key}"] in config.toml, '
            f'as in pooling = "{pooling}".'
        )
    raise UsageError(
        f"{key} is {noun}, so it can't {job}.",
        f"{command} `veizik models` shows each model's kind.",
    )


def pooling_of(header: Header) -> str | None:
    """Return how a text's tokens are made into one result, or None for a chat model."""
    stated = header.number("pooling_type")
    pooling = next((name for name, number in POOLING_TYPES.items() if number == stated), None)
    if pooling or header.architecture not in ENCODERS:
        return pooling
    # Most rerankers' files state no pooling, and only their classifier tells them apart.
    return "rank" if {"cls.weight", "cls.output.weight"} & header.tensors.keys() else "mean"
