"""Containers come and go on the same licence as workstations."""

import pytest
import sqlalchemy as sa

from tests.support.daemon import PASSWORD
from tests.support.enrolment import Caller, as_owner, enrolled, new_token
from veizik_base.times import DAY, HOUR, MINUTE
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.storage import schema

LEASE, GRACE = 5 * MINUTE, 12 * HOUR


def rows(daemon):
    tables = (schema.devices, schema.device_keys, schema.audit, schema.counters)
    with daemon.service.reading() as tx:
        return {it.name: tx.db.scalar(sa.select(sa.func.count()).select_from(it)) for it in tables}


@pytest.mark.parametrize(
    ("terms", "lease"), [({}, LEASE), ({"reclaim": True, "lease": "40s"}, 40)], ids=str
)
def test_lease_is_short_and_grace_is_hours_whatever_the_terms(simple, terms, lease):
    pod = enrolled(simple, new_token(simple, simple.issue(**terms), ephemeral=True))
    for _ in ("enrolled", "renewed"):
        given, now = pod.statement, simple.clock.now
        assert given.ephemeral
        assert (given.expires_at, given.grace_ends_at) == (now + lease, now + lease + GRACE)
        pod.renew()


def test_grace_ends_with_the_licence(simple):
    pod = enrolled(simple, new_token(simple, simple.issue(expires="1h"), ephemeral=True))
    assert pod.statement.grace_ends_at == simple.clock.now + HOUR


def test_killed_pod_loses_its_seat_then_its_row_and_a_workstation_keeps_both(daemon):
    key = daemon.issue(seats=2)
    workstation = enrolled(daemon, new_token(daemon, key, "desks"))
    token = new_token(daemon, key, ephemeral=True)
    pod = enrolled(daemon, token)
    assert Caller(daemon).enrol(token) == "seats_full"
    daemon.clock.now += LEASE
    summary = daemon.summary(key)
    assert (summary["seats_used"], summary["unreturned_leases"]) == (1, 0)
    daemon.clock.now += GRACE
    daemon.service.sweep()
    assert list(daemon.devices(key)) == [workstation.id]
    assert (pod.renew(), pod.enrol(token)) == ("unknown_device", "ok")


def test_pod_back_from_an_outage_needs_no_token_but_needs_a_free_seat(daemon):
    key = daemon.issue()
    token = new_token(daemon, key, ephemeral=True, uses=2)
    pod = enrolled(daemon, token)
    daemon.clock.now += GRACE
    daemon.service.sweep()
    assert pod.renew() == "ok"
    daemon.clock.now += LEASE
    other = enrolled(daemon, token)
    assert pod.renew() == "seats_full"
    assert other.id not in str(pod.answer) + str(pod.statement)
    other.deactivate()
    assert list(daemon.devices(key)) == [pod.id]
    assert pod.renew() == "ok"


def test_seat_given_away_while_the_clock_was_ahead_is_not_held_twice(daemon):
    token = new_token(daemon, daemon.issue(), ephemeral=True)
    first = enrolled(daemon, token)
    daemon.clock.now += LEASE
    second = enrolled(daemon, token)
    daemon.clock.now -= LEASE
    assert (second.renew(), first.renew()) == ("ok", "seats_full")


def test_pod_killed_while_the_clock_was_ahead_loses_its_row(daemon):
    key = daemon.issue()
    token = new_token(daemon, key, ephemeral=True, expires="never")
    daemon.clock.now += 365 * DAY
    enrolled(daemon, token)
    daemon.clock.now -= 365 * DAY
    for rows_left in (1, 0):
        daemon.service.sweep()
        assert len(daemon.devices(key)) == rows_left
        daemon.clock.now += GRACE


def test_crash_loop_grows_no_table(daemon):
    token = new_token(daemon, daemon.issue(seats=2), ephemeral=True)

    def crash(times):
        for _ in range(times):
            assert enrolled(daemon, token).deactivate() == "ok"
            enrolled(daemon, token)
            daemon.clock.now += LEASE
        return rows(daemon)

    assert crash(3) == crash(5)


def test_revoking_with_devices_stops_pods_for_good(daemon):
    key = daemon.issue(seats=2)
    token = new_token(daemon, key, ephemeral=True)
    pod = enrolled(daemon, token)
    as_owner(daemon.url, key, "/revoke", name="fleet", devices=True)
    assert (pod.renew(), pod.statement.reason) == ("device_off", "device_off")
    assert daemon.summary(key)["seats_used"] == 0
    daemon.clock.now += DAY
    daemon.service.sweep()
    assert (daemon.devices(key), pod.enrol(token)) == ({}, "token_ended")


def test_switched_off_pod_cannot_come_back_by_deactivating(simple):
    key = simple.issue()
    token = new_token(simple, key, ephemeral=True)
    pod = enrolled(simple, token)
    simple.switch(key, pod.id, False)
    assert (pod.deactivate(), pod.enrol(token)) == ("ok", "device_off")


def test_ephemeral_token_cannot_hide_a_workstations_lease(simple):
    key, workstation = simple.issue(), Caller(simple)
    workstation.activate(key)
    workstation.deactivate()
    assert workstation.enrol(new_token(simple, key, ephemeral=True)) == "device_exists"


def test_ephemeral_tokens_are_the_vendors_to_allow(simple):
    key, user = simple.issue(), simple.user()
    create = ("enrolment", "create", "pods", "--ephemeral", "--key", key, "--password-stdin")
    assert "does not allow ephemeral" in user(*create, stdin=PASSWORD, code=74).err
    user("licensing", "amend", "--state", simple.state, key, "--allow-ephemeral")
    token = user(*create, stdin=PASSWORD).out
    enrolled(simple, token).deactivate()
    simple.do(vendor.amend, key, {"allow_ephemeral": False})
    assert Caller(simple).enrol(token) == "ephemeral_not_allowed"


def test_vendor_sees_how_many_pods_never_returned_their_seats(daemon):
    key = daemon.issue(seats=1)
    token = new_token(daemon, key, ephemeral=True)
    enrolled(daemon, token).deactivate()
    for cut_off in range(4):
        last = enrolled(daemon, token)
        assert daemon.summary(key)["abandoned_containers"] == cut_off
        daemon.clock.now += 300
    assert last.renew() == "ok"
    assert daemon.summary(key)["abandoned_containers"] == 3
    daemon.clock.now += 86400
    daemon.service.sweep()
    assert (daemon.devices(key), daemon.summary(key)["abandoned_containers"]) == ({}, 4)


def test_fewer_seats_take_pods_before_workstations(daemon):
    key = daemon.issue(seats=2)
    daemon.add_device(key, "desk", ago=86400)
    pod = enrolled(daemon, new_token(daemon, key, ephemeral=True))
    assert daemon.do(vendor.amend, key, {"seats": 1})["switched_off"] == [pod.id]
