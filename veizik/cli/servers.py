"""Defines `veizik ps` and `veizik stop`, which act on this user's running servers."""

from typing import Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.options import model_names
from veizik.engine import control
from veizik.serve import servers
from veizik.site import Site
from veizik_base.errors import VeizikError
from veizik_base.report import format_size, plural
from veizik_base.times import show_span

_NO_SERVER = "No server is running. `veizik serve --detach` starts one."
_SHOWN = 2  # answers of each model; --json has them all


def ps(as_json: console.JsonFlag = False) -> None:
    """List the models that your running servers have loaded, and what each is doing.

    Example: `veizik ps --json`
    """
    rows: list[tuple[control.LoadedModel, str]] = []
    urls, silent = [], False
    for connection in control.connections(Site.locate()):
        try:
            status = connection.status()
        except VeizikError as error:
            console.warn(f"{error.message} {error.hint}")
            silent = True
            continue
        urls.append(status.url)
        rows += [(model, status.url) for model in status.models]
    if as_json:
        console.say_json([model.to_json() | {"url": url} for model, url in rows])
    elif rows:
        headings = ("MODEL", "DEVICES", "MEMORY", "CONTEXT", "STATE", "SERVER")
        console.table([(*_cells(model), url) for model, url in rows], headings)
    elif urls:
        console.note(f"No model is loaded. The first request to {urls[0]} loads one.")
    elif not silent:
        console.note(_NO_SERVER)


def _cells(row: control.LoadedModel) -> tuple[str, ...]:
    if not row.slots:
        return row.model, "", "", "", f"{row.phase} for {show_span(row.loading_seconds)}"
    state = f"idle for {show_span(row.idle_seconds)}"
    if row.requests:
        state = "; ".join([plural(row.requests, "request"), *map(str, row.answers[:_SHOWN])])
    return (
        row.model,
        ", ".join(row.devices),
        format_size(row.memory_bytes),
        f"{row.context:,}",
        state,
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
    keys, urls = servers.stop(Site.locate(), model, console.REPORTER)
    if model is None and not urls:
        console.REPORTER.note("No server is running.")
    if as_json:
        console.say_json({"models": keys, "servers": urls})
        return
    for key in keys:
        console.say(f"Unloaded {key}.")
    for url in urls:
        console.say(f"Stopped the server at {url}.")
