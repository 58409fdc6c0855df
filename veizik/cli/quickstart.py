"""The `quickstart` command."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from veizik.cli import console
from veizik.cli.console import REPORTER
from veizik.cli.shared.packs import ArchiveDigest, ArchiveFile
from veizik.cli.shared.running import stream_run
from veizik.device.lease import require_lease
from veizik.guard.engine import check_engine
from veizik.guard.verify import guard
from veizik.library import pull
from veizik.library.library import find_entry
from veizik.library.store import WeightsStore
from veizik.model.kinds import CHAT, EMBEDDING
from veizik.model.modes import DEFAULT_MODE, MODES
from veizik.run.folders import Folders, default_base
from veizik.run.settings import RunSettings
from veizik.site.home import EMBEDDED_SERVICE, Home
from veizik.vendor.quickstart import (
    FIRST_CHOICE,
    SECOND_CHOICE,
    activate,
    choose_model,
    make_and_install,
    plan_engine,
)
from veizik_base.errors import UsageError
from veizik_base.files import user_path

_QUESTION = "What is the capital of France, and what is it known for? Answer in two sentences."
_QUERY = "What is the capital of France?"
_SENTENCES = ["Cats sleep a lot.", "Paris is the capital of France.", "Lyon lies on the Rhône."]
_STEPS = 4


def quickstart(
    model: Annotated[
        str | None, typer.Option(help=f"Default: {FIRST_CHOICE}, or else {SECOND_CHOICE}.")
    ] = None,
    backend: Annotated[
        Literal["auto", "cpu", "vulkan", "cuda"],
        typer.Option(help="auto keeps what is installed, or takes Vulkan if there is a GPU."),
    ] = "auto",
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
    home = Home.locate()
    plan = plan_engine(home, None if backend == "auto" else backend, build, given, REPORTER)
    key = choose_model(home, model, REPORTER)

    _step(1, "Engine")
    if plan:
        make_and_install(home, plan, REPORTER)
    engine = check_engine(home)
    installed = engine.installed
    signed = " and signed by this machine" * (installed.licence_service == EMBEDDED_SERVICE)
    console.note(
        f"Engine {installed.pack.version} ({installed.pack.backend}) is installed{signed}."
    )

    _step(2, "Licence")
    credentials = None
    if installed.licence_service == EMBEDDED_SERVICE and not home.system:
        activate(home, installed, REPORTER)
        credentials = home.embedded_credentials
    store = WeightsStore(home)
    entry = find_entry(engine.catalogue, store, key)
    require_lease(home, installed, entry.licensed_as(engine.catalogue), REPORTER)
    console.note("This device is activated.")

    _step(3, f"Weights for {entry.model.name}")
    weights = None
    if not entry.imported and not home.system:
        pulled = pull.pull(engine, store, entry.model, MODES[DEFAULT_MODE], REPORTER)
        weights = str(pulled.model.path)  # Named, in case VZ_WEIGHTS is set for another model.
        console.note(f"They match the signed catalogue: {weights}")

    if entry.model.kind != CHAT:
        _show_matches(home, key, weights)
        _what_next(key, entry.model.kind, credentials)
        return
    _step(4, _QUESTION)
    # A model that thinks first needs room for that too.
    tokens = 2048 if entry.model.thinking else 128
    settings = RunSettings(_QUESTION, tokens=tokens, chat=True, weights=weights)
    stream_run(home, key, settings, Folders(default_base() / "quickstart"))
    _what_next(key, CHAT, credentials)


def _show_matches(home: Home, key: str, weights: str | None) -> None:
    from veizik.embed.session import match

    _step(4, f"How well does each sentence match this? {_QUERY}")
    path = Path(weights) if weights else None
    verified = guard(home, key, weights=path, kind=None, reporter=REPORTER)
    scores = match(verified, _QUERY, _SENTENCES, REPORTER)
    for score, sentence in sorted(zip(scores, _SENTENCES, strict=True), reverse=True):
        console.say(f"{score:5.2f}  {sentence}")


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
        (f"serve {key}", "an OpenAI-compatible server"),
        ("fit qwen35_9b", "whether a larger model fits here"),
        ("doctor", "a check of this install"),
    ):
        console.note(f"  veizik {command:42}# {purpose}")
    if credentials:
        console.note(
            "To try activation by hand, run `veizik deactivate`, then `veizik activate`.\n"
            f"The licence's key and password are in {credentials}"
        )
