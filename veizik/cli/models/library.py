"""`veizik models`, `show`, `pull`, `import` and `remove`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from veizik.cli import console
from veizik.cli.shared.options import ModelName, ModeOption
from veizik.cli.shared.pulling import pull_model
from veizik.cli.shared.system import SystemFlag, home_of_imports, home_to_change
from veizik.guard.engine import check_engine, current_catalogue
from veizik.library.library import find_entry, known_models
from veizik.library.removal import remove_mode, remove_model
from veizik.library.store import WeightsStore
from veizik.library.summary import details, summarise
from veizik.model.kinds import CHAT, first_command
from veizik.model.modes import find_mode
from veizik.site.config import Config, load_policy
from veizik.site.home import POLICY_FILE, Home
from veizik_base.errors import InputError, IntegrityError, MachineError, UsageError
from veizik_base.files import user_path
from veizik_base.report import format_size

_RemovedMode = Annotated[
    str | None, typer.Option(help="Delete only the weights that this mode runs on.")
]


def models(as_json: console.JsonFlag = False) -> None:
    """List the models, what they can do, and which weights are on this machine.

    Example: `veizik models --json`
    """
    home = Home.locate()
    store, catalogue, rows = WeightsStore(home), current_catalogue(home), []
    for model in known_models(catalogue, store):
        try:
            rows.append(summarise(find_entry(catalogue, store, model.key), store))
        except (IntegrityError, MachineError) as error:
            console.warn(f"{model.key} is left out. {error.message} {error.hint}")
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
    with suppress(InputError, UsageError):  # The commands that need config.toml report these.
        for alias, target in Config.load(home).aliases.items():
            console.note(f"In chat and serve, {alias} is config.toml's alias for {target}.", "dim")
    if (policy := load_policy()) and policy.models is not None:
        allowed = ", ".join(policy.models) or "none of these"
        console.note(f"The policy in {POLICY_FILE} allows {allowed}.")
    if not any(row["weights"] for row in rows):
        console.note("`veizik pull MODEL` fetches one; `veizik fit MODEL` says if it fits.", "dim")


def list_(as_json: console.JsonFlag = False) -> None:
    """The same as `models`.

    Example: `veizik list`
    """
    models(as_json)


def show(model: ModelName, as_json: console.JsonFlag = False) -> None:
    """Describe one model: its source, context, abilities, downloads and files.

    Example: `veizik show qwen35_4b`
    """
    home = Home.locate()
    store = WeightsStore(home)
    row = details(find_entry(current_catalogue(home), store, model), store)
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
        ("Architecture", row["architecture"]),
        ("Licence", row["licence"]),
        ("Context", row["context"] and f"{_context(row)} tokens"),
        ("Abilities", _abilities(row)),
    ]
    for mode, size in row["mode_download_bytes"].items():
        lines.append(("Download", size and f"{format_size(size)} for {mode}"))
    for file in row["files"]:
        kind = file["type"] if file["role"] == "model" else file["role"]
        lines.append(("File", f"{kind}, {format_size(file['size'])}, {file['path']}"))
    console.table([line for line in lines if line[1]])
    if not row["files"]:
        console.note("No weights of it are on this machine.", "dim")


def _source(row: dict[str, Any]) -> str:
    if row["local"]:
        return "hub" if row["revision"] else "local"
    notes = filter(None, ("private" if row["private"] else "", row["version"]))
    return ", ".join(["catalogue", *notes])


def _size(size: int | None) -> str:
    return format_size(size) if size else "-"


def _context(row: dict[str, Any]) -> str:
    return f"{row['context']:,}" if row["context"] else "-"


def _abilities(row: dict[str, Any]) -> str:
    words = {"thinking": "thinking", "vision": "images", "video": "video"}
    first = "text" if row["kind"] == CHAT else row["kind"]
    return ", ".join([first, *(word for key, word in words.items() if row[key])])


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
    GGUF repository, as `OWNER/REPO` or `OWNER/REPO:QUANT`, whose digests the first pull pins.

    An interrupted download is resumed. Files that are already here are checked and repaired.

    Example: `veizik pull qwen35_4b --mode quality`
    """
    from veizik.library.pull import require_pullable

    if not system:  # No one should ask the administrator for what the policy forbids.
        require_pullable(Home.locate(), model, save_as)
    folder = user_path(folder) if folder else None
    options = {"--mode": mode, "--as": save_as, "--from": folder}
    given = (str(word) for option in options.items() if option[1] for word in option)
    home = home_to_change(system, shlex.join(["pull", model, *given]))
    pull_model(model, mode, home=home, save_as=save_as, folder=folder, as_json=as_json)


