"""The commands `activate` and `deactivate`."""

from __future__ import annotations

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.approval import activate_in_browser
from veizik.cli.shared.credentials import KeyOption, PasswordFlag, read_credentials
from veizik.cli.shared.standing import describe
from veizik.cli.shared.system import SystemFlag, home_to_change
from veizik.device.licensee import Licensee
from veizik.device.places import TOKEN_FILE
from veizik.device.seat import give_up_seat
from veizik.guard.withdrawals import require_not_withdrawn
from veizik_base.errors import UnavailableError, UsageError
from veizik_base.hints import sentences
from veizik_base.report import plural
from veizik_base.times import show_time
from veizik_installer.store import Store
from veizik_licensing.standing import Standing

if TYPE_CHECKING:
    from veizik_licensing.device.activation import Device
    from veizik_licensing.device.keystore import Place

_CHECK_TIMEOUT_SECONDS = 10
_TIMER_CHECK_TIMEOUT_SECONDS = 60  # Nobody waits for a system install's timer.
# This is long enough to type a password into the keyring's own unlock dialogue.
_KEYRING_TIMEOUT_SECONDS = 30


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
    home = home_to_change(system, "activate --refresh" if refresh else "activate")
    credentials = read_credentials(key, password_stdin)
    token = _read_token(token_file) if token_file else None
    licensee = Licensee.current(home)
    device = licensee.device()
    place: Place | None = licensee.key_place(key_store.value if key_store else None)
    if place == "keyring":
        device.keys.timeout_seconds = _KEYRING_TIMEOUT_SECONDS

    with licensee.rewording_hints():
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
            standing, verb = _refresh(licensee, device)
        elif credentials:
            with licensee.connect() as client:
                standing = device.activate(client, *credentials, place)
        elif token or (not chosen and os.environ.get(TOKEN_FILE)):
            token = token or _read_token(os.environ[TOKEN_FILE])
            with licensee.connect() as client:
                standing = device.enrol(client, token, place)
        else:
            standing = activate_in_browser(licensee, device, place, browse=not no_browser)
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
    home = home_to_change(system, "deactivate")
    licensee = Licensee.of(home, Store(home.data).licensor())
    held = give_up_seat(licensee, console.REPORTER, local=local)
    if as_json:
        console.say_json(
            describe(licensee.records.standing(), licensee.records.device_id, licensee)
        )
    else:
        console.say("Deactivated." if held else "This device was not activated.")


def _read_token(file: str | Path) -> str:
    from veizik.device.token_file import read_token

    token = read_token(file)
    if token.ephemeral:
        raise UsageError(
            "That token is ephemeral, so its seat would be returned as soon as this command ends.",
            f"Set {TOKEN_FILE} to its file for the command that runs the model, such as `serve`.",
        )
    return token.text


def _refresh(licensee: Licensee, device: Device) -> tuple[Standing, str]:
    """Renew the lease and check for updates. Return the standing, and a word for what was done."""
    standing = licensee.records.standing()
    # The timer runs this command, and must not swap an air-gap lease for a shorter one.
    if licensee.records.shared and standing.lease and standing.lease.offline:
        return standing, "Active"
    with licensee.connect() as client:
        standing = device.renew(client)
    _check_for_updates(licensee)
    return standing, "Renewed"


def _report(licensee: Licensee, standing: Standing, verb: str, as_json: bool) -> None:
    lease = standing.require()
    if as_json:
        console.say_json(describe(standing, lease.device_id, licensee))
    else:
        seats = plural(lease.seats, "seat")
        console.say(f"{verb} on the {lease.plan} plan ({lease.owner}, {seats}).", "green")
        if lease.offline:
            console.note(f"The lease lasts until {show_time(lease.expires_at)}.")
    for warning in filter(None, (standing.message, standing.expiry_notice)):
        console.warn(warning)


def _check_for_updates(licensee: Licensee) -> None:
    """Check the source at once, even within an hour of the last check, and warn of a withdrawal."""
    if licensee.update_check.due is None:
        return
    seconds = _TIMER_CHECK_TIMEOUT_SECONDS if licensee.records.shared else _CHECK_TIMEOUT_SECONDS
    licensee.update_check.run(seconds)
    if installed := Store(licensee.home.data).installed():
        try:
            require_not_withdrawn(licensee.home, installed)
        except UnavailableError as error:
            console.warn(sentences(error.message, error.hint))


def _report_request(licensee: Licensee, path: Path, as_json: bool) -> None:
    if as_json:
        console.say_json({"request": str(path), "device_id": licensee.records.device_id})
    else:
        console.say(f"Wrote {path}.")
    console.note(
        licensee.reword(
            "Send it to the vendor, or answer it on the licence's own pages. "
            "Then run `veizik activate --offline-lease FILE`."
        )
    )
