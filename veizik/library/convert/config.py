"""Reads a checkpoint's config.json into the form that the catalogue uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from msgspec import Meta, field
from msgspec.structs import asdict

from veizik.library.convert.inputs import Number
from veizik.model.kinds import CHAT, EMBEDDING, RERANK
from veizik_base.errors import InputError
from veizik_base.schema import JsonReader, Natural, Schema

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
_Count = Annotated[int, Meta(ge=1, le=1024)]
_Size = Annotated[int, Meta(ge=1, le=1 << 30)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Sections = Annotated[list[Annotated[int, Meta(ge=0, le=1024)]], Meta(max_length=4)]
_Object = dict[str, Any]


class _Model(Schema, frozen=True):
    """What kind of model it is, and which parts it has."""

    architectures: tuple[str, ...] = ()
    model_type: str = "none is named"
    quantization_config: _Object | None = None
    text_config: _Object | None = None
    vision_config: _Object | None = None
    id2label: _Object = field(default_factory=dict)
    tie_word_embeddings: bool = False


# The fields of the next classes are the keys of a shape.
class _Transformer(Schema, frozen=True):
    hidden_size: _Size
    num_hidden_layers: _Count
    num_attention_heads: _Count
    vocab_size: _Size
    max_position_embeddings: _Size


class _Bert(_Transformer, frozen=True):
    intermediate_size: _Size
    type_vocab_size: _Count = 2
    layer_norm_eps: Number = 1e-12


class _Decoder(_Transformer, frozen=True):
    num_key_value_heads: _Count
    head_dim: _Count
    rms_norm_eps: Number = 1e-6
    tie_word_embeddings: bool = False


class _Dense(Schema, frozen=True):
    intermediate_size: _Size


class _Experts(Schema, frozen=True):
    num_experts: _Count
    num_experts_per_tok: _Count
    moe_intermediate_size: _Size
    shared_expert_intermediate_size: _Size


class _LinearAttention(Schema, frozen=True):
    linear_num_key_heads: _Count
    linear_num_value_heads: _Count
    linear_key_head_dim: _Count
    linear_value_head_dim: _Count
    linear_conv_kernel_dim: _Count
    full_attention_interval: _Size = 4
    mtp_num_hidden_layers: Natural = 0
    layer_types: tuple[str, ...] = ()  # which a shape holds as the interval


class _Vision(Schema, frozen=True):
    depth: _Count
    num_heads: _Count
    patch_size: _Count
    spatial_merge_size: _Count
    temporal_patch_size: _Count
    intermediate_size: _Size
    out_hidden_size: _Size
    num_position_embeddings: _Size
    hidden_size: Annotated[int, Meta(ge=1, le=1 << 14)]
    deepstack_visual_indexes: list[int] = field(default_factory=list)


class _Rope(Schema, frozen=True):
    rope_theta: Number = 10_000
    partial_rotary_factor: _Share = 0.25
    mrope_section: _Sections | None = None
    rope_type: str | None = None
    type: str = "default"
    factor: Number | None = None
    original_max_position_embeddings: _Size | None = None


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
    def read(cls, value: object, reader: JsonReader) -> Self:
        config = reader.convert(value, _Object)
        model = reader.convert(config, _Model)
        architecture = _architecture(model)
        if architecture == "bert":
            kind = RERANK if model.architectures[0] == _CLASSIFIER else EMBEDDING
            if kind == RERANK and len(model.id2label) != 1:
                raise unsupported("a classifier with several labels, not a reranker's one score")
            return cls(architecture, _bert(config, reader), 0, None, {}, kind)
        text = config if model.text_config is None else model.text_config
        shape, (rope, scaling) = _decoder(text, reader), _rope(text, reader)
        shape["tie_word_embeddings"] |= model.tie_word_embeddings
        if architecture == "qwen35moe":
            shape |= asdict(reader.convert(text, _Experts)) | {"num_shared_experts": 1}
        else:
            shape |= asdict(reader.convert(text, _Dense))
        if architecture != "llama":
            shape |= _linear_attention(text, shape["num_hidden_layers"], reader)
            shape["rope"] = {
                "theta": rope.rope_theta,
                "partial_rotary_factor": rope.partial_rotary_factor,
                "mrope_section": rope.mrope_section or [11, 11, 10],
                "mrope_interleaved": True,
            }
            if model.vision_config is not None:
                shape["vision"] = _vision(reader.convert(model.vision_config, _Vision))
        token_ids = {
            key.removesuffix("_token_id"): value
            for key, value in (*text.items(), *config.items())
            if key.endswith("_token_id") and type(value) is int
        }
        return cls(architecture, shape, rope.rope_theta, scaling, token_ids)


def unsupported(what: str) -> InputError:
    return InputError(f"The checkpoint uses {what}, which is not supported.", USE_OTHER_CONVERTER)


def _architecture(model: _Model) -> str:
    name = model.architectures[0] if model.architectures else model.model_type
    if not model.architectures or name not in _ARCHITECTURES:
        raise InputError(
            f"The checkpoint has an unknown architecture: {name[:100]}.", USE_OTHER_CONVERTER
        )
    if model.quantization_config is not None:
        method = str(model.quantization_config.get("quant_method", "unnamed method"))
        raise InputError(
            f"The checkpoint is already quantised ({method[:100]}).",
            "Use the model's original BF16 checkpoint, or a GGUF file.",
        )
    return _ARCHITECTURES[name]


def _require_usual(config: _Object, **usual: str) -> None:
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise unsupported(f"the {key} {str(config[key])[:100]!r}")


def _bert(config: _Object, reader: JsonReader) -> _Object:
    _require_usual(config, hidden_act="gelu", position_embedding_type="absolute")
    bert = reader.convert(config, _Bert)
    if bert.hidden_size % bert.num_attention_heads:
        reader.fail("'hidden_size' is not a multiple of 'num_attention_heads'")
    return {"model_type": "bert", **asdict(bert)}


def _decoder(text: _Object, reader: JsonReader) -> _Object:
    _require_usual(text, hidden_act="silu")
    sizes = reader.convert(text, _Transformer)
    heads = sizes.num_attention_heads
    implied = {"num_key_value_heads": heads, "head_dim": sizes.hidden_size // heads}
    decoder = reader.convert(implied | text, _Decoder)
    if decoder.head_dim % 2:
        reader.fail("'head_dim' is odd")
    return asdict(decoder)


def _linear_attention(text: _Object, layers: int, reader: JsonReader) -> _Object:
    shape = asdict(reader.convert(text, _LinearAttention))
    if shape["linear_num_value_heads"] % shape["linear_num_key_heads"]:
        reader.fail("'linear_num_value_heads' is not a multiple of 'linear_num_key_heads'")
    interval = shape["full_attention_interval"]
    if full := [kind == "full_attention" for kind in shape.pop("layer_types")]:
        interval = full.index(True) + 1 if any(full) else interval
        if full != [(layer + 1) % interval == 0 for layer in range(layers)]:
            raise unsupported("an irregular list of 'layer_types'")
    return shape | {"full_attention_interval": interval, "attn_output_gate": True}


def _rope(text: _Object, reader: JsonReader) -> tuple[_Rope, RopeScaling | None]:
    # transformers 5 has one object where version 4 has loose keys and `rope_scaling`.
    name = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
    if not isinstance(given := text.get(name, {}), dict):
        reader.fail(f"'{name}' is not an object")
    loose = {key: text.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = reader.convert(loose | given, _Rope)
    if (kind := rope.rope_type or rope.type) == "default":
        return rope, None
    if kind not in ("linear", "yarn"):
        raise unsupported(f"{kind[:100]!r} position scaling")
    for key in ("attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"):
        if key in given:
            raise unsupported(f"the position scaling option '{key}'")
    if rope.factor is None:
        reader.fail("'factor' is missing")
    original = rope.original_max_position_embeddings or text["max_position_embeddings"]
    return rope, RopeScaling(kind, rope.factor, original)


def _vision(vision: _Vision) -> _Object:
    if vision.deepstack_visual_indexes:
        raise unsupported("DeepStack vision layers")
    if vision.temporal_patch_size != 2:
        raise unsupported("a 'temporal_patch_size' other than 2")
    return asdict(vision)
