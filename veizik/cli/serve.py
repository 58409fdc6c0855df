"""Defines `veizik serve`, which offers models to other programs."""

import json
import math
import re
import shlex
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from veizik.cli import console
from veizik.cli.shared.options import (
    GpuOption,
    ModeOption,
    ThreadsOption,
    WeightsOption,
    model_names,
)
from veizik.model.context import AGENT_CONTEXT, DEFAULT_CONTEXT
from veizik.site import Site
from veizik.site.config import MIN_CONTEXT
from veizik_base.errors import UsageError
from veizik_base.files import user_path
from veizik_base.hints import Hint, InstallCommand
from veizik_base.platform.layouts import HERE
from veizik_base.report import plural
from veizik_base.times import parse_duration

if TYPE_CHECKING:
    from veizik.serve.service import ServerInfo

_MAX_SLOTS = 256


def serve(
    invocation: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A name from `veizik models`. Default: every model here, loaded on demand.",
            show_default=False,
            autocompletion=model_names,
        ),
    ] = None,
    weights: WeightsOption = None,
    mode: ModeOption = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="The address to listen on. Beyond loopback it needs a key."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")
    ] = 8000,
    require_auth: Annotated[
        bool, typer.Option("--require-auth", help="Require an API key from --keyfile.")
    ] = False,
    keyfile: Annotated[
        Path | None, typer.Option(readable=False, help="API keys, one on each line.")
    ] = None,
    allow_accounts: Annotated[
        bool,
        typer.Option("--allow-accounts", help="With no key, answer this machine's other accounts."),
    ] = False,
    context: Annotated[
        str | None,
        typer.Option(
            metavar="N|auto",
            help="Tokens for each request, prompt plus output; auto takes the most that fits. "
            f"Default: {DEFAULT_CONTEXT}, or with no MODEL up to {AGENT_CONTEXT}.",
        ),
    ] = None,
    slots: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MAX_SLOTS,
            help="Answers generated at once. Default: up to 4, or 1 with --context auto.",
        ),
    ] = None,
    queue: Annotated[
        int, typer.Option(min=0, max=4096, help="Requests that may wait; the next gets a 503.")
    ] = 1000,
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        typer.Option(help="Think unless a request says otherwise; auto is the model's default."),
    ] = "auto",
    reasoning_budget: Annotated[
        int | None, typer.Option(min=0, max=1 << 24, help="The most tokens to think for.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also accept this host name, for a local proxy."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let the web pages of this origin call the server."),
    ] = None,
    idle: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION|never",
            help="Unload a model that is unused for this long. Default: 5m.",
        ),
    ] = None,
    max_models: Annotated[
        int | None,
        typer.Option(min=1, help="The most models to keep loaded. Default: as many as fit."),
    ] = None,
    save: Annotated[
        bool | None,
        typer.Option(
            "--save/--no-save",
            help="Keep long prompts on disk, so that they are not read again after an unload. "
            "Default: on, but not with keys or --allow-accounts.",
            show_default=False,
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Go on in the background; `veizik stop` ends it.")
    ] = False,
    systemd_unit: Annotated[
        bool,
        typer.Option("--systemd-unit", help="Print a systemd user unit for this command instead."),
    ] = False,
    threads: ThreadsOption = None,
    gpu: GpuOption = None,
    log_requests: Annotated[
        bool | None,
        typer.Option(
            "--log-requests/--no-log-requests",
            help="Log a line for each request, without its text. Default: on a terminal.",
            show_default=False,
        ),
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Serve your models through the APIs of OpenAI and Anthropic.

    It runs until Ctrl-C, SIGTERM or `veizik stop`, and finishes open requests first.

    Example: `veizik serve --detach`
    """
    from veizik.serve import servers
    from veizik.serve.http.access import Access, keys_for
    from veizik.serve.pool.settings import PoolSettings

    keys = keys_for(keyfile, required=require_auth)
    access = Access(allow_host or (), keys, allow_origin or (), host, allow_accounts=allow_accounts)
    settings = PoolSettings(
        model=model,
        weights=weights and user_path(weights),
        mode=mode,
        context=_context(context),
        slots=slots,
        queue=queue,
        threads=threads,
        gpu=gpu,
        thinks={"on": True, "off": False}.get(reasoning),
        max_thinking=reasoning_budget,
        idle_seconds=None if idle is None else _idle_seconds(idle),
        max_models=max_models,
        save_prompts=bool(save) if access.needs_key or allow_accounts else save,
        many_callers=access.many_callers,
    )
    if systemd_unit:
        console.say(servers.systemd_unit(_arguments(invocation)))
        return
    site = Site.locate()
    ready = servers.detach(site) if detach else None
    if isinstance(ready, int):
        raise typer.Exit(ready)

    from veizik.cli.standby import standing_by
    from veizik.serve import service

    def announce(started: "ServerInfo") -> None:
        if as_json:
            console.say(json.dumps(asdict(started)))  # One line, for a script that waits for it.
        else:
            _announce(started, needs_key=access.needs_key)
        if ready:
            log_file = servers.log_file(site)
            console.note(f"It runs in the background until `veizik stop`. Its log is {log_file}")
            ready()

    logs = sys.stderr.isatty() and not detach if log_requests is None else log_requests
    log = (lambda line: console.note(line, "dim")) if logs else None
    # Only a server of every model lends its engine to `chat`.
    with nullcontext() if model else standing_by():
        service.serve(site, settings, access, port, console.REPORTER, announce, log)


def _idle_seconds(text: str) -> float:
    try:
        return math.inf if text.strip().lower() == "never" else parse_duration(text)
    except UsageError as cause:
        raise UsageError(
            f"--idle {cause.message}", "Write it as 30s, 10m, 12h or never."
        ) from cause


def _arguments(invocation: typer.Context) -> list[str]:
    """Return this command's arguments as a service needs them."""
    options = [model] if (model := invocation.params["model"]) else []
    for parameter in invocation.command.params:
        name = str(parameter.name)
        value = invocation.params.get(name)
        if name in ("model", "detach", "systemd_unit") or value in (None, parameter.default):
            continue
        if isinstance(value, bool):
            options.append((parameter.opts if value else parameter.secondary_opts)[0])
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            given = user_path(each) if name in ("weights", "keyfile") else each
            options.append(f"{parameter.opts[0]}={given}")
    return options


def _context(text: str | None) -> int | Literal["auto"] | None:
    if text is None:
        return None
    if text.lower() == "auto":
        return "auto"
    found = re.fullmatch(r"([0-9]{1,9})(k?)", text.lower())
    tokens = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if tokens < MIN_CONTEXT:
        raise UsageError(
            f"--context {text!r} is not a number of tokens from {MIN_CONTEXT} up, or auto.",
            "Give one such as --context 32768.",
        )
    return tokens


def _announce(started: "ServerInfo", *, needs_key: bool) -> None:
    names = list(started.models)
    console.say(f"Serving {started.model or plural(len(names), 'model')} at {started.url}", "bold")
    if started.model:
        console.say(
            f"  {started.placement}; {started.mode} mode; {started.context:,} tokens a request, "
            f"{started.slots} at once{'; takes images' if started.vision else ''}"
        )
    elif names:
        console.say(f"  {', '.join(names)}. Each loads when a request names it.")
    else:
        pull = InstallCommand("pull MODEL")
        console.say(Hint("  A model that ", pull, " fetches is offered at once."))
    if name := next((name for name in names if started.models[name] == "chat"), None):
        question = {"model": name, "messages": [{"role": "user", "content": "Hello"}]}
        command = HERE.post_json.format(
            url=f"{started.url}/chat/completions",
            key=HERE.key_option if needs_key else "",
            body=shlex.quote(json.dumps(question)),
        )
        console.say(f"Try it{', with one of your keys in KEY' if needs_key else ''}:\n  {command}")
