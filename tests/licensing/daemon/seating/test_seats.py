"""Who gets a seat and a lease, through real HTTP on both databases."""

import pytest
import sqlalchemy as sa

from tests.support.daemon import PASSWORD
from veizik_base.errors import NotAllowedError, UnavailableError, UsageError
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.seating import leases, seats
from veizik_licensing.daemon.terms import licences
from veizik_licensing.device import fleet
from veizik_licensing.device.client import Client, UnknownDeviceError
from veizik_licensing.protocol import OfflineRequest


def test_a_full_licence_names_its_devices_and_the_owner_frees_one_without_a_seat(daemon):
    key = daemon.issue(seats=2)
    first, second = (daemon.machine().activate(key) for _ in range(2))
    third = daemon.machine()
    with pytest.raises(NotAllowedError, match=f"(?s)2 seats.*{first.id}.*devices off") as full:
        third.activate(key)
    assert second.id in full.value.message
    assert third.standing.state == "inactive"

    daemon.switch(key, first.id, False)
    third.activate(key)
    with pytest.raises(NotAllowedError, match="none is free"):
        daemon.switch(key, first.id, True)
    assert first.standing.state == "active"
    assert (first.renew().state, first.standing.reason) == ("refused", "device_off")

    second.deactivate()
    daemon.switch(key, first.id, True)
    assert first.renew().state == "active"


def test_a_full_licence_advises_only_a_step_that_frees_a_seat(daemon):
    def refusal(key):
        with pytest.raises(NotAllowedError) as full:
            daemon.machine().activate(key)
        return full.value

    key = daemon.issue(seats=2)
    off = [daemon.switch(key, daemon.add_device(key, "old"), False).devices[0] for _ in range(3)]
    daemon.machine().activate(key)
    stale = daemon.add_device(key, "stale", ago=20 * DAY)
    full = refusal(key)
    assert f"{stale}  stale (Debian 12; last seen 20 days ago)" in full.message
    assert all(device.id in full.message for device in off)
    assert f"devices off {stale}" in full.hint
    daemon.switch(key, stale, False)
    daemon.machine().activate(key)

    assert "release them, and then switch a device off" in refusal(key).hint
    daemon.do(lambda tx: leases.release(tx, licences.find(tx, key, lock=True), None))
    assert "devices off ID" in refusal(key).hint

    sealed = daemon.issue(seats=1)
    daemon.add_device(sealed, "vault", offline_seconds=DAY)
    assert "keeps its seat even when it is off" in refusal(sealed).hint


def test_a_seat_holds_four_keys_and_a_fifth_replaces_the_least_recently_used(daemon):
    key, accounts = daemon.issue(seats=1), []
    for _ in range(4):
        daemon.clock.now += 1
        accounts.append(daemon.machine("a" * 16).activate(key))
    daemon.clock.now += 1
    accounts[0].renew()
    accounts.append(daemon.machine("a" * 16).activate(key))

    evicted = accounts.pop(1)
    with pytest.raises(UnknownDeviceError):
        evicted.renew()
    assert evicted.standing.state == "active"
    assert [account.renew().state for account in accounts] == ["active"] * 4

    daemon.switch(key, "a" * 16, False)
    assert [account.renew().state for account in accounts] == ["refused"] * 4
    assert daemon.summary(key)["unreturned_leases"] == 1


@pytest.mark.parametrize("way_out", ["waits", "released"])
def test_switching_devices_in_turn_does_not_multiply_seats(daemon, way_out):
    key, running = daemon.issue(seats=1), []
    for _ in range(1 + 3):
        running.append(daemon.machine().activate(key))
        daemon.switch(key, running[-1].id, False)
    late = daemon.machine()
    with pytest.raises(NotAllowedError, match=r"leases: 4 \(4 switched off"):
        late.activate(key)

    if way_out == "waits":
        daemon.clock.now += 14 * DAY
    else:
        assert len(daemon.do(vendor.release, key)["released"]) == 4
    assert late.activate(key).standing.state == "active"


