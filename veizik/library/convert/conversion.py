"""Writes a checkpoint's language model or its vision tower as a GGUF file.

The output depends only on the bytes of `Checkpoint.files`, the type and `convert.VERSION`.
"""

from pathlib import Path

from veizik.library.convert import bert, metadata, vocabulary, writer
from veizik.library.convert.checkpoint import Checkpoint
from veizik_base.errors import InputError, UsageError
from veizik_base.report import SILENT, Reporter

TYPES = ("f32", "f16", "bf16", "q8_0")


def convert_model(
    checkpoint: Checkpoint, output: Path, type: str, reporter: Reporter = SILENT
) -> None:
    """Write the language model, with its MTP layer if it has one."""
    if type not in TYPES:
        raise UsageError(f"A checkpoint can't be written as {type}.", f"Use {', '.join(TYPES)}.")
    values, tensors = describe(checkpoint), checkpoint.model
    with reporter.task(f"Converting to {type}", writer.data_size(tensors, type)) as progress:
        writer.write_gguf(output, values, tensors, checkpoint.stored, type, progress)


def describe(checkpoint: Checkpoint) -> metadata.Metadata:
    """Return the language model's GGUF keys. Raise InputError for a tokenizer that is unknown."""
    if checkpoint.config.architecture == "bert":
        return bert.describe(checkpoint.config) | vocabulary.describe_word_pieces(checkpoint)
    values = metadata.describe_model(checkpoint.config, checkpoint.mtp_layers)
    values |= metadata.describe_sampling(checkpoint)
    return values | vocabulary.describe_vocabulary(checkpoint)


def convert_projector(checkpoint: Checkpoint, output: Path, reporter: Reporter = SILENT) -> None:
    """Write the vision tower in 16 bits, as projectors are published."""
    if not checkpoint.has_vision:
        raise InputError(
            f"The checkpoint in {checkpoint.folder} has no vision tower.",
            "Use the model's full checkpoint for images and video.",
        )
    values = metadata.describe_projector(checkpoint.config, metadata.read_pixel_scaling(checkpoint))
    tensors = checkpoint.projector
    size = writer.data_size(tensors, "f16")
    with reporter.task("Converting the vision tower", size) as progress:
        writer.write_gguf(output, values, tensors, checkpoint.stored, "f16", progress)
