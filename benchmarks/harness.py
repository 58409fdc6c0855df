"""What the benchmarks share: running veizik, taking turns, and the files and prompts."""

import json
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.cli import EXECUTABLE
from veizik.models import BUNDLED_CATALOGUE, find_model, read_catalogue

PROSE = "The old lighthouse keeper had not seen a ship for three winters. One morning,"
_CODE = '''def summarise(orders, currency="EUR"):
    """Return the total, the mean and the largest of a list of orders."""
    if not orders:
        return {"total": 0, "mean": 0, "largest": None, "currency": currency}
    total = sum(order.price * order.quantity for order in orders)
    largest = max(orders, key=lambda order: order.price * order.quantity)
    mean = round(total / len(orders), 2)
    return {"total": total, "mean": mean, "largest": largest.id, "currency": currency}
'''
COPY_AND_EDIT = f"# Before\n{_CODE}\n# After renaming the function to report\ndef report("


def veizik(*arguments):
    done = subprocess.run([EXECUTABLE, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr.strip())
    return done.stdout


def run(scratch, model, prompt, *options):
    """The record of one `veizik run`."""
    return json.loads(veizik("run", model, prompt, *options, "--out", scratch / "out", "--json"))


@contextmanager
def imported(name, path):
    veizik("import", name, path)
    try:
        yield name
    finally:
        veizik("remove", name)


def smollm2(scratch, type):
    """The real SmolLM2 as a GGUF file, from the checkpoint that `pull` keeps."""
    veizik("pull", "smollm2_135m")
    row = next(row for row in json.loads(veizik("models", "--json")) if "smollm2" in row["key"])
    checkpoint = next(path for path in map(Path, row["weights"]) if path.is_dir())
    output = scratch / f"smollm2-{type}.gguf"
    veizik("convert", checkpoint, "--output", output, "--type", type)
    return output


def qwen_shape(scratch, type):
    """Qwen3.5-0.8B's true shape, with random weights."""
    from random_weights import write_model

    output = scratch / f"shape-{type}.gguf"
    write_model(find_model(read_catalogue(BUNDLED_CATALOGUE).models, "qwen35_0p8b"), output, type)
    return output


def in_turns(measures, rounds):
    """Call each function once unmeasured, then `rounds` times in turn, so that drift hits all."""
    samples = {name: [] for name in measures}
    for _ in range(rounds + 1):
        for name, measure in measures.items():
            samples[name].append(measure())
    return {name: values[1:] for name, values in samples.items()}


def spread(values, digits):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratio(ours, theirs):
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
