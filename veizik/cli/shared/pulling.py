"""Fetches a model and reports it, for `pull` and `install MODEL`."""

from pathlib import Path

from veizik.cli import console
from veizik.model.gguf_header import read_header
from veizik.model.kinds import CHAT, kind_of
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
    from veizik.tools.pulling import pull

    key, chosen, file = pull(site or Site.locate(), model, mode, console.REPORTER, save_as, folder)
    if as_json:
        console.say_json({"key": key, "mode": chosen.name, **file.summary()})
    else:
        console.say(f"{key} is ready: {file.type}, {format_size(file.size)}, in {file.path}")
        if kind_of(read_header(file.paths[0])) == CHAT:
            console.note(f'Try: veizik chat {key} "Why is the sky blue?"', "dim")
