"""`veizik models`, `show`, `pull`, `import` and `remove`."""

import json
import shlex
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from veizik.cli import console
from veizik.cli.shared.options import ModelName, ModeOption
from veizik.cli.shared.pulling import pull_model
from veizik.cli.shared.system import SystemFlag, site_of_imports, site_to_change
from veizik.guard.engine import check_engine, known_models
from veizik.library.pruning import disk_use
from veizik.library.summary import Summaries, details
from veizik.model.kinds import CHAT, first_command
from veizik.model.lookup import KnownModels
from veizik.model.templates import warn_if_no_template
from veizik.site import Site
from veizik.site.folders import POLICY_FILE
from veizik_base.errors import InputError, UsageError
from veizik_base.files import user_path
from veizik_base.hints import Hint, InstallCommand
from veizik_base.report import format_size


def models(as_json: console.JsonFlag = False) -> None:
    """List the models, what they can do, and which weights are on this machine.

    Example: `veizik models --json`
    """
    site = Site.locate()
    known = known_models(site)
    rows = [asdict(model) for model in Summaries(known).all(console.REPORTER)]
    if as_json:
        console.say_json(rows)
        return
    console.table(
        [
            (
                row["key"],
                row["name"] if row["name"] != row["key"] else "-",
                _source(row),
                _size(row["download_bytes"]),
                _context(row),
                _abilities(row),
                ", ".join(row["types"]) or "-",
                _size(row["bytes"]),
            )
            for row in rows
        ],
        ("MODEL", "NAME", "FROM", "DOWNLOAD", "CONTEXT", "ABILITIES", "WEIGHTS HERE", "SIZE"),
    )
    if total := disk_use(known):
        console.say(
            f"Total: {format_size(total)} on disk. `veizik prune` frees what is not needed."
        )
    with suppress(InputError, UsageError):  # The commands that need config.toml report these.
        for alias, target in known.config.aliases.items():
            console.note(f"{alias} is config.toml's alias for {target}.", "dim")
        for warning in known.names.idle_tables(known.config):
            console.warn(warning)
    if (policy := site.policy).models is not None:
        allowed = ", ".join(policy.models) or "none of these"
        console.note(f"The policy in {POLICY_FILE} allows {allowed}.")
    if not any(row["weights"] for row in rows):
        rest = " fetches one; `veizik fit MODEL` says if it fits."
        console.note(Hint(InstallCommand("pull MODEL"), rest), "dim")


def list_(as_json: console.JsonFlag = False) -> None:
    """The same as `models`.

    Example: `veizik list`
    """
    models(as_json)


def show(model: ModelName, as_json: console.JsonFlag = False) -> None:
    """Describe one model: its source, context, abilities, downloads and files.

    Example: `veizik show qwen35_4b`
    """
    known = known_models(Site.locate())
    row = details(model, known)
    if as_json:
        console.say_json(row)
        return
    lines = [
        ("Model", row["key"]),
        ("Name", row["name"]),
        ("Kind", row["kind"]),
        ("From", _source(row)),
        ("Origin", row["origin"]),
        ("Revision", row["revision"]),
        ("Adapter over", row["base"]),
        ("Architecture", row["architecture"]),
        ("Licence", row["licence"]),
        ("Context", row["context"] and f"{_context(row)} tokens"),
        ("Abilities", _abilities(row)),
    ]
    for name, value in row["settings"].items():
        text = json.dumps(value, ensure_ascii=False)
        lines.append(("Setting", f"{name} = {text[:200]}{'...' * (len(text) > 200)}"))
    for mode, size in row["mode_download_bytes"].items():
        lines.append(("Download", size and f"{format_size(size)} for {mode}"))
    for file in row["files"]:
        kind = file["type"] if file["role"] == "model" else file["role"]
        lines.append(("File", f"{kind}, {format_size(file['size'])}, {file['path']}"))
    console.table([line for line in lines if line[1]])
    if not row["files"]:
        console.note("No weights of it are on this machine.", "dim")


def _source(row: dict[str, Any]) -> str:
    place = ("hub" if row["revision"] else "local") if row["local"] else "catalogue"
    notes = () if row["local"] else ("private" * row["private"], row["version"])
    marks = ("withdrawn" * row["withdrawn"], "not in licence" * (row["covered"] is False))
    return ", ".join(filter(None, (place, *notes, *marks)))


def _size(size: int | None) -> str:
    return format_size(size) if size else "-"


def _context(row: dict[str, Any]) -> str:
    return f"{row['context']:,}" if row["context"] else "-"


