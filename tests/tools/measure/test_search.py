"""The search against made-up machines, on a clock that only its trials move."""

import random

import pytest

from veizik.engine.tuning import TunedValues
from veizik.tools.measure.search import Search
from veizik.tools.measure.workload import Sample
from veizik_base.errors import MachineError

USUAL = TunedValues(8, 512)
WALKS = [
    lambda best: [TunedValues(threads, best.micro_batch) for threads in (6, 4, 2, 1)],
    lambda best: [TunedValues(best.threads, size) for size in (1024, 2048, 4096)],
]


def search(speed, budget=1000):
    """A trial takes ten seconds at speed 1. A speed of 0 runs out of memory."""
    now = 0

    def measure(setting, limit):
        nonlocal now
        rate = speed(setting)
        now += min(limit, 10 / rate if rate else 1)
        if not rate or 10 / rate > limit:
            raise MachineError("Too slow." if rate else "Out of memory.")
        return Sample(100 * rate, 10 * rate)

    outcome = Search(measure, budget, clock=lambda: now).run(USUAL, WALKS)
    assert now <= budget
    return outcome


def peaked(setting):
    threads = {8: 1, 6: 1.1, 4: 1.2, 2: 0.7, 1: 0.4}[setting.threads]
    return threads * {512: 1, 1024: 1.25, 2048: 0, 4096: 0}[setting.micro_batch]


def test_it_finds_the_best_setting_and_survives_running_out_of_memory():
    outcome = search(peaked)
    assert (outcome.verdict, outcome.candidate) == ("quicker", TunedValues(4, 1024))
    assert outcome.speedup == pytest.approx(1.5)
    assert [trial.failure for trial in outcome.trials if trial.failure] == ["Out of memory."]
    assert not any(trial.setting.threads == 1 for trial in outcome.trials)


def test_one_lucky_trial_is_not_kept():
    luck = [1.5]
    outcome = search(lambda setting: luck.pop() if luck and setting != USUAL else 1)
    assert outcome.verdict == "within_noise"


def test_a_steady_gain_too_small_to_matter_is_not_kept():
    assert search(lambda setting: 1 if setting == USUAL else 1.02).verdict == "no_gain"


@pytest.mark.parametrize(("gain", "fewest", "most"), [(1, 0, 6), (1.4, 190, 200)])
def test_noise_is_seldom_taken_for_a_gain_or_a_gain_for_noise(gain, fewest, most):
    noise = random.Random(0)

    def speed(setting):
        return (1 if setting == USUAL else gain) * noise.gauss(1, 0.05)

    assert fewest <= sum(search(speed).verdict == "quicker" for _ in range(200)) <= most


@pytest.mark.parametrize("budget", [5, 15, 60, 95])
def test_a_budget_too_small_for_proof_keeps_nothing(budget):
    assert search(peaked, budget).verdict == "out_of_time"


def test_a_short_budget_proves_the_best_so_far():
    outcome = search(peaked, 105)
    assert (outcome.verdict, outcome.candidate) == ("quicker", TunedValues(6, 512))
    assert not outcome.complete


def test_a_usual_setting_that_crawls_leaves_time_to_prove_a_quick_one():
    outcome = search(lambda setting: 1 if setting == USUAL else 30, 65)
    assert (outcome.verdict, outcome.speedup) == ("quicker", pytest.approx(30))


def test_a_setting_that_crawls_is_stopped_and_the_search_goes_on():
    outcome = search(lambda s: 0.001 if s.threads < 8 else 1.3 if s.micro_batch == 1024 else 1, 200)
    assert (outcome.verdict, outcome.candidate) == ("quicker", TunedValues(8, 1024))


def test_a_winner_that_fails_now_and_then_is_not_kept():
    results = [0, 2, 2]
    outcome = search(lambda setting: results.pop() if setting == TunedValues(6, 512) else 1)
    assert outcome.verdict == "within_noise"


def test_a_setting_that_runs_beats_a_usual_one_that_does_not():
    outcome = search(lambda setting: setting.threads == 4)
    assert (outcome.verdict, outcome.candidate.threads, outcome.speedup) == ("quicker", 4, None)


def test_when_nothing_runs_it_says_why():
    with pytest.raises(MachineError, match="Out of memory"):
        search(lambda setting: 0)
