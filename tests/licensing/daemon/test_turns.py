"""The transactions of one licence take turns."""

import threading
from contextlib import ExitStack

from tests.support.needs import wait_for
from veizik_licensing.daemon.storage import turns


def test_a_newcomer_does_not_pass_one_that_waits(monkeypatch):
    monkeypatch.setattr(turns, "_AT_ONCE", 1)
    monkeypatch.setattr(turns, "_STALLED_AFTER_SECONDS", 60)
    queue, order = turns.Turns(), []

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
