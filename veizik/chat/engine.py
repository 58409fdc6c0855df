"""A chat's options, and what a chat needs of an engine."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from veizik.guard.verify import LicensedModel
from veizik.model.gguf_header import Header
from veizik.prompt.thinking import cannot_think
from veizik_base.errors import UsageError
from veizik_manifests.catalogue import Model

if TYPE_CHECKING:
    from veizik.engine.memory.plan import GpuChoice


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """A chat's options. None leaves the choice to config.toml, the model and the machine."""

    weights: Path | None = None
    mode: str | None = None
    context: int | None = None
    threads: int | None = None
    gpu: GpuChoice = None
    thinking: bool | None = None
    sampling: Mapping[str, float | None] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    interactive: bool = False

    def context_for(self, licensed: LicensedModel) -> int | None:
        """Return the context that the user chose, with a flag or in config.toml."""
        return self.context or licensed.settings.context

    def check_applies(self, model: Model) -> None:
        if self.thinking and cannot_think(model):
            raise thinking_error(model)


class Engine(Protocol):
    """A loaded model. Requests go between `acquire` and `release`."""

    licensed: LicensedModel
    shared: bool  # whether it is a running server's
    header: Header
    mode: str
    weights_type: str
    context: int
    vision: bool
    description: str  # where it runs

    def acquire(self) -> bool:
        """Make the engine ready for requests. Return False if it has gone."""

    def release(self) -> None: ...
    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any: ...
    def stream(self, path: str, body: Mapping[str, object]) -> Generator[Any, None, None]: ...
    def close(self) -> None: ...


def thinking_error(model: Model) -> UsageError:
    return UsageError("Thinking does not apply to this model", f"{model.key} has no such switch.")
