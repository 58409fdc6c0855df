"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from veizik.config import MAX_THREADS

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name from `veizik models`.", show_default=False)
]
WeightsOption = Annotated[
    Path | None,
    typer.Option(
        readable=False,
        help="A GGUF file, a checkpoint folder, or a folder that holds either. Default: VZ_WEIGHTS.",
    ),
]
ModeOption = Annotated[
    str | None, typer.Option(help="quality, balanced (the default), fast, ultrafast or low-memory.")
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="Default: the cores that it may use.")
]
GpuOption = Annotated[
    int | None, typer.Option(min=0, help="Which GPU, by number. Default: the one with most free.")
]
