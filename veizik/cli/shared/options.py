"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from veizik.model.modes import MODES
from veizik.site import Site
from veizik.site.config import MAX_THREADS, parse_gpu


def model_names() -> list[str]:
    from veizik.model.catalogue import BUNDLED_CATALOGUE, read_catalogue
    from veizik.model.store import WeightsStore

    bundled = (model.key for model in read_catalogue(BUNDLED_CATALOGUE).models)
    return sorted({*bundled, *WeightsStore(Site.locate()).recorded()})


ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A name from `veizik models`.",
        show_default=False,
        autocompletion=model_names,
    ),
]
WeightsOption = Annotated[
    Path | None,
    typer.Option(
        readable=False,
        help="A GGUF file, a checkpoint folder, or a folder with either. Default: VZ_WEIGHTS.",
    ),
]
ModeOption = Annotated[
    str | None,
    typer.Option(
        help="quality, balanced (the default), fast, ultrafast or low-memory.",
        autocompletion=lambda: list(MODES),
    ),
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="Default: the cores that it may use.")
]


def _read_gpu(text: str) -> int | str:
    if (choice := parse_gpu(text)) is None:
        raise typer.BadParameter("Give a GPU's number, several as in 0,1, all or none.")
    return choice


GpuOption = Annotated[
    Any,  # a GpuChoice, but Typer takes no union
    typer.Option(
        parser=_read_gpu,
        metavar="N|N,M|all|none",
        help="The GPUs to use, as `veizik doctor` numbers them. "
        "Default: `gpu` in config.toml, or else the card with most free.",
    ),
]
