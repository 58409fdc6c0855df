"""Password links, and taking a licence back from an intruder."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.daemon import PASSWORD, Owner, PendingDevice, words
from tests.support.enrolment import Caller, new_token
from tests.support.shop import Shop
from veizik_base.errors import UnavailableError
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import owners, password_links
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.storage import schema
from veizik_licensing.device.client import UnknownDeviceError

NEW = "the owner's own choice"


def token_of(reply):
    return reply["password_link"].partition("#token=")[2]


def opened(daemon, reply):
    return Owner(daemon.url).post("/set-password", token=reply["password_link"])


def choose(daemon, reply, password=NEW, again=None):
    form = {"token": token_of(reply), "new": password, "again": again or password}
    return Owner(daemon.url).post("/set-password", **form)


def test_a_link_sets_the_first_password_once_and_leaves_no_trace(daemon, http, caplog):
    caplog.set_level(logging.DEBUG, "veizik_licensing")
    shop = Shop(daemon)
    sold = shop.sell(owner="<b>Zoë", password=None, password_link=True, once="order 1")
    for _ in range(2):  # A mail scanner comes first.
        assert "licence of <b>Zoë" in words(opened(daemon, sold))
    assert "?" not in sold["password_link"]
    page = http.get(sold["password_link"], timeout=30)
    assert "differ" in words(choose(daemon, sold, again="a slip of the finger"))
    assert choose(daemon, sold, "short").status_code == 400

    form = {"token": token_of(sold), "new": NEW, "again": NEW}
    form["csrf"] = re.search('name="csrf" value="(.*?)"', page.text)[1]
    for _ in range(2):  # The owner clicks twice.
        done = words(http.post(f"{daemon.url}/set-password", data=form, timeout=30))
        assert "The password is set" in done
        assert "Sign out" not in done
    assert opened(daemon, sold).status_code == 410
    assert "ask the vendor for a new link" in words(choose(daemon, sold, "somebody else's"))
    daemon.machine().activate(sold["key"], NEW)

    with daemon.service.reading() as tx:
        stored = repr([tx.db.execute(sa.select(it)).all() for it in schema.metadata.sorted_tables])
    logged = repr([vars(it) for it in caplog.records if it.name.startswith("veizik")])
    assert "/set-password" in logged
    assert token_of(sold) not in stored + logged + http.get(f"{daemon.url}/metrics").text


def test_a_link_ends_with_time_a_newer_link_or_a_new_password(daemon):
    shop = Shop(daemon)
    sold = shop.sell()
    path = f"/licences/{sold['id']}"
    replaced, late = shop("POST", f"{path}/password-link"), shop("POST", f"{path}/password-link")
    assert choose(daemon, replaced).status_code == 410
    daemon.clock.now += 3 * DAY
    assert choose(daemon, late).status_code == 410
    overtaken = shop("POST", f"{path}/password-link")
    shop("POST", f"{path}/reset-password", {"password": PASSWORD})
    assert choose(daemon, overtaken).status_code == 410

    # Anyone can tell a shop that a password is forgotten, so asking must lock nobody out.
    forgotten = shop("POST", f"{path}/password-link")
    signed_in = Owner(daemon.url).sign_in(sold["key"])
    choose(daemon, forgotten)
    assert "Sign out" not in signed_in.get("/devices").text
    Owner(daemon.url).sign_in(sold["key"], NEW)


def test_only_one_of_several_racers_uses_a_link(daemon):
    def attempt(form):
        try:
            return daemon.do(password_links.redeem, token_of(sold), form, f"hash of {form}")
        except Problem as problem:
            return problem.code

    sold = Shop(daemon).sell(password=None, password_link=True)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(attempt, "abcd")).count("link_ended") == 3


def test_an_order_needs_either_a_password_or_a_link(simple):
    shop = Shop(simple)
    for order in ({"password": None}, {"password_link": True}):
        assert "either" in shop.sell(status=400, **order)["error_description"]


@pytest.mark.parametrize("route", ["reset-password", "password-link"])
def test_disconnecting_ends_all_that_an_intruder_set_up(daemon, route):
    shop = Shop(daemon)
    sold, bystander = shop.sell(seats=4), daemon.machine().activate(shop.sell()["key"])
    key, path = sold["key"], f"/licences/{sold['id']}"
    customer, intruder = daemon.machine().activate(key), daemon.machine().activate(key)
    impostor = daemon.machine(customer.id).activate(key)
    air_gapped = daemon.add_device(key, "lab", offline_seconds=90 * DAY)
    browser, pending = Owner(daemon.url).sign_in(key), PendingDevice(daemon)
    browser.decide(pending.code)
    link = shop("POST", f"{path}/password-link")
    back_door = new_token(daemon, key, "back door")

    body = {"password": NEW} if route == "reset-password" else {}
    reply = shop("POST", f"{path}/{route}", {**body, "disconnect": True})
    assert (reply["disconnected"], reply["revoked_tokens"]) == (3, ["back door"])
    assert (reply["air_gapped"], reply["seats_used"], reply["unreturned_leases"]) == (
        [air_gapped],
        1,
        0,
    )
    assert "Sign out" not in browser.get("/devices").text
    assert pending.poll() == "access_denied"
    assert choose(daemon, link, "the intruder's choice").status_code == 410
    assert Caller(daemon).enrol(back_door) == "token_ended"
    with pytest.raises(UnavailableError, match="wrong"):
        intruder.activate(key)
    if route == "password-link":
        choose(daemon, reply)
    assert customer.activate(key, NEW).renew().state == bystander.renew().state == "active"
    for machine in (intruder, impostor):
        with pytest.raises(UnknownDeviceError):
            machine.renew()


def test_a_new_token_enrols_a_device_that_the_intruder_switched_off(simple):
    shop = Shop(simple)
    sold, device = shop.sell(), Caller(simple)
    device.enrol(new_token(simple, sold["key"]))
    simple.switch(sold["key"], device.id, False)
    reset = {"password": PASSWORD, "disconnect": True}
    shop("POST", f"/licences/{sold['id']}/reset-password", reset)
    assert device.enrol(new_token(simple, sold["key"])) == "ok"


def test_a_replaced_key_stops_working_and_devices_go_on(daemon):
    shop = Shop(daemon)
    sold = shop.sell(seats=2)
    machine, browser = (
        daemon.machine().activate(sold["key"]),
        Owner(daemon.url).sign_in(sold["key"]),
    )
    key = shop("POST", f"/licences/{sold['id']}/replace-key")["key"]
    with pytest.raises(UnavailableError, match="wrong"):
        daemon.machine().activate(sold["key"])
    assert "Sign out" not in browser.get("/devices").text
    assert machine.renew().state == daemon.machine().activate(key).standing.state == "active"
    assert key not in str(shop.news())


def test_a_sign_in_that_is_overtaken_by_a_new_key_fails(daemon, monkeypatch):
    def check_then_replace(*arguments):
        daemon.do(vendor.replace_key, key)
        return matches(*arguments)

    key, matches = daemon.issue(), owners.matches
    monkeypatch.setattr(owners, "matches", check_then_replace)
    page = Owner(daemon.url).post("/sign-in", key=key, password=PASSWORD)
    assert "key or the password is wrong" in words(page)
