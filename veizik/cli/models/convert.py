"""The `convert` command."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from veizik.cli import console
from veizik.site import Site
from veizik_base.files import user_path
from veizik_base.report import format_size


def convert(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER",
            help="A Hugging Face checkpoint folder, or a GGUF file to quantise.",
            readable=False,
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The GGUF file to write.", readable=False
        ),
    ],
    type: Annotated[
        str | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m, q4_0, q3_k_m and more. "
            "The default is the checkpoint's own, which loses nothing.",
        ),
    ] = None,
    projector: Annotated[
        bool, typer.Option(help="Write a vision tower beside the output, as mmproj-FILE.")
    ] = True,
    json: console.JsonFlag = False,
) -> None:
    """Convert a Qwen3.5, Qwen3.6 or SmolLM2 checkpoint to a GGUF file.

    f32, f16, bf16 and q8_0 need nothing installed. Other types, and GGUF input, need the engine but
    no licence. To run a checkpoint there is no need to convert it: `veizik import` its folder.

    Example: `veizik convert ~/Qwen3.5-4B --output qwen35-4b.gguf --type q4_k_m`
    """
    from veizik.library.export import export

    source, output = user_path(source), user_path(output)
    wanted = None if type is None else type.strip().lower()
    made = export(Site.locate(), source, output, wanted, console.REPORTER, projector=projector)
    size = output.stat().st_size
    if json:
        console.say_json({"output": output, "size": size, **asdict(made)})
        return
    mtp = ", with the MTP layer" if made.mtp else ""
    console.say(f"Wrote {output} ({made.type}, {format_size(size)}{mtp})")
    if made.projector:
        size = made.projector.stat().st_size
        console.say(f"Wrote {made.projector} (vision projector, {format_size(size)})")
    console.note(f"To run it, give it a name: veizik import NAME {shlex.quote(str(output))}")
