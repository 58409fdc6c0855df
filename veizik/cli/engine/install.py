"""The commands `install`, `update`, `rollback`, `repair` and `uninstall`."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.credentials import KeyOption, PasswordFlag, read_credentials
from veizik.cli.shared.packs import Backend, read_channel, read_version
from veizik.cli.shared.system import SystemFlag, site_of_engine, site_of_imports, site_to_change
from veizik.own_publisher import refresh_own_publisher
from veizik.site import Site
from veizik.site.client import running_client
from veizik_base.errors import UsageError, VeizikError
from veizik_base.hints import Hint, InstallCommand, LicenceCommand, run
from veizik_base.platform.layouts import HERE
from veizik_base.platform.processes import become
from veizik_base.report import format_size
from veizik_installer.store import CLIENT_PROGRAM, Installed, Store
from veizik_manifests.manifest import ENGINE_PRODUCT

if TYPE_CHECKING:
    from veizik.library.packages import ModelChange
    from veizik_installer.clients import ClientChange
    from veizik_installer.installer import InstallResult
    from veizik_installer.updates import Updates

_UPDATE = InstallCommand("update")
# Tells the `update` of a new client which version it has just replaced.
_CLIENT_BEFORE = "VEIZIK_CLIENT_BEFORE"
_NO_PUBLISHER = (
    "quickstart made this engine, so no publisher was asked for updates. For a newer engine, "
    "upgrade veizik and run `veizik quickstart` again."
)


def install(
    what: Annotated[
        str,
        typer.Argument(
            metavar="[qwen|MODEL[@X.Y.Z]]",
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
        str | None,
        typer.Option(metavar="X.Y.Z", help="The engine's. Default: the newest that runs here."),
    ] = None,
    backend: Annotated[
        Backend | None, typer.Option(help="Default: the installed one, or what suits this machine.")
    ] = None,
    channel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Follow this channel as well as stable.")
    ] = None,
    hold: Annotated[
        bool | None,
        typer.Option(
            "--hold/--no-hold",
            help="Keep `update` from changing the engine or MODEL@X.Y.Z, or stop.",
        ),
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

    name, at, wanted = what.rpartition("@") if "@" in what else (what, "", "")
    model_version = read_version(wanted) if at else None
    if at and name.lower() in ("", ENGINE_PRODUCT):
        raise UsageError(f"{what} names no model.", "--version chooses the engine's version.")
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
    refresh_own_publisher(site, console.REPORTER)
    model = site.config.target(name).strip().lower() if name.lower() != ENGINE_PRODUCT else ""
    if version and not at:
        request = replace(request, model=model)
    frees_model = hold is False and installing.free_model(site, model, console.REPORTER)
    if (at or frees_model) and version is None:
        request = replace(request, hold=None)  # The hold is the model's.
    outcome = installing.install(site, request, console.REPORTER)
    if not as_json:
        _report(outcome, False, "Installed {} in {}", "{} is already installed in {}")
    if credentials:
        _activate(site, *credentials)
    if name.lower() != ENGINE_PRODUCT:
        from veizik.cli.shared.pulling import pull_model
        from veizik.library.packages import Packages

        if not at and (version or hold) and model in outcome.installed.models:
            console.note(f"--version and --hold chose the engine. For the model: {model}@X.Y.Z")
        with redirect_stdout(sys.stderr if as_json else sys.stdout), ExitStack() as stack:
            if model_version:
                packages = Packages(site, console.REPORTER)
                stack.enter_context(packages.choosing(model, model_version, hold))
            pull_model(name, site=site)
    if as_json:
        _report_json(outcome)
    elif not model and any(not it.held for it in model_updates(outcome.installed)):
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
    """Update the client, then the engine and the models that you have pulled.

    A running `serve MODEL` keeps the old version until you restart it.

    Example: `veizik update`
    """
    from veizik.device import clients, installing
    from veizik.library.packages import Packages

    if check:
        refresh_own_publisher(site := site_of_engine(system, "update --check"), console.REPORTER)
        _report_updates(site, installing.check(site, console.REPORTER), as_json)
        return
    client, failure = None, None
    try:
        client = _update_client(site_of_imports(system, "update"), as_json)
    except VeizikError as error:  # A client that fails must not keep a mended engine away.
        failure = error
    try:
        refresh_own_publisher(site := site_of_engine(system, "update"), console.REPORTER)
        outcome = None if clients.awaits_engine(site) else installing.update(site, console.REPORTER)
    except VeizikError as error:
        if failure and failure.message != error.message:
            console.failure(failure)
        raise
    if outcome is None:
        if failure:
            raise failure
        _report_no_engine(as_json, bool(client), client)
        return
    if not as_json:
        unchanged = "{} is held" if outcome.installed.held else "{} is up to date"
        _report(outcome, False, "Updated to {} in {}", unchanged)
    if _from_quickstart(site, outcome.installed):
        console.note(_NO_PUBLISHER)
    if (left := clients.pending(site, outcome.installed)) and left.offered and left.by_hand:
        console.note(Hint(f"The publisher offers client {left.offered}. ", left.by_hand))
    changes, failures = Packages(site, console.REPORTER).update()
    failures += [failure] if failure else []
    if as_json:
        _report_json(outcome, changes, client)
    for change in () if as_json else changes:
        console.say(f"Updated {change.key} from {change.version_before} to {change.version}")
    for failure in failures[:-1]:
        console.failure(failure)
    if failures:
        raise failures[-1]


def _update_client(site: Site, as_json: bool) -> "ClientChange | None":
    """Update the client. If that replaces the running client, the new client runs the rest."""
    from veizik.device import clients
    from veizik_installer.clients import ClientChange

    running = running_client()
    if running and (before := os.environ.pop(_CLIENT_BEFORE, "")):
        return ClientChange(version=running.version, version_before=before, path=running.path)
    if (change := clients.update(site, console.REPORTER)) is None:
        return None
    if not as_json:
        console.say(f"Updated the client from {change.version_before} to {change.version}")
    if running:
        command = [str(change.path / CLIENT_PROGRAM), *sys.argv[1:]]
        os.environ[_CLIENT_BEFORE] = change.version_before or running.version
        sys.stdout.flush()
        become(command)
    return change


def rollback(
    model: Annotated[
        str | None, typer.Argument(help="One of the publisher's own models. Default: the engine.")
    ] = None,
    client: Annotated[
        bool, typer.Option("--client", help="Go back to the previous client.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Go back to the engine, client or model's version that was in use before. Needs no network.

    Example: `veizik rollback`
    """
    from veizik.device import clients, installing

    def report_client(change: "ClientChange") -> None:
        if as_json:
            console.say_json(asdict(change))
        else:
            console.say(f"Rolled the client back to {change.version}")

    if client:
        if model:
            raise UsageError("--client takes no model.", "Roll each back with its own command.")
        site = site_of_imports(system, "rollback --client")
        clients.rollback(site, console.REPORTER, report_client)
        return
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
    """Restore the client's and the engine's files, from the kept archives or else from the source.

    Example: `veizik repair`
    """
    from veizik.device import clients, installing

    if mended := clients.repair(site_of_imports(system, "repair"), console.REPORTER):
        (console.note if as_json else console.say)("Repaired the client")
    site = site_of_engine(system, "repair")
    refresh_own_publisher(site, console.REPORTER)
    if clients.awaits_engine(site):
        _report_no_engine(as_json, mended)
        return
    outcome = installing.repair(site, console.REPORTER)
    if as_json:
        _report_json(replace(outcome, changed=outcome.changed or mended))
    else:
        sound = "{} is sound" if mended else "{} is sound; there was nothing to repair"
        _report(outcome, False, "Repaired {} in {}", sound)
    if outcome.installed.withdrawn:
        console.warn(Hint("This version is withdrawn, so it won't start. ", run(_UPDATE)))


