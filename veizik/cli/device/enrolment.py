"""The `enrolment` commands."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.credentials import PasswordFlag, read_password
from veizik.device.licensee import Licensee
from veizik.site import Site
from veizik_base.errors import UsageError
from veizik_base.report import plural
from veizik_base.times import parse_expiry
from veizik_licensing.protocol import TOKEN_LIFETIME

if TYPE_CHECKING:
    from veizik_licensing.device.fleet import EnrolmentToken, EnrolmentTokens

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The token's name, not the token.")]
_Key = Annotated[str, typer.Option("--key", metavar="KEY", help="The licence key.")]

app = typer.Typer(
    help="""Manage the tokens with which devices activate without the licence's password.

    Example: `veizik enrolment create office --key KEY --password-stdin > token`
    """
)


@app.command()
def create(
    name: _Name,
    key: _Key,
    password_stdin: PasswordFlag = False,
    uses: Annotated[
        int | None, typer.Option(min=1, help="How many times it may enrol. Default: no limit.")
    ] = None,
    expires: Annotated[
        str, typer.Option(metavar="90d|DATE|never", help="When it stops enrolling.")
    ] = TOKEN_LIFETIME,
    ephemeral: Annotated[
        bool, typer.Option("--ephemeral", help="For containers: a seat is given back at exit.")
    ] = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Make a token and print it. It can add devices to the licence, and is never shown again.

    Example: `veizik enrolment create office --uses 200 --key KEY --password-stdin > token`
    """
    parse_expiry(expires, int(time.time()))  # Refuse a mistake before asking for the password.
    with _tokens(key, password_stdin, name) as tokens:
        made = tokens.create(name, uses=uses, expires=expires, ephemeral=ephemeral)
    if as_json:
        console.say_json(made.to_json())
        return
    console.say(made.token)
    limit = f"up to {plural(made.max_uses, 'device')}" if made.max_uses else "any number of devices"
    until = f"until {made.expires_at[:10]}" if made.expires_at else "until it is revoked"
    console.note(f"The token {made.name} enrols {limit} {until}. It is not shown again.")
    use = (
        "Name that file in VEIZIK_TOKEN_FILE"
        if ephemeral
        else "Run `veizik activate --token-file FILE`"
    )
    console.note(f"Keep it in a file that only its users can read. {use}.", "dim")


@app.command("list")
def list_(
    key: _Key, password_stdin: PasswordFlag = False, as_json: console.JsonFlag = False
) -> None:
    """List the licence's tokens, with their uses and devices. The tokens themselves are not kept.

    Example: `veizik enrolment list --key KEY --password-stdin`
    """
    with _tokens(key, password_stdin) as tokens:
        found = tokens.all()
    if as_json:
        console.say_json([token.to_json() for token in found])
    elif found:
        console.table([*map(_row, found)], ("NAME", "STATE", "USES", "DEVICES", "EXPIRES"))
    else:
        console.say("This licence has no enrolment tokens.")


@app.command()
def revoke(
    name: _Name,
    key: _Key,
    password_stdin: PasswordFlag = False,
    devices: Annotated[
        bool, typer.Option("--devices", help="Also switch off the devices that it enrolled.")
    ] = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Stop a token from enrolling. Its devices keep running unless you add --devices.

    Example: `veizik enrolment revoke office --key KEY --password-stdin`
    """
    with _tokens(key, password_stdin, name) as tokens:
        revoked = tokens.revoke(name, devices=devices)
    if as_json:
        console.say_json(revoked.to_json())
        return
    console.say(f"The token {revoked.name} is revoked.")
    if devices:
        console.say(f"Switched off {plural(len(revoked.switched_off), 'device')}.")
    if revoked.switched_off:
        console.note("Each stops when it next asks for a lease.")
    elif revoked.devices and not devices:
        console.note(
            f"It has {plural(revoked.devices, 'device')}. Add --devices to switch off all."
        )


@contextmanager
def _tokens(key: str, password_stdin: bool, name: str = "") -> Iterator[EnrolmentTokens]:
    from veizik.device.token_file import LIKE_A_TOKEN
    from veizik_licensing.device.fleet import EnrolmentTokens
    from veizik_licensing.licence_key import parse_key

    if LIKE_A_TOKEN.search(name):  # It must reach neither a message nor the service.
        raise UsageError(
            "That is a token, and not a name.", "`veizik enrolment list` has the names."
        )
    key, licensee = parse_key(key), Licensee.current(Site.locate())
    password = read_password(password_stdin)
    with licensee.connect() as client:
        yield EnrolmentTokens(client, (key, password))


def _row(token: EnrolmentToken) -> tuple[str, ...]:
    state = f"{token.state}, ephemeral" if token.ephemeral else token.state
    uses = f"{token.uses:,} of {token.max_uses:,}" if token.max_uses else f"{token.uses:,}"
    return token.name, state, uses, f"{token.devices:,}", (token.expires_at or "never")[:10]
