"""Estimates memory for vLLM and Transformers by their published formulas, not by measurement."""

from veizik.engine.memory.footprint import Part, describe_layers, kv_cache_parts
from veizik.engine.memory.plan import LoadOptions
from veizik.engine.memory.sizes import ModelSizes

# The share of a GPU's memory that each runtime lets itself use.
UTILISATION = {"vllm": 0.9, "transformers": 1.0}
WEIGHT_BYTES = 2
_CACHE_BYTES = {"f16": 2, "q8_0": 1, "q4_0": 0.5}
_STATE_BYTES = 4
_LEAST_OVERHEAD = 1_500_000_000


def published_parts(
    model: ModelSizes, parameters: int, load: LoadOptions, kv_type: str, gpus: int
) -> tuple[Part, ...]:
    layers = [layer for layer in model.layers if not layer.is_mtp]
    requests, context, size = load.slots, load.context, _CACHE_BYTES[kv_type]
    formula = f"{parameters:,} parameters × {WEIGHT_BYTES} bytes"
    parts = [Part("weights", "Weights", parameters * WEIGHT_BYTES, formula)]
    parts += kv_cache_parts(layers, requests, context, model.window, size)
    # Unlike llama.cpp, these keep the convolution's newest column too.
    states = [layer.state + model.channels for layer in layers if layer.state]
    formula = f"{requests} × {describe_layers(states)} × {_STATE_BYTES} bytes"
    parts.append(
        Part("linear_state", "Linear state", requests * sum(states) * _STATE_BYTES, formula)
    )
    core = sum(part.size for part in parts)
    formula = f"the larger of {gpus} × 1.5 GB and 10% of {core:,} bytes"
    parts.append(Part("overhead", "Overhead", max(gpus * _LEAST_OVERHEAD, core // 10), formula))
    return tuple(part for part in parts if part.size)
