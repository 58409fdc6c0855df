"""Times a command's first token for veizik, which checks every byte, and for its peers.

    python benchmarks/start.py

It uses the installed, activated engine, and Ollama if that is on the PATH.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import peers
from harness import PROSE, imported, in_turns, qwen_shape, ratio, run, smollm2, spread, warm_memory

from tests.support.cli import EXECUTABLE
from veizik.cli.console import table

_ROUNDS = 7


def compare(title, scratch, weights, more):
    with imported("bench-start", weights) as name:
        command = [EXECUTABLE, "run", name, PROSE, "--out", scratch / "out"]
        measures = {
            "veizik run": partial(peers.first_output, command),
            "llama-server": partial(peers.bare_first_token, weights, PROSE),
            "llama_cpp.Llama": partial(peers.llama_first_token, weights, PROSE),
            **more,
        }
        samples = in_turns(measures, _ROUNDS, warm_memory)
        phases = [run(scratch, name, PROSE, "--tokens", 1)["phase_seconds"] for _ in range(5)]
    ours = samples["veizik run"]
    rows = [(who, spread(each, 3), f"{ratio(ours, each):.2f}") for who, each in samples.items()]
    table(rows, (title, "SECONDS", "VEIZIK / THIS"))
    print(", ".join(f"{k} {median(each[k] for each in phases):.3f}" for k in phases[0]), end="\n\n")


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        weights = smollm2(scratch, "q4_k_m")
        with peers.ollama(scratch, weights) as ollama:
            more = {"ollama run": partial(ollama.first_token, PROSE)} if ollama else {}
            compare("SMOLLM2 Q4_K_M", scratch, weights, more)
        compare("0.8B SHAPE Q4_K_M (RANDOM)", scratch, qwen_shape(scratch, "q4_k_m"), {})


if __name__ == "__main__":
    main()
