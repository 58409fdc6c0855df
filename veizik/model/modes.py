"""Defines the modes: five trade-offs between quality, speed and memory."""

from dataclasses import dataclass, replace

from veizik.model.kinds import CHAT
from veizik_base.errors import UsageError

DEFAULT_MODE = "balanced"


@dataclass(frozen=True)
class Mode:
    name: str
    types: tuple[str, ...]  # the weight formats that it takes; it converts others to the first
    kv_type: str = "f16"
    batch: int = 2048
    micro_batch: int = 512
    repack: bool = True  # Rearrange the weights for the CPU, in the formats that gain from it.
    speculate: bool = False


_BALANCED = Mode("balanced", ("q4_k_m", "q4_k_xl"))
MODES = {
    mode.name: mode
    for mode in (
        Mode("quality", ("q8_0",)),
        _BALANCED,
        replace(_BALANCED, name="fast", speculate=True),
        Mode("ultrafast", ("q4_0",), speculate=True),
        Mode(
            "low-memory",
            ("q3_k_m", "iq3_xxs", "iq3_s", "q3_k_s"),
            kv_type="q8_0",
            batch=128,
            micro_batch=128,
            repack=False,
        ),
    )
}


def mode_for(mode: Mode | None, kind: str) -> Mode:
    """Return what a mode, or else the default mode, means for a kind of model.

    Vectors and scores are compared with those made elsewhere, and 4-bit weights would shift them.
    """
    mode = mode or MODES[DEFAULT_MODE]
    if kind == CHAT:
        return mode
    small = mode.name in ("ultrafast", "low-memory")
    return Mode(mode.name, ("q8_0",) if small else ("f16", "bf16", "f32"), repack=mode.repack)


def find_mode(name: str) -> Mode:
    mode = MODES.get(name.strip().lower().replace("_", "-"))
    if mode is None:
        raise UsageError(f"There is no mode {name!r}.", f"The modes are {', '.join(MODES)}.")
    return mode
