"""The commands `status` and `device-id`. Scripts poll them, so they import little."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.standing import describe
from veizik.cli.shared.system import SystemFlag, site_of_engine, site_to_read
from veizik.site import TOKEN_FILE, Site
from veizik.site.folders import SYSTEM_FOLDER
from veizik_base.errors import UsageError
from veizik_base.hints import LicenceCommand, run
from veizik_base.times import show_relative, show_time
from veizik_licensing.device.identity import Identity, regenerate_id

if TYPE_CHECKING:
    from veizik.device.licensee import Licensee
    from veizik_licensing.standing import Standing

_EXIT_CODES = {"active": 0, "grace": 1, "expired": 70, "inactive": 70, "refused": 74}


def status(system: SystemFlag = False, as_json: console.JsonFlag = False) -> None:
    """Show this device's activation, plan, seats and expiry, without using the network.

    Exits 0 when active, 1 in the grace period, 70 when not activated or run out, and 74 when the
    licence does not allow it.

    Example: `veizik status --json`
    """
    from veizik.device.licensee import Licensee
    from veizik_installer.store import HOW_TO_INSTALL, Store
    from veizik_licensing.standing import Standing

    site = site_to_read(system)
    policy = site.policy
    weights_check = site.config.weights_check
    installed = Store(site.data).installed()
    licensee = Licensee.of(site, installed) if installed else None
    if licensee is None:
        standing = Standing("inactive", "no_engine", "No engine is installed.", HOW_TO_INSTALL)
    else:
        standing = licensee.records.standing()
        if licensee.self_signed and standing.state in ("grace", "expired"):
            standing, _ = licensee.try_renewal(standing, 30)
    device = licensee.records.device_id if licensee else _identity(site).id
    if as_json:
        rules = policy.to_json()
        settings = {"weights_check": weights_check, "system": site.system, "policy": rules}
        console.say_json(describe(standing, device, licensee) | settings)
    else:
        rows = _rows(standing, device, licensee)
        if installed:
            named = (("Product", installed.product.name), ("Support", installed.product.support))
            rows += [row for row in named if row[1]]
        if site.system:
            rows.append(("Install", f"shared by every account, in {SYSTEM_FOLDER}"))
        if policy.path:
            rows.append(("Policy", policy.summary()))
        if weights_check == "quick":
            rows.append(("Weights", "quick check: size, times and inode, not every byte"))
        console.table(rows)
        for line in filter(None, (standing.message, standing.hint)):
            console.note(line)
        if licensee and standing.state == "inactive" and os.environ.get(TOKEN_FILE):
            console.note(f"Each command that runs a model enrols by itself with {TOKEN_FILE}.")
    if standing.expiry_notice:
        console.warn(standing.expiry_notice)
    raise typer.Exit(_EXIT_CODES[standing.state])


def device_id(
    regenerate: Annotated[
        bool, typer.Option("--regenerate", help="Deactivate, then take a new id.")
    ] = False,
    keep_seat: Annotated[
        bool,
        typer.Option("--keep-seat", help="On a clone: leave the old id's seat to the original."),
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Show the id by which licences know this device.

    It is a keyed hash of the machine id, so a reinstall gets the same seat back. On a clone that
    shares another machine's id, use `--regenerate --keep-seat`.

    Example: `veizik device-id`
    """
    if keep_seat and not regenerate:
        raise UsageError("--keep-seat goes with --regenerate.", "Give both.")
    command = "device-id --regenerate" + " --keep-seat" * keep_seat
    site = site_of_engine(system, command) if regenerate else site_to_read(system)
    if regenerate:
        from veizik.device.seat import leave_old_id

        leave_old_id(site, console.REPORTER, keep_seat=keep_seat)
    identity = regenerate_id(site.state) if regenerate else _identity(site)
    if as_json:
        console.say_json({"device_id": identity.id})
    else:
        console.say(identity.id)
    if regenerate:
        console.note(run(LicenceCommand("activate"), " to give the new id a seat."))


def _identity(site: Site) -> Identity:
    return Identity.locate(site.install.state, create=not site.read_only)


def _rows(standing: Standing, device: str, licensee: Licensee | None) -> list[tuple[str, str]]:
    def moment(seconds: int) -> str:
        return f"{show_time(seconds)} ({show_relative(seconds, standing.now)})"

    rows = [("State", standing.state), ("Device", device)]
    if standing.plan:
        rows.append(("Plan", standing.plan))
    if lease := standing.lease:
        ends = lease.licence_expires_at
        rows += [
            ("Owner", lease.owner),
            ("Seats", f"{lease.seats:,}"),
            ("Models", lease.coverage),
            ("Air-gap lease" if lease.offline else "Lease", f"until {moment(lease.expires_at)}"),
            ("Grace", f"until {moment(lease.grace_ends_at)}"),
            ("Licence", "no end date" if ends is None else f"until {moment(ends)}"),
        ]
    if licensee and licensee.self_signed:
        rows.append(("Publisher", "self-signed: this machine issued its own engine and licence"))
    elif licensee:
        rows.append(("Service", licensee.service))
    return rows
