"""Compares tokens a second, by each engine's own clock, for two of veizik's modes and its peers.

    python benchmarks/decode.py [--build FOLDER]

`balanced` runs the peers' file, and `ultrafast` its own. Random weights repeat themselves, which
would flatter speculation, so `ultrafast` is measured on the real model alone. The shape is
also compared with its limit: the times a second that the same threads can read as many bytes.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import peers
from harness import (
    COPY_AND_EDIT,
    PROSE,
    argument_parser,
    generate,
    imported,
    in_turns,
    qwen_shape,
    ratio,
    smollm2,
    spread,
)

from veizik.cli.console import table
from veizik_base.platform.hardware import default_threads

_ROUNDS = 5


def rate(scratch, model, prompt, tokens, *options):
    return generate(scratch, model, prompt, tokens, *options)["tokens_per_second"]


def reads_per_second(size):
    threads, passes = default_threads(), 20
    shares = [np.ones(size // threads // 4, np.int32) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(lambda share: [share.max() for _ in range(passes)], shares))
        return passes / (time.perf_counter() - began)


def report(title, measures, **limit):
    samples = in_turns(measures | limit, _ROUNDS)
    others = [samples[who] for who in measures if not who.startswith("veizik")]
    best = max(others, key=lambda values: sorted(values)[len(values) // 2])
    rows = [(who, spread(each, 1), f"{ratio(each, best):.2f}") for who, each in samples.items()]
    table(rows, (title, "TOKENS A SECOND", "/ BEST PEER"))
    for name in limit:
        print(f"balanced / {name}: {ratio(samples['veizik balanced'], samples[name]):.2f}")
    print()


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--build", type=Path, help="a folder with one more llama-server to compare")
    build = parser.parse_args().build
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        weights = smollm2(scratch, "q4_k_m")
        with imported("bench-decode", weights) as name, peers.ollama(scratch, weights) as ollama:
            for work, prompt in (("PROSE", PROSE), ("COPY AND EDIT", COPY_AND_EDIT)):
                measures = {
                    "veizik balanced": partial(rate, scratch, name, prompt, 96),
                    "veizik ultrafast": partial(
                        rate, scratch, "smollm2_135m", prompt, 96, "--mode", "ultrafast"
                    ),
                    "llama-server": partial(peers.bare_rate, weights, prompt, 96),
                    **({"ollama": partial(ollama.rate, prompt, 96)} if ollama else {}),
                }
                report(f"SMOLLM2 Q4_K_M, {work}", measures)
        weights = qwen_shape(scratch, "q4_k_m")
        with imported("bench-decode", weights) as name:
            measures = {
                "veizik balanced": partial(rate, scratch, name, PROSE, 32),
                "llama-server": partial(peers.bare_rate, weights, PROSE, 32),
            }
            if build:
                measures[str(build)] = partial(peers.bare_rate, weights, PROSE, 32, build=build)
            limit = partial(reads_per_second, weights.stat().st_size)
            report("0.8B SHAPE Q4_K_M (RANDOM)", measures, limit=limit)


if __name__ == "__main__":
    main()
