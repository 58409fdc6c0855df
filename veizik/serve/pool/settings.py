"""The settings of a pool, which are most of the options of `veizik serve`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veizik.engine.memory.plan import GpuChoice
from veizik.model.model import Model
from veizik.prompt.thinking import cannot_think
from veizik_base.errors import UsageError

Context = int | Literal["auto"] | None


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    """None leaves a choice to config.toml, the model and the machine."""

    model: str | None = None  # the model to pin. None offers every model, and loads each on demand
    weights: Path | None = None
    mode: str | None = None
    context: Context = None
    slots: int | None = None
    queue: int = 0
    threads: int | None = None
    gpu: GpuChoice = None
    thinks: bool | None = None
    max_thinking: int | None = None
    idle_seconds: float | None = None
    max_models: int | None = None
    save_prompts: bool | None = None  # on disk
    many_callers: bool = False  # whether to expect several callers from the start

    def __post_init__(self) -> None:
        if self.model is None and self.weights:
            raise UsageError(
                "--weights needs a MODEL.", "Name one, or `veizik import` the weights."
            )
        if self.model is not None and (self.idle_seconds is not None or self.max_models):
            flag = "--max-models" if self.max_models else "--idle"
            raise UsageError(
                f"{flag} does not apply when a MODEL is given.",
                "Leave out the model's name to load every model on demand.",
            )

    def check_applies(self, model: Model) -> None:
        if self.model and cannot_think(model) and (self.thinks or self.max_thinking):
            flag = "--reasoning on" if self.thinks else "--reasoning-budget"
            raise UsageError(
                f"{flag} does not apply to this model.", f"{model.key} does not think."
            )
