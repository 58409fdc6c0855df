"""The feed of events, and what a backup keeps of a shop."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import Clock, Daemon, Owner, PendingDevice
from tests.support.shop import Shop
from veizik_base.errors import NotAllowedError
from veizik_base.times import DAY
from veizik_licensing.daemon import backup, vendor
from veizik_licensing.daemon.access import password_links
from veizik_licensing.daemon.audit import events
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.terms import plans


def actions(found):
    return [event["action"] for event in found]


def test_an_event_that_commits_after_a_later_one_is_not_missed(tmp_path, postgres_server):
    with Daemon(tmp_path, postgres_server.new_schema(), Clock()) as daemon:
        shop = Shop(daemon)
        slow, quick = shop.sell(reference="slow"), shop.sell(reference="quick")
        shop.news()
        with daemon.service.writing("vendor") as tx:
            vendor.set_status(tx, slow["id"], "suspended")
            daemon.do(vendor.set_status, quick["id"], "suspended")
            assert [event["reference"] for event in shop.news()] == ["quick"]
        assert [event["reference"] for event in shop.news()] == ["slow"]
        # The audit log's own order is the other one, so its ids would have lost an event.
        logged = daemon.do(vendor.audit_log, None, 2)
        assert [entry["licence_id"] for entry in logged] == [slow["id"], quick["id"]]


def test_readers_on_two_replicas_get_every_event_once_in_one_order(daemon):
    def write(writer):
        for number in range(25):
            with daemon.service.writing("test") as tx:
                tx.audit(f"{writer}.{number}", None)

    def follow(service):
        seen, cursor = [], 0
        while True:
            finished = all(writer.done() for writer in writers)
            page = events.read(service, cursor, 7)
            seen, cursor = seen + page["events"], page["next"]
            if finished and not page["events"]:
                return seen

    with Service(daemon.state, daemon.clock) as replica, ThreadPoolExecutor(6) as pool:
        writers = [pool.submit(write, name) for name in "abcd"]
        one, other = pool.map(follow, (daemon.service, replica), timeout=120)
    assert one == other
    assert sorted(actions(one)) == sorted(f"{w}.{n}" for w in "abcd" for n in range(25))


def test_each_end_is_announced_once_by_racing_replicas(daemon):
    def news_after(days):
        daemon.clock.now += days * DAY
        with Service(daemon.state, daemon.clock) as replica, ThreadPoolExecutor(4) as pool:
            list(pool.map(events.announce_ends, (daemon.service, replica) * 2))
        return actions(shop.news())

    shop = Shop(daemon)
    sold = shop.sell(expires="30d")
    daemon.do(vendor.set_status, shop.sell(expires="30d")["id"], "revoked")
    shop.news()
    assert news_after(15) == []
    assert news_after(1) == ["licence.expires_soon"]
    assert news_after(1) == []
    assert news_after(13) == ["licence.expired"]
    assert news_after(1) == []
    daemon.do(vendor.renew, sold["id"], "30d")
    assert news_after(20) == ["licence.renewed", "licence.expires_soon"]
    daemon.stop()  # Nothing looks at the licence between its end and its renewal.
    daemon.clock.now += 11 * DAY
    daemon.do(vendor.renew, sold["id"], "30d")
    daemon.start()
    assert news_after(0) == ["licence.expired", "licence.renewed"]


def test_full_seats_are_announced_once_however_often_a_device_tries(daemon):
    shop = Shop(daemon)
    sold = shop.sell(reference="order 1")
    daemon.machine().activate(sold["key"])
    shop.news()
    for _ in range(3):
        with pytest.raises(NotAllowedError):
            daemon.machine().activate(sold["key"])
    assert [(it["action"], it["reference"]) for it in shop.news()] == [("seats.full", "order 1")]
    for cursor in (shop.cursor + 1, 10**30, -1):
        shop("GET", f"/events?after={cursor}", status=400)


def test_full_seats_are_announced_when_they_stop_an_approval_in_the_browser(daemon):
    key, shop = daemon.issue(), Shop(daemon)
    owner = Owner(daemon.url).sign_in(key)
    approved = PendingDevice(daemon)
    owner.decide(approved.code)
    approved.poll()
    owner.get("/activate", user_code=approved.code)
    assert "seats.full" not in actions(shop.news())
    assert "No seat is free" in owner.get("/activate", user_code=PendingDevice(daemon).code).text
    assert actions(shop.news()) == ["seats.full"]


@pytest.mark.parametrize(("days", "action"), [(20, "expires_soon"), (30, "expired")])
def test_an_end_announced_by_a_wrong_clock_is_announced_again_when_due(daemon, days, action):
    shop = Shop(daemon)
    shop.sell(expires="30d")
    shop.news()
    for step, news in ((days, [f"licence.{action}"]), (-days, []), (days, [f"licence.{action}"])):
        daemon.clock.now += step * DAY
        assert actions(shop.news()) == news


def test_a_restored_backup_keeps_the_shop_and_a_cursor_from_after_it(simple, database, tmp_path):
    shop = Shop(simple)
    shop("PUT", "/plans/trial", {"trial": True, "duration": "14d"})
    used = shop.sell(plan="trial", reference="order 1", password=None, password_link=True)
    unused, device = shop.sell(plan="trial"), simple.add_device(used["key"], "laptop")
    before = shop.news()
    backup.back_up(simple.service, tmp_path / "saved")
    shop.sell()
    assert actions(shop.news()) == ["licence.issued"]

    backup.restore(tmp_path / "saved", tmp_path / "new/service", database, simple.clock.now)
    with Daemon(tmp_path / "new", database, simple.clock) as restored:
        shop.daemon = restored
        assert actions(shop.news()) == ["service.restored"]
        assert shop("GET", f"/events?limit={len(before)}")["events"] == before
        assert restored.do(plans.list_plans) == simple.do(plans.list_plans)
        token = used["password_link"].partition("=")[2]
        assert restored.do(password_links.licence_of, token).terms.reference == "order 1"
        with pytest.raises(Denied, match="already had a trial"):
            restored.add_device(unused["key"], "laptop", id=device)
