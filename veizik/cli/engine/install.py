"""The commands `install`, `update`, `rollback`, `repair` and `uninstall`."""

import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.credentials import KeyOption, PasswordFlag, read_credentials
from veizik.cli.shared.engine_reports import report, report_json, report_updates
from veizik.cli.shared.packs import PRODUCT, Backend, read_channel, read_version
from veizik.cli.shared.system import SystemFlag, home_of_engine, home_to_change
from veizik.site.config import load_policy
from veizik.site.home import Home
from veizik_base.errors import InputError, UsageError, VeizikError
from veizik_base.fields import Fields
from veizik_base.files import read_text
from veizik_base.report import format_size
from veizik_installer.store import Origin, Store

# A distributor adds this file to its own wheel.
_DEFAULT_SOURCE = Path(__file__).parents[2] / "default_source.json"


def install(
    what: Annotated[
        str,
        typer.Argument(
            metavar="[qwen|MODEL]",
            help="The engine alone, or the engine and a model's weights.",
            show_default=False,
        ),
    ] = PRODUCT,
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
    from veizik.cli.shared.installing import Request, install_engine
    from veizik_installer.updates import model_updates

    policy = load_policy()
    request = Request(
        source=source,
        root_sha256=root_sha256,
        version=None if version is None else read_version(version),
        backend=backend,
        channel=None if channel is None else read_channel(channel),
        hold=hold,
        replace_source=replace_source,
    ).under(policy)
    if (home := home_to_change(system, "install")).read_only:
        home = Home.own()
    credentials = read_credentials(key, password_stdin)
    outcome = install_engine(_open_store(home), request, policy, _default_origin())
    if home.system:
        from veizik.site.system import open_to_accounts
        from veizik.site.systemd import add_timer

        open_to_accounts()
        add_timer(console.REPORTER)
    if not as_json:
        report(outcome, False, "Installed {} in {}", "{} is already installed in {}")
    if credentials:
        _activate(home, *credentials)
    if what.lower() != PRODUCT:
        from veizik.cli.shared.pulling import pull_model

        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            pull_model(what, home=home)
    if as_json:
        report_json(outcome)
    elif what.lower() == PRODUCT and model_updates(outcome.installed):
        console.note("`veizik update` brings this machine's models up to date.", "dim")
    elif outcome.before is None and not credentials:
        step = "veizik activate --system" if home.system else "veizik activate"
        console.note(f"Next: `{step}`, unless `veizik status` says that it is active.", "dim")


def update(
    check: Annotated[
        bool, typer.Option("--check", help="Only say what is new, and learn what is withdrawn.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Install the newest engine, and the newest version of each publisher's model that is here.

    A server that is running keeps its own until it restarts.

    Example: `veizik update`
    """
    from veizik.cli.shared.installing import require_policy_source, update_engine
    from veizik.library.packages import Packages

    policy = load_policy()
    home = home_of_engine(system, "update --check" if check else "update")
    store = _open_store(home)
    require_policy_source(store, policy)
    if check:
        report_updates(store, as_json, policy.version if policy else None)
        return
    outcome = update_engine(store, policy)
    if not as_json:
        unchanged = "{} is held" if outcome.installed.held else "{} is up to date"
        report(outcome, False, "Updated to {} in {}", unchanged)
    changes, failures = Packages(home, console.REPORTER).update()
    if as_json:
        report_json(outcome, changes)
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
    from veizik_installer import install as installer

    policy = load_policy()
    home = home_of_engine(system, shlex.join(filter(None, ("rollback", model))))
    if model is None:
        store = Store(home.data)
        if policy and (installed := store.installed()) and (previous := installed.engine.previous):
            policy.require_rollback(installed, previous.pack.version)
        report(installer.rollback(store, console.REPORTER), as_json, "Rolled back to {} in {}")
        return
    from veizik.guard.engine import check_engine
    from veizik.library.library import find_entry
    from veizik.library.packages import Packages
    from veizik.library.store import WeightsStore
    from veizik.model.catalogue import names_of

    found = find_entry(check_engine(home).catalogue, WeightsStore(home), model).model
    if policy:
        policy.require_model(found.key, names_of(found))
    if not found.version:
        raise UsageError(f"{found.key} has no versions.", "Only a publisher's own models have.")
    change = Packages(home, console.REPORTER).rollback(found.key)
    if as_json:
        console.say_json(asdict(change))
    else:
        console.say(f"Rolled {change.key} back to {change.version}")


def repair(system: SystemFlag = False, as_json: console.JsonFlag = False) -> None:
    """Restore the engine's files, from the kept archive if it is sound and else from the source.

    Example: `veizik repair`
    """
    from veizik.cli.shared.installing import require_policy_source
    from veizik_installer import install as installer

    policy, home = load_policy(), home_of_engine(system, "repair")
    store = _open_store(home)
    require_policy_source(store, policy)
    outcome = installer.repair(store, console.REPORTER)
    if home.system:
        from veizik.site.system import open_to_accounts

        open_to_accounts()
    report(outcome, as_json, "Repaired {} in {}", "{} is sound; there was nothing to repair")
    if outcome.installed.withdrawn:
        console.warn("This version is withdrawn, so it won't start. Run `veizik update`.")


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
    from veizik_installer import install as installer

    home, freed = _home_to_uninstall(system, leftovers=weights or activation), 0
    store = Store(home.data)
    if activation:
        from veizik.device.licensee import Licensee
        from veizik.device.seat import give_up_seat

        give_up_seat(Licensee.of(home, store.licensor()), console.REPORTER, force=True)
    removed = installer.uninstall(store, console.REPORTER, forget_models=weights)
    if system:
        from veizik.site.system import close_to_accounts
        from veizik.site.systemd import remove_timer

        close_to_accounts()
        remove_timer(console.REPORTER)
    if weights:
        from veizik.library.store import remove_all

        freed = remove_all(home)
    if as_json:
        packs = [{"engine_version": pack.version, "backend": pack.backend} for pack in removed]
        console.say_json({"removed": packs, "weights": weights, "activation": activation})
        return
    names = ", ".join(f"{pack.version} ({pack.backend})" for pack in removed)
    console.say(f"Removed engine {names}." if removed else "No engine is installed.")
    if weights:
        console.say(f"Removed the weights, which freed {format_size(freed)}.")
    if activation:
        console.say("This device is no longer activated.")
    kept = [name for name, gone in (("weights", weights), ("activation", activation)) if not gone]
    if removed and kept:
        again = "veizik install --system" if system else "veizik install"
        console.note(f"Kept: {' and '.join(kept)}. `{again}` brings the engine back.", "dim")


def _home_to_uninstall(system: bool, *, leftovers: bool) -> Home:
    """Return the account's own folders. Even root removes the system's only with --system."""
    if system:
        return home_to_change(system, "uninstall")
    own = Home.own()
    if Home.locate().system and not (leftovers and own.data.exists()):
        from veizik.site.system import left_to_administrator

        raise left_to_administrator("uninstall")
    return own


def _activate(home: Home, key: str, password: str) -> None:
    from veizik.device.licensee import Licensee

    licensee = Licensee.current(home)
    with licensee.connect() as client:
        standing = licensee.device().activate(client, key, password, licensee.key_place(None))
    lease = standing.require()
    console.note(f"Activated on the {lease.plan} plan ({lease.owner}).")
    for warning in filter(None, (standing.message, standing.expiry_notice)):
        console.warn(warning)


def _open_store(home: Home) -> Store:
    """Return the store of packs, first re-signing the embedded publisher's metadata if due."""
    if home.embedded.is_dir():
        from veizik.vendor.quickstart import refresh_metadata_if_due

        try:
            refresh_metadata_if_due(home, console.REPORTER)
        except VeizikError as error:  # The command may have no need of that publisher.
            console.warn(f"This machine's own publisher was not refreshed. {error.message}")
    return Store(home.data)


def _default_origin() -> Origin | None:
    from veizik_installer.sources import normalise

    if not _DEFAULT_SOURCE.exists():
        return None
    text = read_text(_DEFAULT_SOURCE, "default source", 1 << 16)
    fields = Fields.parse(text, str(_DEFAULT_SOURCE), InputError, "Install veizik again.")
    fields.expect_format(1)
    return Origin(normalise(fields.text("source")), fields.digest("root_sha256"))
