"""What an enrolment token allows, and what it does not."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.enrolment import Caller, as_owner, enrolled, new_token
from veizik_base.times import DAY, HOUR
from veizik_licensing import protocol
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import enrolment
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.terms import licences


def tokens(daemon, key):
    return {token["name"]: token for token in as_owner(daemon.url, key).json()["tokens"]}


def actions(daemon, key):
    return Counter(entry["action"] for entry in daemon.do(vendor.audit_log, key, 1000))


def test_token_gives_an_ordinary_lease_and_only_its_hash_is_kept(daemon):
    key = daemon.issue(seats=2)
    token = new_token(daemon, key, uses=5)
    device = enrolled(daemon, token)
    lease = device.statement
    assert (lease.expires_at - lease.issued_at, lease.ephemeral) == (7 * DAY, False)
    assert device.renew() == "ok"
    listed = tokens(daemon, key)["fleet"]
    assert [listed[name] for name in ("state", "uses", "max_uses", "devices")] == [
        "active",
        1,
        5,
        1,
    ]
    with daemon.service.reading() as tx:
        stored = [tx.db.execute(sa.select(it)).all() for it in schema.metadata.sorted_tables]
    assert token[4:] not in repr([[tuple(row) for row in rows] for rows in stored]) + repr(listed)


def test_ended_token_says_why_and_its_devices_go_on(daemon):
    key = daemon.issue(seats=9)
    made = {
        "has no uses left": new_token(daemon, key, "once", uses=1),
        "expired on": new_token(daemon, key, "brief", expires="1h"),
        "was revoked on": new_token(daemon, key, "leaked"),
    }
    devices = [enrolled(daemon, token) for token in made.values()]
    assert as_owner(daemon.url, key, "/revoke", name="leaked").json()["switched_off"] == []
    daemon.clock.now += HOUR
    for reason, token in made.items():
        late = Caller(daemon)
        assert late.enrol(token) == "token_ended"
        assert reason in late.answer["error_description"]
    assert [device.renew() for device in devices] == ["ok"] * 3


@pytest.mark.parametrize(
    "options",
    [{"uses": 0}, {"uses": 2**63}, {"uses": True}, {"expires": "2001-01-01"}, {"expires": "soon"},
     {"use": 1}, {"name": "a\0b"}, {"name": "fleet"}],
    ids=str,
)  # fmt: skip
def test_token_with_a_bad_value_is_not_made(simple, options):
    key = simple.issue()
    new_token(simple, key)
    assert as_owner(simple.url, key, **{"name": "other", **options}).status_code == 400
    assert list(tokens(simple, key)) == ["fleet"]


def test_form_sent_twice_gets_the_same_token(simple):
    key = simple.issue()

    def create(tx):
        return enrolment.create(tx, licences.find(tx, key, lock=True), "fleet", secret="a" * 32)

    assert simple.do(create) == simple.do(create)
    assert actions(simple, key)["enrolment.created"] == 1


def test_ended_tokens_without_devices_make_room(simple, monkeypatch):
    monkeypatch.setattr(enrolment, "MAX_TOKENS", 2)
    key = simple.issue()
    enrolled(simple, new_token(simple, key, "used", uses=1))
    old = new_token(simple, key, "spare")
    assert "at most 2 tokens" in as_owner(simple.url, key, name="third").text
    as_owner(simple.url, key, "/revoke", name="spare")
    assert as_owner(simple.url, key, name="used").status_code == 400
    new_token(simple, key, "spare")
    assert Caller(simple).enrol(old) == "wrong_token"


def test_only_the_password_manages_tokens_and_only_its_own(simple):
    key, other = simple.issue(), simple.issue()
    new_token(simple, key)
    device = Caller(simple)
    device.activate(key)
    assert device.call("/v1/enrolment-tokens", name="mine") == "wrong_credentials"
    assert as_owner(simple.url, other, "/revoke", name="fleet").status_code == 404
    assert tokens(simple, other) == {}


def test_repeated_request_spends_no_second_use(daemon):
    key = daemon.issue(seats=2)
    token = new_token(daemon, key, uses=1)
    assert enrolled(daemon, token).enrol(token) == "ok"
    assert tokens(daemon, key)["fleet"]["uses"] == 1


def test_race_for_the_last_uses_never_exceeds_them(daemon):
    key = daemon.issue(seats=50)
    token = new_token(daemon, key, uses=3)
    with ThreadPoolExecutor(16) as pool:
        outcomes = Counter(pool.map(lambda _: Caller(daemon).enrol(token), range(16)))
    assert outcomes == {"ok": 3, "token_ended": 13}
    assert len(daemon.devices(key)) == 3


def test_full_licence_spends_no_use_names_no_device_and_is_recorded_hourly(daemon):
    key = daemon.issue()
    token = new_token(daemon, key)
    first, late = enrolled(daemon, token), Caller(daemon)
    assert [late.enrol(token), late.enrol(token)] == ["seats_full"] * 2
    assert first.id not in str(late.answer)
    assert (tokens(daemon, key)["fleet"]["uses"], actions(daemon, key)["seats.full"]) == (1, 1)
    daemon.clock.now += HOUR
    assert late.activate(key) == "seats_full"
    assert first.id in str(late.answer)
    assert actions(daemon, key)["seats.full"] == 2


def test_enrolled_device_manages_others_only_once_the_owner_activates_it(daemon):
    key = daemon.issue(seats=2)
    other, device = daemon.add_device(key, "other"), enrolled(daemon, new_token(daemon, key))
    assert device.call("/v1/devices", "GET") == "password_needed"
    assert device.call("/v1/devices/switch", device=other, enabled=False) == "password_needed"
    assert daemon.devices(key)[other].enabled
    device.activate(key)
    assert device.call("/v1/devices/switch", device=other, enabled=False) == "ok"


def test_licence_can_ask_every_device_for_the_password(daemon):
    key, device = daemon.issue(seats=2, devices_need_password=True), Caller(daemon)
    other = daemon.add_device(key, "other")
    device.activate(key)
    assert device.call("/v1/devices", "GET") == "password_needed"
    assert device.call("/v1/devices/switch", device=other, enabled=False) == "password_needed"
    daemon.switch(key, other, False)
    assert not daemon.devices(key)[other].enabled


def test_switched_off_device_cannot_switch_itself_on(daemon):
    key = daemon.issue(seats=2)
    token = new_token(daemon, key)
    device = enrolled(daemon, token)
    daemon.switch(key, device.id, False)
    assert device.call("/v1/devices/switch", device=device.id, enabled=True) == "device_off"
    assert device.enrol(token) == "device_off"
    assert Caller(daemon, device.id).enrol(token) == "device_off"
    assert device.deactivate() == "ok"
    assert Caller(daemon, device.id).enrol(token) == "device_off"
    assert not daemon.devices(key)[device.id].enabled


def test_device_that_deactivated_itself_can_enrol(daemon):
    key, device = daemon.issue(), Caller(daemon)
    device.activate(key)
    device.deactivate()
    enrolled(daemon, new_token(daemon, key), device.id)


def test_token_adds_no_key_to_a_device_that_came_another_way(daemon):
    key, approved = daemon.issue(seats=3), Caller(daemon)
    approved.activate(key)
    others = enrolled(daemon, new_token(daemon, key, "another"))
    token = new_token(daemon, key)
    for device in (approved, others):
        assert Caller(daemon, device.id).enrol(token) == "device_exists"
        assert device.renew() == "ok"


def test_reimaged_machine_keeps_its_seat_and_displaces_no_key_in_use(daemon):
    key = daemon.issue()
    token = new_token(daemon, key)
    first = enrolled(daemon, token)
    later = [enrolled(daemon, token, first.id) for _ in range(3)]
    assert Caller(daemon, first.id).enrol(token) == "device_exists"
    assert later[0].deactivate() == "ok"
    assert first.renew() == "ok"
    enrolled(daemon, token, first.id)
    daemon.clock.now += 14 * DAY
    assert first.renew() == "ok"
    enrolled(daemon, token, first.id)
    assert (first.renew(), daemon.summary(key)["seats_used"]) == ("ok", 1)


def test_revoking_with_devices_stops_only_the_tokens_own(daemon):
    key = daemon.issue(seats=3)
    token = new_token(daemon, key)
    device, shared = enrolled(daemon, token), enrolled(daemon, token)
    approved, other = Caller(daemon, shared.id), enrolled(daemon, new_token(daemon, key, "other"))
    approved.activate(key)
    as_owner(daemon.url, key, "/revoke", name="fleet")
    revoked = as_owner(daemon.url, key, "/revoke", name="fleet", devices=True).json()
    assert revoked["switched_off"] == [device.id]
    outcomes = [it.renew() for it in (device, shared, approved, other)]
    assert outcomes == ["device_off", "unknown_device", "ok", "ok"]
    # The owner's own activation under that id does not bring the revoked token's key back.
    assert Caller(daemon, device.id).activate(key) == "ok"
    assert device.renew() == "unknown_device"


def test_guesses_are_limited_without_locking_out_a_fleet(daemon, monkeypatch):
    monkeypatch.setattr(enrolment, "MAX_GUESSES", 3)
    key = daemon.issue(seats=9)
    token, unused = new_token(daemon, key), new_token(daemon, key, "unused")
    for _ in range(4):
        enrolled(daemon, token)
    guesses = [Caller(daemon).enrol(protocol.new_token(ephemeral=False)) for _ in range(4)]
    assert guesses == ["wrong_token"] * 3 + ["too_many_attempts"]
    assert Caller(daemon).enrol(unused) == "too_many_attempts"
    enrolled(daemon, token)
