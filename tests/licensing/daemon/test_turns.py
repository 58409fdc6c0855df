"""The transactions of one licence take turns."""

import threading
from contextlib import ExitStack

import pytest

from tests.support.needs import wait_for
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.storage import turns


def test_a_newcomer_does_not_pass_one_that_waits(monkeypatch):
    monkeypatch.setattr(turns, "_AT_ONCE", 1)
    monkeypatch.setattr(turns, "_STALLED_AFTER_SECONDS", 60)
    queue, order = turns.Turns(longest_wait=60), []

    def transact(name):
        with queue.for_transaction() as take:
            take("licence")
            order.append(name)

    with ExitStack() as running:
        running.enter_context(queue.for_transaction())("licence")
        (waiting := threading.Thread(target=transact, args=("waiting",))).start()
        wait_for(lambda: queue._queue, "it to wait")
    transact("newcomer")
    waiting.join()
    assert order == ["waiting", "newcomer"]


def test_a_wait_is_bounded_even_if_nothing_has_stalled(monkeypatch):
    monkeypatch.setattr(turns, "_AT_ONCE", 1)
    monkeypatch.setattr(turns, "_STALLED_AFTER_SECONDS", 3600)
    queue = turns.Turns(longest_wait=0.01)
    with queue.for_transaction() as first, queue.for_transaction() as second:
        first("licence")
        with pytest.raises(Problem, match="busy with this licence"):
            second("licence")
