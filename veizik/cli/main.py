"""Finds the command, runs it, and turns errors into exit codes."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Annotated, Any, NoReturn

import typer

from veizik import __version__
from veizik.cli import console
from veizik.cli.help import with_plain_help
from veizik.site.client import running_client
from veizik_base import errors
from veizik_base.pace import FIND_LIMITS, Limits
from veizik_base.platform.accounts import is_administrator
from veizik_base.platform.machine import CAN_PUBLISH, require_linux
from veizik_base.platform.terminal import prepare_streams

_INTERRUPTED = 130

# Each section of the help maps its commands to "module:name". A start imports only its own one.
_SECTIONS = {
    "Use a model": {
        "quickstart": "quickstart:quickstart",
        "run": "run:run",
        "chat": "chat.command:chat",
        "embed": "embed:embed",
        "serve": "serve:serve",
        "ps": "servers:ps",
        "stop": "servers:stop",
    },
    "Models": {
        "models": "models.library:models",
        "list": "models.library:list_",
        "show": "models.library:show",
        "pull": "models.library:pull",
        "import": "models.library:import_",
        "remove": "models.remove:remove",
        "rm": "models.remove:rm",
        "prune": "models.remove:prune",
        "convert": "models.convert:convert",
        "fit": "models.fit:fit",
        "bench": "models.bench:bench",
        "tune": "models.tune:tune",
    },
    "Engine": {
        "install": "engine.install:install",
        "update": "engine.install:update",
        "rollback": "engine.install:rollback",
        "repair": "engine.install:repair",
        "verify": "engine.doctor:verify",
        "uninstall": "engine.install:uninstall",
        "bundle": "engine.bundle:bundle",
        "doctor": "engine.doctor:doctor",
        "selftest": "engine.selftest:selftest",
        "version": "engine.version:version",
    },
    "Licence": {
        "activate": "device.activate:activate",
        "deactivate": "device.activate:deactivate",
        "status": "device.status:status",
        "devices": "device.devices:devices",
        "enrolment": "device.enrolment:app",
        "device-id": "device.status:device_id",
    },
    "For publishers": {"publish": "vendor.publish:app", "licensing": "vendor.licensing:app"},
}
_FOR_VENDORS = ("quickstart", "publish", "licensing")  # A client has none of their code.
COMMANDS = {
    name: (section, target)
    for section, commands in _SECTIONS.items()
    for name, target in commands.items()
    if not (name in _FOR_VENDORS and (running_client() or not CAN_PUBLISH))
}
# No help lists `install-client`, which is the install script's to run.
_RUNNABLE = {**COMMANDS, "install-client": ("Engine", "engine.install_client:install_client")}
_SHARED_FLAGS = ("--debug", "--events")
# `run` answers unknown options itself, in the words that its contract fixes. It has no short
# option, or a prompt such as "- the list" would be read as a bundle of them.
_CONTEXT: dict[str, dict[str, Any]] = {
    "run": {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
        "help_option_names": ["--help"],
    }
}


def _show_version(wanted: bool) -> None:
    if wanted:
        console.say(f"veizik {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Explain choices and show tracebacks.")
    ] = False,
    events: Annotated[
        bool, typer.Option("--events", help="Write progress, notes and errors as JSON lines.")
    ] = False,
) -> None:
    """Declare the options that come before a command, for the help."""


def build_app(names: Iterable[str], *, completion: bool = True) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        help="Run local language models on a signed, licensed engine that is checked at every "
        f"start.\n\nExample: `veizik {'models' if running_client() else 'quickstart'}`",
        add_completion=completion,
        rich_markup_mode="markdown",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for name in names:
        section, target = _RUNNABLE[name]
        module, attribute = target.split(":")
        command = getattr(importlib.import_module(f"veizik.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=section)
        else:
            app.command(name, rich_help_panel=section, context_settings=_CONTEXT.get(name))(command)
    return with_plain_help(app)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    prepare_streams()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # Closed by whatever started us.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115, PTH123
    debug = False
    try:
        arguments, flags = _read_shared_flags(sys.argv[1:])
        if "--events" in flags:
            console.write_events()
        if debug := "--debug" in flags:
            console.show_debug_log()
        console.word_advice_with(partial(_worded, arguments))
        FIND_LIMITS.set(partial(_download_limits, arguments))
        code = _dispatch(arguments or ["--help"])
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        code = _INTERRUPTED
    except BrokenPipeError:
        code = 1  # The reader has gone, as `head` does.
    except Exception as error:
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        code = console.failure(_explain(error))
    if code == _INTERRUPTED:
        console.event("error", code=code, message="Interrupted.", hint="")
    try:
        sys.stdout.flush()
    except OSError:  # The interpreter's own last flush would complain, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # Spares the interpreter a last walk over every object.
    sys.exit(code)


def _read_shared_flags(arguments: list[str]) -> tuple[list[str], set[str]]:
    """Return the arguments with -h spelt out and without the shared flags, and then those flags.

    Every command takes them, but as an option's value or after `--` they are text.
    """
    if {"-h", *_SHARED_FLAGS}.isdisjoint(arguments):
        return arguments, set()
    named = [word for word in arguments if word in _RUNNABLE][:1]
    command = parser_for(*named)
    kept: list[str] = []
    words, flags = iter(arguments), set()
    for word in words:
        if word == "--":
            kept += [word, *words]
        elif word in _SHARED_FLAGS:
            flags.add(word)
        elif any(word in it.opts and not getattr(it, "is_flag", True) for it in command.params):
            kept += [word, *islice(words, 1)]
        else:
            kept.append("--help" if word == "-h" else word)
            command = getattr(command, "commands", {}).get(word, command)
    return kept, flags


def _worded(arguments: list[str], advice: str) -> str:
    """Word advice for the install that this command acts on."""
    from veizik.site import Site
    from veizik.site.advice import word

    new_source = any(it.startswith(("--root-sha256", "--replace-source")) for it in arguments)
    # Such a command may mean another vendor than the installed engine's.
    other_vendor = new_source or any(it in _FOR_VENDORS for it in arguments[:1])
    # To `chat`, --system means something else.
    asked = "--system" in arguments and arguments[0] not in _SECTIONS["Use a model"]
    with suppress(errors.VeizikError):
        site = Site.locate()
        if other_vendor and not asked:
            site = Site.own()
        elif asked or site.system:
            site = Site.of_system() if is_administrator() else site.on_system()
        return word(site, advice, support=not other_vendor)
    return advice


def _download_limits(arguments: list[str]) -> Limits:
    from veizik.site import Site

    site = Site.locate()
    for_system = is_administrator() and (site.system or "--system" in arguments)
    return (Site.of_system() if for_system else site).config.download_limits


@cache
def parser_for(*names: str) -> Any:
    """Return the parser of these commands. A standby process builds it ahead of its callers."""
    return typer.main.get_command(build_app(names, completion=False))


def _dispatch(arguments: list[str]) -> int:
    if arguments[0] in _FOR_VENDORS:
        require_linux(f"`veizik {arguments[0]}`")
    app = parser_for(arguments[0]) if arguments[0] in _RUNNABLE else build_app(COMMANDS)
    code = app(arguments, prog_name="veizik", standalone_mode=False, obj=_commands_with)
    return code if isinstance(code, int) else 0


def _commands_with(option: str) -> list[str]:
    """Return the commands for models that have this option. A command gets this as `obj`."""
    names = [name for name, (under, _) in COMMANDS.items() if under in ("Use a model", "Models")]
    group = parser_for(*names)
    return [n for n, it in group.commands.items() if any(option in p.opts for p in it.params)]


def _terminate(number: int, frame: object) -> NoReturn:
    """Exit through an exception, so that partial files and child processes are cleared away."""
    sys.exit(128 + number)


def _explain(error: Exception) -> errors.VeizikError:
    if isinstance(error, errors.VeizikError):
        return error
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "veizik"
        message = error.format_message()
        quotes = "Put quotes round a text that has spaces. " if "extra argument" in message else ""
        return errors.UsageError(message, f"{quotes}See `{command} --help`.")
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror or error}{place}"
        return errors.MachineError(message, "`veizik doctor` checks this machine.")
    if isinstance(error, MemoryError):
        hint = "Close other programs, or try `--mode low-memory`."
        return errors.MachineError("Out of memory.", hint)
    return errors.MachineError(
        f"Unexpected {type(error).__name__}: {error}",
        "This is a fault in veizik. Add --debug to see where, and please report it.",
    )
