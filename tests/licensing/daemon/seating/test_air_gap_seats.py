"""An owner may take back an air-gapped device's seat, although its lease runs on."""

import pytest

from veizik_base.errors import UsageError
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.seating import leases, seats
from veizik_licensing.daemon.terms import licences

YEAR = 365 * DAY


def take_back(daemon, key, device_id):
    with daemon.service.writing("owner") as tx:
        licence = licences.find(tx, key, lock=True)
        seats.return_air_gap_seat(tx, licence, seats.get(tx, licence, device_id))


def test_returned_leases_count_until_they_end_whatever_their_keys_do(daemon):
    key = daemon.issue(reclaim=True)
    for _ in range(3):
        device_id = daemon.add_device(key, "lab", offline_seconds=YEAR)
        take_back(daemon, key, device_id)
        daemon.do(leases.deactivate, device_id)
        assert not daemon.devices(key)[device_id].removable
    last = daemon.add_device(key, "lab", offline_seconds=2 * YEAR)
    daemon.clock.now += YEAR - 1
    daemon.service.sweep()
    with pytest.raises(UsageError, match="would free none"):
        take_back(daemon, key, last)
    daemon.clock.now += 1
    take_back(daemon, key, last)
    assert daemon.summary(key)["seats_used"] == 0


def test_vendor_can_release_a_returned_lease(simple):
    key = simple.issue()
    take_back(simple, key, simple.add_device(key, "lab", offline_seconds=YEAR))
    assert simple.summary(key)["unreturned_leases"] == 1
    assert simple.do(vendor.release, key)["unreturned_leases"] == 0


def test_only_an_air_gap_seat_can_be_returned(simple):
    key = simple.issue()
    with pytest.raises(UsageError, match="holds no air-gap seat"):
        take_back(simple, key, simple.add_device(key, "desk"))
