"""Plans, trials, renewals and references, as a shop uses them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import PASSWORD
from tests.support.enrolment import enrolled, new_token
from tests.support.shop import Shop
from veizik_base.errors import NotAllowedError
from veizik_base.times import DAY, iso_time
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import tokens
from veizik_licensing.daemon.problems import Conflict, Denied

PLANS = {
    "basic": {"models": ["smollm2_135m"], "duration": "30d", "devices_need_password": True},
    "pro": {"seats": 5, "duration": "365d", "lease": "1d"},
    "trial": {"seats": 2, "duration": "12d", "trial": True},
}


@pytest.fixture
def shop(daemon):
    shop = Shop(daemon)
    for name, terms in PLANS.items():
        shop("PUT", f"/plans/{name}", terms)
    return shop


def in_days(daemon, days):
    return iso_time(daemon.clock.now + days * DAY)


def test_a_plan_is_a_label_until_the_service_has_plans(daemon):
    shop = Shop(daemon)
    old = shop.sell(plan="gold", seats=3)
    assert (old["models"], old["expires_at"]) == ([], None)
    shop("PUT", "/plans/basic", PLANS["basic"])
    assert "Choose one of basic" in shop.sell(plan="basci", status=400)["hint"]
    amended = shop("PATCH", f"/licences/{old['id']}", {"plan": "gold", "seats": 4})
    assert (amended["plan"], amended["seats"]) == ("gold", 4)
    shop("PUT", "/plans/standard", {"seats": 7})
    assert shop.sell()["seats"] == 7


def test_a_change_of_plan_applies_its_terms_and_keeps_paid_time(daemon, shop):
    sold = shop.sell(plan="basic", seats=3, reference="order 1")
    assert (sold["expires_at"], sold["devices_need_password"]) == (in_days(daemon, 30), True)
    machine = daemon.machine().activate(sold["key"])
    assert not machine.standing.lease.covers("qwen35_9b")

    up = shop("PATCH", "/licences/order 1", {"plan": "pro", "grace": "2d"})
    assert (up["seats"], up["lease"], up["grace"]) == (5, "1d", "2d")
    assert (up["expires_at"], up["devices_need_password"]) == (sold["expires_at"], False)
    assert machine.renew().lease.covers("qwen35_9b")

    shop("PUT", "/plans/pro", {"seats": 9})
    assert shop("GET", "/licences/order 1")["seats"] == 5
    down = shop("PATCH", "/licences/order 1", {"plan": "basic"})
    assert (down["seats"], down["lease"], down["models"]) == (5, "7d", ["smollm2_135m"])
    assert "not a trial" in str(shop("PATCH", "/licences/order 1", {"plan": "trial"}, 400))


def test_bad_plans_are_refused(simple):
    shop = Shop(simple)
    for terms in ({"trial": True}, {"duration": "0s"}, {"duration": "99999d"}, {"seats": 0}):
        assert shop("PUT", "/plans/bad", terms, 400)["error"] == "invalid_request"
    shop("PUT", "/plans/%00", {}, 400)
    assert shop("GET", "/plans") == {"plans": []}


def test_a_trial_starts_at_first_activation_and_warns_only_near_its_end(daemon, shop):
    sold = shop.sell(plan="trial")
    assert (sold["expires_at"], sold["trial"], sold["pending_trial"]) == (None, True, "12d")
    daemon.clock.now += 100 * DAY
    machine, ends = daemon.machine().activate(sold["key"]), in_days(daemon, 12)
    assert iso_time(machine.standing.lease.licence_expires_at) == ends
    daemon.clock.now += 8 * DAY
    daemon.machine().activate(sold["key"])
    assert daemon.summary(sold["id"])["expires_at"] == ends
    assert machine.renew().expiry_notice == ""
    assert "licence.expires_soon" not in [event["action"] for event in shop.news()]

    daemon.clock.now += DAY
    assert "trial ends in 3 days" in machine.renew().expiry_notice
    assert [event["action"] for event in shop.news()] == ["licence.expires_soon"]
    daemon.clock.now += 3 * DAY
    assert machine.renew().reason == "licence_expired"
    bought = shop("PATCH", f"/licences/{sold['id']}", {"plan": "pro"})
    assert (bought["trial"], bought["expires_at"]) == (False, in_days(daemon, 365))
    assert machine.renew().state == "active"


def test_buying_a_plan_takes_no_time_from_a_longer_trial(daemon, shop):
    sold = shop.sell(plan="trial")
    daemon.add_device(sold["key"], "laptop")
    shop("POST", f"/licences/{sold['id']}/renew", {"duration": "60d"})
    bought = shop("PATCH", f"/licences/{sold['id']}", {"plan": "basic"})
    assert (bought["trial"], bought["expires_at"]) == (False, in_days(daemon, 72))


def test_a_pod_starts_a_trial(daemon, shop):
    sold = shop.sell(plan="trial")
    pod = enrolled(daemon, new_token(daemon, sold["key"], ephemeral=True))
    assert iso_time(pod.statement.licence_expires_at) == in_days(daemon, 12)


def test_a_device_has_one_trial_across_licences(daemon, shop):
    first, second = shop.sell(plan="trial"), shop.sell(plan="trial")
    machine = daemon.machine().activate(first["key"])
    machine.deactivate()
    with pytest.raises(NotAllowedError, match="already had a trial"):
        machine.activate(second["key"])
    untouched = daemon.summary(second["id"])
    assert (untouched["pending_trial"], untouched["seats_used"]) == ("12d", 0)
    machine.activate(first["key"])
    assert machine.activate(shop.sell(plan="pro")["key"]).standing.plan == "pro"


def test_a_device_that_races_for_several_trials_gets_one(daemon, shop):
    def attempt(key):
        try:
            return daemon.add_device(key, "racer", id="a" * 16)
        except Denied as denied:
            return denied.code

    keys = [shop.sell(plan="trial")["key"] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(attempt, keys)) == ["a" * 16, *["trial_used"] * 3]


def test_renewing_adds_to_the_later_of_now_and_the_end(daemon, shop):
    sold = shop.sell(plan="pro")
    renew = f"/licences/{sold['id']}/renew"
    for _ in range(2):
        renewed = shop("POST", renew, {"duration": "30d"}, once="invoice 7")
        assert renewed["expires_at"] == in_days(daemon, 395)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: daemon.do(vendor.renew, sold["id"], "1d"), range(4)))
    assert daemon.summary(sold["id"])["expires_at"] == in_days(daemon, 399)
    daemon.clock.now += 500 * DAY
    assert shop("POST", renew)["expires_at"] == in_days(daemon, 365)

    endless, waiting = shop.sell(expires="never")["id"], shop.sell(plan="trial")["id"]
    assert shop("POST", f"/licences/{endless}/renew", None, 409)["error"] == "never_ends"
    assert shop("POST", f"/licences/{waiting}/renew", {"duration": "2d"})["pending_trial"] == "14d"
    shop("POST", f"/licences/{sold['id']}/revoke")
    assert shop("POST", renew, None, 403)["error"] == "licence_revoked"


def test_a_reference_is_unique_and_finds_its_licence(daemon, shop):
    def attempt(_):
        try:
            return daemon.do(vendor.issue, {"owner": "Zoë", "reference": "2031/é 7"}, "-")["id"]
        except Conflict as error:
            return error.code

    with ThreadPoolExecutor(4) as pool:
        sold, *others = sorted(pool.map(attempt, range(4)))
    assert others == ["reference_taken"] * 3
    assert [it["id"] for it in shop("GET", "/licences?reference=2031/é 7")["licences"]] == [sold]
    assert shop("GET", "/licences?reference=%00")["licences"] == []
    other = shop.sell()
    shop("PATCH", f"/licences/{other['id']}", {"reference": "2031/é 7"}, 409)
    for unknown in ("order-9", "VZ-1042"):
        shop("GET", f"/licences/{unknown}", status=404)
    assert "mistyped" in str(shop("GET", f"/licences/{other['key'][:-1]}", status=400))
    for misleading in (sold, other["key"]):
        shop.sell(reference=misleading, status=400)


def test_an_order_stored_without_the_optional_fields_is_replayed(simple):
    shop, reply = Shop(simple), {"id": "stored"}
    body = {"password": PASSWORD, "owner": "Acme", "seats": 2}
    request = f"POST /admin/v1/licences {body!a}"
    simple.do(tokens.run_once, shop.token, "order 1", request, lambda: reply)
    assert shop.sell(seats=2, once="order 1") == reply
