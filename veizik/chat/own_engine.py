"""Starts an engine for one chat alone."""

import logging
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

from veizik.chat.engine import ChatOptions
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.placement import LoadOptions, largest_context
from veizik.engine.server import Server, configured, machine_for
from veizik.guard.verify import LicensedModel, VerifiedModel
from veizik.model.context import CHAT_CONTEXT, trained_context
from veizik_base.report import SILENT, Reporter

_LOG = logging.getLogger(__name__)


class OwnEngine:
    """An engine with the context that the user chose, or else as much of `needed` as fits."""

    shared = False

    def __init__(
        self, verified: VerifiedModel, options: ChatOptions, needed: int | None, reporter: Reporter
    ) -> None:
        load = _load_options(verified, options, needed or CHAT_CONTEXT)
        launch = LaunchOptions(suit_load=not options.interactive)
        with (reporter if options.interactive else SILENT).task(f"Loading {verified.model.name}"):
            self._server = server = Server(verified, load, launch, reporter)
        self.licensed: LicensedModel = verified
        self.header, self.weights_type = verified.weights.header, verified.weights.model.type
        self.context, self.description = server.load_options.context, server.placement.description
        self.vision = verified.weights.projector is not None
        self.mode = verified.mode.name
        self.child = server.child

    def acquire(self) -> bool:
        return not self.child.ended.is_set()

    def release(self) -> None:
        pass

    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        return self._server.call(path, body)

    def stream(self, path: str, body: Mapping[str, object]) -> Generator[Any, None, None]:
        return self._server.stream(path, body)

    def close(self) -> None:
        self._server.close()


def _load_options(
    verified: VerifiedModel, options: ChatOptions, wanted_context: int
) -> LoadOptions:
    load = LoadOptions(wanted_context, threads=options.threads, gpu=options.gpu, conversation=True)
    header = verified.weights.header
    if chosen := options.context_for(verified):
        return replace(load, context=min(chosen, trained_context(header)))
    known = configured(verified, load)
    most = largest_context(header, verified.mode, known, machine_for(verified, load))
    _LOG.debug("The chat wants %s tokens of context, and %s fit.", wanted_context, most)
    return replace(load, context=min(wanted_context, most))
