"""A script that prints, as JSON, the commands and public names of the veizik that it imports."""

import inspect
import json
import runpy
import sys
from contextlib import suppress
from unittest import mock

import typer

import veizik


def whole_command():
    """Return the command that `python -m veizik --help` hands to Typer."""
    sys.argv[1:] = ["--help"]
    with mock.patch("typer.Typer.__call__", autospec=True) as call, suppress(SystemExit):
        runpy.run_module("veizik", run_name="__main__")
    return typer.main.get_command(call.call_args.args[0])


def commands(command, name="veizik"):
    """Yield each command with its parameters. A positional argument is named by its position."""
    arguments = [it for it in command.params if it.param_type_name == "argument"]
    parameters = {f"argument {n}": parameter(it) for n, it in enumerate(arguments, 1)}
    for option in (it for it in command.params if it not in arguments):
        for flags in (option.opts, option.secondary_opts):
            parameters |= {flag: parameter(option) | {"aliases": flags} for flag in flags}
    yield name, {"exists": True, "parameters": parameters}
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def parameter(it):
    return {
        "takes_a_value": not getattr(it, "is_flag", False),
        # A list may grow but not shrink, so each of these may be gained but not lost.
        "optional": [] if it.required else [True],
        "default": [str(it.default)] if it.default else [],
        "variable": [it.envvar] if it.envvar else [],
        "repeats": [True] if it.multiple or it.nargs < 0 else [],
        "choices": list(map(str, getattr(it.type, "choices", ()))),
    }


def public_name(value):
    if inspect.isclass(value):
        return {"bases": [base.__name__ for base in value.__mro__]}
    if callable(value):
        parameters = inspect.signature(value).parameters.values()
        return {
            "positional": " ".join(p.name for p in parameters if p.kind <= p.VAR_POSITIONAL),
            "parameters": {p.name: [p.kind.name, repr(p.default)] for p in parameters},
        }
    return {"type": type(value).__name__}


if __name__ == "__main__":
    tree = dict(commands(whole_command()))
    names = {name: public_name(getattr(veizik, name)) for name in veizik.__all__}
    print(json.dumps({"commands": tree, "names": names}))
