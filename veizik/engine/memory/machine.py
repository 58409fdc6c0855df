"""Describes the machine that a model is placed on, and chooses among its GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from veizik.engine.memory.plan import FreeMemory, GpuChoice
from veizik_base.errors import UsageError
from veizik_base.hints import Hint, InstallCommand
from veizik_installer.backends import CPU, Backend
from veizik_installer.machine import Gpu


def gpu_label(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.name}{', in software' if gpu.software else ''})"


@dataclass(frozen=True)
class Machine:
    threads: int
    memory: int  # free bytes
    cpu_flags: frozenset[str] = frozenset()
    gpus: Sequence[Gpu] = ()  # those that the engine can use
    backend: Backend = CPU
    unusable: Mapping[Gpu, str] = field(default_factory=dict)  # the others, each with the reason

    @property
    def why_no_gpu(self) -> str:
        reasons = [f"{gpu_label(gpu)} {reason}" for gpu, reason in self.unusable.items()]
        return "; ".join(reasons) or f"the {self.backend.title} engine finds no GPU"

    def without(self, reserved: int) -> "Machine":
        """Return the machine with that many fewer bytes of the host's memory free."""
        memory = max(0, self.memory - reserved)
        gpus = [
            replace(gpu, memory_free=min(gpu.memory_free, memory)) if gpu.shares_memory else gpu
            for gpu in self.gpus
        ]
        return replace(self, memory=memory, gpus=gpus) if reserved else self

    def choose_gpus(self, choice: GpuChoice) -> tuple[Gpu, ...]:
        """Return the GPUs that --gpu names, or with no choice the one with most memory free.

        An integrated GPU would slow a card down, so beside one it is used only by its number.
        """
        if choice == "none":
            return ()
        quickest = [gpu for gpu in self.gpus if not gpu.shares_memory] or self.gpus
        if choice is None:
            return (max(quickest, key=lambda gpu: gpu.memory_free),) if quickest else ()
        if not self.backend.uses_gpu:
            raise UsageError(
                "--gpu needs a Vulkan or CUDA engine, and the installed one is for the CPU.",
                Hint(
                    "Leave it out, or run ",
                    InstallCommand("install --backend vulkan"),
                    ". Without a vendor, run `veizik quickstart --backend vulkan`.",
                ),
            )
        if choice != "all":
            return tuple(self._numbered(int(number)) for number in str(choice).split(","))
        if not quickest:
            raise UsageError(f"There is no GPU to use: {self.why_no_gpu}.", "Leave out --gpu.")
        return tuple(quickest)

    def _numbered(self, index: int) -> Gpu:
        for gpu in self.gpus:
            if gpu.index == index:
                return gpu
        known = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in self.gpus)
        hint = f"This machine has {known}." if known else "No GPU can be used; leave out --gpu."
        for gpu, reason in self.unusable.items():
            if gpu.index == index:
                raise UsageError(f"{gpu_label(gpu)} {reason}.", hint)
        raise UsageError(f"There is no GPU {index}.", hint)

    def free_memory(self, gpus: Sequence[Gpu]) -> FreeMemory:
        each = tuple(gpu.memory_free for gpu in gpus)
        return FreeMemory(
            self.memory,
            sum(each) if each else None,
            each=each if len(each) > 1 else (),
            shared=sum(gpu.memory_free for gpu in gpus if gpu.shares_memory),
        )
