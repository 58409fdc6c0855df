"""The --system option, and the choice of the install that a command changes."""

import os
from typing import Annotated

import typer

from veizik.site.home import Home, path_from_environment

SystemFlag = Annotated[
    bool, typer.Option("--system", help="Act on the install that every account shares.")
]


def home_to_change(system: bool, command: str) -> Home:
    """Return the system's folders with --system or if the account uses them, or else its own.

    VEIZIK_HOME asks for a folder of one's own, so with it only --system gives the system's. Raises
    UsageError if they are the system's and this is not root. Its hint names `command`.
    """
    if not system:
        home = Home.locate()
        if not home.system or path_from_environment("VEIZIK_HOME"):
            return home
    from veizik.site.system import administer

    return administer(command)


def home_of_engine(system: bool, command: str) -> Home:
    """Return the folders for a command that changes the installed engine, and so needs its own."""
    if (home := home_to_change(system, command)).read_only:
        from veizik.site.system import left_to_administrator

        raise left_to_administrator(command)
    return home


def home_of_imports(system: bool, command: str) -> Home:
    """Return the folders for `import` and `remove`. An account keeps imports of its own."""
    return home_to_change(system, command) if system or os.geteuid() == 0 else Home.locate()


def home_to_read(system: bool) -> Home:
    """Return the folders for a command that changes nothing, which any account may run."""
    return Home.own().on_system() if system else Home.locate()
