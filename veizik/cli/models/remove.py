"""`veizik remove`, `rm` and `prune`."""

import shlex
from typing import Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.options import ModelName
from veizik.cli.shared.system import SystemFlag, site_of_imports
from veizik.guard.engine import known_models
from veizik.library import pruning
from veizik.library.deletion import Removal
from veizik.library.removal import remove_mode, remove_model
from veizik.model.modes import find_mode
from veizik_base.errors import UsageError
from veizik_base.report import format_size

_RemovedMode = Annotated[
    str | None, typer.Option(help="Delete only the weights that this mode runs on.")
]


def remove(
    model: ModelName,
    mode: _RemovedMode = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Delete a model's downloads and converted files, and forget its import.

    The originals of an import, and files that another program downloaded, are never deleted.

    Example: `veizik remove qwen35_9b`
    """
    site = site_of_imports(
        system, shlex.join(["remove", model, *(("--mode", mode) if mode else ())])
    )
    if (alias := site.config.alias(model)) and model not in known_models(site).store.recorded():
        raise UsageError(
            f"{alias} is only an alias of {site.config.target(alias)}, so nothing was removed.",
            "Delete its table from config.toml, or remove the model by its own name.",
        )
    chosen = None if mode is None else find_mode(mode)
    if chosen:
        key, removal = remove_mode(known_models(site), model, chosen, console.REPORTER)
    else:
        key, removal = remove_model(known_models(site), model, console.REPORTER)
    what = f"{key} in mode {chosen.name}" if chosen else key
    if as_json:
        console.say_json({"key": key, **(removal or Removal()).to_json()})
    elif removal is None:
        console.say(f"There are no weights for {what} on this machine.")
    elif removal.freed or not chosen:
        console.say(f"Removed {what}, which freed {format_size(removal.freed)}.")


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


def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the files.")] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Free disk space: delete stopped downloads, weights that no model uses, and saved prompts.

    Every model still runs afterwards.

    Example: `veizik prune --dry-run`
    """
    known = known_models(site_of_imports(system, "prune"))
    found = pruning.prune(known, console.REPORTER, dry_run=dry_run)
    size = sum(each.size for each in found)
    if as_json:
        files = [each.to_json() for each in found]
        console.say_json({"dry_run": dry_run, "freed_bytes": size, "files": files})
    elif found:
        console.table([(format_size(each.size), each.what, each.path) for each in found])
        console.say(f"{'This would free' if dry_run else 'Freed'} {format_size(size)}.")
    else:
        console.say("There is nothing to prune.")
