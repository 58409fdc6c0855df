"""Finding a customer, and learning why they were refused."""

import pytest
import sqlalchemy as sa

from tests.support.daemon import PASSWORD
from tests.support.enrolment import Caller, as_owner, enrolled, new_token
from tests.support.shop import Shop
from veizik_base.times import DAY, HOUR, iso_time
from veizik_licensing.daemon import refusals, vendor
from veizik_licensing.daemon.problems import Denied


@pytest.fixture
def shop(daemon):
    return Shop(daemon)


def owners(shop, query):
    return sorted(it["owner"] for it in shop("GET", f"/licences?{query}")["licences"])


def test_a_licence_is_found_by_device_owner_address_or_reference(shop, daemon):
    eloise, tokyo = "Éloïse Bakery", "株式会社東京電機"
    sold = shop.sell(owner=eloise, email="Jo@Bakery.example", reference="sub_9XY")
    shop.sell(owner="İstanbul Bakery", email="mary.jo@bakery.example")
    shop.sell(owner=tokyo)
    device = daemon.machine().activate(sold["key"]).id
    for text in ("eloise", "ÉLOÏSE bak", "sub_9xy", device, device.upper(), sold["id"]):
        assert owners(shop, f"search={text}") == [eloise], text
    for query in ("owner=éloïse bakery", "email=jo@bakery.example", f"device={device}"):
        assert owners(shop, query) == [eloise], query
    assert len(owners(shop, "search=bakery.example")) == 2
    assert owners(shop, "search=bakery&owner=İstanbul Bakery") == owners(shop, "search=istanbul")
    assert owners(shop, "search=東京") == [tokyo]
    for query in (
        "owner=",
        "owner=Bakery",
        "search=%25",
        "search=%00",
        "device=%00",
        "search=akery",
    ):
        assert owners(shop, query) == [], query
    first = shop("GET", "/licences?search=bakery&limit=1")
    assert len(owners(shop, f"search=bakery&after={first['next']}")) == 1
    shop("PATCH", "/licences/sub_9XY", {"owner": "Zed", "email": ""})
    assert (owners(shop, "search=zed"), owners(shop, "search=eloise")) == (["Zed"], [])
    assert owners(shop, "email=jo@bakery.example") == []


def test_a_search_reads_no_table_whole(simple):
    statements = []
    for name in ("A", "B"):
        simple.add_device(simple.issue(owner=f"Acme {name}"), "desk")
    with simple.service.reading() as tx:
        sa.event.listen(tx.db, "before_cursor_execute", lambda *it: statements.append(it[2:4]))
        assert len(vendor.summaries(tx, vendor.list_licences(tx, search="acme"))) == 2
        plans = [tx.db.exec_driver_sql(f"EXPLAIN QUERY PLAN {a}", b) for a, b in statements[:]]
        steps = [row.detail for plan in plans for row in plan]
    assert any("search_keys" in step for step in steps)
    assert [step for step in steps if step.startswith("SCAN") or "licence_id>" in step] == []


def test_an_unknown_filter_is_refused(simple):
    shop = Shop(simple)
    refused = shop("GET", "/licences?customer=Acme", status=400)
    assert "customer" in refused["error_description"] and "owner" in refused["hint"]
    shop("GET", "/audit?license=x", status=400)
    shop("GET", "/plans?name=x", status=400)


def test_each_devices_last_refusal_is_shown_even_if_it_never_had_a_seat(shop, daemon):
    key = shop.sell(reference="A1")["key"]
    token, start = new_token(daemon, key), daemon.clock.now
    first, second, third = enrolled(daemon, token), Caller(daemon), Caller(daemon)
    assert shop("GET", "/licences/A1/devices")["devices"][0]["last_refusal"] is None
    assert (second.activate(key), third.enrol(token)) == ("seats_full", "seats_full")
    as_owner(daemon.url, key, "/revoke", name="fleet")
    daemon.clock.now += HOUR
    assert third.enrol(token) == "token_ended"
    shop("POST", "/licences/A1/suspend")
    assert first.renew() == "licence_suspended"
    (listed,) = shop("GET", "/licences/A1/devices")["devices"]
    assert listed["last_refusal"] == {
        "at": iso_time(start + HOUR),
        "reason": "licence_suspended",
        "message": "The licence is suspended.",
    }
    unlisted = shop("GET", "/licences/A1")["refused_devices"]
    assert [(it["id"], it["last_refusal"]["reason"]) for it in unlisted] == [
        (second.id, "seats_full"),
        (third.id, "token_ended"),
    ]
    assert owners(shop, f"device={second.id}") == ["Acme"]
    daemon.clock.now += 91 * DAY
    daemon.service.sweep()
    assert shop("GET", "/licences/A1")["refused_devices"] == []


def test_a_crowd_of_refused_containers_pushes_out_no_devices_refusal(shop, daemon):
    sold, why = shop.sell(), Denied("seats_full", "Full.", "")
    known = daemon.add_device(sold["key"], "desk")

    def refuse(tx):
        for device in (known, *(f"{n:016x}" for n in range(110))):
            refusals.record(tx, why, sold["id"], device, "pod")

    daemon.do(refuse)
    shown = daemon.do(vendor.details, known)
    assert len(shown["refused_devices"]) == 100 and shown["devices"][0]["last_refusal"]


def test_support_goes_from_a_refused_customers_status_to_the_reason(simple, cli):
    def desk(*words, **options):
        return cli("licensing", *words, "--state", simple.state, **options)

    order = ("issue", "--owner", "Acme Ltd", "--email", "it@acme.example", "--password-stdin")
    sold, user = desk(*order, "--json", stdin=PASSWORD).json(), simple.user()
    user("activate", "--key", sold["key"], "--password-stdin", stdin=PASSWORD)
    simple.do(vendor.set_status, sold["id"], "suspended")
    user("activate", "--refresh", code=74)
    status = user("status", "--json", code=74).json()
    assert status["licence_id"] == sold["id"] and sold["id"] in user("status", code=74).out
    shown = desk("show", status["device_id"]).out
    assert sold["id"] in shown and "it@acme.example" in shown
    assert f"{iso_time(simple.clock.now)}  licence_suspended" in shown
    assert [it["id"] for it in desk("list", "--search", "acme", "--json").json()] == [sold["id"]]
    assert "no such licence" in desk("revoke", status["device_id"], code=2).err