def test_a_licence_may_have_as_many_unreturned_leases_as_seats(daemon):
    key, used = daemon.issue(seats=5), []
    for _ in range(6):
        daemon.switch(key, daemon.machine().activate(key).id, False)
        used.append(daemon.summary(key)["seats_used"])
    assert used == [0, 0, 0, 0, 0, 1]


def test_a_device_is_not_kept_off_by_its_own_unreturned_lease(daemon):
    key = daemon.issue(seats=1)
    for _ in range(1 + 3):
        machine = daemon.machine().activate(key)
        daemon.switch(key, machine.id, False)
    assert daemon.summary(key)["seats_used"] == 1
    daemon.switch(key, machine.id, True)
    assert machine.renew().state == "active"


def test_a_shorter_lease_does_not_hide_a_longer_one_on_the_same_device(daemon):
    key = daemon.issue()
    machine = daemon.machine().activate(key)
    daemon.do(vendor.amend, key, {"lease": "1h", "grace": "0s"})
    daemon.machine(machine.id).activate(key)
    daemon.switch(key, machine.id, False)
    daemon.clock.now += DAY
    assert machine.standing.state == "active"
    assert daemon.summary(key)["unreturned_leases"] == 1


def test_with_reclaim_a_killed_container_frees_its_seat_when_its_lease_ends(daemon):
    key = daemon.issue(seats=1, reclaim=True, lease="10m")
    first = daemon.machine().activate(key)
    for _ in range(5):
        daemon.clock.now += 599
        with pytest.raises(NotAllowedError):
            daemon.machine().activate(key)
        daemon.clock.now += 1
        daemon.machine().activate(key)
    assert first.standing.state == "expired"
    assert first.renew().reason == "seats_full"

    daemon.clock.now += 600
    assert first.renew().state == "active"
    kept = daemon.issue()
    daemon.machine().activate(kept)
    daemon.clock.now += 50 * DAY
    daemon.service.sweep()
    assert (len(daemon.devices(key)), len(daemon.devices(kept))) == (0, 1)


def test_an_air_gap_seat_stays_taken_until_its_lease_ends(daemon, tmp_path):
    key, remote = daemon.issue(seats=1), daemon.machine()
    remote.device.write_request(tmp_path / "request")
    request = OfflineRequest.load(tmp_path / "request")
    vendor.answer_request(daemon.service, key, request, 90 * DAY, tmp_path / "lease")
    assert remote.device.import_lease(tmp_path / "lease").lease.offline

    daemon.switch(key, remote.id, False)
    assert daemon.do(vendor.release, key)["released"] == []
    daemon.clock.now += 89 * DAY
    assert remote.standing.state == "active"
    assert remote.renew().state == "refused"
    with pytest.raises(NotAllowedError, match="air-gapped"):
        daemon.machine().activate(key)
    daemon.clock.now += DAY
    daemon.machine().activate(key).deactivate()

    vendor.answer_request(daemon.service, key, request, 90 * DAY, tmp_path / "lease")
    daemon.do(vendor.release, key, remote.id)
    assert daemon.summary(key)["seats_used"] == 0


def test_suspension_expiry_and_revocation_reach_a_device(daemon):
    key = daemon.issue(expires="10d", seats=2)
    machine = daemon.machine().activate(key)
    lease = machine.standing.lease
    assert lease.grace_ends_at == lease.licence_expires_at == daemon.clock.now + 10 * DAY
    assert "ends in 10 days" in machine.standing.expiry_notice

    daemon.do(vendor.set_status, key, "suspended")
    assert machine.renew().reason == "licence_suspended"
    with pytest.raises(NotAllowedError, match="suspended"):
        daemon.machine().activate(key)
    daemon.do(vendor.set_status, key, "active")
    assert machine.renew().state == "active"

    daemon.clock.now += 10 * DAY
    assert machine.standing.reason == machine.renew().reason == "licence_expired"
    daemon.do(vendor.amend, key, {"expires": "never", "plan": "gold"})
    assert machine.renew().plan == "gold"

    daemon.do(vendor.set_status, key, "revoked")
    assert machine.renew().reason == "licence_revoked"
    with pytest.raises(NotAllowedError, match="for good"):
        daemon.do(vendor.set_status, key, "active")


