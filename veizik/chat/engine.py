"""The engine that answers a chat: a running server's if that will do, or else a new one."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from veizik.chat.models import header_of
from veizik.chat.options import ChatOptions
from veizik.engine import control
from veizik.engine.client import Client, LoadedEngine
from veizik.engine.progress import Progress
from veizik.engine.protocol import Json, prompt_text
from veizik.engine.start import licensed_model, verified_model
from veizik.guard.verify import ModelRequest, Selection, VerifiedModel
from veizik.guard.weights import WeightsChangedError
from veizik.model.context import CHAT_CONTEXT, require_trained_context, trained_context
from veizik.model.templates import require_template, template_digest
from veizik.site import Site
from veizik_base.errors import MachineError, VeizikError
from veizik_base.report import SILENT, Reporter

if TYPE_CHECKING:
    from veizik.chat.memory import Memory
    from veizik.engine.server import Server

_LOG = logging.getLogger(__name__)
_HEALTH_SECONDS = 5
_SECONDS_BETWEEN_REPORTS = 0.5
_CHECK_SECONDS = 120  # The server hashes a file again if it was renamed.


class Engine:
    """A loaded model. Requests go to `client`, between `acquire` and `release`.

    A server's model is held only for that time, so an idle chat pins no memory. Each hold may find
    another engine, so `client`, `loaded` and `header` are those of the last hold.
    """

    licensed: Selection
    client: Client
    loaded: LoadedEngine
    _server: control.Connection

    def __init__(
        self,
        site: Site,
        name: str,
        options: ChatOptions,
        reporter: Reporter,
        needed: int | None = None,
        old: Engine | None = None,
    ) -> None:
        """Run the checks, and acquire an engine. Raise as `verified_model` does.

        `needed` is a context to use in place of the default. `old` is closed once the checks pass.
        """
        began = time.perf_counter()
        self._name, self._options, self._needed = name, options, needed
        self.own: Server | None = None  # None while a server's engine answers
        self._memory: Memory | None = None  # of its own engine
        self._hold: ExitStack | None = None
        self._weights = ""  # the digest of the weights that `header` is from
        task = (reporter if options.interactive else SILENT).task
        request = ModelRequest(
            name,
            weights=options.weights,
            mode=options.mode,
            vision="if-present",
            use_settings=True,
            check_options=options.check_applies,
        )
        if _may_use_a_server(site, options):
            self.licensed = licensed_model(site, request, reporter)
            with task(f"Loading {self.licensed.model.name}"):
                self.acquire()
        verified = None
        if not self._hold:
            verified = verified_model(site, request, reporter)
            require_template(verified.model, verified.weights.header)
            require_trained_context(verified.weights.header, options.context or 0)
        if old:
            old.close()  # Its memory may be needed.
        if verified:
            with task(f"Loading {verified.model.name}"):
                self._start(verified, reporter)
        self.start_seconds = time.perf_counter() - began  # for the checks and the load

    @property
    def chosen_context(self) -> int | None:
        """The context that the user chose, with a flag or in config.toml."""
        return self._options.context or self.licensed.settings.context

    def acquire(self) -> bool:
        """Make the engine ready for requests. Return False if it has gone."""
        if self.own:
            return not self.own.child.ended.is_set()
        try:
            self._hold = self._hold or self._borrow()
        except VeizikError as error:
            _LOG.debug("No running server is used: %s", error.message)
        return self._hold is not None

    def answer(self, request: Json, progress: Progress) -> Generator[Json, None, None]:
        """Yield an answer's events, starting from the closest saved state. Update `progress`."""
        text, slot, due = prompt_text(request), -1, 0.0
        if self._memory:
            self._memory.restore(text, progress)
        elif not self.own:
            begin = control.Begin(text.decode(errors="ignore"), self._saves)
            slot = self._server.ask(begin, control.ReadySlot, _CHECK_SECONDS).number
        request = request | {"return_progress": True, "timings_per_token": True, "id_slot": slot}
        try:
            with closing(self.client.stream("/v1/chat/completions", request)) as events:
                for event in events:
                    progress.update(event)
                    if not self.own and (progress.phase == "reading" or time.monotonic() > due):
                        self._server.tell(control.Report(progress))
                        due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
                    yield event
        finally:
            if not self.own:
                self._server.tell(control.Report(progress))

    def save_prompt(self, *, soon: bool = False) -> None:
        if self._memory:
            self._memory.save(soon=soon)

    @property
    def _saves(self) -> bool:
        """A restored state rounds differently, so a seed would not repeat an answer."""
        options = self._options
        return options.save and options.seed is None and self.licensed.config.save_prompts

    def require_unchanged(self) -> None:
        """Raise WeightsChangedError if the weights have changed. Call this before `release`."""
        if self.own:
            self.own.verified.weights.require_unchanged()
            return
        change = self._server.ask(control.CheckWeights(), control.WeightsChange, _CHECK_SECONDS)
        if change.message:
            raise WeightsChangedError(change.message, change.hint)

    def release(self) -> None:
        hold, self._hold = self._hold, None
        if hold:
            hold.close()

    def close(self) -> None:
        self.release()
        if self.own:
            from veizik.engine.saved_prompts import trim

            with self.own:
                self.save_prompt()
            trim(self.licensed.site)  # Earlier files expire even if this chat saves none.

    def failure(self, doing: str) -> MachineError:
        return MachineError(
            f"The engine of `veizik serve` stopped while {doing}.",
            "Ask again. A suspended chat can lose its turn; otherwise the server's log says why.",
        )

    def _start(self, verified: VerifiedModel, reporter: Reporter) -> None:
        """Start an engine with the context that the user chose, or else as much as fits."""
        # A question to a server can do without these imports.
        from veizik.chat.memory import Memory
        from veizik.engine.launch import LaunchOptions
        from veizik.engine.memory.placement import LoadOptions, largest_context
        from veizik.engine.server import Server, configured, machine_for

        self.licensed, self.header, options = verified, verified.weights.header, self._options
        wanted = self.chosen_context or self._needed or CHAT_CONTEXT
        load = LoadOptions(wanted, threads=options.threads, gpu=options.gpu, conversation=True)
        most = trained_context(self.header)
        if not self.chosen_context:
            known = configured(verified, load)
            most = largest_context(self.header, verified.mode, known, machine_for(verified, load))
            _LOG.debug("The chat wants %s tokens of context, and %s fit.", wanted, most)
        load = replace(load, context=min(wanted, most))
        launch = LaunchOptions(
            arguments=("--slot-save-path", "."), suit_load=not options.interactive
        )
        self.client = self.own = Server(verified, load, launch, reporter)
        self.loaded = self.own.describe()
        self._memory = Memory(self.own) if self._saves else None

    def _borrow(self) -> ExitStack:
        """Hold a server's engine. Raise MachineError unless it is what was asked for."""
        licensed, needed = self.licensed, self.chosen_context or self._needed
        mode = licensed.mode.name if licensed.mode_named else None
        request = control.Hold(self._name, mode, needed)
        with ExitStack() as stack:
            held, self._server = stack.enter_context(control.hold(licensed.site, request))
            if held.engine_sha256 != licensed.engine.sha256:
                raise MachineError("its engine is not the one that this chat checked.")
            if held.model != licensed.model.key or mode not in (None, held.mode):
                raise MachineError(f"it offers {held.model} in mode {held.mode}.")
            adapter = licensed.model.adapter
            if held.adapter_sha256 != (adapter.sha256 if adapter else ""):
                raise MachineError("it has another adapter under that name.")
            if held.template_sha256 != template_digest(licensed.model):
                raise MachineError("it has another chat template under that name.")
            if held.weights_sha256 != self._weights:
                self.header = header_of(licensed, held.weights_sha256)
                self._weights = held.weights_sha256
            require_template(licensed.model, self.header)
            # A flag that asks for more than the model has is explained on the usual path.
            least = self._options.context or min(needed or 0, trained_context(self.header))
            if held.context < least:
                raise MachineError(f"it has only {held.context:,} tokens of context.")
            Client(Path(held.socket), self, _HEALTH_SECONDS).call("/health")
            self.client = Client(Path(held.socket), self)
            self.loaded = structs.replace(
                held,
                context=min(held.context, self.chosen_context or held.context),
                placement=f"{held.placement}, in `veizik serve`",
            )
            _LOG.debug("The running server answers, with %s.", held.model)
            return stack.pop_all()


def _may_use_a_server(site: Site, options: ChatOptions) -> bool:
    given = {
        "--weights": options.weights,
        "VZ_WEIGHTS": os.environ.get("VZ_WEIGHTS") or None,
        "--threads": options.threads,
        "--gpu": options.gpu,
        # A server's cache and its other requests change the arithmetic, and so the answers.
        "--seed": options.seed,
    }
    for name, value in given.items():
        if value is not None:
            _LOG.debug("No server is used: %s needs an engine of its own.", name)
            return False
    return any(control.connections(site))
