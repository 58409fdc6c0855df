"""Uses an engine of this user's running `veizik serve`, which keeps the model loaded."""

import logging
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from veizik.chat.engine import ChatOptions
from veizik.engine import control
from veizik.engine.client import Client
from veizik.guard.verify import LicensedModel
from veizik.library.library import local_weights
from veizik.library.store import WeightsStore
from veizik.model.context import trained_context
from veizik.model.gguf_header import Header
from veizik_base.errors import MachineError, VeizikError

_LOG = logging.getLogger(__name__)
_HEALTH_SECONDS = 5


class SharedEngine:
    """Holds the server's model only from `acquire` to `release`, so an idle chat pins no memory.

    Each hold may find another engine, so the attributes are those of the last one.
    """

    shared = True
    header: Header
    mode: str
    weights_type: str
    context: int
    vision: bool
    description: str

    def __init__(
        self, licensed: LicensedModel, name: str, options: ChatOptions, needed: int | None
    ) -> None:
        self.licensed, self._name = licensed, name
        self._chosen = options.context_for(licensed)
        self._needed = self._chosen or needed
        self._hold: ExitStack | None = None
        self._weights = ""

    def acquire(self) -> bool:
        if self._hold:
            return True
        licensed = self.licensed
        mode = licensed.mode.name if licensed.mode_named else None
        with ExitStack() as stack:
            try:
                held = stack.enter_context(
                    control.hold(licensed.home, self._name, mode, self._needed)
                )
                if held is None:
                    return False
                self._use(held, mode)
            except VeizikError as error:
                _LOG.debug("The running server is not used: %s", error.message)
                return False
            self._hold = stack.pop_all()
        return True

    def _use(self, held: Mapping[str, Any], mode: str | None) -> None:
        """Take on the server's engine. Raise MachineError unless it is what was asked for."""
        if held["engine_sha256"] != self.licensed.engine.sha256:
            raise MachineError("its engine is not the one that this chat checked.")
        if held["model"] != self.licensed.model.key or mode not in (None, held["mode"]):
            raise MachineError(f"it offers {held['model']} in mode {held['mode']}.")
        if held["weights_sha256"] != self._weights:
            self.header = self._header_of(held["weights_sha256"])
            self._weights = held["weights_sha256"]
        if held["context"] < min(self._needed or 0, trained_context(self.header)):
            raise MachineError(f"it has only {held['context']:,} tokens of context.")
        try:
            Client(Path(held["socket"]), self, _HEALTH_SECONDS).call("/health", None)
        except MachineError as cause:
            raise MachineError("its engine does not answer.") from cause
        self._client = Client(Path(held["socket"]), self)
        self.mode, self.weights_type = held["mode"], held["weights_type"]
        self.context = min(held["context"], self._chosen or held["context"])
        self.vision, self.description = held["vision"], f"{held['placement']}, in `veizik serve`"

    def _header_of(self, sha256: str) -> Header:
        store = WeightsStore(self.licensed.home)
        for weights in local_weights(self.licensed.entry, store):
            if weights.id == sha256:
                return store.header(weights)
        raise MachineError("it has other weights under that name.")

    def release(self) -> None:
        hold, self._hold = self._hold, None
        if hold:
            hold.close()

    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        return self._client.call(path, body)

    def stream(self, path: str, body: Mapping[str, object]) -> Generator[Any, None, None]:
        return self._client.stream(path, body)

    def failure(self, doing: str) -> MachineError:
        return MachineError(
            f"The engine of `veizik serve` stopped while {doing}.",
            "Ask again. The server's log says why it stopped.",
        )

    def close(self) -> None:
        self.release()
