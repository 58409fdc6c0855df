"""Writes a checkpoint or a GGUF file as a GGUF file of any type."""

import tempfile
from collections.abc import Callable
from math import prod
from pathlib import Path

from veizik.guard.engine import CheckedEngine
from veizik.library.convert.checkpoint import Checkpoint
from veizik.library.convert.conversion import TYPES, convert_model
from veizik.library.convert.writer import data_size
from veizik.library.quantise import quantise
from veizik.model.choice import bits
from veizik.model.gguf_header import read_model_header
from veizik.site import Site
from veizik_base.disk import require_space
from veizik_base.errors import explaining
from veizik_base.report import Reporter


def write_model(
    site: Site,
    source: Checkpoint | Path,
    output: Path,
    type: str,
    get_engine: Callable[[], CheckedEngine],
    reporter: Reporter,
) -> None:
    """Write `source` to `output` as `type`. Raise FullError first if the disk has no room.

    `get_engine` is called only if the converter can't write that type by itself.
    """
    if isinstance(source, Checkpoint) and type in TYPES:
        convert_model(source, output, type, reporter)
        return
    engine = get_engine()
    with explaining(f"write {output}"):
        output.parent.mkdir(parents=True, exist_ok=True)
        require_space(output.parent, _space_needed(source, type))
        if isinstance(source, Path):
            quantise(site, engine, source, output, type, reporter)
            return
        # The scratch folder is beside the output, because the system's is often in memory.
        with tempfile.TemporaryDirectory(".partial", ".veizik-", output.parent) as scratch:
            unquantised = Path(scratch, f"{source.type}.gguf")
            convert_model(source, unquantised, source.type, reporter)
            quantise(site, engine, unquantised, output, type, reporter)


def _space_needed(source: Checkpoint | Path, type: str) -> int:
    tensors = (
        read_model_header(source).tensors.values() if isinstance(source, Path) else source.model
    )
    scratch = 0 if isinstance(source, Path) else data_size(source.model, source.type)
    # Scales, and the tensors that keep more precision, add about a bit to a quantised type.
    width = bits(type) + (bits(type) < 16)
    return scratch + sum(prod(tensor.shape) for tensor in tensors) * width // 8
