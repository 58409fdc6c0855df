"""Fetches a model and reports it, for `pull` and `install MODEL`."""

from functools import partial
from pathlib import Path

from veizik.cli import console
from veizik.model.context import DEFAULT_CONTEXT
from veizik.model.gguf_header import Header, read_header
from veizik.model.kinds import CHAT, kind_of
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, find_mode
from veizik.site.home import Home
from veizik_base.errors import MachineError
from veizik_base.report import format_size


def pull_model(
    model: str,
    mode: str | None = None,
    *,
    home: Home | None = None,
    save_as: str | None = None,
    folder: Path | None = None,
    as_json: bool = False,
) -> None:
    from veizik.library.pull import pull_by_name

    home, named = home or Home.locate(), None if mode is None else find_mode(mode)
    chosen = named or MODES[DEFAULT_MODE]
    warn = partial(_warn_if_too_large, home, chosen)
    key, file = pull_by_name(
        home, model, named, console.REPORTER, save_as=save_as, folder=folder, before_download=warn
    )
    if as_json:
        console.say_json({"key": key, "mode": chosen.name, **vars(file)})
    else:
        console.say(f"{key} is ready: {file.type}, {format_size(file.size)}, in {file.path}")
        if kind_of(read_header(file.path)) == CHAT:
            console.note(f'Try: veizik chat {key} "Why is the sky blue?"', "dim")


def _warn_if_too_large(home: Home, mode: Mode, name: str, header: Header, projector: int) -> None:
    from veizik.engine.memory.plan import LoadOptions
    from veizik.tools.fit.devices import catalogue_and_engine, find_device
    from veizik.tools.fit.estimate import Estimate, Scenario
    from veizik.tools.fit.model_info import from_header

    context = min(DEFAULT_CONTEXT, header.number("context_length") or DEFAULT_CONTEXT)
    load = LoadOptions(context, 1, projector_bytes=projector)
    scenario = Scenario(from_header(name, header, projector), mode, load)
    try:
        device = find_device(None, 1, catalogue_and_engine(home)[1], home)
    except MachineError as cause:  # A faulty GPU driver must not stop a download.
        console.warn(f"It is not known whether {name} will fit. {cause.message}")
        return
    estimate = Estimate(scenario, device)
    if not estimate.need.fits and not estimate.offloaded:
        console.warn(
            f"{name} won't fit here. With {context:,} tokens of context it needs "
            f"{format_size(estimate.need.required)}, and {device.name} has "
            f"{format_size(estimate.available)} free. Press Ctrl-C to choose a smaller one."
        )
