"""Lists the settings that are worth trying for one model on one machine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from veizik.engine.memory.placement import Placement
from veizik.engine.tuning import TunedValues, fits_without_loss
from veizik.tools.measure.search import Direction

_SMALLEST_MICRO_BATCH = 64


@dataclass(frozen=True)
class SearchSpace:
    place: Callable[[TunedValues], Placement | None]  # None if it does not fit
    usual: Placement
    most_threads: int | None  # None where the user has fixed their number
    largest_micro_batch: int
    expert_layers: int  # 0 unless there are experts, and a GPU to take them from
    gpus: tuple[int, ...] = ()  # the numbers of the integrated GPUs to try in place of the CPU

    @property
    def start(self) -> TunedValues:
        return TunedValues(self.usual.threads, self.usual.micro_batch)

    def directions(self) -> list[Direction]:
        """Return the directions to search. The likeliest gains come first, as time may run out."""
        threads = [self._fewer_threads, self._more_threads] if self.most_threads else []
        batches = [self._larger_batches, self._smaller_batches]
        experts = [partial(self._experts, step=step) for step in (-1, 1) if self.expert_layers]
        order: list[Direction] = (
            [*batches, *experts, *threads] if self.usual.gpus else [*threads, *batches]
        )
        return [self._only_fitting(direction) for direction in (self._other_gpus, *order)]

    def _other_gpus(self, best: TunedValues) -> Iterable[TunedValues]:
        return (replace(best, gpu=number) for number in self.gpus)

    def _only_fitting(self, direction: Direction) -> Direction:
        return lambda best: (
            s for s in direction(best) if fits_without_loss(self.place(s), self.usual)
        )

    def _fewer_threads(self, best: TunedValues) -> Iterable[TunedValues]:
        usual = self.usual.threads
        counts = (usual - max(1, usual // 8), usual * 3 // 4, usual // 2, usual // 4, usual // 8)
        return (replace(best, threads=count) for count in counts if count > 0)

    def _more_threads(self, best: TunedValues) -> Iterable[TunedValues]:
        usual = self.usual.threads
        counts = [min(count, self.most_threads or 0) for count in (usual * 3 // 2, usual * 2)]
        return (replace(best, threads=count) for count in counts if count > usual)

    def _larger_batches(self, best: TunedValues) -> Iterator[TunedValues]:
        size = self.usual.micro_batch
        while (size := size * 2) <= self.largest_micro_batch:
            yield replace(best, micro_batch=size)

    def _smaller_batches(self, best: TunedValues) -> Iterator[TunedValues]:
        size = self.usual.micro_batch
        while (size := size // 2) >= _SMALLEST_MICRO_BATCH:
            if size < self.largest_micro_batch:
                yield replace(best, micro_batch=size)

    def _experts(self, best: TunedValues, step: int) -> Iterator[TunedValues]:
        """Move away, in doubling steps, from the number of expert layers that was planned."""
        chosen = self.place(replace(best, cpu_expert_layers=None))
        first = count = chosen.cpu_expert_layers if chosen else 0
        while count != (0 if step < 0 else self.expert_layers):
            count = max(0, min(self.expert_layers, first + step))
            yield replace(best, cpu_expert_layers=count)
            step *= 2
