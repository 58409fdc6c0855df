"""Pulls a model for a command or a program, with a warning first if the model won't fit."""

from pathlib import Path

from veizik.library.pull import Puller
from veizik.model.gguf_header import Header
from veizik.model.model import Variant
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, find_mode
from veizik.site import Site
from veizik_base.report import Reporter


def pull(
    site: Site,
    model: str,
    mode: str | None,
    reporter: Reporter,
    save_as: str | None = None,
    folder: Path | None = None,
) -> tuple[str, Mode, Variant]:
    """Return the model's key, the mode that it was pulled for, and its weights."""
    named = None if mode is None else find_mode(mode)
    chosen = named or MODES[DEFAULT_MODE]

    def preview(name: str, header: Header, projector: int) -> None:
        from veizik.tools.fit.preview import why_too_large

        if warning := why_too_large(site, chosen, name, header, projector):
            reporter.warn(warning)

    puller = Puller(site, reporter, folder)
    key, weights = puller.pull(site.config.target(model), named, save_as, preview)
    return key, chosen, weights
