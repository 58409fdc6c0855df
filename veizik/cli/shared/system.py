"""The --system option, and the choice of the install that a command changes."""

from typing import Annotated

import typer

from veizik.site import Site, path_from_environment
from veizik.site.folders import SYSTEM_FOLDER
from veizik_base.platform.accounts import is_administrator
from veizik_base.platform.machine import require_linux

SystemFlag = Annotated[
    bool, typer.Option("--system", help="Act on the install that every account shares.")
]


def site_to_change(system: bool, command: str) -> Site:
    """Return the system's folders with --system or if the account uses them, or else its own.

    VEIZIK_HOME asks for a folder of one's own, so with it only --system gives the system's. Raises
    UsageError if they are the system's and this is not root. Its hint names `command`.
    """
    if not system:
        site = Site.locate()
        if not site.system or path_from_environment("VEIZIK_HOME"):
            return site
    from veizik.site.system import administer

    return administer(command)


def site_of_engine(system: bool, command: str) -> Site:
    """Return the folders for a command that changes the installed engine, and so needs its own."""
    if (site := site_to_change(system, command)).read_only:
        from veizik.site.system import left_to_administrator

        raise left_to_administrator(command)
    return site


def site_of_imports(system: bool, command: str) -> Site:
    """Return the folders for `import` and `remove`. An account keeps imports of its own."""
    return site_to_change(system, command) if system or is_administrator() else Site.locate()


def site_to_read(system: bool) -> Site:
    """Return the folders for a command that changes nothing, which any account may run.

    With --system, root keeps its memos in the system install, since HOME may be an account's.
    """
    if system:
        require_linux("A system install")
    if system and is_administrator() and SYSTEM_FOLDER.exists():
        return site_to_change(system, "")
    return Site.own().on_system() if system else Site.locate()
