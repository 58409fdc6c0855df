"""The `quickstart` command."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from veizik.cli import console
from veizik.cli.console import REPORTER
from veizik.cli.shared.options import GpuOption
from veizik.cli.shared.packs import ArchiveDigest, ArchiveFile
from veizik.cli.shared.running import stream_run
from veizik.guard.engine import check_engine
from veizik.model.kinds import CHAT, EMBEDDING
from veizik.run.folders import Folders, default_base
from veizik.site import EMBEDDED_SERVICE, Site
from veizik.vendor import quickstart as steps
from veizik.vendor.quickstart import FIRST_CHOICE, QUERY, QUESTION, SECOND_CHOICE
from veizik_base.errors import UsageError
from veizik_base.files import user_path
from veizik_base.hints import Hint, LicenceCommand

_STEPS = 4


def quickstart(
    model: Annotated[
        str | None, typer.Option(help=f"Default: {FIRST_CHOICE}, or else {SECOND_CHOICE}.")
    ] = None,
    backend: Annotated[
        Literal["auto", "cpu", "vulkan", "cuda"],
        typer.Option(help="auto keeps what is installed, or takes Vulkan for a graphics card."),
    ] = "auto",
    gpu: GpuOption = None,
    build: Annotated[
        bool, typer.Option("--build", help="Compile the engine, which takes minutes.")
    ] = False,
    archive: ArchiveFile = None,
    archive_sha256: ArchiveDigest = None,
) -> None:
    """Go from nothing to a model's answer: get and sign an engine, activate, fetch, run.

    It downloads llama.cpp's own build, or compiles one if GitHub can't be reached. A later call
    skips what is done.

    Example: `veizik quickstart --model qwen35_4b`
    """
    given = None
    if archive or archive_sha256 is not None:
        from veizik.vendor.packs import Archive

        given = Archive.given(user_path(archive) if archive else None, archive_sha256)
    if build and given:
        raise UsageError("--build and --archive are two ways to get an engine.", "Choose one.")
    site = Site.locate()
    if backend == "cpu" and gpu not in (None, "none"):
        raise UsageError("--gpu needs a Vulkan or CUDA engine.", "Leave out --backend cpu.")
    wanted = backend if backend != "auto" else None if given else steps.backend_for(site, gpu)
    plan = steps.plan_engine(site, wanted, build, given, REPORTER)
    key = steps.choose_model(site, model, plan, REPORTER)

    _step(1, "Engine")
    if plan:
        steps.make_and_install(site, plan, REPORTER)
    engine = check_engine(site)
    installed = engine.installed
    signed = " and signed by this machine" * (installed.licence_service == EMBEDDED_SERVICE)
    console.note(
        f"Engine {installed.pack.version} ({installed.pack.backend}) is installed{signed}."
    )

    _step(2, "Licence")
    chosen = steps.license_model(site, engine, key, REPORTER)
    console.note("This device is activated.")

    _step(3, f"Weights for {chosen.name}")
    if weights := steps.fetch_weights(site, chosen, REPORTER):
        console.note(f"They match the signed catalogue: {weights}")

    if chosen.kind == CHAT:
        _step(4, QUESTION)
        folders = Folders(default_base() / "quickstart")
        stream_run(site, key, steps.question_for(chosen, weights, gpu), folders)
    else:
        _step(4, f"How well does each sentence match this? {QUERY}")
        for score, sentence in steps.rank_sentences(site, key, weights, gpu, REPORTER):
            console.say(f"{score:5.2f}  {sentence}")
    _what_next(key, chosen.kind, steps.own_credentials(site, installed))
    if gpu is not None:
        line = f"gpu = {json.dumps(gpu)}"
        console.note(f"To keep --gpu, put `{line}` in {site.config_folder / 'config.toml'}")


def _step(number: int, title: str) -> None:
    console.note(f"\n[{number}/{_STEPS}] {title}", "bold")


def _what_next(key: str, kind: str, credentials: Path | None) -> None:
    program, found = Path(sys.argv[0]).absolute(), shutil.which("veizik")
    console.note("\nWhat to try next", "bold")
    if program.name == "veizik" and not (found and program.samefile(found)):
        console.note(f'  export PATH={shlex.quote(str(program.parent))}{os.pathsep}"$PATH"')
    own = {
        CHAT: [
            (f'chat {key} "Why is the sky blue?"', "one answer"),
            (f"chat {key}", "a conversation"),
        ],
        EMBEDDING: [(f'embed {key} "Hello"', "a vector")],
    }
    for command, purpose in (
        *own.get(kind, []),
        ("serve", "every model, in OpenAI's and Ollama's APIs"),
        ("fit qwen35_9b", "whether a larger model fits here"),
        ("doctor", "a check of this install"),
    ):
        console.note(f"  veizik {command:42}# {purpose}")
    if credentials:
        first, second = LicenceCommand("deactivate"), LicenceCommand("activate")
        console.note(Hint("To try activation by hand, run ", first, ", then ", second, "."))
        console.note(f"The licence's key and password are in {credentials}")
