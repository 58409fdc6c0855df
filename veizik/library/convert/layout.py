"""Describes which rows of which checkpoint tensors make each GGUF tensor.

A layout follows from a model's shape and holds no data. So it tells what a checkpoint must contain
before anything is read, and lets the writer work on a few rows at a time.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

Shape = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    source: str
    shape: tuple[int, ...]  # of the whole source tensor
    rows: Sequence[range] = ()  # the rows to take, at the output's width; empty means all
    plus_difference: str = ""  # a tensor whose second row minus its first is added to each row


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # outermost dimension first, as in NumPy
    parts: tuple[Part, ...]  # one after the other
    columns: Sequence[range] = ()  # their order in each row, if it changes
    change: Literal["plus one", "minus exp"] | None = None
    precise: bool = False  # the engine needs it in 32 bits, as it does every vector

    @property
    def count(self) -> int:
        return prod(self.shape)


def model_layout(
    architecture: str, shape: Shape, mtp_layers: int, present: Container[str]
) -> Iterator[Tensor]:
    """Yield the language model's tensors.

    `present` holds the checkpoint's tensor names, which decide where two layouts are possible.
    """
    width, vocabulary, layers = (
        shape["hidden_size"],
        shape["vocab_size"],
        shape["num_hidden_layers"],
    )
    top = Scope("", "")
    yield top.weight("token_embd", "model.embed_tokens", vocabulary, width)
    for layer in range(layers):
        block = Scope(f"blk.{layer}.", f"model.layers.{layer}.")
        if architecture == "llama":
            yield from _llama_block(block, shape)
        else:
            yield from _qwen_block(block, shape, is_linear(shape, layer), present)
    for layer in range(mtp_layers):
        block = Scope(f"blk.{layers + layer}.", f"mtp.layers.{layer}.")
        yield from _qwen_block(block, shape, False, present)
    if mtp_layers:
        yield from _mtp_head(Scope(f"blk.{layers}.nextn.", "mtp."), width)
    norm = top.weight if architecture == "llama" else top.centred_norm
    yield norm("output_norm", "model.norm", width)
    if not shape["tie_word_embeddings"] or "lm_head.weight" in present:
        yield top.weight("output", "lm_head", vocabulary, width)


def is_linear(shape: Shape, layer: int) -> bool:
    """Return whether a Qwen block keeps a fixed state in place of a KV cache."""
    return bool(
        layer < shape["num_hidden_layers"] and (layer + 1) % shape["full_attention_interval"]
    )


def projector_layout(vision: Shape) -> Iterator[Tensor]:
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    top = Scope("", "visual.")
    # The engine has no 3D convolution, so each of a patch's two frames gets a 2D kernel.
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        rows = [range(at * patch, (at + 1) * patch) for at in range(frame, width * 3 * 2, 2)]
        part = Part("visual.patch_embed.proj.weight", (width, 3, 2, patch, patch), rows)
        yield Tensor(name, (width, 3, patch, patch), (part,))
    yield top.tensor("v.patch_embd.bias", "patch_embed.proj.bias", width)
    positions = top.weight("v.position_embd", "pos_embed", vision["num_position_embeddings"], width)
    yield replace(positions, precise=True)
    for layer in range(vision["depth"]):
        block = Scope(f"v.blk.{layer}.", f"visual.blocks.{layer}.")
        yield from block.with_bias("ln1", "norm1", width)
        yield from block.with_bias("attn_qkv", "attn.qkv", 3 * width, width)
        yield from block.with_bias("attn_out", "attn.proj", width, width)
        yield from block.with_bias("ln2", "norm2", width)
        yield from block.with_bias("ffn_up", "mlp.linear_fc1", inner, width)
        yield from block.with_bias("ffn_down", "mlp.linear_fc2", width, inner)
    merged = width * vision["spatial_merge_size"] ** 2
    yield from top.with_bias("v.post_ln", "merger.norm", width)
    yield from top.with_bias("mm.0", "merger.linear_fc1", merged, merged)
    yield from top.with_bias("mm.2", "merger.linear_fc2", vision["out_hidden_size"], merged)


@dataclass(frozen=True)
class Scope:
    """The prefixes that a group of tensors has in the GGUF file and in the checkpoint."""

    target: str
    source: str

    def tensor(self, name: str, source: str, *shape: int, rows: Sequence[range] = ()) -> Tensor:
        return Tensor(self.target + name, shape, (Part(self.source + source, shape, rows),))

    def weight(self, name: str, source: str, *shape: int, rows: Sequence[range] = ()) -> Tensor:
        return self.tensor(f"{name}.weight", f"{source}.weight", *shape, rows=rows)

    def with_bias(self, name: str, source: str, *shape: int) -> Iterator[Tensor]:
        yield self.weight(name, source, *shape)
        yield self.tensor(f"{name}.bias", f"{source}.bias", shape[0])

    def centred_norm(self, name: str, source: str, width: int) -> Tensor:
        """Describe a norm whose gain Qwen stores minus one. The engine needs the gain itself."""
        return replace(self.weight(name, source, width), change="plus one")


def _llama_block(block: Scope, shape: Shape) -> Iterator[Tensor]:
    width, head = shape["hidden_size"], shape["head_dim"]
    queries, keys = shape["num_attention_heads"] * head, shape["num_key_value_heads"] * head
    # transformers rotates a head's first half against its second; the engine rotates neighbours.
    paired = [
        range(row, row + 1)
        for start in range(0, queries, head)
        for first in range(start, start + head // 2)
        for row in (first, first + head // 2)
    ]
    yield block.weight("attn_norm", "input_layernorm", width)
    yield block.weight("attn_q", "self_attn.q_proj", queries, width, rows=paired)
    yield block.weight("attn_k", "self_attn.k_proj", keys, width, rows=paired[:keys])
    yield block.weight("attn_v", "self_attn.v_proj", keys, width)
    yield block.weight("attn_output", "self_attn.o_proj", width, queries)
    yield block.weight("ffn_norm", "post_attention_layernorm", width)
    yield from _feed_forward(block, "", "mlp", width, shape["intermediate_size"])


def _feed_forward(
    block: Scope, suffix: str, source: str, width: int, inner: int
) -> Iterator[Tensor]:
    yield block.weight(f"ffn_gate{suffix}", f"{source}.gate_proj", inner, width)
    yield block.weight(f"ffn_up{suffix}", f"{source}.up_proj", inner, width)
    yield block.weight(f"ffn_down{suffix}", f"{source}.down_proj", width, inner)


def _qwen_block(
    block: Scope, shape: Shape, linear: bool, present: Container[str]
) -> Iterator[Tensor]:
    width = shape["hidden_size"]
    yield block.centred_norm("attn_norm", "input_layernorm", width)
    yield from _linear_attention(block, shape) if linear else _gated_attention(block, shape)
    yield block.centred_norm("post_attention_norm", "post_attention_layernorm", width)
    if "num_experts" in shape:
        yield from _experts(block, shape, present)
    else:
        yield from _feed_forward(block, "", "mlp", width, shape["intermediate_size"])


def _gated_attention(block: Scope, shape: Shape) -> Iterator[Tensor]:
    width, head = shape["hidden_size"], shape["head_dim"]
    queries, keys = shape["num_attention_heads"] * head, shape["num_key_value_heads"] * head
    yield block.weight("attn_q", "self_attn.q_proj", 2 * queries, width)  # with the output's gate
    yield block.weight("attn_k", "self_attn.k_proj", keys, width)
    yield block.weight("attn_v", "self_attn.v_proj", keys, width)
    yield block.centred_norm("attn_q_norm", "self_attn.q_norm", head)
    yield block.centred_norm("attn_k_norm", "self_attn.k_norm", head)
    yield block.weight("attn_output", "self_attn.o_proj", width, queries)


def _linear_attention(block: Scope, shape: Shape) -> Iterator[Tensor]:
    scope = Scope(block.target, f"{block.source}linear_attn.")
    width, kernel = shape["hidden_size"], shape["linear_conv_kernel_dim"]
    heads, head = shape["linear_num_value_heads"], shape["linear_value_head_dim"]
    keys = 2 * shape["linear_num_key_heads"] * shape["linear_key_head_dim"]  # and the queries
    values = heads * head
    by_head, by_value = _value_order(shape, 1), _value_order(shape, head)
    by_channel = [range(keys), *_value_order(shape, head, start=keys)]

    qkv = scope.weight("attn_qkv", "in_proj_qkv", keys + values, width, rows=by_channel)
    gate = scope.weight("attn_gate", "in_proj_z", values, width, rows=by_value)
    beta = scope.weight("ssm_beta", "in_proj_b", heads, width, rows=by_head)
    alpha = scope.weight("ssm_alpha", "in_proj_a", heads, width, rows=by_head)
    if "num_experts" in shape or shape.get("separate_projections"):
        yield from (qkv, gate, beta, alpha)
    else:
        # The engine's dense model multiplies once where two weights share an input.
        yield _joined(f"{scope.target}attn_qkv_gate.weight", qkv, gate)
        yield _joined(f"{scope.target}ssm_beta_alpha.weight", beta, alpha)
    conv = scope.weight("ssm_conv1d", "conv1d", keys + values, 1, kernel, rows=by_channel)
    yield replace(conv, shape=(keys + values, kernel), precise=True)
    yield replace(scope.tensor("ssm_a", "A_log", heads), columns=by_head, change="minus exp")
    yield replace(scope.tensor("ssm_dt.bias", "dt_bias", heads), columns=by_head)
    yield scope.weight("ssm_norm", "norm", head)
    yield replace(scope.weight("ssm_out", "out_proj", width, values), columns=by_value)


def _value_order(shape: Shape, size: int, start: int = 0) -> list[range]:
    """Interleave the value heads for the engine. transformers groups them by key head."""
    heads = shape["linear_num_value_heads"]
    group = heads // shape["linear_num_key_heads"]
    order = [head for member in range(group) for head in range(member, heads, group)]
    return [range(start + head * size, start + (head + 1) * size) for head in order]


def _joined(name: str, first: Tensor, second: Tensor) -> Tensor:
    shape = (first.shape[0] + second.shape[0], first.shape[1])
    return Tensor(name, shape, first.parts + second.parts)


def _experts(block: Scope, shape: Shape, present: Container[str]) -> Iterator[Tensor]:
    width, count, inner = shape["hidden_size"], shape["num_experts"], shape["moe_intermediate_size"]
    source = f"{block.source}mlp.experts"
    yield replace(block.weight("ffn_gate_inp", "mlp.gate", count, width), precise=True)
    for role in ("gate", "up", "down"):
        each = (width, inner) if role == "down" else (inner, width)
        # Qwen publishes the experts stacked; transformers saves them one by one.
        if f"{source}.0.down_proj.weight" in present:
            parts = [Part(f"{source}.{n}.{role}_proj.weight", each) for n in range(count)]
        elif role == "down":
            parts = [Part(f"{source}.down_proj", (count, *each))]
        else:
            starts = range(inner if role == "up" else 0, count * 2 * inner, 2 * inner)
            rows = [range(start, start + inner) for start in starts]
            parts = [Part(f"{source}.gate_up_proj", (count, 2 * inner, width), rows)]
        yield Tensor(f"{block.target}ffn_{role}_exps.weight", (count, *each), tuple(parts))
    shared_gate = block.weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, width)
    yield replace(shared_gate, precise=True)
    shared = shape["shared_expert_intermediate_size"]
    yield from _feed_forward(block, "_shexp", "mlp.shared_expert", width, shared)


def _mtp_head(scope: Scope, width: int) -> Iterator[Tensor]:
    yield scope.weight("eh_proj", "fc", width, 2 * width)
    yield scope.centred_norm("enorm", "pre_fc_norm_embedding", width)
    yield scope.centred_norm("hnorm", "pre_fc_norm_hidden", width)
    yield scope.centred_norm("shared_head_norm", "norm", width)
