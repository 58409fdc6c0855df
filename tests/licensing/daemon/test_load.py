"""Real daemon processes under parallel load."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.support.daemon import Daemon, daemon_process
from tests.support.needs import wait_for
from veizik_base.errors import NotAllowedError
from veizik_licensing.daemon import vendor
from veizik_licensing.device.client import UnknownDeviceError, UnreachableError


def test_a_hundred_parallel_activations_for_five_seats_give_five(tmp_path, database):
    with Daemon(tmp_path, database) as daemon, ExitStack() as stack:
        daemon.stop()
        key, states = daemon.issue(seats=5), [daemon.state]
        if database:
            states.append(shutil.copytree(daemon.state, tmp_path / "replica"))
        urls = [stack.enter_context(daemon_process(state)).url for state in states]
        machines, together = [daemon.machine() for _ in range(100)], threading.Barrier(100)

        def activate(number):
            together.wait()
            try:
                return machines[number].activate(key, url=urls[number % len(urls)]).id
            except NotAllowedError:
                return None

        with ThreadPoolExecutor(100) as pool:
            seated = set(pool.map(activate, range(100))) - {None}
        assert len(seated) == 5
        assert set(daemon.devices(key)) == seated


def test_parallel_renewals_reclaim_no_more_seats_than_there_are(daemon):
    key = daemon.issue(seats=20, reclaim=True, lease="1m")
    machines = [daemon.machine().activate(key) for _ in range(20)]
    daemon.clock.now += 60
    daemon.do(vendor.amend, key, {"seats": 3})
    with ThreadPoolExecutor(20) as pool:
        states = [standing.state for standing in pool.map(lambda one: one.renew(), machines)]
    assert states.count("active") == daemon.summary(key)["seats_used"] == 3


def test_renewals_that_arrive_together_each_get_their_own_answer(daemon):
    key = daemon.issue(seats=8)
    machines = [daemon.machine().activate(key) for _ in range(8)]
    daemon.switch(key, machines[2].id, False)
    machines[5].device.keys.delete()
    machines[5].device.keys.obtain("file")
    with ThreadPoolExecutor(8) as pool:
        renewals = [pool.submit(machine.renew) for machine in machines]
    assert isinstance(renewals.pop(5).exception(), UnknownDeviceError)
    assert renewals.pop(2).result().reason == "device_off"
    assert {renewal.result().state for renewal in renewals} == {"active"}


def test_after_kill_9_under_load_every_acknowledged_activation_is_there(tmp_path, database):
    with Daemon(tmp_path, database) as daemon:
        key = daemon.issue(seats=1000)
    waiting, acknowledged = [daemon.machine() for _ in range(1000)], []

    def keep_activating(url):
        while True:
            try:
                acknowledged.append(waiting.pop().activate(key, url=url))
            except UnreachableError:
                return

    with ThreadPoolExecutor(8) as pool, daemon_process(daemon.state) as process:
        workers = [pool.submit(keep_activating, process.url) for _ in range(8)]
        wait_for(lambda: len(acknowledged) >= 30, "activations", 300)
        process.kill()
    for worker in workers:
        worker.result()
    with daemon_process(daemon.state) as process:
        assert {machine.renew(process.url).state for machine in acknowledged} == {"active"}