def test_a_licence_gives_no_seat_from_the_second_that_it_ends(daemon):
    key = daemon.issue(expires="1d", seats=2)
    daemon.clock.now += DAY - 1
    daemon.machine().activate(key)
    daemon.clock.now += 1
    with pytest.raises(NotAllowedError, match="expired"):
        daemon.machine().activate(key)
    assert daemon.summary(key)["seats_used"] == 1


def test_fewer_seats_switch_off_the_devices_seen_longest_ago(daemon):
    key = daemon.issue(seats=3)
    machines = [daemon.machine().activate(key) for _ in range(3)]
    daemon.clock.now += 60
    machines[1].renew()
    switched_off = daemon.do(vendor.amend, key, {"seats": 1})["switched_off"]
    assert set(switched_off) == {machines[0].id, machines[2].id}
    assert [machine.renew().state for machine in machines] == ["refused", "active", "refused"]


def test_fewer_seats_spare_an_air_gapped_device_since_its_seat_stays_taken(daemon, tmp_path):
    key = daemon.issue(seats=2)
    daemon.machine().device.write_request(tmp_path / "request")
    request = OfflineRequest.load(tmp_path / "request")
    vendor.answer_request(daemon.service, key, request, DAY, tmp_path / "lease")
    daemon.clock.now += 60
    online = daemon.machine().activate(key)
    amended = daemon.do(vendor.amend, key, {"seats": 1})
    assert (amended["switched_off"], amended["seats_used"]) == ([online.id], 1)


def test_an_air_gap_lease_beyond_the_seats_does_not_become_a_seat_for_good(daemon):
    key = daemon.issue(seats=2)
    ids = {daemon.add_device(key, name, offline_seconds=DAY) for name in ("one", "two")}
    (surplus,) = daemon.do(vendor.amend, key, {"seats": 1})["switched_off"]
    with pytest.raises(NotAllowedError, match="none is free"):
        daemon.switch(key, surplus, True)

    daemon.do(vendor.release, key, (ids - {surplus}).pop())
    daemon.switch(key, surplus, True)
    assert daemon.summary(key)["seats_used"] == 1


def test_moving_to_another_licence_frees_the_old_seat(daemon):
    old, new = daemon.issue(), daemon.issue(plan="gold")
    machine = daemon.machine().activate(old).activate(new)
    assert machine.renew().plan == "gold"
    assert [daemon.summary(key)["seats_used"] for key in (old, new)] == [0, 1]


def test_the_old_seat_is_kept_while_another_account_on_the_device_uses_it(daemon):
    old, new = daemon.issue(), daemon.issue()
    staying = daemon.machine().activate(old)
    daemon.machine(staying.id).activate(old).activate(new)
    assert staying.renew().state == "active"


def test_one_licence_never_sees_or_changes_the_devices_of_another(daemon):
    ours, theirs = daemon.issue(), daemon.issue(seats=2)
    mine, other = daemon.machine().activate(ours), daemon.machine().activate(theirs)
    twin = daemon.machine(mine.id).activate(theirs)
    with Client(daemon.url) as client:
        for authority in (mine.device.require_key(), (ours, PASSWORD)):
            assert [found.id for found in fleet.list_devices(client, authority).devices] == [
                mine.id
            ]
            with pytest.raises(UsageError, match="no device"):
                fleet.switch_device(client, authority, other.id, False)
        fleet.switch_device(client, mine.device.require_key(), mine.id, False)
        with pytest.raises(NotAllowedError, match="switched off"):
            fleet.switch_device(client, mine.device.require_key(), mine.id, True)
    assert other.renew().state == twin.renew().state == "active"


def test_a_device_is_named_by_id_prefix_or_name(daemon):
    key = daemon.issue(seats=3)
    for device_id, name in (("ab11", "Zoë's 100%"), ("ab22", "build"), ("cd33", "build")):
        machine = daemon.machine(device_id * 4).activate(key)
        with daemon.service.writing("test") as tx:
            licence = licences.find(tx, key)
            seats.rename(tx, licence, seats.get(tx, licence, machine.id), name)
    for reference in ("ab11" * 4, "AB1", "Zoë's 100%", "zoë's 100%"):
        assert daemon.switch(key, reference, True).devices[0].id == "ab11" * 4
    for reference, fault in (("ab", "several"), ("build", "several"), ("%", "no device")):
        with pytest.raises(UsageError, match=fault):
            daemon.switch(key, reference, False)
    with pytest.raises(UsageError, match="control characters"):
        daemon.switch(key, "a\0", False)


