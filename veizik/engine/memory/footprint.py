"""Predicts what llama-server allocates for a model and its flags, on the host and on the GPU."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from veizik.engine.memory.sizes import Layer, ModelSizes

MIB = 1 << 20
CONTEXT_STEP = 256  # The engine rounds each slot's cache up to this many tokens.
# Bytes for each value: a quantised block holds 32 values and one 16-bit scale.
KV_TYPES = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
MTP_DRAFT, NGRAM_DRAFT = 3, 12  # the most tokens that the engine is told to draft at once

_FLOAT, _HALF = 4, 2
_CANDIDATE = 12  # bytes that the sampler keeps for each token of the vocabulary
_NGRAM_TABLE = 16 * MIB
# These are fitted to the engine's resident memory, _PER_PIXEL with Qwen's largest vision tower.
_PROGRAM = 22 * MIB
_PER_TOKEN = 310
_MTP_CONTEXT, _MTP_COPIES = 4 * MIB, 5
_PER_PIXEL = 190
# These are estimates that have not been measured on a GPU.
_GPU_CONTEXT = 512 * MIB
GPU_LIBRARIES = 400 * MIB

Group = Literal["weights", "kv_cache", "linear_state", "overhead"]


class EngineFlags(NamedTuple):
    """The engine's flags that change its memory."""

    context: int  # tokens for each slot
    slots: int
    kv_type: str
    batch: int
    micro_batch: int
    speculate: bool
    repack: bool
    snapshots: int  # for each slot
    prompt_cache: int  # bytes
    projector: int  # bytes of its file
    image_pixels: int
    gpu_layers: int = 0  # counted from the last, where the output projection is one
    cpu_expert_layers: int = 0  # counted from the first


class Part(NamedTuple):
    """One allocation, with the formula that `fit --explain` shows for it."""

    group: Group
    name: str
    size: int
    formula: str


class Footprint(NamedTuple):
    host: tuple[Part, ...]
    gpu: tuple[Part, ...]

    @property
    def host_bytes(self) -> int:
        return total(self.host)

    @property
    def gpu_bytes(self) -> int:
        return total(self.gpu)


def total(parts: tuple[Part, ...], group: Group | None = None) -> int:
    return sum(part.size for part in parts if group in (None, part.group))


class Share(NamedTuple):
    """The part of a model that one device, the host or the GPU, holds."""

    layers: list[Layer]  # those that it runs
    fixed: int  # bytes of weights that every token reads
    experts: int


def split_model(model: ModelSizes, settings: EngineFlags) -> tuple[Share, Share]:
    """Return the host's share and the GPU's, by llama.cpp's rules for -ngl and --n-cpu-moe."""
    first_on_gpu = len(model.layers) + 1 - settings.gpu_layers
    layers: tuple[list[Layer], list[Layer]] = [], []
    fixed, experts = [0, 0], [0, 0]
    fixed[settings.gpu_layers > 0] = model.output
    for index, layer in enumerate(model.layers):
        if settings.speculate or not layer.is_mtp:
            on_gpu = index >= first_on_gpu
            layers[on_gpu].append(layer)
            fixed[on_gpu] += layer.weights - layer.experts
            experts[on_gpu and index >= settings.cpu_expert_layers] += layer.experts
    return Share(layers[0], fixed[0], experts[0]), Share(layers[1], fixed[1], experts[1])


def predict_footprint(model: ModelSizes, settings: EngineFlags) -> Footprint:
    host, gpu = split_model(model, settings)
    on_host = [
        *_host_weights(model, settings, host),
        *_caches(model, settings, host),
        *_server(model, settings),
    ]
    if not settings.gpu_layers:
        return Footprint(_nonempty([*on_host, *_compute_buffers(model, settings)]), ())
    on_host += [
        Part("overhead", "GPU libraries", GPU_LIBRARIES, "an allowance"),
        _inputs(model, settings),
    ]
    on_gpu = [
        Part("weights", "Weights", gpu.fixed + gpu.experts, f"{len(gpu.layers)} layers + output"),
        *_caches(model, settings, gpu),
        *_compute_buffers(model, settings),
        *_gpu_overhead(model, settings, host),
    ]
    return Footprint(_nonempty(on_host), _nonempty(on_gpu))


