"""Compares the ways to load weights, on the bare engine, for each format that this CPU repacks.

    python benchmarks/repacking.py [--build FOLDER]

The weights are the 0.8B shape's, and random. `veizik/engine/memory/sizes.py` holds the choice that
follows from this. Ratios are to the engine's own default, which maps the file and repacks it too.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import peers
from harness import PROSE, argument_parser, in_turns, qwen_shape, ratio, spread, warm_memory

from veizik.cli.console import table
from veizik.engine.launch import HUGE_PAGES
from veizik_base.platform.hardware import default_threads

_WAYS = {
    "mapped and repacked": (),
    "mapped": ("--no-repack",),
    "read and repacked": ("--load-mode", "none"),
    "read": ("--load-mode", "none", "--no-repack"),
}
_COLUMNS = {"FIRST TOKEN, S": 2, "READ/S": 0, "TOKENS/S": 1, "PEAK MB": 0}
_FLAGS = ("--no-warmup", "--fit", "off", "--parallel", "1", "--ctx-checkpoints", "0")
_LONG_PROMPT = "1234567890" * 13  # Each digit is a token.


def measure(build, weights, way):
    flags = (*_FLAGS, "--cache-ram", "0", "--threads", str(default_threads()), *way)
    began = time.perf_counter()
    with peers.bare_server(weights, *flags, build=build, env=HUGE_PAGES) as server:
        server.timings(PROSE, 1)
        first_token = time.perf_counter() - began
        timings = server.timings(_LONG_PROMPT, 24, samplers=["top_k"], top_k=1)
        status = Path(f"/proc/{server.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return first_token, timings["prompt_per_second"], timings["predicted_per_second"], peak


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--build", type=Path, help="a folder with another llama-server")
    parser.add_argument("--types", nargs="+", default=["q4_k_m", "q4_0"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    build = options.build or peers.installed_build()
    for type in options.types:
        with tempfile.TemporaryDirectory() as folder:
            weights = qwen_shape(Path(folder), type)
            measures = {name: partial(measure, build, weights, way) for name, way in _WAYS.items()}
            samples = in_turns(measures, options.rounds, warm_memory)
        columns = {name: list(zip(*rounds, strict=True)) for name, rounds in samples.items()}
        usual, rows = columns["mapped and repacked"], []
        for name, own in columns.items():
            cells = zip(own, usual, _COLUMNS.values(), strict=True)
            rows.append((name, *(f"{spread(a, n)} x{ratio(a, b):.2f}" for a, b, n in cells)))
        table(rows, (type.upper(), *_COLUMNS))


if __name__ == "__main__":
    main()
