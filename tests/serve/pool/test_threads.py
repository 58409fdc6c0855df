"""A server changes its number of threads to suit other programs."""

import os
from types import SimpleNamespace

import pytest

from tests.serve.pool.test_on_demand import with_models
from tests.support.needs import unavailable, wait_for
from tests.support.processes import busy_processes
from tests.support.serving import serving
from veizik.serve.pool import threads
from veizik_base.platform.hardware import default_threads
from veizik_base.platform.linux import contention


@pytest.fixture
def answer(monkeypatch):
    """Returns a function that lets seconds of answering pass, on a machine of eight processors."""
    now = SimpleNamespace(time=0.0, used=0.0, load=0)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now.time))
    monkeypatch.setattr(threads, "seconds_used_by_others", lambda pids: now.used)
    monkeypatch.setattr(threads, "is_contended", lambda count: round(now.load) > 8 - count)
    monkeypatch.setattr(contention, "_quick_cpus", lambda *allowed: range(8))

    def answer(fit, seconds, load):
        now.time, now.used = now.time + seconds, now.used + seconds * load
        now.load = load
        fit.count()

    return answer


@pytest.mark.parametrize(
    ("running", "load", "seconds", "cost", "better"),
    [
        (8, 0.2, 999, 0, None),  # a terminal that shows the answer
        (8, 1, 9, 0, None),
        (8, 1, 11, 0, 7),
        (8, 1, 11, 60, None),  # A long prompt would have to be read again.
        (8, 1, 200, 60, 7),
        (8, 8, 11, 0, 4),  # It keeps its share of a full machine.
        (4, 0, 11, 0, 8),
        (7, 0, 11, 0, None),  # One more thread gains little, so it takes longer.
        (7, 0, 40, 0, 8),
    ],
)
def test_threads_change_once_more_time_was_lost_than_a_change_costs(
    answer, running, load, seconds, cost, better
):
    fit = threads.ThreadFit(0, running, 8, load_seconds=1)
    answer(fit, seconds, load)
    assert fit.better(cost) == better


def test_brief_work_does_not_add_up(answer):
    fit = threads.ThreadFit(0, 8, 8, load_seconds=1)
    for _ in range(20):
        answer(fit, 3, load=2)
        answer(fit, 5, load=0)
    assert fit.better(0) is None


def test_work_that_has_just_ended_changes_nothing(answer):
    fit = threads.ThreadFit(0, 8, 8, load_seconds=1)
    answer(fit, 60, load=2)
    answer(fit, 0.1, load=0)
    assert fit.better(0) is None


def test_a_server_beside_lasting_work_takes_fewer_threads_and_fails_no_request(world, tmp_path):
    if default_threads() < 2:
        unavailable("there is only one core")
    user = with_models(world, tmp_path)
    (user.folder / "config.toml").write_text("[models.one]\ncontext = 512\n")

    def threads_after_an_answer():
        assert served.post(model="one", max_tokens=400, ignore_eos=True).status_code == 200
        command = served.engine.cmdline()
        return int(command[command.index("--threads") + 1])

    with serving(user) as served, busy_processes(len(os.sched_getaffinity(0))):
        assert threads_after_an_answer() == default_threads()
        wait_for(lambda: threads_after_an_answer() < default_threads(), "fewer threads")
        assert served.metric("model_loads_total") == 2
