"""Provides `veizik.Device`, through which an application does what the commands do."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from veizik.api.loading import load_at
from veizik.api.reporting import LoggingReporter, documented_errors
from veizik.api.server import Server
from veizik.device.licensee import Licensee
from veizik.device.seat import give_up_seat, require_lease, take_seat
from veizik.device.status import Status, read_standing
from veizik.device.token_file import Token
from veizik.guard.engine import known_models
from veizik.library.summary import ModelInfo, Summaries
from veizik.own_publisher import refresh_own_publisher
from veizik.site import Site, path_from_environment
from veizik.site.config import setting_fault
from veizik.site.installed_client import hold_client
from veizik.site.system import left_to_administrator
from veizik_base.errors import UsageError
from veizik_base.files import user_path
from veizik_base.report import OnProgress, Reporter
from veizik_installer.store import Store
from veizik_licensing.protocol import parse_token

if TYPE_CHECKING:
    from veizik.api.calls import Llama


@dataclass(frozen=True, kw_only=True)
class Update:
    """What `install` or `update` did."""

    changed: bool
    engine_version: str
    models: dict[str, str]  # the new version of each model that changed


class Device:
    """This machine's engine, licence and models. Every failure is a `VeizikError`.

    `home` is a folder for all of them, as VEIZIK_HOME is. Notes and warnings go to the logger
    `veizik.api`. An `on_progress` function takes a label, how much is done, and the total or None.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(home, str | os.PathLike | None) or home == "":
            raise UsageError("The home must be a folder's path.", "Leave it out for the usual one.")
        self._home = None if home is None else user_path(os.fspath(home))
        hold_client()

    def install(
        self,
        source: str | os.PathLike[str] | None = None,
        root_sha256: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Update:
        """Download, check and install the engine. The source and its root are remembered."""
        from veizik.device import installing

        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        _require_text(source=source, root_sha256=root_sha256)
        with self._changing("install", on_progress) as (site, reporter):
            site = Site.own(self._home) if site.read_only else site
            refresh_own_publisher(site, reporter)
            request = installing.Request(source=source, root_sha256=root_sha256)
            done = installing.install(site, request, reporter)
        return Update(changed=done.changed, engine_version=done.installed.pack.version, models={})

    def update(self, on_progress: OnProgress | None = None) -> Update:
        """Update the engine and the pulled models, but not the client that runs this program."""
        from veizik.device import installing
        from veizik.library.packages import Packages

        with self._changing("update", on_progress) as (site, reporter):
            if site.read_only:
                raise left_to_administrator("update")
            refresh_own_publisher(site, reporter)
            done = installing.update(site, reporter)
            changes, failures = Packages(site, reporter).update()
            for failure in failures[:-1]:
                reporter.warn(failure.message)
            if failures:
                raise failures[-1]
        return Update(
            changed=done.changed or bool(changes),
            engine_version=done.installed.pack.version,
            models={change.key: change.version for change in changes},
        )

    def activate(
        self,
        key: str | None = None,
        password: str | None = None,
        *,
        token: str | None = None,
        on_approval: Callable[[str, str], object] | None = None,
    ) -> Status:
        """Take a seat by key and password, by an enrolment token, or by approval in a browser.

        `on_approval` gets the address and the code to show. The call then waits for the approval.
        """
        _require_text(key=key, password=password, token=token)
        ways = [way for way in (key or password, token, on_approval) if way]
        proof = (key, password) if key and password else None
        chosen = Token(parse_token(token)) if token else proof or on_approval
        if chosen is None or len(ways) > 1:
            raise UsageError(
                "Activating takes exactly one way.",
                "Give key and password, or token, or on_approval.",
            )
        with self._changing("activate") as (site, reporter):
            require_lease(take_seat(Licensee.current(site), chosen), reporter)
        return self.status()

    def deactivate(self) -> Status:
        """Give this device's seat back, and delete its key and lease."""
        with self._changing("deactivate") as (site, reporter):
            give_up_seat(Licensee.of(site, Store(site.data).licensor()), reporter)
        return self.status()

    def status(self) -> Status:
        """Return the state of the licence, without using the network."""
        with self._acting("read the status") as (site, _):
            return Status.of(site, *read_standing(site))

    def models(self) -> list[ModelInfo]:
        """List the models, with the vendor's own first."""
        with self._acting("list the models") as (site, reporter):
            return Summaries(known_models(site)).all(reporter)

    def pull(
        self, model: str, on_progress: OnProgress | None = None, *, mode: str | None = None
    ) -> ModelInfo:
        """Fetch a model's weights and check them. An interrupted download is resumed."""
        from veizik.tools.pulling import pull

        _require_text(model=model, mode=mode)
        with self._changing(f"pull {model}", on_progress) as (site, reporter):
            key, *_ = pull(site, model, mode, reporter)
            known = known_models(site)
            return Summaries(known).of(known.get(key))

    def load(
        self,
        model: str,
        *,
        weights: str | os.PathLike[str] | None = None,
        mode: str | None = None,
        **options: Any,
    ) -> Llama:
        """Load a model in this process, as `veizik.load` does."""
        with self._acting(f"load {model}") as (site, reporter):
            return load_at(site, reporter, model, weights, mode, options)

    def serve(self, model: str, *, mode: str | None = None, context: int | None = None) -> Server:
        """Start a server for this program alone, and return once the model is loaded."""
        _require_text(model=model, mode=mode)
        if context is not None and (fault := setting_fault("context", context)):
            raise UsageError(f"The {fault}.", "It counts a request's tokens.")
        with self._acting(f"serve {model}"):
            return Server(self._home, model=model, mode=mode, context=context)

    @contextmanager
    def _acting(
        self, action: str, on_progress: OnProgress | None = None
    ) -> Iterator[tuple[Site, Reporter]]:
        site = Site.locate(self._home)  # An install can change which folders those are.
        with documented_errors(site, action):
            yield site, LoggingReporter(site, on_progress)

    @contextmanager
    def _changing(
        self, command: str, on_progress: OnProgress | None = None
    ) -> Iterator[tuple[Site, Reporter]]:
        """Refuse to change the system install, which would take the process's umask and more."""
        with self._acting(command, on_progress) as (site, reporter):
            if site.system and not (self._home or path_from_environment("VEIZIK_HOME")):
                raise left_to_administrator(command)
            yield site, reporter


def _require_text(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str if name == "model" else str | None):
            raise UsageError(f"The {name} must be text.", "See `help(veizik.Device)`.")
