"""Starts a server in the background, and stops this user's running servers."""

import os
from collections.abc import Callable
from pathlib import Path

from veizik.engine import control
from veizik.site import Site, systemd
from veizik_base.errors import VeizikError
from veizik_base.files import user_path
from veizik_base.platform import background
from veizik_base.platform.machine import require_linux
from veizik_base.report import Reporter, plural

# These say where veizik's files are. A server in the background leaves the current folder, and a
# service has none of the shell's variables.
_PLACES = (
    *("VEIZIK_HOME", "VEIZIK_CACHE", "VZ_WEIGHTS", "HF_HOME", "HF_HUB_CACHE"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"),
    "VEIZIK_TOKEN_FILE",
)


def log_file(site: Site) -> Path:
    return site.state / "serve.log"


def detach(site: Site) -> int | Callable[[], None]:
    """Fork, and return as `background.detach` does."""
    os.environ.update(_absolute_places())
    return background.detach(log_file(site))


def systemd_unit(arguments: list[str]) -> str:
    """Return a unit that runs `veizik serve` with those arguments, from any folder."""
    require_linux("--systemd-unit")
    command = [*systemd.lasting_command(Site.locate()), "serve", *arguments]
    return systemd.systemd_unit("veizik's model server", command, _absolute_places())


def _absolute_places() -> dict[str, str]:
    return {name: str(user_path(os.environ[name])) for name in _PLACES if os.environ.get(name)}


def stop(site: Site, model: str | None, reporter: Reporter) -> tuple[list[str], list[str]]:
    """Unload a model, or with none stop every server. Return the keys and the URLs that stopped.

    If a server does not answer, raise its error once the others have been asked.
    """
    models, urls, failure = [], [], None
    for connection in control.connections(site):
        try:
            status = connection.status()
            if status.open and model is None:
                reporter.note(f"Waiting for {plural(status.open, 'open request')} at {status.url}.")
            stopped = connection.ask(control.Stop(model), control.Stopped, None)
        except VeizikError as error:
            failure = error
            continue
        if stopped.model:
            models.append(stopped.model)
        if stopped.server:
            connection.wait_until_closed()
            urls.append(status.url)
    if failure:
        raise failure
    if model is not None and not models:
        reporter.note(f"{_known_model(site, model)} is not loaded.")
    return models, urls


def _known_model(site: Site, name: str) -> str:
    """Return the model's key. Raise UsageError, with a suggestion, if the name is mistyped."""
    from veizik.guard.engine import known_models

    return known_models(site).find(name).key
