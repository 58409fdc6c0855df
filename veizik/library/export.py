"""Converts a checkpoint or a GGUF file to a place of the user's choice, for `veizik convert`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from veizik.guard.engine import CheckedEngine, check_engine
from veizik.library import quantise
from veizik.library.convert import conversion
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.writing import write_model
from veizik.model.choice import MIN_SOURCE_BITS, bits
from veizik.model.gguf_header import join_headers, read_parts, require_exact_tensors
from veizik.site import Site
from veizik_base.errors import InputError, UnavailableError, UsageError, explaining
from veizik_base.files import is_stream, link_target
from veizik_base.hints import sentences
from veizik_base.report import Reporter


@dataclass(frozen=True)
class Exported:
    """What was written. The field names are keys of `convert --json`."""

    type: str
    architecture: str
    mtp: bool
    projector: Path | None


def export(
    site: Site, source: Path, output: Path, type: str | None, reporter: Reporter, *, projector: bool
) -> Exported:
    """Write `source` to `output` as `type`, which defaults to a checkpoint's own type."""
    if type is not None and type not in quantise.TYPES:
        raise UsageError(
            f"There is no type {type[:100]!r}.", f"Choose from {', '.join(sorted(quantise.TYPES))}."
        )
    if source.is_file() and source.suffix in (".safetensors", ".json"):
        raise InputError(
            f"{source} is only one file of a checkpoint.", f"Name its folder: {source.parent}"
        )
    if source.is_file():
        return _from_gguf(site, source, output, type, reporter)
    return _from_checkpoint(site, source, output, type, reporter, projector)


def _from_checkpoint(
    site: Site, folder: Path, output: Path, type: str | None, reporter: Reporter, projector: bool
) -> Exported:
    checkpoint = open_checkpoint(folder)
    type = type or checkpoint.type
    target = _checked_target(output, checkpoint.files)
    projector_path = None
    if projector and checkpoint.has_vision:
        projector_path = output.with_name(f"mmproj-{output.name}")
        projector_target = _checked_target(projector_path, checkpoint.files)
    write_model(
        site, checkpoint, target, type, lambda: _engine(site, f"Quantising to {type}"), reporter
    )
    if projector_path:
        conversion.convert_projector(checkpoint, projector_target, reporter)
    return Exported(
        type, checkpoint.config.architecture, mtp=checkpoint.has_mtp, projector=projector_path
    )


def _from_gguf(
    site: Site, source: Path, output: Path, type: str | None, reporter: Reporter
) -> Exported:
    parts = read_parts(source)
    for part, own_header in parts.items():
        require_exact_tensors(part, own_header)
    source, header = next(iter(parts)), join_headers(list(parts.values()))
    if header.architecture == "clip":
        raise InputError(
            f"{source} is a vision projector, not a model.",
            "Use it as it is: a projector suits its model in every type.",
        )
    if type is None or type == header.type:
        raise UsageError(
            f"{source} is already a GGUF file, of type {header.type}.",
            "To quantise it, give another type, such as `--type q4_k_m`.",
        )
    target = _checked_target(output, parts)
    engine = _engine(site, "Changing the type of a GGUF file")
    if header.type != "unknown" and bits(header.type) < MIN_SOURCE_BITS:
        reporter.warn(
            f"{source.name} is already {header.type}, and quantising again adds to the loss. "
            "Start from the checkpoint or an 8-bit file if you can."
        )
    write_model(site, source, target, type, lambda: engine, reporter)
    return Exported(type, header.architecture, mtp=header.mtp, projector=None)


def _checked_target(output: Path, inputs: Iterable[Path]) -> Path:
    """Return the file to write. A GGUF file is not written in order, so a stream won't do."""
    name_one = "Give --output the name of a new file, such as model.gguf."
    with explaining(f"write {output}"):
        if is_stream(output):
            raise UsageError(
                f"{output} is {'a folder' if output.is_dir() else 'no plain file'}.", name_one
            )
        if output.exists() and any(output.samefile(path) for path in inputs):
            raise UsageError(f"{output} is one of the files being converted.", name_one)
        return link_target(output)


def _engine(site: Site, purpose: str) -> CheckedEngine:
    try:
        return check_engine(site)
    except UnavailableError as cause:
        without = f"Without one, a checkpoint converts to {', '.join(conversion.TYPES)}."
        raise UnavailableError(
            f"{purpose} needs the engine. {cause.message}",
            sentences(cause.hint, without, separator="\n"),
        ) from cause
