"""Compares decoding beside busy processes with the bare engine's best fixed number of threads.

    python benchmarks/contention.py [--shape]

`run` starts after the busy processes do. "Late" is a run in which they start at its first token,
and both servers were started before them. All are compared with an engine that had them from the
start. `serve` with no model changes its threads only for lasting work, so it first answers
beside them for 20 seconds, untimed. Until it changes them, it is as quick as `serve MODEL`.
"""

import json
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import peers
from harness import (
    PROSE,
    argument_parser,
    imported,
    in_turns,
    qwen_shape,
    ratio,
    serving,
    smollm2,
    spread,
)

from tests.support.cli import EXECUTABLE
from tests.support.processes import busy_processes
from veizik.cli.console import table
from veizik_base.platform.hardware import default_threads

_LASTING_SECONDS = 20


def fixed(server, busy, tokens):
    with busy_processes(busy):
        return server.timings(PROSE, tokens, samplers=["top_k"], top_k=1)["predicted_per_second"]


def run(scratch, name, early, late, tokens):
    out = scratch / "out"
    command = [EXECUTABLE, "run", name, PROSE, f"--tokens={tokens}", "--ignore-eos", "--out", out]
    pipes = peers.QUIET | {"stdout": subprocess.PIPE}
    with busy_processes(early), subprocess.Popen(command, **pipes) as process:
        process.stdout.read(1)
        with busy_processes(late):
            process.stdout.read()
    assert process.returncode == 0, f"{command} failed"
    return json.loads((out / "run.json").read_text())["tokens_per_second"]


def served(port, name, busy, tokens):
    """Return the rate by the client's clock, from the first piece of the answer to the last."""
    body = {"model": name, "prompt": PROSE, "max_tokens": tokens, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    with busy_processes(busy):
        events = peers.ask(port, "/v1/completions", body)
        timed = [(perf_counter(), line[6:]) for line in events if line.startswith(b"data: {")]
    written = json.loads(timed[-1][1])["usage"]["completion_tokens"]
    return (written - 1) / (timed[-1][0] - timed[0][0])


def compare(scratch, name, engines, ports, busy, tokens, rounds):
    (pinned, on_demand), began = ports, perf_counter()
    while perf_counter() - began < _LASTING_SECONDS:
        served(on_demand, name, busy, tokens)
    measures = {who: partial(fixed, engine, busy, tokens) for who, engine in engines.items()}
    measures["veizik run"] = partial(run, scratch, name, busy, 0, tokens)
    if busy:
        measures["veizik run, late"] = partial(run, scratch, name, 0, busy, tokens)
    measures["veizik serve MODEL"] = partial(served, pinned, name, busy, tokens)
    measures["veizik serve"] = partial(served, on_demand, name, busy, tokens)
    samples = in_turns(measures, rounds)
    best = max((samples[who] for who in engines), key=median)
    rows = [(who, spread(each, 1), f"{ratio(each, best):.2f}") for who, each in samples.items()]
    table(rows, (f"{busy} BUSY", "TOKENS A SECOND", "/ BEST FIXED"))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", action="store_true", help="the 0.8B shape, and not SmolLM2")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        scratch = Path(folder)
        weights = (qwen_shape if options.shape else smollm2)(scratch, "q4_k_m")
        name = stack.enter_context(imported("bench-contention", weights))
        start = partial(
            peers.bare_server, weights, "--parallel", "1", build=peers.installed_build()
        )
        engines = {
            f"llama-server -t {threads}": stack.enter_context(start("-t", str(threads)))
            for threads in sorted({max(1, default_threads() - less) for less in range(3)})
        }
        ports = stack.enter_context(serving(name)), stack.enter_context(serving())
        for busy in range(3):
            tokens = 20 if options.shape else 64
            compare(scratch, name, engines, ports, busy, tokens, options.rounds)


if __name__ == "__main__":
    main()