def gpu_layer_bytes(model: ModelSizes, settings: EngineFlags) -> list[int]:
    """Return the weights and caches of each layer on the GPU, in order, and then of the output."""
    sizes = []
    for index, layer in enumerate(model.layers):
        weights = layer.weights - layer.experts * (index < settings.cpu_expert_layers)
        caches = total(tuple(_caches(model, settings, Share([layer], 0, 0))))
        sizes.append(weights + caches if settings.speculate or not layer.is_mtp else 0)
    return [*sizes, model.output][len(sizes) + 1 - settings.gpu_layers :]


def cached_tokens(settings: EngineFlags) -> int:
    """Return the number of tokens that one slot's cache has room for."""
    return round_context(settings.context)


def round_context(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


def sequence_bytes(model: ModelSizes, settings: EngineFlags) -> int:
    """Return the size of one full slot in the prompt cache."""
    values = cached_tokens(settings) * sum(
        layer.kv_width for layer in model.layers if not layer.slides
    )
    snapshots = (1 + settings.snapshots) * snapshot_bytes(model, settings)
    return int(values * KV_TYPES[settings.kv_type]) + snapshots


def snapshot_bytes(model: ModelSizes, settings: EngineFlags) -> int:
    """Return the size of the state that can't be rewound: linear state and sliding windows."""
    window = min(cached_tokens(settings), model.window)
    values = window * sum(layer.kv_width for layer in model.layers if layer.slides)
    return state_bytes(model.layers) + int(values * KV_TYPES[settings.kv_type])


def state_bytes(layers: Sequence[Layer]) -> int:
    return sum(layer.state for layer in layers) * _FLOAT


def _nonempty(parts: list[Part]) -> tuple[Part, ...]:
    return tuple(part for part in parts if part.size)


def _host_weights(model: ModelSizes, settings: EngineFlags, host: Share) -> Iterator[Part]:
    if settings.gpu_layers:
        size = model.embeddings + host.fixed + host.experts
        yield Part("weights", "Weights", size, "the embeddings + all that the GPU does not hold")
        return
    yield Part("weights", "Weights", model.weights, "every tensor")
    if settings.repack and model.tied:
        formula = "a copy of the embeddings in this CPU's layout"
        yield Part("overhead", "Repacked output", model.repacked_output, formula)


def kv_cache_parts(
    layers: Sequence[Layer], slots: int, context: int, window: int, value_bytes: float
) -> Iterator[Part]:
    """Yield the cache of the layers that see the whole context, then that of the sliding ones."""
    for name, sliding in (("KV cache", False), ("Sliding cache", True)):
        widths = [layer.kv_width for layer in layers if layer.kv_width and layer.slides == sliding]
        tokens = min(context, window) if sliding else context
        formula = f"{slots} × {tokens:,} tokens × {describe_layers(widths)} × {value_bytes:g} bytes"
        yield Part("kv_cache", name, int(slots * tokens * sum(widths) * value_bytes), formula)


def _caches(model: ModelSizes, settings: EngineFlags, share: Share) -> Iterator[Part]:
    slots, tokens = settings.slots, cached_tokens(settings)
    window = round_context(model.window + settings.micro_batch)
    yield from kv_cache_parts(share.layers, slots, tokens, window, KV_TYPES[settings.kv_type])
    # A state can't be wound back, so MTP keeps one for each drafted token that may be rejected.
    copies = 1 + MTP_DRAFT if settings.speculate and model.has_mtp else 1
    states = [layer.state for layer in share.layers if layer.state]
    drafts = f" × {copies} for drafts" if copies > 1 else ""
    formula = f"{slots} × {describe_layers(states)} × {_FLOAT} bytes{drafts}"
    yield Part("linear_state", "Linear state", slots * copies * state_bytes(share.layers), formula)


def describe_layers(widths: list[int]) -> str:
    if len(set(widths)) == 1:
        return f"{len(widths)} layers × {widths[0]:,} values"
    return f"{sum(widths):,} values in {len(widths)} layers"


def _outputs(model: ModelSizes, settings: EngineFlags) -> int:
    """Count the rows of logits: one for each slot, and one for each token that it drafts."""
    draft = MTP_DRAFT if model.has_mtp else NGRAM_DRAFT
    return settings.slots * (1 + draft * settings.speculate)


def _server(model: ModelSizes, settings: EngineFlags) -> Iterator[Part]:
    """Yield the allocations that stay on the host wherever the layers run."""
    slots, words, state = settings.slots, model.vocabulary, snapshot_bytes(model, settings)
    formula = f"{_PROGRAM // MIB} MiB + {words:,} words × {_PER_TOKEN} bytes"
    yield Part("overhead", "Program and vocabulary", _PROGRAM + words * _PER_TOKEN, formula)
    if not model.generates:
        formula = f"{settings.micro_batch:,} tokens × {model.width:,} values × {_FLOAT} bytes"
        yield Part("overhead", "Outputs", settings.micro_batch * model.width * _FLOAT, formula)
        return
    rows = _outputs(model, settings)
    formula = f"{words:,} words × ({rows} × {_FLOAT} + {slots} × {_CANDIDATE} bytes)"
    yield Part("overhead", "Logits", words * (rows * _FLOAT + slots * _CANDIDATE), formula)
    if settings.speculate and model.has_mtp:
        # The MTP layer reads the hidden state of every token in a batch.
        batch = min(max(settings.batch, settings.micro_batch), slots * cached_tokens(settings))
        formula = (
            f"{_MTP_CONTEXT // MIB} MiB + {_MTP_COPIES} copies × {batch:,} tokens "
            f"× {model.width:,} values × {_FLOAT} bytes"
        )
        size = _MTP_CONTEXT + _MTP_COPIES * batch * model.width * _FLOAT
        yield Part("overhead", "Speculation", size, formula)
    elif settings.speculate:
        formula = f"{_NGRAM_TABLE // MIB} MiB of n-grams + {slots} × {state:,} bytes of saved state"
        yield Part("overhead", "Speculation", _NGRAM_TABLE + slots * state, formula)
    formula = f"{slots} × {settings.snapshots} snapshots × {state:,} bytes"
    yield Part("overhead", "State snapshots", slots * settings.snapshots * state, formula)
    yield Part(
        "overhead", "Prompt cache", settings.prompt_cache, "the limit that the engine is given"
    )


def _micro_batch(model: ModelSizes, settings: EngineFlags) -> int:
    if model.encoder:
        return settings.micro_batch
    return min(settings.micro_batch, settings.slots * cached_tokens(settings))


def _graphs(model: ModelSizes, settings: EngineFlags) -> int:
    """Count the compute graphs. The MTP layer runs in one of its own."""
    return 1 + (settings.speculate and model.has_mtp)


def _inputs(model: ModelSizes, settings: EngineFlags) -> Part:
    batch = _graphs(model, settings) * _micro_batch(model, settings)
    tokens = batch if model.encoder else settings.slots * cached_tokens(settings)
    formula = f"{batch:,} × ({model.width:,} × {_FLOAT} + {tokens:,} tokens × {_HALF} bytes)"
    return Part(
        "overhead", "Inputs and mask", batch * (model.width * _FLOAT + tokens * _HALF), formula
    )


def _compute_buffers(model: ModelSizes, settings: EngineFlags) -> Iterator[Part]:
    """Yield the buffers of the device that does the arithmetic."""
    graphs, batch = _graphs(model, settings), _micro_batch(model, settings)
    formula = f"{graphs} × {batch:,} tokens × {model.activations:,} values × {_FLOAT} bytes"
    yield Part("overhead", "Compute buffer", graphs * batch * model.activations * _FLOAT, formula)
    yield _inputs(model, settings)
    if settings.projector:
        yield Part("weights", "Projector", settings.projector, "its file")
        pixels = settings.image_pixels
        formula = f"{pixels:,} pixels × {_PER_PIXEL} bytes"
        yield Part("overhead", "Image buffer", pixels * _PER_PIXEL, formula)


def _gpu_overhead(model: ModelSizes, settings: EngineFlags, host: Share) -> Iterator[Part]:
    yield Part("overhead", "GPU context", _GPU_CONTEXT, "an allowance, with its scratch space")
    if settings.kv_type != "f16":
        tokens = settings.slots * cached_tokens(settings)
        values = max((layer.kv_width for layer in model.layers), default=0)
        formula = f"{tokens:,} tokens × one layer's {values:,} values × {_HALF} bytes"
        yield Part("overhead", "Unpacked cache", tokens * values * _HALF, formula)
    # To read a prompt, the GPU borrows the host's weights, a layer at a time.
    borrowed = [layer.weights for layer in host.layers]
    borrowed += [layer.experts for layer in model.layers[: settings.cpu_expert_layers]]
    yield Part("overhead", "Borrowed weights", max(borrowed, default=0), "one layer of the host's")
