"""Runs each Qwen model's true shape through `veizik run`, and compares its memory with the plan.

    python benchmarks/true_shapes.py [MODEL[:MODE] ...]

The targets are a predicted peak within 10% of the engine's measured one, and a peak of at most 1.1
times what the model needs: its file, its caches and its compute buffers. The weights are random, so
the speeds are those of the shapes alone. It uses the installed, activated engine, and imports each
file under a name of its own for as long as it runs. The 35B needs 18 GB of memory and of TMPDIR.
"""

import sys
import tempfile
from pathlib import Path

import harness
from random_weights import write_model

from veizik.cli.console import table
from veizik.engine.memory.footprint import predict_footprint
from veizik.engine.memory.plan import LoadOptions, ideal_settings
from veizik.engine.memory.sizes import read_sizes
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.gguf_header import read_header
from veizik.model.modes import DEFAULT_MODE, MODES, find_mode
from veizik_base.errors import VeizikError
from veizik_base.report import format_size

_CASES = (
    *(f"{key}:{mode}" for key in ("qwen35_0p8b", "qwen35_4b") for mode in MODES),
    *("qwen35_2b", "qwen35_9b", "qwen36_35b_a3b:low-memory"),
)
_NEEDED = ("KV cache", "Linear state", "Compute buffer", "Inputs and mask", "Logits")
_CONTEXT, _TOKENS = 4096, 32
_TOLERANCE, _MOST = 0.1, 1.1


def caches_and_buffers(weights, mode):
    sizes = read_sizes(read_header(weights))
    flags = ideal_settings(sizes, mode, LoadOptions(_CONTEXT), on_gpu=False)
    return sum(part.size for part in predict_footprint(sizes, flags).host if part.name in _NEEDED)


def run(model, mode):
    """Run the model's shape. Return the sizes of its file and its buffers, and the run's record."""
    name = f"random-{model.key}"
    # Each digit is a token, and a full micro-batch touches all of the compute buffer.
    prompt = "".join(str(n % 10) for n in range(mode.micro_batch + 8))
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, f"{name}.gguf")
        write_model(model, weights, mode.types[0], mtp=mode.speculate)
        options = ("--mode", mode.name, "--context", _CONTEXT, "--tokens", _TOKENS, "--ignore-eos")
        with harness.imported(name, weights):
            record = harness.run(Path(scratch), name, prompt, *options)
        return weights.stat().st_size, caches_and_buffers(weights, mode), record


def main():
    parser = harness.argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=_CASES, metavar="MODEL[:MODE]")
    models, rows, met = read_catalogue(BUNDLED_CATALOGUE).models, [], True
    for case in parser.parse_args().cases:
        key, _, mode_name = case.partition(":")
        print(f"Running {case}", file=sys.stderr)
        try:
            model, mode = find_model(models, key), find_mode(mode_name or DEFAULT_MODE)
            size, buffers, record = run(model, mode)
        except VeizikError as error:
            sys.exit(str(error))
        predicted, peak = record["memory"]["predicted_bytes"], record["memory"]["peak_bytes"]
        met &= abs(predicted / peak - 1) <= _TOLERANCE and peak <= _MOST * (size + buffers)
        rows.append(
            (
                model.name,
                mode.name,
                f"{mode.types[0]}, {format_size(size)}",
                f"{predicted / 1e6:,.0f} MB",
                f"{peak / 1e6:,.0f} MB",
                f"{predicted / peak - 1:+.1%}",
                f"{peak / (size + buffers):.2f}",
                f"{record['prompt_tokens_per_second']:.1f}",
                f"{record['tokens_per_second']:.1f}",
            )
        )
    print(f"Random weights; {record['device']}; a context of {_CONTEXT:,} tokens")
    memory = ("Predicted", "Peak", "Error", "Peak / need")
    table(rows, ("Shape", "Mode", "File", *memory, "Read/s", "Tokens/s"))
    sys.exit(None if met else "A target was missed.")


if __name__ == "__main__":
    main()
