"""The commands `install`, `update`, `rollback`, `repair` and `uninstall`."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.credentials import KeyOption, PasswordFlag, read_credentials
from veizik.cli.shared.packs import Backend, read_channel, read_version
from veizik.cli.shared.system import SystemFlag, site_of_engine, site_to_change
from veizik.site import Site
from veizik_base.errors import VeizikError
from veizik_base.hints import Hint, InstallCommand, LicenceCommand, run
from veizik_base.report import format_size
from veizik_manifests.manifest import ENGINE_PRODUCT

if TYPE_CHECKING:
    from veizik.library.packages import ModelChange
    from veizik_installer.installer import InstallResult
    from veizik_installer.updates import Updates

_UPDATE = InstallCommand("update")


def install(
    what: Annotated[
        str,
        typer.Argument(
            metavar="[qwen|MODEL]",
            help="The engine alone, or the engine and a model's weights.",
            show_default=False,
        ),
    ] = ENGINE_PRODUCT,
    source: Annotated[
        str | None, typer.Option(help="github:OWNER/REPO, an https:// mirror or a folder.")
    ] = None,
    root_sha256: Annotated[
        str | None, typer.Option(metavar="HEX", help="The publisher's root of trust.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(metavar="X.Y.Z", help="Default: the newest that runs here.")
    ] = None,
    backend: Annotated[
        Backend | None, typer.Option(help="Default: the installed one, or what suits this machine.")
    ] = None,
    channel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Follow this channel as well as stable.")
    ] = None,
    hold: Annotated[
        bool | None,
        typer.Option("--hold/--no-hold", help="Keep `update` from changing this engine, or stop."),
    ] = None,
    key: KeyOption = None,
    password_stdin: PasswordFlag = False,
    replace_source: Annotated[
        bool, typer.Option("--replace-source", help="Change to another publisher.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Download, check and install the engine. The source, its root and the channel are remembered.

    With --key it also activates this device, as a private model requires. A private
    GitHub repository needs GITHUB_TOKEN.

    Example: `veizik install --source github:acme/engine --root-sha256 HEX`
    """
    from veizik.device import installing
    from veizik_installer.updates import model_updates

    request = installing.Request(
        source=source,
        root_sha256=root_sha256,
        version=None if version is None else read_version(version),
        backend=backend,
        channel=None if channel is None else read_channel(channel),
        hold=hold,
        replace_source=replace_source,
    ).under(Site.own().policy)  # No one should ask the administrator for what the policy forbids.
    if (site := site_to_change(system, "install")).read_only:
        site = Site.own()
    credentials = read_credentials(key, password_stdin)
    _refresh_own_publisher(site)
    outcome = installing.install(site, request, console.REPORTER)
    if not as_json:
        _report(outcome, False, "Installed {} in {}", "{} is already installed in {}")
    if credentials:
        _activate(site, *credentials)
    if what.lower() != ENGINE_PRODUCT:
        from veizik.cli.shared.pulling import pull_model

        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            pull_model(what, site=site)
    if as_json:
        _report_json(outcome)
    elif what.lower() == ENGINE_PRODUCT and model_updates(outcome.installed):
        console.note(Hint(_UPDATE, " brings this machine's models up to date."), "dim")
    elif outcome.before is None and not credentials:
        rest = ", unless `veizik status` says that it is active."
        console.note(Hint("Next: ", LicenceCommand("activate"), rest), "dim")