def uninstall(
    weights: Annotated[
        bool, typer.Option("--weights", help="Also delete downloaded and converted weights.")
    ] = False,
    activation: Annotated[
        bool, typer.Option("--activation", help="Also give up this device's seat and lease.")
    ] = False,
    keep_client: Annotated[
        bool,
        typer.Option(
            "--keep-client", help="Keep the `veizik` command that the install script made."
        ),
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Remove the engine and the client. Weights and activation are kept unless you ask.

    Example: `veizik uninstall --weights --activation`
    """
    from veizik.device import clients, installing
    from veizik.library.deletion import Removal, no_pull_of, pulled_names, remove_all

    site = _site_to_uninstall(system, leftovers=weights or activation)
    if not keep_client and Store(site.data).has_client():
        from veizik.serve import servers

        # `veizik stop` is about to go, and a server would keep the client's files.
        for url in servers.stop(site, None, console.REPORTER)[1]:
            console.note(f"Stopped the server at {url}.")
    with no_pull_of(site, pulled_names(site) if weights else ()):
        removed = installing.uninstall(site, console.REPORTER, models=weights, seat=activation)
        removal = remove_all(site, console.REPORTER) if weights else Removal()
    removal.explain(console.REPORTER)
    gone = [] if keep_client else clients.uninstall(site, console.REPORTER)
    if as_json:
        packs = [{"engine_version": pack.version, "backend": pack.backend} for pack in removed]
        asked = {"weights": weights, "activation": activation}
        console.say_json({"removed": packs, "clients": gone, **asked, **removal.to_json()})
    else:
        names = ", ".join(f"{pack.version} ({pack.backend})" for pack in removed)
        console.say(f"Removed engine {names}." if removed else "No engine is installed.")
        if gone:
            script = HERE.install_script
            console.say(f"Removed client {', '.join(gone)}. The publisher's {script} restores it.")
        if weights:
            console.say(f"Removed the weights, which freed {format_size(removal.freed)}.")
        if activation:
            console.say("This device is no longer activated.")
        kept = [name for name, it in (("weights", weights), ("activation", activation)) if not it]
        if removed and kept:
            # No mark words this command, since the system install is gone by now.
            again = "veizik install --system" if system else "veizik install"
            console.note(f"Kept: {' and '.join(kept)}. `{again}` brings the engine back.", "dim")
    if gone:
        clients.delete_running(console.REPORTER)


def _site_to_uninstall(system: bool, *, leftovers: bool) -> Site:
    """Return the account's own folders. Even root removes the system's only with --system."""
    if system:
        return site_to_change(system, "uninstall")
    own = Site.own()
    leftovers |= Store(own.data).has_client()
    if Site.locate().system and not (leftovers and own.data.exists()):
        from veizik.site.system import left_to_administrator

        raise left_to_administrator("uninstall")
    return own


def _activate(site: Site, key: str, password: str) -> None:
    from veizik.device.licensee import Licensee
    from veizik.device.seat import require_lease, take_seat

    lease = require_lease(take_seat(Licensee.current(site), (key, password)), console.REPORTER)
    console.note(f"Activated on the {lease.plan} plan ({lease.owner}).")


def _from_quickstart(site: Site, installed: Installed) -> bool:
    return Path(installed.source).is_relative_to(site.embedded)


def _report(outcome: "InstallResult", as_json: bool, changed: str, unchanged: str = "") -> None:
    if as_json:
        _report_json(outcome)
        return
    installed = outcome.installed
    name = f"engine {installed.pack.version} ({installed.pack.backend})"
    text = (changed if outcome.changed else unchanged).format(name, installed.path)
    console.say(text[0].upper() + text[1:])


def _report_no_engine(as_json: bool, changed: bool, client: "ClientChange | None" = None) -> None:
    console.note(Hint("No engine is installed yet. ", run(InstallCommand("install MODEL"))))
    if as_json:
        keys = "engine_version backend engine_path source root_sha256 version_before channel"
        known = {
            "changed": changed,
            "held": False,
            "models": [],
            "client": client and asdict(client),
        }
        console.say_json(dict.fromkeys(keys.split()) | known)


def _report_json(
    outcome: "InstallResult",
    models: Sequence["ModelChange"] = (),
    client: "ClientChange | None" = None,
) -> None:
    installed = outcome.installed
    console.say_json(
        {
            "engine_version": installed.pack.version,
            "backend": installed.pack.backend,
            "engine_path": str(installed.path),
            "source": installed.source,
            "root_sha256": installed.root_sha256,
            "changed": outcome.changed or bool(models or client),
            "version_before": outcome.before and outcome.before.version,
            "channel": installed.channel,
            "held": installed.held,
            "models": [asdict(change) for change in models],
            "client": client and asdict(client),
        }
    )


def _report_updates(site: Site, found: "Updates", as_json: bool) -> None:
    from veizik.library.packages import Packages

    installed, client, packages = found.installed, found.client, Packages(site, console.REPORTER)
    sizes = {it.key: packages.update_size(installed, it.key) for it in found.models}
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
                "engine_size": found.engine_size or None,
                "models": [asdict(it) | {"size": sizes[it.key]} for it in found.models],
                "client": client and asdict(client) | {"size": found.client_size or None},
                "publisher_asked": not _from_quickstart(site, installed),
            }
        )
        return
    rows = [
        (
            f"{'The held ' if it.held else ''}{it.key} {it.installed}",
            it.offered,
            it.withdrawn,
            sizes[it.key],
        )
        for it in found.models
    ]
    if found.engine or installed.withdrawn:
        name = "The held engine" if found.held else "Engine"
        rows.insert(0, (f"{name} {version}", newer, installed.withdrawn, found.engine_size))
    if client:
        name = f"Client {client.installed}" if client.installed else "This install by pip"
        offer = client.offered and f"{'' if client.installed else 'client '}{client.offered}"
        rows.insert(0, (name, offer, client.withdrawn, found.client_size))
    for name, offered, withdrawn, size in rows:
        outlook = f"can be replaced by {offered}" if offered else "nothing replaces it"
        download = f" The download is {format_size(size)}." if size else ""
        console.say(f"{name}{' is withdrawn, and' if withdrawn else ''} {outlook}.{download}")
    if client and client.offered and client.by_hand:
        console.note(client.by_hand)
    if _from_quickstart(site, installed):
        console.say(_NO_PUBLISHER)
    elif not rows:
        console.say("Everything is up to date.")
    elif found.waiting:
        console.note(run(_UPDATE), "dim")
