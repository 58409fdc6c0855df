"""Spares `veizik chat MODEL "question"` its imports while a server runs.

The server keeps a process that has made them. A fork of it runs the whole command, checks and all.
"""

import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import veizik
from veizik_base.platform import standby

# Other options name a file, hold a conversation or need an engine of their own.
_FLAGS = ("--continue", "-c", "--debug", "--json", "--no-save", "--no-stdin")
_OPTIONS = ("--context", "--max-tokens", "--mode", "--reasoning", "--system", "--temperature")
_MODULES = (
    "veizik.chat.session",
    "veizik.chat.saved",
    "veizik.site.policy",
    "platformdirs",
    "typer._click.decorators",
)


def ask(arguments: list[str]) -> int | None:
    """Return the exit code of `chat` with these arguments, or None if it must run here."""
    if not standby.CAN_FORK:
        return None
    words, plain = iter(arguments), 0
    for word in words:
        if word in _OPTIONS:
            next(words, None)
        elif not word.startswith("-"):
            plain += 1
        elif word not in _FLAGS:
            return None
    return standby.hand_over(_name()) if plain == 2 or not os.isatty(0) else None


@contextmanager
def standing_by() -> Iterator[None]:
    if not standby.CAN_FORK:
        yield
        return
    import subprocess

    from veizik_base.platform.processes import python_command

    command, quiet = python_command(stand_by, _name()), subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
    ) as starter:
        starter.wait()
        yield


def stand_by(name: str) -> None:
    standby.stand_by(name, _prepare)


def _prepare() -> Callable[[], object]:
    import gc
    from importlib import import_module

    from veizik_base.schema import compile_schemas

    for module in _MODULES:
        import_module(module)
    command_line = import_module("veizik.cli.main")
    command_line.parser_for("chat")
    compile_schemas()
    main: Callable[[], object] = command_line.main
    gc.freeze()  # A fork would otherwise copy every page that a collection reads.
    return main


def _name() -> str:
    """Return a name that differs for another home, Python or copy of veizik."""
    starts = ("HOME", "XDG_STATE_HOME", "VEIZIK_HOME", "VZ_", "PYTHON", "LD_")
    variables = sorted(each for each in os.environ.items() if each[0].startswith(starts))
    code = (veizik.__file__, Path(veizik.__file__).stat().st_ctime_ns, sys.prefix, sys._xoptions)
    identity = ascii((variables, code, sys.getfilesystemencoding()))
    return f"veizik-{zlib.crc32(identity.encode()):x}"
