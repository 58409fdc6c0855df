"""Reads a checkpoint's config.json into the form that the catalogue uses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from veizik.library.convert.inputs import read_float
from veizik.model.kinds import CHAT, EMBEDDING, RERANK
from veizik_base.errors import InputError
from veizik_base.fields import Fields

_CLASSIFIER = "BertForSequenceClassification"
_ARCHITECTURES = {
    "BertModel": "bert",
    "BertForMaskedLM": "bert",
    _CLASSIFIER: "bert",
    "LlamaForCausalLM": "llama",
    "Qwen3_5ForCausalLM": "qwen35",
    "Qwen3_5ForConditionalGeneration": "qwen35",
    "Qwen3_5MoeForCausalLM": "qwen35moe",
    "Qwen3_5MoeForConditionalGeneration": "qwen35moe",
}
USE_OTHER_CONVERTER = (
    "veizik converts Qwen3.5, Qwen3.6, SmolLM2 and BERT checkpoints. For another model, make a "
    "GGUF file with llama.cpp's convert_hf_to_gguf.py and `veizik import` it."
)
# These limits are far above any real model. The first bounds the counts that a layout loops over.
_MAX_COUNT, _MAX_SIZE = 1024, 1 << 30


@dataclass(frozen=True)
class RopeScaling:
    type: str  # "linear" or "yarn"
    factor: float
    original_context: int


@dataclass(frozen=True)
class Config:
    architecture: str  # as GGUF names it
    shape: Mapping[str, Any]
    rope_theta: float
    rope_scaling: RopeScaling | None
    token_ids: Mapping[str, int]  # by role, such as "eos"
    kind: str = CHAT

    @classmethod
    def read(cls, config: Fields) -> Config:
        architecture = _architecture(config)
        if architecture == "bert":
            kind = RERANK if config.texts("architectures")[0] == _CLASSIFIER else EMBEDDING
            return cls(architecture, _bert(config, kind), 0, None, {}, kind)
        text = config.child("text_config") if config.has("text_config") else config
        # transformers 5 has one object where earlier releases had loose keys and `rope_scaling`.
        rope = text.child("rope_parameters" if text.has("rope_parameters") else "rope_scaling")
        theta = read_float(rope, "rope_theta", read_float(text, "rope_theta", 10_000))
        shape = _attention(text)
        shape["tie_word_embeddings"] = any(
            part.flag("tie_word_embeddings", False) for part in (config, text)
        )
        if architecture == "qwen35moe":
            shape |= _experts(text)
        else:
            shape["intermediate_size"] = _count(text, "intermediate_size")
        if architecture != "llama":
            shape |= _linear_attention(text, shape["num_hidden_layers"])
            shape["rope"] = _multimodal_rope(text, rope, theta)
            if config.has("vision_config"):
                shape["vision"] = _vision(config.child("vision_config"))
        token_ids = {
            key.removesuffix("_token_id"): value
            for part in (text, config)
            for key, value in part.raw.items()
            if key.endswith("_token_id") and type(value) is int
        }
        return cls(architecture, shape, theta, _rope_scaling(rope, shape), token_ids)


def _architecture(config: Fields) -> str:
    named = config.texts("architectures")
    if not named or named[0] not in _ARCHITECTURES:
        name = named[0] if named else config.text("model_type", "none is named")
        raise InputError(
            f"The checkpoint has an unknown architecture: {name[:100]}.", USE_OTHER_CONVERTER
        )
    if config.has("quantization_config"):
        method = config.child("quantization_config").text("quant_method", "unnamed method")
        raise InputError(
            f"The checkpoint is already quantised ({method[:100]}).",
            "Use the model's original BF16 checkpoint, or a GGUF file.",
        )
    return _ARCHITECTURES[named[0]]


def _count(fields: Fields, key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
    value = fields.integer(key, default, minimum=1)
    if value > limit:
        fields.fail(f"'{key}' is over the limit of {limit:,}")
    return value


def unsupported(what: str) -> InputError:
    return InputError(f"The checkpoint uses {what}, which is not supported.", USE_OTHER_CONVERTER)


def _attention(text: Fields) -> dict[str, Any]:
    if (activation := text.text("hidden_act", "silu")) != "silu":
        raise unsupported(f"the activation {activation[:100]!r}")
    width, heads = (
        _count(text, "hidden_size"),
        _count(text, "num_attention_heads", limit=_MAX_COUNT),
    )
    head_width = _count(text, "head_dim", width // heads, _MAX_COUNT)
    if head_width % 2:
        text.fail("'head_dim' is odd")
    return {
        "hidden_size": width,
        "num_hidden_layers": _count(text, "num_hidden_layers", limit=_MAX_COUNT),
        "num_attention_heads": heads,
        "num_key_value_heads": _count(text, "num_key_value_heads", heads, _MAX_COUNT),
        "head_dim": head_width,
        "vocab_size": _count(text, "vocab_size"),
        "rms_norm_eps": read_float(text, "rms_norm_eps", 1e-6),
        "max_position_embeddings": _count(text, "max_position_embeddings"),
    }


def _bert(config: Fields, kind: str) -> dict[str, Any]:
    for key, usual in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if (value := config.text(key, usual)) != usual:
            raise unsupported(f"the {key} {value[:100]!r}")
    if kind == RERANK and len(config.child("id2label").raw) != 1:
        raise unsupported("a classifier with several labels, not a reranker's one score")
    few = ("num_hidden_layers", "num_attention_heads")
    many = ("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings")
    shape: dict[str, Any] = {
        **{key: _count(config, key, limit=_MAX_COUNT) for key in few},
        **{key: _count(config, key) for key in many},
        "type_vocab_size": _count(config, "type_vocab_size", 2, _MAX_COUNT),
        "layer_norm_eps": read_float(config, "layer_norm_eps", 1e-12),
    }
    if shape["hidden_size"] % shape["num_attention_heads"]:
        config.fail("'hidden_size' is not a multiple of 'num_attention_heads'")
    return {"model_type": "bert", **shape}


def _experts(text: Fields) -> dict[str, int]:
    return {
        "num_experts": _count(text, "num_experts", limit=_MAX_COUNT),
        "num_experts_per_tok": _count(text, "num_experts_per_tok", limit=_MAX_COUNT),
        "moe_intermediate_size": _count(text, "moe_intermediate_size"),
        "num_shared_experts": 1,
        "shared_expert_intermediate_size": _count(text, "shared_expert_intermediate_size"),
    }


def _linear_attention(text: Fields, layers: int) -> dict[str, Any]:
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    keys = [f"linear_{size}" for size in (*sizes, "conv_kernel_dim")]
    shape: dict[str, Any] = {key: _count(text, key, limit=_MAX_COUNT) for key in keys}
    if shape["linear_num_value_heads"] % shape["linear_num_key_heads"]:
        text.fail("'linear_num_value_heads' is not a multiple of 'linear_num_key_heads'")
    interval = _count(text, "full_attention_interval", 4)
    if full := [kind == "full_attention" for kind in text.texts("layer_types")]:
        interval = full.index(True) + 1 if any(full) else interval
        if full != [(layer + 1) % interval == 0 for layer in range(layers)]:
            raise unsupported("an irregular list of 'layer_types'")
    return shape | {
        "full_attention_interval": interval,
        "attn_output_gate": True,
        "mtp_num_hidden_layers": text.integer("mtp_num_hidden_layers", 0),
    }


def _multimodal_rope(text: Fields, rope: Fields, theta: float) -> dict[str, Any]:
    sections = rope.raw.get("mrope_section") or [11, 11, 10]
    valid = isinstance(sections, list) and len(sections) <= 4
    if not valid or any(type(size) is not int or not 0 <= size <= _MAX_COUNT for size in sections):
        rope.fail("'mrope_section' is not a short list of sizes")
    share = read_float(
        rope, "partial_rotary_factor", read_float(text, "partial_rotary_factor", 0.25)
    )
    if share > 1:
        rope.fail("'partial_rotary_factor' is over 1")
    return {
        "theta": theta,
        "partial_rotary_factor": share,
        "mrope_section": sections,
        "mrope_interleaved": True,
    }


def _rope_scaling(rope: Fields, shape: Mapping[str, Any]) -> RopeScaling | None:
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return None
    if kind not in ("linear", "yarn"):
        raise unsupported(f"{kind[:100]!r} position scaling")
    for key in ("attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"):
        if rope.has(key):
            raise unsupported(f"the position scaling option '{key}'")
    original = _count(rope, "original_max_position_embeddings", shape["max_position_embeddings"])
    return RopeScaling(kind, read_float(rope, "factor"), original)


def _vision(vision: Fields) -> dict[str, Any]:
    if vision.raw.get("deepstack_visual_indexes"):
        raise unsupported("DeepStack vision layers")
    if vision.integer("temporal_patch_size") != 2:
        raise unsupported("a 'temporal_patch_size' other than 2")
    few = ("depth", "num_heads", "patch_size", "spatial_merge_size", "temporal_patch_size")
    many = ("intermediate_size", "out_hidden_size", "num_position_embeddings")
    return {
        **{key: _count(vision, key, limit=_MAX_COUNT) for key in few},
        **{key: _count(vision, key) for key in many},
        "hidden_size": _count(vision, "hidden_size", limit=16 * _MAX_COUNT),
        "deepstack_visual_indexes": [],
    }
