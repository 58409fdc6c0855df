"""Searches for a quicker setting, with a measuring function and a clock that are passed in.

The best of many noisy trials looks better than it is. So the search only names a candidate, which
must then beat the usual setting in new, alternating trials.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from veizik.engine.tuning import TunedValues
from veizik.tools.measure.workload import Sample
from veizik_base.errors import MachineError

# Measures a setting within some seconds. Raises MachineError if the engine fails or time runs out.
Measure = Callable[[TunedValues, float], Sample]
# Yields settings ever further from a given one, in one direction.
Direction = Callable[[TunedValues], Iterable[TunedValues]]
Verdict = Literal["quicker", "no_gain", "within_noise", "out_of_time"]

READ_TOKENS, WRITTEN_TOKENS = 2048, 256  # the request that settings are judged on
MARGIN = 1.03
# With four rounds, an equal candidate beats every usual trial by chance only once in 70 times.
ROUNDS = 4
_MAX_SLOWDOWN = 3  # A trial is stopped once it has taken this many times as long as the usual one.


def cost(sample: Sample) -> float:
    return READ_TOKENS / sample.prompt_rate + WRITTEN_TOKENS / sample.decode_rate


@dataclass(frozen=True)
class Trial:
    setting: TunedValues
    sample: Sample | None
    seconds: float
    failure: str = ""

    @property
    def cost(self) -> float:
        return cost(self.sample) if self.sample else math.inf


@dataclass
class Outcome:
    verdict: Verdict = "no_gain"
    candidate: TunedValues | None = None
    speedup: float | None = None  # None where the usual setting can't run at all
    complete: bool = True  # whether there was time to try everything worth trying
    trials: list[Trial] = field(default_factory=list)


class Search:
    def __init__(
        self,
        measure: Measure,
        budget: float,
        on_trial: Callable[[Trial], None] = lambda trial: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._measure, self._on_trial, self._clock = measure, on_trial, clock
        self._deadline = clock() + budget
        self._usual_seconds = 0.0  # how long the first trial that worked took
        self._outcome = Outcome()

    def run(self, usual: TunedValues, directions: Sequence[Direction]) -> Outcome:
        """Look for a setting that beats `usual`. Raise MachineError if no setting runs."""
        outcome, first = self._outcome, self._try(usual)
        best = self._explore(first, directions)
        if best.sample is None and self._left > 0:
            raise MachineError(f"No setting ran. {first.failure}", "`veizik fit` shows what fits.")
        if best.sample and best.setting != usual:
            outcome.candidate = best.setting
            outcome.verdict = self._confirm(usual, best.setting)
        elif not outcome.complete or best.sample is None:
            outcome.verdict = "out_of_time"
        return outcome

    @property
    def _left(self) -> float:
        return self._deadline - self._clock()

    def _explore(self, best: Trial, directions: Sequence[Direction]) -> Trial:
        first, seen = best, {best.setting}
        for direction in directions:
            for setting in direction(best.setting):
                if setting in seen:
                    continue
                seen.add(setting)
                # Reserve the time that confirming a candidate will take.
                pair = self._usual_seconds + (0 if best is first else best.seconds)
                spare = self._left - ROUNDS * pair
                if spare <= self._usual_seconds:
                    self._outcome.complete = False
                    return best
                trial = self._try(setting, spare)
                if trial.cost * MARGIN < best.cost:
                    best = trial
                elif trial.cost > best.cost * MARGIN:
                    break
        return best

    def _confirm(self, usual: TunedValues, candidate: TunedValues) -> Verdict:
        old: list[float] = []
        new: list[float] = []
        for number in range(ROUNDS):
            pair = [(usual, old), (candidate, new)]
            for setting, costs in reversed(pair) if number % 2 else pair:
                if self._left > 0:
                    costs.append(self._try(setting).cost)
                if self._left <= 0:
                    return "out_of_time"
            if max(new) >= min(old):
                return "within_noise"
        speedup = median(old) / median(new)
        self._outcome.speedup = speedup if math.isfinite(speedup) else None
        return "quicker" if speedup >= MARGIN else "within_noise"

    def _try(self, setting: TunedValues, most: float = math.inf) -> Trial:
        began = self._clock()
        limit = min(most, self._left, _MAX_SLOWDOWN * self._usual_seconds or math.inf)
        try:
            trial = Trial(setting, self._measure(setting, limit), self._clock() - began)
            self._usual_seconds = self._usual_seconds or trial.seconds
        except MachineError as error:
            trial = Trial(setting, None, self._clock() - began, error.message)
        self._outcome.trials.append(trial)
        self._on_trial(trial)
        return trial
