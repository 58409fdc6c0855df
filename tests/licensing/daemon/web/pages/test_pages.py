"""The owner's pages over HTTP, on both databases. test_browser.py has what needs a browser."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import PASSWORD, Owner, PendingDevice, words
from veizik_base.errors import NotAllowedError, UnavailableError, UsageError
from veizik_base.times import DAY, HOUR
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import owners


def csrf_of(page):
    return re.search('name="csrf" value="(.*?)"', page.text)[1]


def test_search_ignores_case_in_every_script(daemon):
    key = daemon.issue(seats=9)
    names = {"ноутбук": "Ноутбук", "e\u0301cole": "École", "STRASSE": "Straße", "%": "100%"}
    ids = {typed: daemon.add_device(key, name) for typed, name in names.items()}
    owner = Owner(daemon.url).sign_in(key)
    for typed, device_id in ids.items():
        assert re.findall("<code>(.*?)</code>", owner.get("/devices", q=typed).text) == [device_id]
        assert daemon.switch(key, names[typed].swapcase(), False).devices[0].id == device_id


def test_search_ignores_accents_and_the_shape_of_an_apostrophe(simple):
    key = simple.issue(seats=9)
    names = {
        "İstanbul": ("istanbul", "ISTANBUL"),
        "Éloïse\u2019s": ("eloise", "Eloise's"),
        "Diyarbak\u0131r": ("diyarbakir",),
        "Łódź-Søren": ("lodz-soren",),
        "Zoe": ("zoë",),
    }
    ids = {name: simple.add_device(key, name) for name in names}
    owner = Owner(simple.url).sign_in(key)
    for name, searches in names.items():
        for typed in searches:
            assert re.findall('id="device-(.*?)"', owner.get("/devices", q=typed).text) == [
                ids[name]
            ]


def test_a_form_that_is_sent_twice_signs_in_once_and_changes_the_password_once(daemon):
    key, owner = daemon.issue(), Owner(daemon.url)
    form = {"csrf": csrf_of(owner.get("/")), "key": key, "password": PASSWORD}
    for _ in range(2):
        assert "Sign out" in words(owner.post("/sign-in", **form))

    old_cookies = owner.session.cookies.copy()
    new = {"current": PASSWORD, "new": "another password", "again": "another password"}
    form, other_form = ({"csrf": csrf_of(owner.get("/password")), **new} for _ in range(2))

    def send_with_old_cookie(fields):
        browser = Owner(daemon.url)
        browser.session.cookies.update(old_cookies)
        return words(browser.session.post(f"{daemon.url}/password", data=fields))

    with ThreadPoolExecutor(2) as pool:
        assert all("was changed" in page for page in pool.map(send_with_old_cookie, [form] * 2))
    # The first of these still has the old cookie, and the second has the new one.
    for _ in range(2):
        assert "was changed" in words(owner.post("/password", **form))
    assert "Your sign-in has ended" in send_with_old_cookie(other_form)
    actions = [entry["action"] for entry in daemon.do(vendor.audit_log, key, 99)]
    assert actions.count("licence.password_changed") == 1


def test_a_used_link_shows_its_outcome_to_its_owner_alone_and_is_no_guess(daemon):
    key, used, ignored = daemon.issue(seats=2), PendingDevice(daemon), PendingDevice(daemon)
    owner = Owner(daemon.url).sign_in(key)
    for _ in range(2):
        assert "Waiting for the device" in words(owner.decide(used.code))
    used.poll()
    assert "Device approved" in words(owner.decide(used.code))
    assert used.poll() == "invalid_grant"
    assert Owner(daemon.url).sign_in(daemon.issue()).decide(used.code).status_code == 404

    daemon.clock.now += HOUR
    for _ in range(10):
        assert "out of date" in words(owner.get("/activate", user_code=ignored.code))
    daemon.clock.now += 1
    daemon.service.sweep()
    for _ in range(10):
        assert "Device approved" in words(owner.get("/activate", user_code=used.code))
    assert "Waiting for the device" in words(owner.decide(PendingDevice(daemon).code))

    daemon.switch(key, "veizik", False)
    assert "no longer in use" in words(owner.get("/activate", user_code=used.code))


def test_a_device_that_gets_no_seat_is_never_called_approved(daemon):
    owner = Owner(daemon.url).sign_in(daemon.issue(seats=1))
    first, second, gone, regretted = devices = [PendingDevice(daemon) for _ in range(4)]
    for device in devices:
        assert "Device approved" not in words(owner.decide(device.code))
    assert "was denied" in words(owner.decide(regretted.code, "deny"))
    assert regretted.poll() == "access_denied"
    first.poll()
    with pytest.raises(NotAllowedError):
        second.poll()
    daemon.clock.now += 600
    for device, outcome in (
        (first, "Device approved"),
        (second, "Device not activated Another device took the last seat"),
        (gone, "Device not activated The code ran out"),
    ):
        assert outcome in words(owner.get("/activate", user_code=device.code))


def test_a_deactivated_device_gets_no_seat_and_only_it_can_be_removed(daemon):
    key = daemon.issue(seats=3)
    gone, off = (daemon.machine().activate(key) for _ in range(2))
    vault = daemon.add_device(key, "vault", offline_seconds=DAY)
    gone.deactivate()
    daemon.switch(key, off.id, False)
    with pytest.raises(UsageError, match="was deactivated"):
        daemon.switch(key, gone.id, True)

    owner = Owner(daemon.url).sign_in(key)
    assert "was deactivated" in words(owner.post("/devices", device=gone.id, action="on"))
    assert daemon.summary(key)["seats_used"] == 1
    for kept in (off.id, vault, gone.id):
        assert "can't be removed" in words(owner.post("/devices", device=kept, action="remove"))
    daemon.clock.now += 15 * DAY  # Its last lease has ended.
    owner = Owner(daemon.url).sign_in(key)
    for _ in range(2):  # a double click
        assert "was removed" in words(owner.post("/devices", device=gone.id, action="remove"))
    assert set(daemon.devices(key)) == {off.id, vault}
    daemon.clock.now -= 15 * DAY
    assert gone.activate(key).standing.state == "active"


def test_a_password_reset_ends_a_lock_out(daemon):
    key = daemon.issue()
    owner = Owner(daemon.url).sign_in(key)
    for _ in range(10):
        owner.get("/activate", user_code="AAAA-AAAA")
        owner.post("/sign-in", key=key, password="forgotten")
    with pytest.raises(UnavailableError, match="too many"):
        daemon.machine().activate(key)
    daemon.do(vendor.reset_password, key, owners.hash_password("another password"))
    owner.sign_in(key, "another password")
    assert owner.decide(PendingDevice(daemon).code).status_code == 200


def test_full_seats_list_the_devices_unseen_longest_and_advise_only_what_frees_one(daemon):
    key = daemon.issue(seats=12)
    oldest = daemon.add_device(key, "zebra", ago=2 * DAY)
    ids = [daemon.add_device(key, f"build-{number}") for number in range(11)]
    owner, code = Owner(daemon.url).sign_in(key), PendingDevice(daemon).code
    page = words(owner.decide(code))
    assert f"hold seats zebra Debian 12 · {oldest} · seen 2 days ago Switch off" in page

    for device_id in ids[:3]:
        daemon.switch(key, device_id, False)
    daemon.do(vendor.amend, key, {"seats": 1})
    page = words(owner.decide(code))
    assert "switching a device off frees no seat" in page
    assert "Leases not returned zebra" in page
    assert "Switch off" not in page
    assert "frees no seat" in words(owner.post("/devices", device=oldest, action="on"))


def test_an_air_gapped_device_is_said_to_run_on_when_it_is_switched_off(simple):
    key = simple.issue()
    vault = simple.add_device(key, "vault", offline_seconds=90 * DAY)
    page = words(Owner(simple.url).sign_in(key).post("/devices", device=vault, action="off"))
    assert "vault is off. It is air-gapped, so it can run until" in page
    assert "next asks" not in page


def test_a_sign_in_keeps_the_place_in_the_address_but_no_action(simple):
    page = Owner(simple.url).get("/devices", q="lab", page=2, device="lab", action="off")
    carried = dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', page.text))
    del carried["csrf"]
    assert carried == {"then": "/devices", "q": "lab", "page": "2"}
