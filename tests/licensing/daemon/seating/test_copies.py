"""One seat runs only a few machines, whatever is copied, and honest use is not taken for that."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.daemon import PASSWORD, Daemon, Owner, words
from tests.support.enrolment import Caller
from veizik_base.errors import NotAllowedError
from veizik_base.times import DAY
from veizik_licensing.daemon import backup, vendor
from veizik_licensing.device.client import Client, UnreachableError


def clone_of(machine):
    clone = machine.daemon.machine(machine.id)
    shutil.copytree(machine.records.folder, clone.records.folder)
    return clone


def unreturned(daemon, key):
    return {cause: n for cause, n in daemon.summary(key)["unreturned_by_cause"].items() if n}


class Unheard(Client):
    """The service gets each request, and its answer is lost."""

    def call(self, *arguments, **options):
        super().call(*arguments, **options)
        raise UnreachableError("The answer was lost.")


class HeldUp(Client):
    """The device gives up on its request, which the service gets only at `deliver`."""

    def call(self, *arguments, **options):
        self.deliver = partial(super().call, *arguments, **options)
        raise UnreachableError("There was no answer.")


def lose_a_reply(machine):
    with Unheard(machine.daemon.url) as client, pytest.raises(UnreachableError):
        machine.device.renew(client)


@pytest.mark.parametrize("cause", ["deactivated", "switched_off"])
def test_putting_a_copy_back_after_giving_up_the_seat_runs_four_machines(daemon, cause):
    key, kept = daemon.issue(seats=1), []
    for _ in range(4):
        machine = daemon.machine().activate(key)
        kept.append(clone_of(machine))
        if cause == "deactivated":
            machine.deactivate()
        else:
            daemon.switch(key, machine.id, False)
            assert machine.renew().state == "refused"
    assert all(copy.standing.usable for copy in kept)
    assert unreturned(daemon, key) == {cause: 4}
    with pytest.raises(NotAllowedError, match=cause.replace("_", " ")):
        daemon.machine().activate(key)

    daemon.clock.now += 14 * DAY
    assert not any(copy.standing.usable for copy in kept)
    daemon.machine().activate(key)


def test_an_original_and_three_clones_keep_renewing_and_no_more(daemon):
    key = daemon.issue(seats=1)
    original = daemon.machine().activate(key)
    machines = [original, *(clone_of(original) for _ in range(5))]
    for _ in range(5):
        daemon.clock.now += 4 * DAY
        assert [it.renew().state for it in machines] == ["active"] * 4 + ["refused"] * 2
        assert unreturned(daemon, key) == {"stale_copy": 3}
    assert machines[-1].standing.reason == "too_many_copies"
    assert daemon.devices(key)[original.id].stale_copies == 3
    with pytest.raises(NotAllowedError, match="device-id --regenerate"):
        machines[-1].activate(key)

    assert daemon.do(vendor.release, key)["unreturned_leases"] == 0
    assert daemon.devices(key)[original.id].runs_until
    assert machines[-1].renew().state == "active"


def test_clones_that_renew_at_once_are_all_counted(daemon):
    key = daemon.issue(seats=1)
    original, together = daemon.machine().activate(key), threading.Barrier(8)
    clones = [clone_of(original) for _ in range(8)]

    def renew(clone):
        together.wait()
        return clone.renew().state

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(renew, clones)).count("active") == 4


def test_an_image_made_between_two_attempts_hides_no_clone(simple):
    original = simple.machine().activate(simple.issue(seats=1))
    lose_a_reply(original)
    clones = [clone_of(original) for _ in range(5)]
    assert [it.renew().state for it in clones] == ["active"] * 4 + ["refused"]


def test_hosts_that_share_an_id_and_each_activate_are_counted(daemon, monkeypatch):
    def activate(number):
        monkeypatch.setattr("platform.node", lambda: f"host-{number}")
        daemon.machine("a" * 16).activate(key)

    key = daemon.issue(seats=1)
    for number in range(4 + 3):
        activate(number)
    with pytest.raises(NotAllowedError, match="Copies of this device"):
        activate(7)


def test_a_machine_can_be_reinstalled_any_number_of_times(simple):
    key = simple.issue(seats=1)
    for _ in range(9):
        simple.machine("a" * 16).activate(key)
    assert unreturned(simple, key) == {}


def test_a_request_that_arrives_after_its_retry_counts_for_nothing(daemon):
    key = daemon.issue(seats=1)
    machine = daemon.machine().activate(key)
    with HeldUp(daemon.url) as client:
        with pytest.raises(UnreachableError):
            machine.device.renew(client)
        machine.renew()
        assert "lease" in client.deliver()
    assert machine.renew().state == "active"
    assert unreturned(daemon, key) == {}


def test_one_restored_snapshot_renews_even_on_a_licence_at_its_limit(simple):
    key = simple.issue(seats=1)
    for _ in range(3):
        simple.machine().activate(key).deactivate()
    machine = simple.machine().activate(key)
    restored, another = clone_of(machine), clone_of(machine)
    machine.renew()
    assert (restored.renew().state, another.renew().state) == ("active", "refused")


def test_fewer_seats_leave_room_for_fewer_clones(simple):
    key = simple.issue(seats=6)
    original = simple.machine().activate(key)
    machines = [original, *(clone_of(original) for _ in range(6))]
    assert {it.renew().state for it in machines} == {"active"}
    simple.do(vendor.amend, key, {"seats": 1})
    for _ in range(6):
        simple.clock.now += 4 * DAY
        states = [it.renew().state for it in machines]
    assert states.count("active") == 4


def test_lost_replies_retries_accounts_and_activating_again_count_for_nothing(daemon):
    key = daemon.issue(seats=1)
    machine = daemon.machine().activate(key)
    account = daemon.machine(machine.id).activate(key)
    for _ in range(4):
        lose_a_reply(machine)
        lose_a_reply(machine)
        assert machine.renew().state == account.renew().state == "active"
        machine.activate(key)
        daemon.switch(key, machine.id, False)
        assert machine.renew().state == "refused"
        daemon.switch(key, machine.id, True)
        assert machine.renew().state == "active"
        machine.deactivate()
        machine.activate(key)
        assert unreturned(daemon, key) == {}


def test_a_restored_snapshot_renews_and_counts_until_the_lease_that_it_undid_ends(daemon):
    key = daemon.issue(seats=1)
    machine = daemon.machine().activate(key)
    restored = clone_of(machine)
    machine.renew()
    for counted in (1, 1, 1, 0):
        daemon.clock.now += 4 * DAY
        assert restored.renew().state == "active"
        summary = daemon.summary(key)
        assert (summary["seats_used"], summary["unreturned_leases"]) == (1, counted)


def test_a_damaged_record_of_attempts_stops_no_renewal(simple):
    machine = simple.machine().activate(simple.issue())
    (machine.records.folder / "sequence.json").write_text("{")
    assert machine.renew().state == "active"


def test_a_client_that_sends_no_sequence_is_not_taken_for_a_copy(simple):
    key = simple.issue(seats=1)
    machine = simple.machine().activate(key)
    older = Caller(simple, machine.id)
    older.key = machine.device.require_key()
    assert [older.renew() for _ in range(6)] == ["ok"] * 6
    assert machine.renew().state == "active"
    assert unreturned(simple, key) == {}


def test_a_service_restored_from_a_backup_takes_no_device_for_a_copy(simple, tmp_path):
    key = simple.issue(seats=1)
    machine = simple.machine().activate(key)
    backup.back_up(simple.service, tmp_path / "backup")
    machine.renew()
    backup.restore(tmp_path / "backup", tmp_path / "new" / "service", None, simple.clock.now)
    with Daemon(tmp_path / "new", None, simple.clock) as restored:
        assert machine.renew(restored.url).state == "active"
        assert unreturned(restored, key) == {}


def test_the_vendor_and_the_owner_see_the_count_and_its_causes(simple):
    key, user = simple.issue(seats=1), simple.user()
    for _ in range(2):
        simple.machine().activate(key).deactivate()
    machine = simple.machine().activate(key)
    clone_of(machine).renew()
    machine.renew()

    count = "3 (2 deactivated, 1 from a clone or a restored copy)"
    credentials, owner = ("--key", key, "--password-stdin"), Owner(simple.url).sign_in(key)
    assert count in user("licensing", "show", "--state", simple.state, key).out
    assert "1 of 1, 3 unreturned" in user("licensing", "list", "--state", simple.state).out
    assert count in user("devices", *credentials, stdin=PASSWORD).out
    assert count in words(owner.get("/devices"))
    assert "A clone or a restored copy of" in words(owner.get("/activity"))


def test_deactivating_says_when_it_frees_no_seat(simple):
    key, user = simple.issue(seats=1), simple.user()
    for _ in range(3):
        simple.machine().activate(key).deactivate()
    user("activate", "--key", key, "--password-stdin", stdin=PASSWORD)
    assert "a seat stays taken" in user("deactivate").err
