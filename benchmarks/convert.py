"""Converts the Qwen3.5-0.8B shape with veizik and with llama.cpp's converter, in one run.

    python benchmarks/convert.py [TYPE ...]

The target is at least twice the speed in under half the memory. The weights are random. Each figure
is of a whole process, imports included, and only veizik's includes waiting for the disk. It needs
PyTorch for llama.cpp's converter, and 4 GB in TMPDIR.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import argument_parser, time_and_memory

from tests.support.cli import EXECUTABLE, SHARED_CACHE
from veizik.cli.console import table
from veizik.library.convert.conversion import TYPES
from veizik.vendor.packs import source_folder
from veizik_base.report import SILENT, format_size

_HERE = Path(__file__).parent
_ORACLES = _HERE.parent / "tests/library/convert/oracles.py"


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("types", nargs="*", default=["bf16", "q8_0"], help=", ".join(TYPES))
    types = parser.parse_args().types
    llama_cpp = source_folder(SHARED_CACHE, SILENT) / "vendor/llama.cpp"
    rows, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = Path(scratch, "checkpoint"), Path(scratch, "model.gguf")
        # Made by another process, because a child's peak memory starts at its parent's.
        make = [_HERE / "random_weights.py", "qwen35_0p8b", folder, "--type", "checkpoint", "--mtp"]
        subprocess.run([sys.executable, *make], check=True, stdout=sys.stderr)
        for type in types:
            ours = [EXECUTABLE, "convert", folder, "-o", output, "--type", type, "--no-projector"]
            job = {"do": "convert", "folder": folder, "output": output, "type": type}
            jobs = json.dumps([job | {"splitter": "qwen35"}], default=str)
            seconds, peak = time_and_memory(ours)
            output.unlink()
            their_seconds, their_peak = time_and_memory(
                [sys.executable, "-B", _ORACLES, llama_cpp, jobs]
            )
            output.unlink()
            met &= their_seconds >= 2 * seconds and peak < their_peak / 2
            rows.append(
                (
                    type,
                    f"{seconds:.1f} s, {format_size(peak)}",
                    f"{their_seconds:.1f} s, {format_size(their_peak)}",
                    f"{their_seconds / seconds:.1f}x",
                    f"{peak / their_peak:.0%}",
                )
            )
    table(rows, ("Type", "veizik", "llama.cpp", "Speed", "Memory"))
    sys.exit(None if met else "The target was missed.")


if __name__ == "__main__":
    main()
