"""Chooses a served model's context and its number of slots, and finds whether it has room."""

from dataclasses import replace

from veizik.engine.launch import ENCODER_SLOTS
from veizik.engine.memory.placement import LoadOptions, Machine, largest_context, place
from veizik.engine.server import configured, longest_context
from veizik.engine.tuning import fits_without_loss, try_place
from veizik.guard.verify import VerifiedModel
from veizik.model.context import AGENT_CONTEXT, DEFAULT_CONTEXT
from veizik.model.kinds import CHAT, ENCODERS
from veizik.serve.pool.settings import Context, PoolSettings

DEFAULT_SLOTS = (4, 2)  # to try in turn, before one


def base_load(settings: PoolSettings) -> LoadOptions:
    """Return the options of a load whose context is still to be chosen."""
    slots, threads = settings.slots or 1, settings.threads
    return LoadOptions(1, slots=slots, threads=threads, gpu=settings.gpu, conversation=True)


class Demand:
    """What a model needs. Making this raises MachineError if it can never fit.

    `empty` is the machine with no other model loaded. The context is chosen for that, so that it
    does not depend on what happened to be loaded before.
    """

    def __init__(
        self, verified: VerifiedModel, settings: PoolSettings, context: Context, empty: Machine
    ) -> None:
        load = configured(verified, base_load(settings))
        chats = verified.model.kind == CHAT
        auto = context == "auto" or (chats and settings.context == "auto")
        largest = _largest(verified, load, empty)
        # Another kind of model reads a whole text at once, which takes much memory.
        usual = AGENT_CONTEXT if chats else DEFAULT_CONTEXT
        self.usual_context = largest if auto else min(largest, usual)
        given = isinstance(context, int) and min(context, longest_context(verified))
        self._verified, self._load = verified, replace(load, context=given or self.usual_context)
        self._slots_fixed, self._pinned = auto or settings.slots, settings.model is not None
        self._alone = place(verified.weights.header, verified.mode, self._load, empty)

    def is_met_by(self, machine: Machine) -> bool:
        """Return whether the model would run as quickly there as it would alone."""
        return self._is_quick(self._load, machine)

    def load_on(self, machine: Machine) -> LoadOptions:
        """Return the options to load with, which have as many slots as there is room for."""
        encoder = self._verified.weights.header.architecture in ENCODERS
        for slots in () if self._slots_fixed else (ENCODER_SLOTS,) if encoder else DEFAULT_SLOTS:
            if self._has_room(load := replace(self._load, slots=slots), machine):
                return load
        return self._load

    def _has_room(self, load: LoadOptions, machine: Machine) -> bool:
        """Slots may take half of the free memory, or all of it if no other model can load."""
        if self._pinned:
            return _largest(self._verified, load, machine) >= load.context
        gpus = [replace(gpu, memory_free=gpu.memory_free // 2) for gpu in machine.gpus]
        return self._is_quick(load, replace(machine, memory=machine.memory // 2, gpus=gpus))

    def _is_quick(self, load: LoadOptions, machine: Machine) -> bool:
        placement = try_place(self._verified, load, machine)
        return (
            placement is not None
            and fits_without_loss(placement, self._alone)
            and placement.cpu_expert_layers <= self._alone.cpu_expert_layers
        )


def _largest(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> int:
    fits = largest_context(verified.weights.header, verified.mode, load, machine)
    return min(longest_context(verified), fits)