def _abilities(row: dict[str, Any]) -> str:
    words = {"thinking": "thinking", "vision": "images", "video": "video", "tools": "tools"}
    first = "text" if row["kind"] == CHAT else row["kind"]
    return ", ".join([first, *(word for key, word in words.items() if row.get(key))])


def pull(
    model: ModelName,
    mode: ModeOption = None,
    save_as: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="A name for a repository's model.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--from", metavar="FOLDER", readable=False, help="Copy the files from here."),
    ] = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Fetch a model's weights from Hugging Face or its publisher, and check them.

    MODEL is a catalogue model, which is checked against the signed catalogue. It can also be any
    GGUF repository, as `OWNER/REPO` or `OWNER/REPO:QUANT`, or a checkpoint that `convert` takes.
    The first pull pins a repository's digests.

    An interrupted download is resumed. Files that are already here are checked and repaired.
    `download_connections` and `download_rate` in config.toml limit a download.

    Example: `veizik pull qwen35_4b --mode quality`
    """
    from veizik.library.pull import require_pullable

    if not system:  # No one should ask the administrator for what the policy forbids.
        own = Site.locate()
        model = own.config.target(model)  # The administrator does not have this account's aliases.
        require_pullable(own, model, save_as)
    folder = user_path(folder) if folder else None
    options = {"--mode": mode, "--as": save_as, "--from": folder}
    given = (str(word) for option in options.items() if option[1] for word in option)
    site = site_to_change(system, shlex.join(["pull", model, *given]))
    pull_model(model, mode, site=site, save_as=save_as, folder=folder, as_json=as_json)


def import_(
    name: Annotated[
        str | None,
        typer.Argument(help="A new name, or a catalogue model's. With --from, the models folder."),
    ] = None,
    path: Annotated[
        Path | None,
        typer.Argument(readable=False, help="A GGUF file, or a checkpoint, GGUF or PEFT folder."),
    ] = None,
    projector: Annotated[
        Path | None, typer.Option(readable=False, help="The model's mmproj file, for images.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="PATH is a LoRA adapter for this model.")
    ] = None,
    program: Annotated[
        Literal["ollama", "lmstudio"] | None,
        typer.Option("--from", case_sensitive=False, help="Import all of this program's models."),
    ] = None,
    copy: Annotated[
        bool, typer.Option("--copy", help="Keep a copy, so that the originals can be deleted.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Trust your own weights. They stay where they are, and are checked at every start.

    Weights with a projector take images. With a catalogue model's name and shapes, they also get
    that model's options.

    Example: `veizik import my-tune ./my-tune-Q4_K_M.gguf`
    """
    from veizik.library.importing import import_weights
    from veizik.library.other_programs import import_from

    site, reporter = site_of_imports(system, "import NAME PATH"), console.REPORTER
    if base is not None and (program or projector):
        raise UsageError("--base takes no --from or --projector.", "It uses the base's projector.")
    if base is not None and name is not None and path:
        from veizik.library.adapters import import_adapter

        known = KnownModels(check_engine(site).catalogue, site)
        imported = [import_adapter(known, name, user_path(path), base, reporter, copy=copy)]
    elif program and not path and not projector:
        known, folder = KnownModels(check_engine(site).catalogue, site), name and user_path(name)
        imported = import_from(known, program, folder or None, reporter, copy=copy)
    elif not program and name is not None and path:
        known = KnownModels(check_engine(site).catalogue, site)
        paths = user_path(path), user_path(projector) if projector else None
        imported = [import_weights(known, name, *paths, reporter, copy=copy)]
    else:
        raise UsageError(
            "--from takes one folder at most." if program else "Give a name and a path.",
            "Use `veizik import NAME PATH`, or `veizik import --from ollama|lmstudio [FOLDER]`.",
        )
    if known.store.serves_others:  # Other accounts can't convert a checkpoint for themselves.
        from veizik.library.pull import Puller

        for model in imported:
            Puller(site, reporter).prepare(model)
    for model in imported:
        warn_if_no_template(model, reporter)
    if imported and imported[0].borrows_name:
        console.warn(
            f"These are not the shapes of {imported[0].key}, so they don't take its options."
        )
    if as_json:
        rows = [asdict(Summaries(known).of(model)) for model in imported]
        console.say_json(rows if program else rows[0])
        return
    for model in imported:
        console.say(f"Imported {model.key}:")
        for variant in model.variants:
            console.say(f"  {variant.type}, {format_size(variant.size)}, {variant.path}")
        if model.settings:
            console.say(f"  settings: {', '.join(model.settings)}")
    if first := min(imported, key=lambda model: model.kind != CHAT, default=None):
        console.note(f"Try: {first_command(first.key, first.kind)}", "dim")
