"""The `devices` command."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from veizik.cli import console
from veizik.cli.shared.credentials import KeyOption, PasswordFlag, read_credentials
from veizik.cli.shared.system import SystemFlag, site_to_change
from veizik.device.licensee import Licensee
from veizik.site import Site
from veizik_base.errors import NotActivatedError, UsageError
from veizik_base.hints import Hint, LicenceCommand
from veizik_base.platform.accounts import is_administrator
from veizik_base.report import plural
from veizik_base.times import show_relative, show_time

if TYPE_CHECKING:
    from veizik_licensing.device.fleet import ListedDevice

_ACTIONS = {"on": True, "enable": True, "off": False, "disable": False}


def devices(
    action: Annotated[
        str | None, typer.Argument(metavar="[on|off]", help="Also enable or disable.")
    ] = None,
    device: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="An id, the start of one, or a name.")
    ] = None,
    key: KeyOption = None,
    password_stdin: PasswordFlag = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """List the licence's devices, or switch one on or off.

    Give the key and password, unless this device is on and was activated with them or in a browser.
    Some licences ask for them on every device.

    Example: `veizik devices off old-laptop`
    """
    from veizik_licensing.device.fleet import list_devices, switch_device
    from veizik_licensing.protocol import show_unreturned

    if action is not None and (action.lower() not in _ACTIONS or device is None):
        raise UsageError("Say `on` or `off`, then a device.", "Example: `veizik devices off 3f2a`.")
    credentials = read_credentials(key, password_stdin)
    as_root = system or is_administrator()
    licensee = Licensee.current(site_to_change(system, "devices") if as_root else Site.locate())
    if licensee.read_only and not credentials:
        raise UsageError(
            "This machine has one licence for every account, and only root has its key.",
            "Add `--key KEY --password-stdin`, or run `sudo veizik devices --system`.",
        )
    records = licensee.records
    stopped = False
    try:
        caller = credentials or licensee.device().require_key()
        with licensee.connect() as client:
            if action and device is not None:
                fleet = switch_device(client, caller, device, _ACTIONS[action.lower()])
                is_ours = fleet.devices[0].id == records.device_id and not licensee.read_only
                stopped = is_ours and licensee.device().refresh_if_online(client)
            else:
                fleet = list_devices(client, caller)
    except NotActivatedError as error:
        hint = Hint("Add `--key KEY --password-stdin`, or run ", LicenceCommand("activate"), ".")
        raise NotActivatedError(error.message, hint) from error

    listed = sorted(fleet.devices, key=lambda it: (not it.enabled, it.name.casefold(), it.id))
    if as_json:
        ours = records.device_id
        console.say_json([{**it.to_json(), "this_device": it.id == ours} for it in listed])
        return
    if action:
        _report_switch(replace(listed[0], runs_until=None) if stopped else listed[0])
    elif listed:
        rows = [_row(it, records.device_id) for it in listed]
        console.table(rows, ("ID", "NAME", "SYSTEM", "LAST SEEN", "STATE"))
    console.say(f"{fleet.seats_used:,} of {plural(fleet.seats, 'seat')} in use.")
    if any(fleet.unreturned_by_cause.values()):
        console.say(f"Unreturned leases: {show_unreturned(fleet.unreturned_by_cause)}.")


def _row(device: ListedDevice, this_device: str) -> tuple[str, ...]:
    state = "on" if device.enabled else "off"
    if device.offline_until:
        state += ", air-gapped"
    elif not device.activated:
        state += ", deactivated" + ", lease not returned" * bool(device.runs_until)
    elif not device.enabled and device.runs_until:
        state += ", lease not returned"
    elif device.enabled and not device.holds_seat:
        state += ", seat reclaimed"
    if device.stale_copies:
        state += f", stale copies: {device.stale_copies:,}"
    if device.ephemeral:
        state += ", ephemeral"
    if device.id == this_device:
        state += " (this device)"
    seen = int(device.last_seen.timestamp())
    ago = show_relative(seen, max(int(time.time()), seen))
    return device.id, device.name, device.system, ago, state


def _report_switch(device: ListedDevice) -> None:
    console.say(f"{device.name} ({device.id}) is {'on' if device.enabled else 'off'}.")
    if not device.enabled and device.offline_until:
        until = show_time((device.runs_until or device.offline_until).timestamp())
        console.note(
            f"It is air-gapped, so it can run until {until}, "
            f"and its seat stays taken until {show_time(device.offline_until.timestamp())}, "
            "unless you return it on the licence's pages."
        )
    elif not device.enabled and device.runs_until:
        until = show_time(device.runs_until.timestamp())
        console.note(f"It stops when it next asks for a lease, and by {until} at the latest.")
