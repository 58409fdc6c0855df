"""Works out, from a config.json alone, the tensors that a model's GGUF file would have."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NoReturn

from veizik.model.gguf_header import Header, Tensor
from veizik_base.errors import InputError

_MAX_LAYERS = 1024
_MAX_SIZE = 1 << 31
_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_Tensors = Iterator[tuple[str, tuple[int, ...]]]


class Shape:
    """A transformer's dimensions, as its config.json gives them.

    It may have grouped or latent attention, be dense or have experts, or be a Qwen hybrid.
    """

    def __init__(self, config: Mapping[str, Any], what: str) -> None:
        text = config.get("text_config")
        self._values = {**config, **text} if isinstance(text, dict) else config
        self._what = what
        self._width = self._needed("hidden_size")
        self._heads = self._needed("num_attention_heads")
        self._kv_heads = self._size("num_key_value_heads") or self._heads
        self._head = self._size("head_dim") or self._width // self._heads
        self._experts = self._size("num_experts", "num_local_experts", "n_routed_experts")
        self._expert_width = self._size("moe_intermediate_size", "intermediate_size")
        self._linear_heads = self._size("linear_num_value_heads")
        self._inner = self._linear_heads * self._size("linear_value_head_dim")
        self._latent = self._size("kv_lora_rank")
        self._is_bert = self._values.get("model_type") == "bert"
        self._kinds = self._layer_kinds()

    def header(self, *, mtp: bool) -> Header:
        """Return a header with every tensor in 32 bits, for `requantise` to give a real type."""
        tensors = {name: Tensor(dims, 0, 4 * prod(dims)) for name, dims in self._tensors(mtp)}
        name = "bert" if self._is_bert else "config"
        metadata = {f"{name}.{key}": value for key, value in self._metadata().items()}
        return Header({"general.architecture": name, **metadata}, tensors)

    @property
    def vision_parameters(self) -> int:
        """The number of parameters in a Qwen vision tower, or 0 for any other model."""
        values = self._values.get("vision") or self._values.get("vision_config")
        if not isinstance(values, dict) or "num_position_embeddings" not in values:
            return 0

        def size(key: str) -> int:
            return self._checked(key, values.get(key))

        width, inner, out = size("hidden_size"), size("intermediate_size"), size("out_hidden_size")
        patch = 3 * size("temporal_patch_size") * size("patch_size") ** 2
        merged = width * size("spatial_merge_size") ** 2
        block = 4 * width * (width + 1) + 2 * width * inner + inner + 5 * width
        merger = 2 * width + (merged + 1) * (merged + out)
        return (
            width * (patch + 1 + size("num_position_embeddings")) + size("depth") * block + merger
        )

    def _layer_kinds(self) -> list[str]:
        count = self._needed("num_hidden_layers")
        if max(count, self._size("mtp_num_hidden_layers")) > _MAX_LAYERS:
            self._refuse(f"it has more than {_MAX_LAYERS} layers")
        # Qwen's own files have a "mamba_ssm_dtype".
        if not self._inner and any("mamba" in k or k.startswith("ssm_") for k in self._values):
            self._refuse("it has Mamba layers")
        kinds = self._values.get("layer_types")
        if kinds is None:
            other, period = "sliding_attention", self._size("sliding_window_pattern") or 1
            if self._inner:
                other, period = "linear_attention", self._size("full_attention_interval") or 4
            return [other if (index + 1) % period else "full_attention" for index in range(count)]
        if not isinstance(kinds, list) or len(kinds) != count:
            self._refuse(f"'layer_types' is not a list of {count} names")
        for kind in kinds:
            if kind not in _ATTENTION_KINDS and not (kind == "linear_attention" and self._inner):
                self._refuse(f"it has layers of the kind {str(kind)[:40]!r}")
        return kinds

    def _metadata(self) -> dict[str, object]:
        latent = self._latent + self._size("qk_rope_head_dim") if self._latent else 0
        return {
            "embedding_length": self._width,
            "context_length": self._size("max_seq_length", "max_position_embeddings"),
            "feed_forward_length": 0 if self._experts else self._size("intermediate_size"),
            "attention.head_count": self._heads,
            "attention.head_count_kv": 1 if latent else self._kv_heads,
            "attention.key_length": latent or self._head,
            "attention.value_length": self._head,
            "attention.key_length_mla": latent,
            "attention.sliding_window": self._size("sliding_window"),
            "attention.sliding_window_pattern": [k == "sliding_attention" for k in self._kinds],
            "expert_count": self._experts,
            "expert_used_count": self._size("num_experts_per_tok"),
            "expert_feed_forward_length": self._expert_width,
            "ssm.inner_size": self._inner,
            "ssm.state_size": self._size("linear_key_head_dim"),
            "ssm.group_count": self._size("linear_num_key_heads"),
            "ssm.conv_kernel": self._size("linear_conv_kernel_dim"),
        }

    def _tensors(self, mtp: bool) -> _Tensors:
        width, table = self._width, (self._width, self._needed("vocab_size"))
        if self._is_bert:
            yield from self._bert_tensors()
            return
        yield "token_embd.weight", table
        yield "output_norm.weight", (width,)
        gemma = str(self._values.get("model_type")).startswith("gemma")
        if not self._values.get("tie_word_embeddings", gemma):
            yield "output.weight", table
        drafting = ["mtp"] * self._size("mtp_num_hidden_layers") * mtp
        for index, kind in enumerate(self._kinds + drafting):
            block = dict.fromkeys(("attn_norm", "ffn_norm"), (width,)) | dict(
                self._linear() if kind == "linear_attention" else self._attention()
            )
            block |= self._feed_forward(index)
            if kind == "mtp":
                block["nextn.eh_proj"] = (2 * width, width)
                block |= {f"nextn.{n}norm": (width,) for n in ("e", "h", "shared_head_")}
            yield from ((f"blk.{index}.{name}.weight", dims) for name, dims in block.items())

    def _bert_tensors(self) -> _Tensors:
        """Yield the matrices. The vectors add too little to count."""
        width, inner = self._width, self._needed("intermediate_size")
        named = str(self._values.get("architectures"))
        reranks = self._values.get("pooling") == "rank" or "SequenceClassification" in named
        # A reranker is converted with its vocabulary twice: once for each token type.
        yield "token_embd.weight", (width, self._needed("vocab_size") * (1 + reranks))
        yield (
            "position_embd.weight",
            (width, self._size("max_seq_length", "max_position_embeddings")),
        )
        if reranks:
            yield "cls.weight", (width, width)
        for index in range(len(self._kinds)):
            block = [*self._attention(), ("ffn_up", (width, inner)), ("ffn_down", (inner, width))]
            yield from ((f"blk.{index}.{name}.weight", dims) for name, dims in block)

    def _attention(self) -> _Tensors:
        width, heads = self._width, self._heads
        if self._latent:
            plain, rotated = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
            value, rank = self._size("v_head_dim"), self._size("q_lora_rank")
            yield "attn_q_a", (width, rank)
            yield "attn_q", (rank or width, heads * (plain + rotated))
            yield "attn_kv_a_mqa", (width, self._latent + rotated)
            yield "attn_kv_b", (self._latent, heads * (plain + value))
            yield "attn_output", (heads * value, width)
            return
        gated = bool(self._values.get("attn_output_gate", self._inner))
        yield "attn_q", (width, heads * self._head * (1 + gated))
        yield "attn_k", (width, self._kv_heads * self._head)
        yield "attn_v", (width, self._kv_heads * self._head)
        yield "attn_output", (heads * self._head, width)
        if self._inner:
            yield from (("attn_q_norm", (self._head,)), ("attn_k_norm", (self._head,)))

    def _linear(self) -> _Tensors:
        width, inner, heads = self._width, self._inner, self._linear_heads
        keys = self._needed("linear_num_key_heads") * self._needed("linear_key_head_dim")
        if self._experts:
            yield from (("attn_qkv", (width, 2 * keys + inner)), ("attn_gate", (width, inner)))
        else:  # Joined, so the gate gets the finer format too.
            yield "attn_qkv_gate", (width, 2 * keys + 2 * inner)
        yield "ssm_conv1d", (self._needed("linear_conv_kernel_dim"), 2 * keys + inner)
        yield from (("ssm_alpha", (width, heads)), ("ssm_beta", (width, heads)))
        yield from (("ssm_a", (heads,)), ("ssm_dt", (heads,)), ("ssm_norm", (inner // heads,)))
        yield "ssm_out", (inner, width)

    def _feed_forward(self, index: int) -> _Tensors:
        if not self._experts or index < self._size("first_k_dense_replace"):
            yield from self._gated("", self._needed("intermediate_size"))
            return
        yield "ffn_gate_inp", (self._width, self._experts)
        yield from self._gated("_exps", self._expert_width, self._experts)
        if shared := self._size("shared_expert_intermediate_size"):
            yield "ffn_gate_inp_shexp", (self._width,)
        yield from self._gated(
            "_shexp", shared or self._size("n_shared_experts") * self._expert_width
        )

    def _gated(self, suffix: str, inner: int, *count: int) -> _Tensors:
        yield f"ffn_gate{suffix}", (self._width, inner, *count)
        yield f"ffn_up{suffix}", (self._width, inner, *count)
        yield f"ffn_down{suffix}", (inner, self._width, *count)

    def _needed(self, key: str) -> int:
        return self._size(key) or self._refuse(f"'{key}' is missing")

    def _size(self, *keys: str) -> int:
        """Return the value of the first of these keys that is set, or else 0."""
        return next(filter(None, (self._checked(key, self._values.get(key)) for key in keys)), 0)

    def _checked(self, key: str, value: object) -> int:
        if value is None:
            return 0
        if type(value) is not int or not 0 <= value < _MAX_SIZE:
            self._refuse(f"'{key}' is not a whole number from 0 to {_MAX_SIZE - 1:,}")
        return value

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"The memory of {self._what} can't be worked out: {reason}.",
            "Name the model's own config.json, or its GGUF file.",
        )