def import_(
    name: Annotated[
        str | None,
        typer.Argument(help="A new name, or a catalogue model's. With --from, the models folder."),
    ] = None,
    path: Annotated[
        Path | None,
        typer.Argument(readable=False, help="A GGUF file, or a checkpoint or GGUF folder."),
    ] = None,
    projector: Annotated[
        Path | None, typer.Option(readable=False, help="The model's mmproj file, for images.")
    ] = None,
    program: Annotated[
        Literal["ollama", "lmstudio"] | None,
        typer.Option("--from", case_sensitive=False, help="Import all of this program's models."),
    ] = None,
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

    home, reporter = home_of_imports(system, "import NAME PATH"), console.REPORTER
    store = WeightsStore(home)
    if program and not path and not projector:
        folder = user_path(Path(name)) if name else None
        entries = import_from(check_engine(home).catalogue, store, program, folder, reporter)
    elif not program and name is not None and path:
        paths = user_path(path), user_path(projector) if projector else None
        entries = [import_weights(check_engine(home).catalogue, store, name, *paths, reporter)]
    else:
        raise UsageError(
            "--from takes one folder at most." if program else "Give a name and a path.",
            "Use `veizik import NAME PATH`, or `veizik import --from ollama|lmstudio [FOLDER]`.",
        )
    if store.serves_others:  # Other accounts can't convert a checkpoint for themselves.
        from veizik.library.pull import prepare

        for entry in entries:
            prepare(check_engine(home), store, entry, None, reporter)
    key = entries[0].model.key
    if entries[0].shadows_catalogue:
        console.warn(f"These are not the shapes of {key}, so they don't take its options.")
    if as_json:
        rows = [summarise(entry, store) for entry in entries]
        console.say_json(rows if program else rows[0])
        return
    for entry in entries:
        console.say(f"Imported {entry.model.key}:")
        for original in entry.imported:
            console.say(f"  {original.type}, {format_size(original.size)}, {original.path}")
    first = min((each.model for each in entries), key=lambda model: model.kind != CHAT)
    console.note(f"Try: {first_command(first.key, first.kind)}", "dim")


def remove(
    model: ModelName,
    mode: _RemovedMode = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Delete a model's downloads and converted files, and forget its import.

    Imported files are never deleted.

    Example: `veizik remove qwen35_9b`
    """
    home = home_of_imports(
        system, shlex.join(["remove", model, *(("--mode", mode) if mode else ())])
    )
    chosen = None if mode is None else find_mode(mode)
    catalogue, store = current_catalogue(home), WeightsStore(home)
    if chosen:
        key, freed = remove_mode(catalogue, store, model, chosen, console.REPORTER)
    else:
        key, freed = remove_model(catalogue, store, model, console.REPORTER)
    if any(each.key == key and each.packaged for each in catalogue.models):
        from veizik.library.packages import Packages

        Packages(home, console.REPORTER).forget_removed()
    what = f"{key} in mode {chosen.name}" if chosen else key
    if as_json:
        console.say_json({"key": key, "freed_bytes": freed or 0})
    elif freed is None:
        console.say(f"There are no weights for {what} on this machine.")
    elif freed or not chosen:
        console.say(f"Removed {what}, which freed {format_size(freed)}.")


def rm(
    model: ModelName,
    mode: _RemovedMode = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """The same as `remove`.

    Example: `veizik rm qwen35_9b --mode quality`
    """
    remove(model, mode, system, as_json)
