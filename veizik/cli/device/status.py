"""The commands `status` and `device-id`. Scripts poll them, so they import little."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.system import SystemFlag, site_of_engine, site_to_read
from veizik.site import TOKEN_FILE
from veizik.site.folders import SYSTEM_FOLDER
from veizik_base.hints import LicenceCommand, run
from veizik_base.times import show_relative, show_time
from veizik_licensing.device.identity import regenerate_id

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
    from veizik.device.status import Status, read_standing
    from veizik_installer.store import Store

    site = site_to_read(system)
    standing, licensee = read_standing(site)
    found, policy = Status.of(site, standing, licensee), site.policy
    if as_json:
        console.say_json(asdict(found))
    else:
        rows = _rows(standing, found.device_id, licensee)
        if installed := Store(site.data).installed():
            named = (("Product", installed.product.name), ("Support", installed.product.support))
            rows += [row for row in named if row[1]]
        if site.system:
            rows.append(("Install", f"shared by every account, in {SYSTEM_FOLDER}"))
        if policy.path:
            rows.append(("Policy", policy.summary()))
        if found.weights_check == "quick":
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
        bool, typer.Option("--regenerate", help="Take a new id. The old id keeps its seat.")
    ] = False,
    keep_seat: Annotated[bool, typer.Option("--keep-seat", hidden=True)] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Show the id by which licences know this device.

    It is a keyed hash of the machine id, so a reinstall gets the same seat back. On a clone that
    shares another machine's id, use `--regenerate`.

    Example: `veizik device-id`
    """
    from veizik.device.status import identity_of

    site = site_of_engine(system, "device-id --regenerate") if regenerate else site_to_read(system)
    if regenerate:
        from veizik.device.seat import leave_old_id

        leave_old_id(site, console.REPORTER)
    identity = regenerate_id(site.state) if regenerate else identity_of(site)
    if as_json:
        console.say_json({"device_id": identity.id})
    else:
        console.say(identity.id)
    if regenerate:
        console.note(run(LicenceCommand("activate"), " to give the new id a seat."))


def _rows(standing: Standing, device: str, licensee: Licensee | None) -> list[tuple[str, str]]:
    def moment(seconds: int) -> str:
        return f"{show_time(seconds)} ({show_relative(seconds, standing.now)})"

    rows = [("State", standing.state), ("Device", device)]
    if standing.licence_id:
        rows.append(("Licence id", standing.licence_id))
    if standing.plan:
        rows.append(("Plan", standing.plan))
    if lease := standing.lease:
        ends, until = lease.licence_expires_at, "paid until" if lease.subscription else "until"
        rows += [
            ("Owner", lease.owner),
            ("Seats", f"{lease.seats:,}"),
            ("Models", lease.coverage),
            ("Air-gap lease" if lease.offline else "Lease", f"until {moment(lease.expires_at)}"),
            ("Grace", f"until {moment(lease.grace_ends_at)}"),
            ("Licence", "no end date" if ends is None else f"{until} {moment(ends)}"),
        ]
    if licensee and licensee.self_signed:
        rows.append(("Publisher", "self-signed: this machine issued its own engine and licence"))
    elif licensee:
        rows.append(("Service", licensee.service))
    return rows
