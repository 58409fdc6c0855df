"""Defines `veizik ps` and `veizik stop`, which act on this user's running servers."""

from contextlib import closing
from typing import Annotated, Any

import typer

from veizik.cli import console
from veizik.cli.shared.options import model_names
from veizik.engine import control
from veizik.site.home import Home
from veizik_base.errors import VeizikError
from veizik_base.report import format_size, plural
from veizik_base.times import show_span

_NO_SERVER = "No server is running. `veizik serve --detach` starts one."


def ps(as_json: console.JsonFlag = False) -> None:
    """List the models that your running servers have loaded.

    Example: `veizik ps --json`
    """
    rows: list[dict[str, Any]] = []
    urls, silent = [], False
    for connection in control.connections(Home.locate()):
        with closing(connection):
            try:
                status = connection.ask({"do": "status"})
            except VeizikError as error:
                console.warn(f"{error.message} {error.hint}")
                silent = True
                continue
        urls.append(status["url"])
        rows += [{**model, "url": status["url"]} for model in status["models"]]
    if as_json:
        console.say_json(rows)
    elif rows:
        headings = ("MODEL", "DEVICES", "MEMORY", "CONTEXT", "STATE", "SERVER")
        console.table([_cells(row) for row in rows], headings)
    elif urls:
        console.note(f"No model is loaded. The first request to {urls[0]} loads one.")
    elif not silent:
        console.note(_NO_SERVER)


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    idle = f"idle for {show_span(row['idle_seconds'])}"
    return (
        row["model"],
        ", ".join(row["devices"]),
        format_size(row["memory_bytes"]),
        f"{row['context']:,}",
        plural(row["requests"], "request") if row["requests"] else idle,
        row["url"],
    )


def stop(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="The model to unload. Without it, your servers stop.",
            show_default=False,
            autocompletion=model_names,
        ),
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Unload a model, or stop your running servers. Open requests finish first.

    A server that was started for that one model stops too.

    Example: `veizik stop qwen35_9b`
    """
    home = Home.locate()
    stopped: dict[str, list[str]] = {"models": [], "servers": []}
    failure = None
    for connection in control.connections(home):
        with closing(connection):
            try:
                _stop(connection, model, stopped)
            except VeizikError as error:
                failure = error
    if failure:
        raise failure
    if model is not None and not stopped["models"]:
        console.note(f"{_known_model(home, model)} is not loaded.")
    elif model is None and not stopped["servers"]:
        console.note("No server is running.")
    if as_json:
        console.say_json(stopped)
        return
    for key in stopped["models"]:
        console.say(f"Unloaded {key}.")
    for url in stopped["servers"]:
        console.say(f"Stopped the server at {url}.")


def _stop(connection: control.Connection, model: str | None, stopped: dict[str, list[str]]) -> None:
    status = connection.ask({"do": "status"})
    if status["open"] and model is None:
        console.note(f"Waiting for {plural(status['open'], 'open request')} at {status['url']}.")
    done = connection.ask({"do": "stop", "model": model}, None)
    if done["model"]:
        stopped["models"].append(done["model"])
    if done["server"]:
        connection.wait_until_closed()
        stopped["servers"].append(status["url"])


def _known_model(home: Home, name: str) -> str:
    """Return the model's key. Raise UsageError, with a suggestion, if the name is mistyped."""
    from veizik.guard.engine import current_catalogue
    from veizik.library.library import known_models
    from veizik.library.store import WeightsStore
    from veizik.model.catalogue import find_model
    from veizik.site.config import Config

    models = known_models(current_catalogue(home), WeightsStore(home))
    return find_model(models, Config.load(home).target(name)).key
