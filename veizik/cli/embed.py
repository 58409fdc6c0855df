"""The `embed` command."""

import sys
from contextlib import closing
from typing import Annotated, Any

import typer

from veizik.cli import console
from veizik.cli.shared.options import (
    GpuOption,
    ModelName,
    ModeOption,
    ThreadsOption,
    WeightsOption,
)
from veizik.model.kinds import EMBEDDING
from veizik.site import Site
from veizik_base.errors import InputError, UsageError


def embed(
    model: ModelName,
    texts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEXT]...", help="Default: each line of standard input."),
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a text that is too long, instead of stopping.")
    ] = False,
    dimensions: Annotated[
        int | None, typer.Option(min=1, help="Keep only this many values of each vector.")
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(min=1, help="The most tokens in a text. Default: the model's, up to 4096."),
    ] = None,
    weights: WeightsOption = None,
    mode: ModeOption = None,
    threads: ThreadsOption = None,
    gpu: GpuOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Changes nothing: each line is JSON already.")
    ] = False,
) -> None:
    """Turn texts into vectors, and print each as a JSON array on a line of its own.

    Example: `veizik embed minilm_l6 < sentences.txt > vectors.jsonl`
    """
    from veizik.embed import lines, session
    from veizik.engine.start import verified_model
    from veizik.guard.verify import ModelRequest

    if not texts and sys.stdin.isatty():
        raise UsageError("There is no text to embed.", "Give it after the model, or pipe lines in.")
    for number, text in enumerate(texts or (), 1):
        if lines.NOT_TEXT.search(text):
            raise InputError(f"Text {number} is not UTF-8.", "Convert it to UTF-8.")
    reporter = console.REPORTER
    verified = verified_model(
        Site.locate(),
        ModelRequest(model, weights=weights, mode=mode, kind=EMBEDDING, use_settings=True),
        reporter,
    )
    stdin: Any = sys.stdin.buffer
    results = session.embed_batches(
        verified,
        session.load_options(verified, context, threads, gpu),
        [texts] if texts else lines.read_lines(stdin),
        reporter,
        noun="Text" if texts else "Line",
        truncate=truncate or verified.settings.truncate,
        dimensions=dimensions,
    )
    with closing(results):
        for vectors in results:
            sys.stdout.writelines(map(_as_line, vectors))
            sys.stdout.flush()


def _as_line(vector: list[float]) -> str:
    """Write nine digits, which is enough to give back the same 32-bit floats."""
    return f"[{','.join([f'{value:.9g}' for value in vector])}]\n"
