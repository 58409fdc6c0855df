"""What the benchmarks share: running veizik, taking turns, and the files and prompts."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.cli import EXECUTABLE
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue

PROSE = "The old lighthouse keeper had not seen a ship for three winters. One morning,"
_NOTICE = (
    "The harbour office opens at seven on weekdays and at nine on Saturdays. Visiting boats must "
    "report there within two hours of arrival, and pay for each night in advance. Fuel is sold at "
    "the north quay until dusk, when the tide allows. Fresh water is free, but hoses are not "
    "supplied. Dogs must be kept on a lead near the fish market, and swimming is forbidden inside "
    "the breakwater. In a gale the outer pontoons are closed, and crews may shelter in the old "
    "lifeboat shed, where there is a stove and a telephone. Lost property is kept for one month, "
    "and then sold in aid of the sailing school. Complaints go to the harbour master in writing.\n"
)
_EDITED = _NOTICE.replace("at seven", "at eight")
COPY_AND_EDIT = f"First version:\n{_NOTICE}Second version:\n{_EDITED}Third version:\nThe harbour"
# Prose is sampled, because a small model's greedy text loops, which would flatter speculation.
TEMPERATURES = {PROSE: 0.8, COPY_AND_EDIT: 0}


def argument_parser(description):
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def time_and_memory(command, **options):
    """Run a command, and return its seconds and its peak resident bytes."""
    os.sync()  # So that this command does not wait for the last one's writing.
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-2000:])
    return seconds, usage.ru_maxrss * 1024


def veizik(*arguments):
    done = subprocess.run([EXECUTABLE, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr.strip())
    return done.stdout


def run(scratch, model, prompt, *options):
    """Run `veizik run`, and return its JSON record."""
    return json.loads(veizik("run", model, prompt, *options, "--out", scratch / "out", "--json"))


def sampling(prompt):
    """Return the sampling settings under the names that the peers' APIs use."""
    return {"temperature": TEMPERATURES[prompt], "top_k": 40, "top_p": 0.95, "seed": 1}


def generate(scratch, model, prompt, tokens, *options):
    """Generate exactly `tokens` tokens, and return the run's record."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling(prompt).items()]
    return run(scratch, model, prompt, "--tokens", tokens, "--ignore-eos", *flags, *options)


@contextmanager
def imported(name, path):
    veizik("import", name, path)
    try:
        yield name
    finally:
        veizik("remove", name)


@contextmanager
def serving(*arguments):
    """Run `veizik serve`, and yield its port."""
    command = [EXECUTABLE, "serve", *arguments, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            line = server.stdout.readline() or sys.exit("`veizik serve` did not start.")
            yield urlsplit(json.loads(line)["url"]).port
        finally:
            server.terminate()


def smollm2(scratch, type):
    """Convert the real SmolLM2 checkpoint to a GGUF file, and return its path."""
    veizik("pull", "smollm2_135m")
    row = next(row for row in json.loads(veizik("models", "--json")) if "smollm2" in row["key"])
    checkpoint = next(path for path in map(Path, row["weights"]) if path.is_dir())
    output = scratch / f"smollm2-{type}.gguf"
    veizik("convert", checkpoint, "--output", output, "--type", type)
    return output


def qwen_shape(scratch, type):
    """Write a model of Qwen3.5-0.8B's shape with random weights, and return its path."""
    from random_weights import write_model

    output = scratch / f"shape-{type}.gguf"
    write_model(find_model(read_catalogue(BUNDLED_CATALOGUE).models, "qwen35_0p8b"), output, type)
    return output


def warm_memory():
    """Touch some free memory, which a virtual machine may otherwise take seconds to get back."""
    import numpy as np  # Only here, since a child's peak memory starts at this process's size.

    np.ones(1200 << 20, np.uint8)


def in_turns(measures, rounds, before=lambda: None):
    """Call each function once unmeasured, then `rounds` times in turn, so that drift hits all."""
    samples = {name: [] for name in measures}
    for _ in range(rounds + 1):
        for name, measure in measures.items():
            before()
            samples[name].append(measure())
    return {name: values[1:] for name, values in samples.items()}


def spread(values, digits):
    """Format the median and the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratio(ours, theirs):
    """Return the median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
