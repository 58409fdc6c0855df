"""Prints what a change of the engine did, and which updates are waiting."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from veizik.cli import console
from veizik_installer.store import Store

if TYPE_CHECKING:
    from veizik.library.packages import ModelChange
    from veizik_installer.installer import InstallResult


def report(outcome: "InstallResult", as_json: bool, changed: str, unchanged: str = "") -> None:
    if as_json:
        report_json(outcome)
        return
    installed = outcome.installed
    name = f"engine {installed.pack.version} ({installed.pack.backend})"
    text = (changed if outcome.changed else unchanged).format(name, installed.path)
    console.say(text[0].upper() + text[1:])


def report_json(outcome: "InstallResult", models: Sequence["ModelChange"] = ()) -> None:
    installed = outcome.installed
    console.say_json(
        {
            "engine_version": installed.pack.version,
            "backend": installed.pack.backend,
            "engine_path": str(installed.path),
            "source": installed.source,
            "root_sha256": installed.root_sha256,
            "changed": outcome.changed or bool(models),
            "version_before": outcome.before and outcome.before.version,
            "channel": installed.channel,
            "held": installed.held,
            "models": [asdict(change) for change in models],
        }
    )


def report_updates(store: Store, as_json: bool, required: str | None) -> None:
    """Say what is new. `required` is the engine version that the policy names."""
    from veizik_installer.updates import check

    found = check(store, console.REPORTER)
    installed = found.installed
    if required == installed.pack.version:
        found = replace(found, held=True)
    elif required:
        found = replace(found, engine=required, held=False)
    version, newer = installed.pack.version, found.engine
    if as_json:
        console.say_json(
            {
                "waiting": found.waiting,
                "engine_version": version,
                "engine_offered": newer,
                "engine_withdrawn": installed.withdrawn,
                "channel": installed.channel,
                "held": found.held,
                "models": [asdict(model) for model in found.models],
            }
        )
        return
    rows = [(it.key, it.installed, it.offered, it.withdrawn) for it in found.models]
    if found.engine or installed.withdrawn:
        name = "The held engine" if found.held else "Engine"
        rows.insert(0, (name, version, newer, installed.withdrawn))
    for name, here, offered, withdrawn in rows:
        news = f"can be replaced by {offered}" if offered else "nothing replaces it"
        console.say(f"{name} {here}{' is withdrawn, and' if withdrawn else ''} {news}.")
    if not rows:
        console.say("Everything is up to date.")
    elif found.waiting:
        console.note("Run `veizik update`.", "dim")
