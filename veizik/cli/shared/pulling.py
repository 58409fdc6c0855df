"""Fetches a model and reports it, for `pull` and `install MODEL`."""

from functools import partial
from pathlib import Path

from veizik.cli import console
from veizik.model.gguf_header import Header, read_header
from veizik.model.kinds import CHAT, kind_of
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, find_mode
from veizik.site import Site
from veizik_base.report import format_size


def pull_model(
    model: str,
    mode: str | None = None,
    *,
    site: Site | None = None,
    save_as: str | None = None,
    folder: Path | None = None,
    as_json: bool = False,
) -> None:
    from veizik.library.pull import Puller

    site, named = site or Site.locate(), None if mode is None else find_mode(mode)
    chosen = named or MODES[DEFAULT_MODE]
    warn = partial(_warn_if_too_large, site, chosen)
    puller = Puller(site, console.REPORTER, folder)
    key, file = puller.pull(site.config.target(model), named, save_as, warn)
    if as_json:
        console.say_json({"key": key, "mode": chosen.name, **file.summary()})
    else:
        console.say(f"{key} is ready: {file.type}, {format_size(file.size)}, in {file.path}")
        if kind_of(read_header(file.paths[0])) == CHAT:
            console.note(f'Try: veizik chat {key} "Why is the sky blue?"', "dim")


def _warn_if_too_large(site: Site, mode: Mode, name: str, header: Header, projector: int) -> None:
    from veizik.tools.fit.preview import why_too_large

    if warning := why_too_large(site, mode, name, header, projector):
        console.warn(warning)
