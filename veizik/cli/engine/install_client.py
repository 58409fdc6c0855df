"""The command `install-client`. Its `--help` proves that a client can update and roll back."""

from pathlib import Path
from typing import Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.system import SystemFlag, site_to_change
from veizik.device import clients, installing  # noqa: F401 (`update` needs it)
from veizik.library import packages  # noqa: F401 (`update` needs it)
from veizik.site import Site
from veizik_base.errors import UsageError
from veizik_base.files import user_path
from veizik_base.platform.accounts import is_administrator
from veizik_base.platform.links import put_on_path
from veizik_installer.store import CLIENT_PROGRAM, Store


def install_client(
    archive: Annotated[
        Path, typer.Option(metavar="FILE", readable=False, help="This client's archive.")
    ],
    source: Annotated[str | None, typer.Option(help="Default: the built-in source.")] = None,
    prefix: Annotated[
        Path | None,
        typer.Option(metavar="DIR", readable=False, help="The command goes in DIR/bin."),
    ] = None,
    system: SystemFlag = False,
) -> None:
    """Check this client against the signed index, and install it. The install script runs this.

    Example: `veizik install-client --archive FILE`
    """
    if system and not is_administrator():
        raise UsageError("--system needs root.", "Run the script with sudo, or without --system.")
    site = site_to_change(system, "install") if system else Site.own()
    command = user_path(prefix or clients.default_prefix(system)) / CLIENT_PROGRAM
    change = clients.install(site, archive, source, command, console.REPORTER)
    console.say(f"Installed client {change.version} as {command}")
    if advice := put_on_path(command):
        console.warn(advice)
    if Store(site.data if system else Site.locate().data).installed() is None:
        step = "sudo veizik install MODEL --system" if system else "veizik install MODEL"
        console.note(f"Next: `{step}`")
