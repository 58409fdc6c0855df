"""Reads the sizes that decide a model's memory from its GGUF header.

Layers are told apart by their tensors, not by the architecture's name, so that a model which this
release does not know is still measured.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from veizik.model.gguf_header import Header, Tensor
from veizik.model.kinds import CHAT, ENCODERS, kind_of

# ggml types that the CPU back end copies into a quicker layout, by the flag that enables it.
_Q4_0, _Q4_1, _Q8_0, _Q2_K, _Q4_K, _Q5_K, _Q6_K = 2, 3, 8, 10, 12, 13, 14
_IQ4_NL, _IQ4_XS, _MXFP4 = 20, 23, 39
_REPACKED = {
    "avx2": (_Q4_0, _Q4_K, _IQ4_NL, _MXFP4),
    "avx512f": (_Q2_K, _Q4_K),
    "amx_int8": (_Q4_1, _Q8_0, _Q4_K, _Q5_K, _Q6_K, _IQ4_XS),
    "asimddp": (_Q4_0, _Q8_0, _Q4_K, _Q5_K, _Q6_K, _IQ4_NL, _MXFP4),
}
# With AVX2 but not AVX-512, benchmarks/repacking.py finds this copy to be no quicker.
_NO_GAIN = {("avx2", _Q4_K)}
_WORTHWHILE_SHARE = 0.25  # of the layers' bytes
# One layer in this many sees the whole context. llama.cpp knows it; these files don't say.
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4}
_RECURRENT = ("ssm_out.weight", "time_mix_output.weight", "shortconv.out_proj.weight")


class Layer(NamedTuple):
    weights: int  # bytes, with the experts
    experts: int  # bytes of routed experts
    kv_width: int  # keys and values kept for each token
    slides: bool  # it caches only the last `ModelSizes.window` tokens
    state: int  # values kept for each sequence, whatever its length
    is_mtp: bool  # the MTP layer, which only speculation loads


class ModelSizes(NamedTuple):
    """The sizes of a model's parts, from which its memory is predicted."""

    layers: tuple[Layer, ...]
    embeddings: int  # bytes that are only looked up, and so stay on the host
    output: int  # bytes of the last projection
    tied: bool  # the last projection is the embeddings again
    repacked_output: int
    gains_from_repacking: bool
    width: int
    vocabulary: int
    activations: int  # values alive at once for each token of a micro-batch
    window: int
    channels: int  # of a linear layer's convolution
    expert_share: float  # of the routed experts, those that one token uses
    trained_context: int  # 0 if the file does not say
    generates: bool = True  # false for an embedding model or a reranker
    encoder: bool = False  # it keeps no cache

    @property
    def weights(self) -> int:
        output = 0 if self.tied else self.output
        return self.embeddings + output + sum(layer.weights for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def has_mtp(self) -> bool:
        return any(layer.is_mtp for layer in self.layers)


def read_sizes(header: Header, cpu_flags: frozenset[str] = frozenset()) -> ModelSizes:
    blocks: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    outside: dict[str, Tensor] = {}
    for name, tensor in header.tensors.items():
        parts = name.split(".", 2)
        if len(parts) == 3 and parts[0] == "blk" and parts[1].isdecimal():
            blocks[parts[1]][parts[2]] = tensor
        else:
            outside[name] = tensor
    table = outside.get("token_embd.weight", Tensor((0, 0), 0, 0))
    output = outside.pop("output.weight", table)
    repacked = {(flag, kind) for flag in cpu_flags & _REPACKED.keys() for kind in _REPACKED[flag]}
    ordered = [blocks[index] for index in sorted(blocks, key=int)]
    inner = [tensor for block in ordered for tensor in block.values()]
    quicker = _repacked(inner, repacked - _NO_GAIN)
    width = _size(header, "embedding_length")
    experts, used = _size(header, "expert_count"), _size(header, "expert_used_count")
    return ModelSizes(
        layers=_layers(header, ordered),
        embeddings=sum(tensor.size for tensor in outside.values()),
        output=output.size,
        tied=output is table,
        repacked_output=_repacked([output], repacked),
        gains_from_repacking=quicker > _WORTHWHILE_SHARE * sum(tensor.size for tensor in inner),
        width=width,
        vocabulary=table.shape[-1] if table.shape else 0,
        activations=_activations(header, width, used),
        window=_size(header, "attention.sliding_window"),
        channels=_channels(header),
        expert_share=min(1, used / experts) if experts else 1,
        trained_context=_size(header, "context_length"),
        generates=kind_of(header) == CHAT,
        encoder=header.architecture in ENCODERS,
    )


def _repacked(tensors: Iterable[Tensor], pairs: set[tuple[str, int]]) -> int:
    types = {kind for _, kind in pairs}
    return sum(
        tensor.size
        for tensor in tensors
        if tensor.type in types and len(tensor.shape) > 1 and tensor.shape[1] % 8 == 0
    )


def _layers(header: Header, blocks: list[dict[str, Tensor]]) -> tuple[Layer, ...]:
    heads = _size(header, "attention.head_count")
    head = _size(header, "embedding_length") // max(1, heads)
    key = _size(header, "attention.key_length") or head
    value = _size(header, "attention.value_length") or head
    if _size(header, "attention.key_length_mla"):
        value = 0  # Latent attention reads its values out of its keys.
    kv_heads = header.metadata.get(f"{header.architecture}.attention.head_count_kv", heads)
    state, slides = _state(header), _sliding(header, len(blocks))
    sliding_pair = 2 * _size(header, "attention.key_length_swa") or key + value
    recurrent = [any(name in block for name in _RECURRENT) for block in blocks]
    attends = ["attn_output.weight" in block for block in blocks]
    if not any(attends):
        attends = [not flag for flag in recurrent]
    layers = []
    for index, block in enumerate(blocks):
        count = kv_heads[index : index + 1] if isinstance(kv_heads, list) else kv_heads
        count = _largest(count) * attends[index] * (header.architecture not in ENCODERS)
        layers.append(
            Layer(
                weights=sum([tensor.size for tensor in block.values()]),
                experts=sum([tensor.size for name, tensor in block.items() if "exps." in name]),
                kv_width=count * (sliding_pair if slides[index] else key + value),
                slides=slides[index],
                state=state * recurrent[index],
                is_mtp="nextn.eh_proj.weight" in block,
            )
        )
    return tuple(layers)


def _sliding(header: Header, count: int) -> list[bool]:
    """Return whether each layer has a sliding window.

    If the pattern is unknown none does, which can only overstate the cache.
    """
    if not _size(header, "attention.sliding_window"):
        return [False] * count
    pattern = header.metadata.get(f"{header.architecture}.attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return [bool(flag) for flag in pattern] + [False] * count
    period = _largest(pattern) or _SLIDING_PERIODS.get(header.architecture, 1)
    return [index % period != period - 1 for index in range(count)]


def _state(header: Header) -> int:
    """Count the values that a recurrent layer keeps: its matrix and its convolution's inputs."""
    width = _size(header, "embedding_length")
    if head := _size(header, "wkv.head_size"):
        return width * (head + 2)
    if history := _size(header, "shortconv.l_cache"):
        return width * (history - 1)
    matrix = _size(header, "ssm.inner_size") * _size(header, "ssm.state_size")
    return matrix + max(0, _size(header, "ssm.conv_kernel") - 1) * _channels(header)


def _channels(header: Header) -> int:
    keys = _size(header, "ssm.group_count") * _size(header, "ssm.state_size")
    return _size(header, "ssm.inner_size") + 2 * keys


def _activations(header: Header, width: int, experts_used: int) -> int:
    dense = 3 * _size(header, "feed_forward_length")
    routed = experts_used * (3 * _size(header, "expert_feed_forward_length") + width)
    linear = 4 * _channels(header)
    return 4 * width + max(dense, routed, linear)


def _size(header: Header, key: str) -> int:
    return _largest(header.metadata.get(f"{header.architecture}.{key}"))


def _largest(value: object) -> int:
    """Return a size that is given once, or the largest if it is given per layer, or else 0."""
    values = value if isinstance(value, list) else [value]
    return max([0, *(number for number in values if isinstance(number, int))])
