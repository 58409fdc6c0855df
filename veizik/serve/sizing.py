"""Chooses a served model's context and its number of slots, and finds whether it has room."""

from dataclasses import replace
from typing import Literal

from veizik.engine.launch import ENCODER_SLOTS
from veizik.engine.memory.placement import LoadOptions, Machine, Placement, largest_context, place
from veizik.engine.server import configured, longest_context, machine_for, require_context
from veizik.engine.tuning import fits_without_loss, try_place
from veizik.guard.verify import VerifiedModel
from veizik.model.context import AGENT_CONTEXT, DEFAULT_CONTEXT
from veizik.model.kinds import CHAT, ENCODERS
from veizik.serve.options import ServeOptions

DEFAULT_SLOTS = (4, 2, 1)


def sole_load(verified: VerifiedModel, options: ServeOptions) -> LoadOptions:
    """Choose the context and the slots of a server's only model, where the options don't."""
    base, slots = options.base_load, options.slots
    machine = machine_for(verified, base)
    if options.context == "auto":
        base = replace(base, slots=slots or 1)
        return replace(base, context=_largest(verified, base, machine))
    usual = verified.settings.context or DEFAULT_CONTEXT
    context = options.context or min(usual, longest_context(verified))
    require_context(verified, context)
    base = replace(base, context=context)
    return replace(base, slots=slots or _most_slots(verified, base, machine))


class Demand:
    """What one of several models needs. Making this raises MachineError if it can never fit.

    `empty` is the machine with no other model loaded. The context is chosen for that, so that it
    does not depend on what happened to be loaded before.
    """

    def __init__(
        self,
        verified: VerifiedModel,
        options: ServeOptions,
        context: int | Literal["auto"] | None,
        empty: Machine,
    ) -> None:
        load = configured(verified, replace(options.base_load, slots=options.slots or 1))
        largest = _largest(verified, load, empty)
        if verified.model.kind != CHAT:  # It reads a whole text at once, which takes much memory.
            self.usual_context = min(largest, DEFAULT_CONTEXT)
        else:
            self.usual_context = (
                largest if options.context == "auto" else min(largest, AGENT_CONTEXT)
            )
        given = isinstance(context, int) and min(context, longest_context(verified))
        tokens = given or self.usual_context
        self._verified, self._load = verified, replace(load, context=tokens)
        self._slots_fixed = options.slots is not None or context == "auto"
        self._alone = place(verified.weights.header, verified.mode, self._load, empty)

    def is_met_by(self, machine: Machine) -> bool:
        """Return whether the model would run as quickly there as it would alone."""
        placement = try_place(self._verified, self._load, machine)
        return placement is not None and _as_quick(placement, self._alone)

    def load_on(self, machine: Machine) -> LoadOptions:
        """Return the options to load with. More slots may take up to half of the free memory."""
        if self._slots_fixed:
            return self._load
        gpus = [replace(gpu, memory_free=gpu.memory_free // 2) for gpu in machine.gpus]
        half = replace(machine, memory=machine.memory // 2, gpus=gpus)
        for slots in _slot_choices(self._verified)[:-1]:
            load = replace(self._load, slots=slots)
            placement = try_place(self._verified, load, half)
            if placement and _as_quick(placement, self._alone):
                return load
        return self._load


def _as_quick(placement: Placement, alone: Placement) -> bool:
    return (
        fits_without_loss(placement, alone)
        and placement.cpu_expert_layers <= alone.cpu_expert_layers
    )


def _largest(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> int:
    header, load = verified.weights.header, configured(verified, load)
    return min(longest_context(verified), largest_context(header, verified.mode, load, machine))


def _slot_choices(verified: VerifiedModel) -> tuple[int, ...]:
    """Return the numbers of slots to try, largest first. An encoder's engine always has many."""
    encoder = verified.weights.header.architecture in ENCODERS
    return (ENCODER_SLOTS, 1) if encoder else DEFAULT_SLOTS


def _most_slots(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> int:
    for slots in _slot_choices(verified):
        if _largest(verified, replace(load, slots=slots), machine) >= load.context:
            return slots
    return 1
