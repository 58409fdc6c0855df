import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from types import SimpleNamespace

import pytest

from tests.support.daemon import PASSWORD, Owner, words
from tests.support.enrolment import Caller, enrolled
from tests.support.shop import Shop
from veizik_base.times import DAY, HOUR, iso_time
from veizik_licensing.daemon.access import enrolment
from veizik_licensing.daemon.server import serving
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.terms import licences
from veizik_licensing.device.client import Client

PLANS = {
    "basic": {"duration": "30d", "models": ["small"], "lease": "1d"},
    "pro": {"duration": "365d", "seats": 5, "models": ["all", "acme"]},
    "trial": {"duration": "14d", "trial": True, "reclaim": True},
}


@pytest.fixture
def shop(daemon):
    shop = Shop(daemon)
    for name, terms in PLANS.items():
        shop("PUT", f"/plans/{name}", terms)
    return shop


def state(shop, days=30, answer=200, reference="sub_1", once=None, **facts):
    """State, as of now, that a subscription is paid for some more days."""
    now = shop.daemon.clock.now
    usual = {"owner": "Acme", "plan": "pro", "as_of": iso_time(now)}
    body = usual | {"paid_until": iso_time(now + days * DAY)} | facts
    return shop("PUT", f"/subscriptions/{reference}", body, answer, once)


def subscriber(shop, **facts):
    token = state(shop, enrolment_token=True, **facts)["enrolment_token"]
    machine = shop.daemon.machine()
    with Client(shop.daemon.url) as client:
        machine.device.enrol(client, token, "file").require()
    return machine, token


def random_statement(rng, now):
    optional = {
        "seats": rng.randint(1, 3),
        "email": rng.choice(["a@example.com", "b@example.com"]),
        "status": "suspended",
        "trial": True,
        "enrolment_token": True,
    }
    return {
        "owner": rng.choice(["Acme", "Acme Ltd"]),
        "plan": rng.choice(list(PLANS)),
        "paid_until": now + rng.choice([-30, 30, 60]) * DAY,
        "as_of": now - rng.choice([0, 0.5, 1]),  # So that many have the same time.
        **{name: value for name, value in optional.items() if rng.random() < 0.5},
    }


def test_any_order_and_repetition_on_two_replicas_gives_the_same_licence(shop, daemon):
    references = (f"sub_{n}" for n in itertools.count())

    def outcome(statements, workers):
        name = next(references)
        with ThreadPoolExecutor(workers) as pool:
            sent = zip(itertools.cycle(replicas), statements)
            replies = list(pool.map(lambda it: it[0]("PUT", f"/subscriptions/{name}", it[1]), sent))
        given = [sum(secret in it for it in replies) for secret in ("key", "enrolment_token")]
        return shop("GET", f"/licences/{name}") | {"id": "", "reference": "", "given": given}

    with Service(daemon.state, daemon.clock) as service, serving(service) as url:
        replicas = [shop, copy(shop)]
        replicas[1].daemon = SimpleNamespace(url=url)
        for seed in range(8):
            rng = random.Random(seed)
            statements = [random_statement(rng, daemon.clock.now) for _ in range(4)]
            expected = outcome(sorted(statements, key=lambda it: it["as_of"]), workers=1)
            latest = max(statements, key=lambda it: (it["as_of"], it["paid_until"]))
            assert expected["expires_at"] == iso_time(latest["paid_until"]), seed
            assert expected["given"] == [1, any("enrolment_token" in it for it in statements)]
            for workers in (1, 4):
                jumbled = statements + rng.choices(statements, k=2)
                rng.shuffle(jumbled)
                assert outcome(jumbled, workers) == expected, seed


def test_a_trial_is_paid_for_upgraded_and_refunded(shop, daemon):
    machine, _ = subscriber(shop, plan="trial", days=14)
    assert machine.standing.lease.trial_seconds == 14 * DAY
    daemon.clock.now += HOUR
    paid = state(shop, plan="basic")
    assert (paid["trial"], paid["reclaim"], paid["seats"]) == (False, False, 1)
    assert paid["expires_at"] == iso_time(daemon.clock.now + 30 * DAY) and "key" not in paid
    daemon.clock.now += HOUR
    assert state(shop)["seats"] == machine.renew().lease.seats == 5
    late = state(shop, status="suspended", as_of=daemon.clock.now - 1)
    assert (late["applied"], late["state"]) == (False, "active")
    daemon.clock.now += HOUR
    assert state(shop, status="suspended")["applied"]
    assert machine.renew().reason == "licence_suspended"


def test_a_subscriber_is_never_told_to_renew(shop, daemon):
    machine, _ = subscriber(shop)
    for day in range(1, 61, 3):
        daemon.clock.now += 3 * DAY
        if day == 28:  # The shop is late, as it always is by a little.
            daemon.clock.now += HOUR
            assert (machine.renew().state, machine.standing.expiry_notice) == ("active", "")
            state(shop, days=31)
        assert (machine.renew().state, machine.standing.expiry_notice) == ("active", "")
        assert not [it for it in shop.news() if "expire" in it["action"]]


