"""Describes a BERT checkpoint's GGUF file: an embedding model, or a reranker with its classifier.

The engine gives every token the first token type, but a reranker was trained with the second type
on its document. So a reranker's file holds the vocabulary twice. The second copy has the difference
between the two types added to it, and veizik spells a document in that copy.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from veizik.library.convert.config import Config, unsupported
from veizik.library.convert.inputs import read_json
from veizik.library.convert.layout import Part, Scope, Tensor
from veizik.library.convert.shards import POSITION_IDS, StoredTensor
from veizik.model.kinds import DOCUMENT_OFFSET, POOLING_TYPES, RERANK
from veizik_base.schema import Schema
from veizik_manifests.tree import is_plain_path

_MODULES, _SETTINGS = "modules.json", "sentence_bert_config.json"
# sentence-transformers has named each way of pooling in two forms.
_POOLING = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    "lasttoken": "last",
}
_TYPE_TABLE = "embeddings.token_type_embeddings.weight"


class _Module(Schema, frozen=True):
    type: str
    path: str = ""


class _Settings(Schema, frozen=True):
    do_lower_case: bool = False
    max_seq_length: Annotated[int, Meta(ge=8)] | None = None


def read_pipeline(folder: Path, config: Config) -> tuple[Config, list[str]]:
    """Add sentence-transformers' pooling and longest text to `config`, and name the files read."""
    names = [name for name in (_MODULES, _SETTINGS) if os.path.lexists(folder / name)]
    pooling = "rank" if config.kind == RERANK else "mean"
    for module in read_json(folder / _MODULES, list[_Module]) if _MODULES in names else ():
        step, path = module.type.rpartition(".")[2], module.path
        if step == "Pooling" and config.kind != RERANK and is_plain_path(path):
            names.append(f"{path}/config.json")
            pooling = _pooling(read_json(folder / names[-1], dict[str, Any]))
        elif step not in ("Transformer", "Normalize"):
            raise unsupported(f"the sentence-transformers module {step[:100]!r}")
    stated = read_json(folder / _SETTINGS, _Settings) if _SETTINGS in names else _Settings()
    longest, most = config.shape["max_position_embeddings"], stated.max_seq_length
    most = most or read_json(folder / "tokenizer_config.json", dict).get("model_max_length")
    if type(most) is int:
        longest = min(longest, max(most, 8))
    shape = {**config.shape, "pooling": pooling, "max_seq_length": longest}
    if stated.do_lower_case:
        shape["do_lower_case"] = True
    return replace(config, shape=shape), names


def _pooling(settings: Mapping[str, Any]) -> str:
    prefix = "pooling_mode_"
    modes = [k.removeprefix(prefix) for k, on in settings.items() if k.startswith(prefix) and on]
    mode = str(settings.get("pooling_mode") or " and ".join(modes))
    if mode not in _POOLING:
        raise unsupported(f"the pooling {mode[:100]!r}")
    return _POOLING[mode]


def used_tensors(config: Config, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Give the tensors today's names, and leave out the heads that only training used."""
    unused = (POSITION_IDS, "cls.", *(() if config.kind == RERANK else ("pooler.",)))
    renamed = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in stored.items()
    }
    return {name: tensor for name, tensor in renamed.items() if not name.startswith(unused)}


def document_offset(config: Config) -> int:
    """Return the id at which the second copy of the vocabulary starts, or 0 if there is none."""
    two_types = config.kind == RERANK and config.shape["type_vocab_size"] > 1
    return config.shape["vocab_size"] if two_types else 0


def layout(config: Config) -> Iterator[Tensor]:
    shape = config.shape
    width, inner, longest = (
        shape["hidden_size"],
        shape["intermediate_size"],
        shape["max_seq_length"],
    )
    top = Scope("", "embeddings.")
    words = top.weight("token_embd", "word_embeddings", shape["vocab_size"], width)
    if offset := document_offset(config):
        second = Part(words.parts[0].source, words.shape, plus_difference=_TYPE_TABLE)
        words = replace(words, shape=(2 * offset, width), parts=(*words.parts, second))
    yield words
    types = top.weight("token_types", "token_type_embeddings", shape["type_vocab_size"], width)
    yield replace(types, precise=True)
    stored = shape["max_position_embeddings"], width
    positions = top.weight("position_embd", "position_embeddings", *stored, rows=[range(longest)])
    yield replace(positions, shape=(longest, width), precise=True)
    yield from top.with_bias("token_embd_norm", "LayerNorm", width)
    for layer in range(shape["num_hidden_layers"]):
        block = Scope(f"blk.{layer}.", f"encoder.layer.{layer}.")
        for role in ("query", "key", "value"):
            yield from block.with_bias(f"attn_{role[0]}", f"attention.self.{role}", width, width)
        yield from block.with_bias("attn_output", "attention.output.dense", width, width)
        yield from block.with_bias("attn_output_norm", "attention.output.LayerNorm", width)
        yield from block.with_bias("ffn_up", "intermediate.dense", inner, width)
        yield from block.with_bias("ffn_down", "output.dense", width, inner)
        yield from block.with_bias("layer_output_norm", "output.LayerNorm", width)
    if config.kind != RERANK:
        return
    head = Scope("", "")
    yield from head.with_bias("cls", "pooler.dense", width, width)
    for tensor in head.with_bias("cls.output", "classifier", 1, width):
        yield replace(tensor, precise=True)


def describe(config: Config) -> dict[str, Any]:
    """Return the GGUF keys that tell the engine the model's shape."""
    shape = config.shape
    values = {
        "block_count": shape["num_hidden_layers"],
        "context_length": shape["max_seq_length"],
        "embedding_length": shape["hidden_size"],
        "feed_forward_length": shape["intermediate_size"],
        "attention.head_count": shape["num_attention_heads"],
        "attention.layer_norm_epsilon": float(shape["layer_norm_eps"]),
        "attention.causal": False,
        "pooling_type": POOLING_TYPES[shape["pooling"]],
    }
    if config.kind == RERANK:
        # The engine's embedding route, the only one that takes token ids, then returns the score.
        values["embedding_length_out"] = 1
    offset = document_offset(config)
    return {
        "general.architecture": "bert",
        "general.type": "model",
        **{f"bert.{key}": value for key, value in values.items()},
        **({DOCUMENT_OFFSET: offset} if offset else {}),
    }
