"""Builds the GGUF keys that tell the engine a model's shape."""

from math import isqrt
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import asdict

from veizik.library.convert.checkpoint import Checkpoint
from veizik.library.convert.config import Config
from veizik.library.convert.inputs import Number, reader_of
from veizik.library.convert.layout import Shape, is_linear
from veizik.model.gguf_header import Header, Tensor
from veizik_base.schema import Schema

# A value's Python type gives its GGUF type, so a float must be written as one.
Metadata = dict[str, Any]

_COUNTS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_Colour = Annotated[float, Meta(ge=0, le=255)]


class _Sampling(Schema, frozen=True):
    """The settings of generation_config.json, under GGUF's names."""

    top_p: Number | None = None
    min_p: Number | None = None
    temp: Number | None = field(default=None, name="temperature")
    penalty_repeat: Number | None = field(default=None, name="repetition_penalty")
    top_k: Annotated[int, Meta(ge=-1)] | None = None


class PixelScaling(Schema, frozen=True):
    """The mean and deviation of each colour, with which a vision tower was trained."""

    image_mean: tuple[_Colour, _Colour, _Colour]
    image_std: tuple[_Colour, _Colour, _Colour]


class _Processor(Schema, frozen=True):
    image_processor: dict[str, Any] = field(default_factory=dict)


# Qwen's values are the default for checkpoints that were saved without their image processor.
QWEN_PIXEL_SCALING = PixelScaling((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def describe_model(config: Config, mtp_layers: int) -> Metadata:
    shape = config.shape
    values: Metadata = {key: shape[source] for key, source in _COUNTS.items() if source in shape}
    values["block_count"] = shape["num_hidden_layers"] + mtp_layers
    values["attention.layer_norm_rms_epsilon"] = float(shape["rms_norm_eps"])
    values["rope.freq_base"] = float(config.rope_theta)
    if scaling := config.rope_scaling:
        values["rope.scaling.type"] = scaling.type
        values["rope.scaling.factor"] = float(scaling.factor)
        if scaling.type == "yarn":
            values["rope.scaling.original_context_length"] = scaling.original_context
    if config.architecture == "llama":
        values |= {"vocab_size": shape["vocab_size"], "rope.dimension_count": shape["head_dim"]}
    else:
        values |= _describe_qwen(shape, mtp_layers)
    return {
        "general.architecture": config.architecture,
        "general.type": "model",
        **{f"{config.architecture}.{key}": value for key, value in values.items()},
    }


def header_of(checkpoint: Checkpoint) -> Header:
    """Return the dimensions that a checkpoint's GGUF file will have. No tensor has a size yet."""
    config = checkpoint.config
    values: Metadata = {"general.architecture": config.architecture}
    if config.architecture != "bert":
        values = describe_model(config, checkpoint.mtp_layers)
    return Header(values, {it.name: Tensor(it.shape[::-1], 0, 0) for it in checkpoint.model})


def shape_of(header: Header) -> Shape:
    """Return as much of a GGUF file's shape as its layout depends on."""
    shape = {source: header.number(key) for key, source in _COUNTS.items()}
    if not shape["num_experts"]:
        del shape["num_experts"]
    for key in ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"):
        shape[key] = shape[key] or 1
    heads, value_heads = shape["num_attention_heads"], shape["linear_num_value_heads"]
    return shape | {
        "num_hidden_layers": header.number("block_count") - header.number("nextn_predict_layers"),
        "vocab_size": header.tensors["token_embd.weight"].shape[-1],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "num_key_value_heads": shape["num_key_value_heads"] or heads,
        "head_dim": shape["head_dim"] or shape["hidden_size"] // heads,
        "full_attention_interval": shape["full_attention_interval"] or 4,
        "linear_value_head_dim": header.number("ssm.inner_size") // value_heads,
        "separate_projections": not any(".attn_qkv_gate." in name for name in header.tensors),
    }


def _describe_qwen(shape: Shape, mtp_layers: int) -> Metadata:
    rope, blocks = shape["rope"], shape["num_hidden_layers"] + mtp_layers
    values: Metadata = {
        "rope.dimension_count": int(shape["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0, 0, 0][:4],
        "ssm.inner_size": shape["linear_num_value_heads"] * shape["linear_value_head_dim"],
        "attention.recurrent_layers": [is_linear(shape, block) for block in range(blocks)],
    }
    if mtp_layers:
        values["nextn_predict_layers"] = mtp_layers
    return values


def describe_sampling(checkpoint: Checkpoint) -> Metadata:
    """Return the sampling settings that the model's maker recommends."""
    values = asdict(checkpoint.json("generation_config.json", _Sampling))
    if values["top_k"]:
        # Tools write -1 for "no limit", which is 0 to the engine.
        values["top_k"] = min(max(values["top_k"], 0), 1 << 30)
    return {f"general.sampling.{key}": value for key, value in values.items() if value is not None}


def read_pixel_scaling(checkpoint: Checkpoint) -> PixelScaling:
    name = "processor_config.json"
    settings = checkpoint.json(name, _Processor).image_processor
    if "image_mean" not in settings:
        name = "preprocessor_config.json"
        settings = checkpoint.json(name, dict[str, Any])
    if "image_mean" not in settings:
        return QWEN_PIXEL_SCALING
    return reader_of(checkpoint.folder / name).convert(settings, PixelScaling)


def describe_projector(config: Config, pixels: PixelScaling) -> Metadata:
    vision = config.shape["vision"]
    values = {
        "projection_dim": config.shape["hidden_size"],
        "image_size": isqrt(vision["num_position_embeddings"]) * vision["patch_size"],
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["depth"],
        "attention.head_count": vision["num_heads"],
        "attention.layer_norm_epsilon": float(config.shape["rms_norm_eps"]),
        "spatial_merge_size": vision["spatial_merge_size"],
        "is_deepstack_layers": [False] * vision["depth"],
        "image_mean": list(pixels.image_mean),
        "image_std": list(pixels.image_std),
    }
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in values.items()},
    }
