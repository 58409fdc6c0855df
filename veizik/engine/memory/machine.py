"""Describes the machine that a model is placed on, and chooses among its GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from veizik.engine.memory.plan import FreeMemory, GpuChoice
from veizik_base.errors import UsageError
from veizik_base.hints import Hint, sentences
from veizik_installer.backends import CPU, VULKAN, Backend, how_to_get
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
    configured_gpu: GpuChoice = None  # config.toml's default for --gpu
    idle_card: str = ""  # advice on an NVIDIA card that the engine does not find

    @property
    def on_request(self) -> list[Gpu]:
        """The integrated GPUs that are often slower than the CPU, so that a start leaves them."""
        shared = [gpu for gpu in self.gpus if gpu.shares_memory and self.backend is VULKAN]
        return [gpu for gpu in shared if not gpu.software and not gpu.set_aside]

    def or_configured(self, choice: GpuChoice) -> GpuChoice:
        return self.configured_gpu if choice is None else choice

    @property
    def why_no_gpu(self) -> str:
        reasons = [f"{gpu_label(gpu)} {reason}" for gpu, reason in self.unusable.items()]
        return "; ".join(reasons) or f"the {self.backend.title} engine finds no GPU"

    def without(self, reserved: int) -> "Machine":
        """Return the machine with that many fewer bytes of the host's memory free."""
        memory = max(0, self.memory - reserved)
        gpus = [
            replace(gpu, memory_free=min(gpu.memory_free, memory + gpu.set_aside_free))
            if gpu.shares_memory
            else gpu
            for gpu in self.gpus
        ]
        return replace(self, memory=memory, gpus=gpus) if reserved else self

    def choose_gpus(self, choice: GpuChoice) -> tuple[Gpu, ...]:
        """Return the GPUs that --gpu or config.toml names, or else the one with most memory free.

        An integrated GPU would slow a card down, so beside one it is used only by its number.
        """
        try:
            return self._chosen(self.or_configured(choice))
        except UsageError as error:
            if self.or_configured(choice) == self.configured_gpu:
                error.hint = sentences("`gpu` in config.toml stands for --gpu.", error.hint)
            raise

    def _chosen(self, choice: GpuChoice) -> tuple[Gpu, ...]:
        if choice == "none":
            return ()
        quickest = [gpu for gpu in self.gpus if not gpu.shares_memory] or self.gpus
        if choice is None:
            unasked = [gpu for gpu in quickest if gpu not in self.on_request]
            return (max(unasked, key=lambda gpu: gpu.memory_free),) if unasked else ()
        if not self.backend.uses_gpu:
            raise UsageError(
                "--gpu needs a Vulkan or CUDA engine, and the installed one is for the CPU.",
                Hint("Leave it out, or ", how_to_get("vulkan")),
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
            set_aside=sum(gpu.set_aside_free for gpu in gpus),
        )