def test_devices_keep_their_grace_past_the_paid_date_and_then_stop(shop, daemon):
    offline, token = subscriber(shop, days=2)
    online = daemon.machine()
    with Client(daemon.url) as client:
        online.device.enrol(client, token, "file")
    daemon.clock.now += 8 * DAY
    assert offline.standing.state == "grace"
    assert online.renew().usable and "was paid until" in online.standing.expiry_notice
    assert online.standing.wants_renewal
    assert Caller(daemon).enrol(token) == "licence_expired"
    assert "licence.expired" not in [it["action"] for it in shop.news()]
    daemon.clock.now += DAY
    assert not offline.standing.usable and not online.standing.usable
    assert online.renew().reason == "licence_expired"
    assert [it["action"] for it in shop.news()] == ["licence.expired"]
    state(shop)
    assert online.renew().state == "active"


def test_the_owner_sees_that_devices_still_run_while_a_payment_is_late(shop, daemon):
    owner = Owner(daemon.url)
    key = shop.sell(201, reference="sub_1", password=PASSWORD)["key"]
    machine = daemon.machine().activate(key)
    state(shop, days=-2)
    owner.sign_in(key).post("/devices", device=machine.id, action="off")
    page = words(owner.post("/devices", device=machine.id, action="on"))
    assert " is on." in page and "expired" not in page


def test_containers_restart_within_the_seats_while_a_payment_is_late(shop, daemon):
    state(shop, days=1, seats=1)
    shop("PATCH", "/licences/sub_1", {"allow_ephemeral": True})
    made = daemon.do(
        lambda tx: enrolment.create(tx, licences.find(tx, "sub_1"), "pods", ephemeral=True)
    )
    daemon.clock.now += 2 * DAY
    assert [Caller(daemon).enrol(made["token"]) for _ in range(2)] == ["ok", "seats_full"]


def test_a_cut_that_was_out_of_date_when_it_came_is_undone(shop, daemon):
    start = daemon.clock.now - DAY
    token = state(shop, as_of=start, enrolment_token=True)["enrolment_token"]
    stolen, *kept = (enrolled(daemon, token) for _ in range(4))
    shop("POST", f"/licences/sub_1/devices/{stolen.id}/switch-off")
    assert len(state(shop, as_of=start + 1, seats=1)["switched_off"]) == 2
    assert state(shop, as_of=start + 2)["seats_used"] == 3
    assert [it.renew() for it in (stolen, *kept)] == ["device_off", "ok", "ok", "ok"]
    state(shop, seats=1)
    daemon.clock.now += DAY
    assert state(shop)["seats_used"] == 1


def test_a_statement_takes_over_a_licence_and_keeps_what_the_vendor_added(shop, daemon):
    sold = shop.sell(plan="basic", reference="sub_1", models=["small", "x"], email="a@example.com")
    stated = state(shop, plan="basic", enrolment_token=True)
    assert (stated["id"], stated["models"]) == (sold["id"], ["small", "x"])
    assert stated["email"] == "a@example.com" and "key" not in stated
    enrolled(daemon, stated["enrolment_token"])
    assert shop("POST", "/licences/sub_1/renew", status=409)["error"] == "is_subscription"
    daemon.clock.now += 1
    assert state(shop)["models_removed"] == ["small", "x"]
    shop("POST", "/licences/sub_1/revoke")
    assert state(shop, days=90)["state"] == "revoked"


def test_a_retry_gets_the_lost_key_and_link_again(shop):
    first = state(shop, once="evt_1", password_link=True, reference="eu/7", paid_until="2031-12-31")
    assert first["key"] and first["password_link"] and first["reference"] == "eu/7"
    assert first["expires_at"] == "2031-12-31T23:59:59Z"
    again = state(shop, once="evt_1", password_link=True, reference="eu/7", paid_until="2031-12-31")
    assert again == first


def test_a_bad_statement_is_refused_and_issues_nothing(simple):
    shop = Shop(simple)
    shop("PUT", "/plans/pro", {})
    faults = [
        ("as_of", simple.clock.now + 30 * DAY),
        ("as_of", "2026-01-01T09:00:00"),
        ("paid_until", "30d"),
        ("paid_until", None),
        ("plan", "gold"),
        ("seats", 0),
        ("status", "cancelled"),
        ("email", "nobody"),
        ("owner", "A\0"),
    ]
    for name, value in faults:
        said = state(shop, answer=400, **{name: value})["error_description"]
        assert name in said.replace("e-mail", "email"), said
    for reference in ("", "%00", "%20", "lic_0123456789ab"):
        state(shop, answer=400, reference=reference)
    assert shop("GET", "/licences")["licences"] == []