def update(
    check: Annotated[
        bool, typer.Option("--check", help="Only say what is new, and learn what is withdrawn.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Update the engine and the models that you have pulled.

    A running `serve MODEL` keeps the old version until you restart it.

    Example: `veizik update`
    """
    from veizik.device import installing
    from veizik.library.packages import Packages

    site = site_of_engine(system, "update --check" if check else "update")
    _refresh_own_publisher(site)
    if check:
        _report_updates(installing.check(site, console.REPORTER), as_json)
        return
    outcome = installing.update(site, console.REPORTER)
    if not as_json:
        unchanged = "{} is held" if outcome.installed.held else "{} is up to date"
        _report(outcome, False, "Updated to {} in {}", unchanged)
    changes, failures = Packages(site, console.REPORTER).update()
    if as_json:
        _report_json(outcome, changes)
    for change in () if as_json else changes:
        console.say(f"Updated {change.key} from {change.version_before} to {change.version}")
    for failure in failures[:-1]:
        console.error(failure.message, failure.hint)
    if failures:
        raise failures[-1]


def rollback(
    model: Annotated[
        str | None, typer.Argument(help="One of the publisher's own models. Default: the engine.")
    ] = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Go back to the engine, or a model's version, that was in use before. Needs no network.

    Example: `veizik rollback`
    """
    from veizik.device import installing

    site = site_of_engine(system, shlex.join(filter(None, ("rollback", model))))
    if model is None:
        text = "Rolled back to {} in {}"
        installing.rollback(site, console.REPORTER, lambda it: _report(it, as_json, text, text))
        return
    from veizik.library.packages import Packages

    def report(change: "ModelChange") -> None:
        if as_json:
            console.say_json(asdict(change))
        else:
            console.say(f"Rolled {change.key} back to {change.version}")

    Packages(site, console.REPORTER).rollback(model, report)


def repair(system: SystemFlag = False, as_json: console.JsonFlag = False) -> None:
    """Restore the engine's files, from the kept archive if it is sound and else from the source.

    Example: `veizik repair`
    """
    from veizik.device import installing

    site = site_of_engine(system, "repair")
    _refresh_own_publisher(site)
    outcome = installing.repair(site, console.REPORTER)
    _report(outcome, as_json, "Repaired {} in {}", "{} is sound; there was nothing to repair")
    if outcome.installed.withdrawn:
        console.warn(Hint("This version is withdrawn, so it won't start. ", run(_UPDATE)))


def uninstall(
    weights: Annotated[
        bool, typer.Option("--weights", help="Also delete downloaded and converted weights.")
    ] = False,
    activation: Annotated[
        bool, typer.Option("--activation", help="Also give up this device's seat and lease.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Remove the engine. Weights and activation are kept unless you ask.

    Example: `veizik uninstall --weights --activation`
    """
    from veizik.device import installing
    from veizik.library.deletion import Removal, no_pull_of, pulled_names, remove_all

    site = _site_to_uninstall(system, leftovers=weights or activation)
    with no_pull_of(site, pulled_names(site) if weights else ()):
        removed = installing.uninstall(site, console.REPORTER, models=weights, seat=activation)
        removal = remove_all(site, console.REPORTER) if weights else Removal()
    removal.explain(console.REPORTER)
    if as_json:
        packs = [{"engine_version": pack.version, "backend": pack.backend} for pack in removed]
        asked = {"weights": weights, "activation": activation}
        console.say_json({"removed": packs, **asked, **removal.to_json()})
        return
    names = ", ".join(f"{pack.version} ({pack.backend})" for pack in removed)
    console.say(f"Removed engine {names}." if removed else "No engine is installed.")
    if weights:
        console.say(f"Removed the weights, which freed {format_size(removal.freed)}.")
    if activation:
        console.say("This device is no longer activated.")
    kept = [name for name, gone in (("weights", weights), ("activation", activation)) if not gone]
    if removed and kept:
        # No mark words this command, since the system install is gone by now.
        again = "veizik install --system" if system else "veizik install"
        console.note(f"Kept: {' and '.join(kept)}. `{again}` brings the engine back.", "dim")


def _site_to_uninstall(system: bool, *, leftovers: bool) -> Site:
    """Return the account's own folders. Even root removes the system's only with --system."""
    if system:
        return site_to_change(system, "uninstall")
    own = Site.own()
    if Site.locate().system and not (leftovers and own.data.exists()):
        from veizik.site.system import left_to_administrator

        raise left_to_administrator("uninstall")
    return own


def _activate(site: Site, key: str, password: str) -> None:
    from veizik.device.licensee import Licensee

    licensee = Licensee.current(site)
    with licensee.connect() as client:
        standing = licensee.device().activate(client, key, password, licensee.key_place(None))
    lease = standing.require()
    console.note(f"Activated on the {lease.plan} plan ({lease.owner}).")
    for warning in filter(None, (standing.message, standing.expiry_notice)):
        console.warn(warning)


def _refresh_own_publisher(site: Site) -> None:
    """Re-sign the metadata of the publisher that `quickstart` made, if that is due."""
    if site.embedded.is_dir():
        from veizik.vendor.quickstart import refresh_metadata_if_due

        try:
            refresh_metadata_if_due(site, console.REPORTER)
        except VeizikError as error:  # The command may have no need of that publisher.
            console.warn(f"This machine's own publisher was not refreshed. {error.message}")


def _report(outcome: "InstallResult", as_json: bool, changed: str, unchanged: str = "") -> None:
    if as_json:
        _report_json(outcome)
        return
    installed = outcome.installed
    name = f"engine {installed.pack.version} ({installed.pack.backend})"
    text = (changed if outcome.changed else unchanged).format(name, installed.path)
    console.say(text[0].upper() + text[1:])


def _report_json(outcome: "InstallResult", models: Sequence["ModelChange"] = ()) -> None:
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


def _report_updates(found: "Updates", as_json: bool) -> None:
    installed = found.installed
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
    for name, current, offered, withdrawn in rows:
        outlook = f"can be replaced by {offered}" if offered else "nothing replaces it"
        console.say(f"{name} {current}{' is withdrawn, and' if withdrawn else ''} {outlook}.")
    if not rows:
        console.say("Everything is up to date.")
    elif found.waiting:
        console.note(run(_UPDATE), "dim")