def test_a_long_list_arrives_in_pages(daemon, monkeypatch):
    monkeypatch.setattr("veizik_licensing.daemon.web.api.owner_api._PAGE_SIZE", 2)
    key = daemon.issue(seats=9)
    machines = [daemon.machine().activate(key) for _ in range(5)]
    with Client(daemon.url) as client:
        listed = fleet.list_devices(client, machines[0].device.require_key())
    assert [found.id for found in listed.devices] == [machine.id for machine in machines]
    assert (listed.seats_used, listed.seats) == (5, 9)


@pytest.mark.parametrize("returns", ["never", "to renew", "to activate", "to be refused"])
def test_a_lease_given_while_the_services_clock_was_ahead_holds_no_seat_for_long(daemon, returns):
    key = daemon.issue(seats=1, reclaim=True, lease="5s")
    first = daemon.machine().activate(key)
    daemon.clock.now += 20 * DAY
    first.renew()
    daemon.clock.now -= 20 * DAY
    if returns == "to renew":
        assert first.renew().state == "active"
        assert daemon.summary(key)["seats_used"] == 1
    elif returns == "to activate":
        first.activate(key)
    elif returns == "to be refused":
        daemon.do(vendor.set_status, key, "suspended")
        first.renew()
        daemon.do(vendor.set_status, key, "active")
    daemon.clock.now += 5
    daemon.machine().activate(key)
    assert daemon.summary(key)["unreturned_leases"] == 0


@pytest.mark.parametrize(("lease", "error"), [(3600, -1200), (300, 400)], ids=["behind", "ahead"])
@pytest.mark.parametrize("change", ["activate", "renew", "switch on", "fewer seats"])
def test_a_clock_that_is_wrong_for_a_moment_adds_no_seat_for_good(daemon, lease, error, change):
    key = daemon.issue(seats=2, reclaim=True, lease=f"{lease}s")
    first, second = daemon.machine().activate(key), daemon.machine()
    if change != "activate":
        second.activate(key)
    if change == "renew":
        daemon.clock.now += lease
        first.renew()
    elif change == "switch on":
        daemon.switch(key, second.id, False)
    if change != "fewer seats":
        daemon.do(vendor.amend, key, {"seats": 1})

    daemon.clock.now += error
    if change == "activate":
        second.activate(key)
    elif change == "renew":
        second.renew()
    elif change == "switch on":
        daemon.switch(key, second.id, True)
    else:
        daemon.do(vendor.amend, key, {"seats": 1})
    daemon.clock.now -= error

    for _ in range(3):
        states = sorted(machine.renew().state for machine in (first, second))
        assert states == ["active", "refused"]
        daemon.clock.now += lease // 2


def test_a_lock_out_made_while_the_services_clock_was_ahead_ends_with_it(daemon):
    key, machine = daemon.issue(), daemon.machine()
    daemon.clock.now += 20 * DAY
    for _ in range(10):
        with pytest.raises(UnavailableError, match="wrong"):
            machine.activate(key, "not the password")
    daemon.clock.now -= 20 * DAY
    machine.activate(key)


def test_a_list_counts_every_licences_seats_in_two_queries(daemon):
    keys = [daemon.issue(seats=3), daemon.issue(reclaim=True, lease="5s"), daemon.issue()]
    machines = [daemon.machine().activate(key) for key in (keys[0], keys[0], keys[1])]
    daemon.switch(keys[0], machines[0].id, False)
    daemon.clock.now += 5
    queries = []
    with daemon.service.reading() as tx:
        sa.event.listen(tx.db, "before_execute", lambda *query: queries.append(query))
        listed = vendor.summaries(tx, vendor.list_licences(tx))
    assert len(queries) == 2
    assert listed == sorted(map(daemon.summary, keys), key=lambda summary: summary["id"])
