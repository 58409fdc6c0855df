"""The options of `veizik serve`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veizik.engine.memory.placement import LoadOptions
from veizik.engine.memory.plan import GpuChoice
from veizik.serve.access import Access
from veizik.serve.chat import Reasoning


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    model: str | None  # None offers every model, and loads each on demand
    weights: Path | None
    mode: str | None
    port: int
    context: int | Literal["auto"] | None
    slots: int | None
    queue: int
    threads: int | None
    gpu: GpuChoice
    reasoning: Reasoning
    access: Access
    idle_seconds: float
    max_models: int | None

    @property
    def base_load(self) -> LoadOptions:
        """The options of a load whose context and slots are still to be chosen."""
        return LoadOptions(1, threads=self.threads, gpu=self.gpu, conversation=True)
