"""The commands `activate` and `deactivate`."""

from __future__ import annotations

import os
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.credentials import KeyOption, PasswordFlag, read_credentials
from veizik.cli.shared.system import SystemFlag, site_to_change
from veizik.device.licensee import Licensee
from veizik.device.seat import give_up_seat, refresh_lease, require_lease, take_seat
from veizik.device.status import describe
from veizik.device.token_file import read_token
from veizik.site import TOKEN_FILE
from veizik_base.errors import UsageError
from veizik_base.hints import LicenceCommand, ask_vendor
from veizik_base.report import plural
from veizik_base.times import show_time
from veizik_installer.store import Store
from veizik_licensing.standing import Standing

if TYPE_CHECKING:
    from veizik_licensing.device.keystore import Place


class KeyPlace(StrEnum):
    keyring = "keyring"
    file = "file"


def activate(
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address, to open elsewhere.")
    ] = False,
    key: KeyOption = None,
    password_stdin: PasswordFlag = False,
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help=f"Enrol with the token in this file. Default: {TOKEN_FILE}.",
        ),
    ] = None,
    key_store: Annotated[
        KeyPlace | None,
        typer.Option(help="Where this device's key is kept. Given alone, it moves the key."),
    ] = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Renew the lease now.")] = False,
    offline_request: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write an air-gap request."),
    ] = None,
    offline_lease: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Take in the answer to it."),
    ] = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Give this device a seat on a licence: in a browser, by password, by token or by file.

    Activating again is harmless: the device keeps its seat.

    Example: `veizik activate --key KEY --password-stdin < password.txt`
    """
    ways = {
        "--no-browser": no_browser,
        "--key": key is not None,
        "--token-file": token_file,
        "--refresh": refresh,
        "--offline-request": offline_request,
        "--offline-lease": offline_lease,
    }
    chosen = [flag for flag, given in ways.items() if given]
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(chosen)} can't be used together.", "Choose one.")
    site = site_to_change(system, "activate --refresh" if refresh else "activate")
    credentials = read_credentials(key, password_stdin)
    token = read_token(token_file) if token_file else None
    licensee = Licensee.current(site)
    place: Place | None = licensee.key_place(key_store.value if key_store else None)
    device = licensee.device(place)

    if offline_request:
        device.write_request(offline_request, place)
        with console.apart_from(offline_request):
            _report_request(licensee, offline_request, as_json)
        return
    moved = key_store is not None and device.move_key(key_store.value)
    verb = "Activated"
    if offline_lease:
        standing = device.import_lease(offline_lease)
    elif moved and not chosen and licensee.records.standing().usable:
        where = "a file" if place == "file" else "the keyring"
        console.note(f"This device's key is in {where}.")
        standing, verb = licensee.records.standing(), "Active"
    elif refresh:
        standing = refresh_lease(licensee, console.REPORTER)
        verb = "Active" if standing.lease and standing.lease.offline else "Renewed"
    else:
        if not chosen and os.environ.get(TOKEN_FILE):
            token = read_token(os.environ[TOKEN_FILE])
        ask = partial(_ask_for_approval, licensee, not no_browser)
        standing = take_seat(licensee, credentials or token or ask, place)
    _report(licensee, standing, verb, as_json)


def deactivate(
    local: Annotated[
        bool, typer.Option("--local", help="Only forget it here; the seat stays taken.")
    ] = False,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Give this device's seat back, and delete its key and lease.

    Example: `veizik deactivate`
    """
    site = site_to_change(system, "deactivate")
    licensee = Licensee.of(site, Store(site.data).licensor())
    held = give_up_seat(licensee, console.REPORTER, local=local)
    if as_json:
        console.say_json(
            describe(licensee.records.standing(), licensee.records.device_id, licensee)
        )
    else:
        console.say("Deactivated." if held else "This device was not activated.")


def _report(licensee: Licensee, standing: Standing, verb: str, as_json: bool) -> None:
    lease = require_lease(standing, console.REPORTER)
    if as_json:
        console.say_json(describe(standing, lease.device_id, licensee))
    else:
        seats = plural(lease.seats, "seat")
        console.say(f"{verb} on the {lease.plan} plan ({lease.owner}, {seats}).", "green")
        if lease.offline:
            console.note(f"The lease lasts until {show_time(lease.expires_at)}.")


def _report_request(licensee: Licensee, path: Path, as_json: bool) -> None:
    if as_json:
        console.say_json({"request": str(path), "device_id": licensee.records.device_id})
    else:
        console.say(f"Wrote {path}.")
    send = "Send it to the vendor, or answer it on the licence's own pages. Then run "
    console.note(ask_vendor(send, LicenceCommand("activate --offline-lease FILE"), "."))


def _ask_for_approval(licensee: Licensee, browse: bool, link: str, code: str) -> None:
    if not console.event("approval", url=link, code=code):
        console.note(f"Open this address:  {link}", "bold")
        console.note(f"Your code is:       {code}", "bold")
    if licensee.self_signed:
        console.note(f"The key and password are in {licensee.site.embedded_credentials}.")
    if browse and _open_browser(link):
        console.note("Opening it in your browser.")
    console.note("Waiting for approval. Ctrl-C stops.", "dim")


def _open_browser(link: str) -> bool:
    """Open `link` if there is a display, and return whether a browser was started."""
    from veizik_base.platform.processes import has_display, start_detached

    if not has_display() or not link.startswith(("https://", "http://")):
        return False
    # Without TERM, Python picks no text browser.
    environment = {name: value for name, value in os.environ.items() if name != "TERM"}
    try:
        start_detached([sys.executable, "-I", "-m", "webbrowser", "-t", link], environment)
    except (OSError, ValueError):
        return False
    return True
