"""Defines `veizik run`, which generates text once."""

import math
import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from veizik.cli import console
from veizik.cli.shared.options import GpuOption, ModelName, ModeOption, ThreadsOption, WeightsOption
from veizik.cli.shared.running import stream_run
from veizik.cli.shared.text_input import argument_text, read_prompt_file, read_stdin, stdin_has_text
from veizik.model.modes import find_mode
from veizik.run import runner
from veizik.run.folders import Folders
from veizik.run.settings import MAX_SEED, RunSettings, does_not_apply
from veizik.site import Site
from veizik_base.errors import UsageError
from veizik_base.files import user_path

_OPTION = re.compile(r"(--?[A-Za-z][\w-]*)(=.*)?", re.DOTALL)
_PIXELS: dict[str, Any] = {"min": 1024, "max": 1 << 24}


def _option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **limits)


_TOKENS_HELP = "The most tokens to generate. Default: 128."
_SAMPLING = "Sampling (experimental; any of these turns it on)"
_OUTPUT = "Output and checkpoints"
_MEDIA = "Images and video (qwen36_35b_a3b)"


def run(
    command: typer.Context,
    model: ModelName,
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    prompt_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read the prompt from a file; - is stdin.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")
    ] = False,
    tokens: Annotated[
        int | None, typer.Option("--tokens", "--max-tokens", "--steps", min=1, help=_TOKENS_HELP)
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Generate exactly --tokens tokens.")
    ] = False,
    mode: ModeOption = None,
    weights: WeightsOption = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="Tokens of context. Default: what the request needs.")
    ] = None,
    threads: ThreadsOption = None,
    gpu: GpuOption = None,
    seed: Annotated[
        int | None, _option(_SAMPLING, "Make a run repeatable.", min=0, max=MAX_SEED)
    ] = None,
    temperature: Annotated[
        float | None, _option(_SAMPLING, "Higher is more varied.", min=0, max=100)
    ] = None,
    top_p: Annotated[
        float | None, _option(_SAMPLING, "The share of probability to keep.", min=0, max=1)
    ] = None,
    top_k: Annotated[
        int | None, _option(_SAMPLING, "Tokens to keep; 0 keeps all.", min=0, max=1 << 30)
    ] = None,
    out: Annotated[
        Path | None,
        _option(
            _OUTPUT, "The folder for gen.txt. Default: a new one in VEIZIK_OUT.", readable=False
        ),
    ] = None,
    name: Annotated[str | None, _option(_OUTPUT, "Write to OUT/NAME.")] = None,
    checkpoint_every: Annotated[int | None, _option(_OUTPUT, "Save every N tokens.", min=1)] = None,
    resume: Annotated[
        bool, _option(_OUTPUT, "Continue this run's checkpoint.", "--resume")
    ] = False,
    resume_from: Annotated[
        str | None,
        _option(_OUTPUT, "Continue that run, with its prompt and settings.", metavar="NAME|FOLDER"),
    ] = None,
    image: Annotated[
        list[Path] | None, _option(_MEDIA, "A picture; repeat for more.", readable=False)
    ] = None,
    video: Annotated[
        Path | None, _option(_MEDIA, "A video file, or a folder of frames.", readable=False)
    ] = None,
    image_max_pixels: Annotated[
        int | None, _option(_MEDIA, "Pixels for each image. Default: 1048576.", **_PIXELS)
    ] = None,
    video_max_pixels: Annotated[
        int | None, _option(_MEDIA, "Pixels for each frame. Default: 262144.", **_PIXELS)
    ] = None,
    video_fps: Annotated[
        float | None, _option(_MEDIA, "Frames a second. Default: 2.", min=0.001, max=120)
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Generate text once, to the terminal and to gen.txt.

    Decoding is greedy, so the same command on the same machine gives the same text.

    Example: `veizik run smollm2_135m "The capital of France is" --out paris`
    """
    _refuse_extra_arguments(command, model, prompt)
    for option, number in (
        ("--temperature", temperature),
        ("--top-p", top_p),
        ("--video-fps", video_fps),
    ):
        if number is not None and math.isnan(number):
            raise UsageError(f"{option} is not a number.", "See `veizik run --help`.")
    folders = Folders.choose(out, name, resume, resume_from)
    settings = RunSettings(
        mode=None if mode is None else find_mode(mode).name,
        prompt=_prompt(prompt, prompt_file),
        tokens=tokens,
        ignore_eos=ignore_eos or None,
        chat=chat or None,
        seed=seed,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        weights=str(user_path(weights)) if weights else None,
        context=context,
        threads=threads,
        gpu=gpu,
        checkpoint_every=checkpoint_every,
        image=[str(user_path(path)) for path in image] if image else None,
        video=str(user_path(video)) if video else None,
        image_max_pixels=image_max_pixels,
        video_max_pixels=video_max_pixels,
        video_fps=video_fps,
    )
    if _ignores_stdin(prompt_file, *(image or ()), video):
        console.warn(
            "`run` does not read the piped input. To add it to a question, use "
            f'`veizik chat {shlex.quote(model)} "QUESTION"`. --prompt-file - makes it the prompt.'
        )
    if as_json:
        pieces: list[str] = []
        record = runner.run(
            Site.locate(), model, settings, folders, pieces.append, console.REPORTER
        )
        text = "".join(pieces)
        console.say_json(record | {"text": text})
    else:
        record, text = stream_run(Site.locate(), model, settings, folders)
    if record["finish_reason"] == "stop" and not (text.strip() or record["settings"].get("chat")):
        console.note(
            "The model added nothing: `run` continues a text, and this one looked finished.\n"
            f'To ask a question, use `veizik chat {record["model"]} "QUESTION"`, or add --chat.'
        )


def _ignores_stdin(*inputs: str | Path | None) -> bool:
    """Return whether text is piped in, and none of the files that the run reads is that pipe."""
    for name in filter(None, inputs):
        with suppress(OSError, ValueError):
            if name == "-" or os.path.samestat(Path(name).stat(), os.fstat(0)):
                return False
    return stdin_has_text()


def _hint(command: typer.Context, option: str) -> str:
    """Name the other commands that have this option, or else the nearest one that `run` has."""
    from difflib import get_close_matches

    if others := [f"`veizik {name}`" for name in command.obj(option)]:
        return f"It is an option of {' and '.join(others)}. See `veizik run --help`."
    own = [name for each in command.command.params for name in each.opts if name.startswith("--")]
    typed = option.lstrip("-").lower().replace("_", "-")
    names = [name[2:] for name in own]
    near = get_close_matches(typed, names, 1, 0.75) or [n for n in names if n.startswith(typed)]
    guess = f"Did you mean --{near[0]}? " if near else ""
    return f"{guess}See `veizik run --help`."


def _refuse_extra_arguments(command: typer.Context, model: str, prompt: str | None) -> None:
    """Raise UsageError for extra words and unknown options, which arrive as arguments."""
    rest = command.args
    literal = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    for word in (model, prompt or "", *rest):
        if (option := _OPTION.fullmatch(word)) and word not in literal:
            raise does_not_apply(option.group(1), _hint(command, option.group(1)))
    if rest:
        raise UsageError(f"{rest[0]!r} comes after the prompt.", "Put the whole prompt in quotes.")


def _prompt(text: str | None, file: str | None) -> str | None:
    if text is not None and file is not None:
        raise UsageError("There is both a prompt and --prompt-file.", "Give one of them.")
    if file == "-":
        text = read_stdin("prompt on stdin")
    elif file is not None:
        text = read_prompt_file(user_path(file), "prompt file")
    elif text is not None:
        text = argument_text(text, "prompt")
    if text == "":
        raise UsageError("The prompt is empty.", "Give some text to continue.")
    return text
