"""Which leases a device takes from a file, and how it treats its clock."""

import pytest

from veizik_base.errors import NotActivatedError
from veizik_base.times import DAY, MINUTE
from veizik_licensing.daemon import vendor
from veizik_licensing.device.client import Client
from veizik_licensing.protocol import OfflineRequest


def air_gap_lease(machine, key, path, days):
    request = path.with_suffix(".request")
    machine.device.write_request(request)
    service = machine.daemon.service
    vendor.answer_request(service, key, OfflineRequest.load(request), days * DAY, path)
    return path


def test_an_ordinary_lease_is_not_taken_as_an_air_gap_one(simple, tmp_path):
    machine = simple.machine().activate(simple.issue())
    (tmp_path / "kept").write_bytes(machine.records.lease_file.read_bytes())
    machine.deactivate()
    with pytest.raises(NotActivatedError, match="not an air-gap lease"):
        machine.device.import_lease(tmp_path / "kept")
    assert machine.standing.reason == "not_activated"


def test_an_air_gap_lease_does_not_replace_a_refusal_of_the_same_second(simple, tmp_path):
    key, machine = simple.issue(), simple.machine()
    lease = air_gap_lease(machine, key, tmp_path / "lease", 90)
    machine.device.import_lease(lease)
    simple.switch(key, machine.id, False)
    machine.renew()
    with pytest.raises(NotActivatedError, match="older than"):
        machine.device.import_lease(lease)
    assert machine.standing.state == "refused"


def test_refreshing_does_not_swap_an_air_gap_lease_for_a_shorter_one(simple, tmp_path):
    key, machine = simple.issue(), simple.machine()
    lease = machine.device.import_lease(air_gap_lease(machine, key, tmp_path / "lease", 90)).lease
    with Client(simple.url) as client:
        assert not machine.device.refresh_if_online(client)
    assert machine.standing.lease == lease


def test_a_clock_before_the_lease_was_issued_is_noticed_with_no_stored_time(simple):
    machine = simple.machine().activate(simple.issue())
    (machine.records.folder / "clock.json").unlink()
    machine.skew = -DAY
    assert machine.standing.reason == "clock_set_back"


def test_a_clock_may_go_back_by_ten_minutes_and_no_more(simple):
    machine = simple.machine().activate(simple.issue())
    machine.skew = -10 * MINUTE
    assert machine.standing.state == "active"
    machine.skew -= 1
    assert machine.standing.reason == "clock_set_back"


def test_a_lease_that_has_just_ended_is_not_revived_by_turning_the_clock_back(simple):
    machine = simple.machine().activate(simple.issue())
    simple.clock.now = machine.standing.lease.grace_ends_at - 1
    assert machine.standing.state == "grace"
    simple.clock.now += 1
    assert machine.standing.reason == "lease_ended"
    machine.skew = -1
    assert machine.standing.reason == "lease_ended"


def test_a_renewal_tried_while_the_clock_ran_ahead_does_not_block_later_ones(simple):
    machine = simple.machine().activate(simple.issue())
    standing = machine.standing
    machine.skew = 400 * DAY
    assert machine.records.claim_renewal(standing)
    assert not machine.records.claim_renewal(standing)
    machine.skew = 0
    assert machine.records.claim_renewal(standing)
