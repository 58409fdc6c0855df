"""A page does only what its owner meant, and says only what happened."""

import html
import re

import pytest

from tests.licensing.daemon.web.pages.test_owner_pages import (
    csrf_of,
    leases_in,
    request_from,
    token_in,
    upload,
)
from tests.support.daemon import PASSWORD, Owner, PendingDevice, words
from tests.support.enrolment import Caller, new_token
from veizik_base.times import DAY, HOUR
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import owners
from veizik_licensing.device import fleet
from veizik_licensing.device.client import Client
from veizik_licensing.protocol import OfflineRequest


def form_in(page, action, having=""):
    """Return the address and hidden fields of a page's form, as a tab that stays open has them."""
    forms = re.findall(f'(?s)<form[^>]* action="([^"]*{action})"(.*?)</form>', page.text)
    address, text = next(it for it in forms if having in it[1])
    fields = re.findall('type="hidden" name="(.*?)" value="(.*?)"', text)
    return address, {name: html.unescape(value) for name, value in fields}


def submit(owner, page, address, having="", **typed):
    address, fields = form_in(page, address, having)
    return owner.post(address, **fields, **typed)


def notice_in(page):
    tone, text = re.search(r'class="message outcome (\w+)".*?>(.*?)</p>', page.text).groups()
    return f"{tone}: {html.unescape(text)}"


def test_old_requests_bring_back_no_retired_machine(daemon):
    key = daemon.issue(allow_air_gap=True, seats=2)
    owner = Owner(daemon.url).sign_in(key)
    old = {f"{number}.json": request_from(daemon, number, f"old-{number}") for number in (1, 2)}
    upload(owner, old)
    owner.post("/devices", device=f"{1:016x}", action="return")
    page = upload(owner, old | {"3.json": request_from(daemon, 3, "replacement")})
    assert "old-1 · The device was switched off, or its seat was returned" in words(page)
    assert [name[:5] for name in leases_in(page)] == ["old-2", "repla"]

    # Disconnecting deletes the devices' keys, so only the request itself is known.
    daemon.do(vendor.reset_password, key, owners.hash_password(PASSWORD), True)
    page = upload(owner.sign_in(key), old)
    assert words(page).count("answered before") == 2
    assert not any(device.enabled for device in daemon.devices(key).values())
    page = upload(owner, {"new.json": request_from(daemon, 2)})
    assert "this new request has switched it on" in words(page)


@pytest.mark.parametrize("order", [1, -1])
def test_two_requests_from_one_machine_give_one_lease_for_the_newer(simple, tmp_path, order):
    owner, machine = Owner(simple.url).sign_in(simple.issue(allow_air_gap=True)), simple.machine()
    files = {}
    for name in ("last year.json", "this year.json"):
        machine.device.write_request(tmp_path / name, "file")
        files[name] = (tmp_path / name).read_text()
        [(file, lease)] = leases_in(upload(owner, dict([*files.items()][::order]))).items()
        assert file.endswith(f"{machine.id}.json")
        (tmp_path / file).write_bytes(lease)
        nonce = machine.device.import_lease(tmp_path / file).require().nonce
        assert nonce == OfflineRequest.load(tmp_path / name).nonce


def test_approving_names_a_device_that_was_switched_off_even_from_an_older_tab(simple):
    key = simple.issue(seats=2)
    laptop, owner = simple.add_device(key, "laptop"), Owner(simple.url).sign_in(key)
    device = PendingDevice(simple, device_id=laptop, device_name="laptop")
    older_tab = owner.get("/activate", user_code=device.code)
    owner.post("/devices", device=laptop, action="renamed", name="STOLEN laptop")
    owner.post("/devices", device=laptop, action="off")
    page = submit(owner, older_tab, "/activate", decision="approve")
    assert notice_in(page).startswith("bad: Nothing was approved")
    assert "This is STOLEN laptop, which was switched off" in words(page)
    assert device.poll() == "authorization_pending"
    page = submit(owner, page, "/activate", decision="approve")
    assert "You approved STOLEN laptop" in words(page)


def test_an_old_tab_neither_revives_a_token_nor_revokes_its_namesake(daemon):
    key = daemon.issue()
    owner = Owner(daemon.url).sign_in(key)
    form = {"csrf": csrf_of(owner.get("/enrolment")), "name": "office", "expires": "7d"}
    old_tab = owner.post("/enrolment", **form)
    owner.post("/enrolment/revoke", name="office")
    newer = new_token(daemon, key, "office")
    assert "nothing was revoked" in notice_in(submit(owner, old_tab, "/revoke"))
    assert "is revoked" in notice_in(submit(owner, owner.get("/enrolment"), "/revoke"))
    assert "not shown again" in notice_in(owner.post("/enrolment", **form))
    assert Caller(daemon).enrol(token_in(old_tab)) == "wrong_token"
    assert Caller(daemon).enrol(newer) == "token_ended"

    form["name"] = "lab"
    token = token_in(owner.post("/enrolment", **form))
    daemon.clock.now += HOUR
    assert token not in owner.post("/enrolment", **form).text


def test_an_old_tab_does_not_return_a_newer_lease(simple):
    key, files = simple.issue(allow_air_gap=True), {"a.json": request_from(simple, 1)}
    owner = Owner(simple.url).sign_in(key)
    upload(owner, files, days="30")
    old_tab = owner.get("/devices")
    upload(owner, files)
    assert "keeps its seat" in notice_in(submit(owner, old_tab, "/devices", 'value="return"'))
    assert simple.summary(key)["seats_used"] == 1


def test_a_notice_is_green_only_if_the_action_did_what_it_is_for(simple):
    key = simple.issue()
    owner = Owner(simple.url).sign_in(key)

    def act(device, action, **more):
        return notice_in(owner.post("/devices", device=device, action=action, **more))

    for number in range(3):
        assert act(simple.add_device(key, f"pc{number}"), "off").startswith("good")
    last = simple.add_device(key, "last")
    for _ in range(2):
        assert re.match("warn: last is off.* No seat is freed", act(last, "off"))
    assert act("f" * 16, "remove", name="ghost").startswith("bad: That device is not on this")
    assert act(last, "return").startswith("bad: last holds no air-gap seat")
    assert "renamed" not in act(last, "renamed", name="last")

    simple.do(vendor.set_status, key, "suspended")
    assert re.match("warn: .*gets no lease. The licence is suspended", act(last, "on"))
    assert "last Licence suspended" in words(owner.get("/devices"))
    assert "The licence is suspended" in words(owner.get("/enrolment"))


def test_a_late_deny_says_so_and_offers_to_switch_the_device_off(simple):
    key, device = simple.issue(), PendingDevice(simple)
    owner = Owner(simple.url).sign_in(key)
    owner.decide(device.code)
    device.poll()
    page = owner.decide(device.code, "deny")
    assert notice_in(page).startswith("bad: That came too late")
    assert "Device approved" not in page.text
    assert " is off" in notice_in(submit(owner, page, "/devices"))


def test_every_action_outlasts_an_ended_sign_in_and_a_wrong_password(simple):
    key = simple.issue(allow_air_gap=True, seats=250)
    owner, token = Owner(simple.url).sign_in(key), new_token(simple, key, "office")

    def after_signing_in(purpose, send):
        simple.clock.now += 12 * HOUR
        page = send()
        assert "Your sign-in has ended" in words(page)
        page = submit(owner, page, "/sign-in", key=key, password="mistyped")
        assert purpose in words(page) and "mistyped" not in page.text
        page = submit(owner, page, "/sign-in", key=key, password=PASSWORD)
        assert PASSWORD not in page.text
        return page

    after_signing_in("revoke the token", lambda: owner.post("/enrolment/revoke", name="office"))
    assert Caller(simple).enrol(token) == "token_ended"
    make = {"name": "lab", "expires": "7d"}
    assert token_in(after_signing_in("make the token", lambda: owner.post("/enrolment", **make)))
    page = after_signing_in("deny the", lambda: owner.decide(PendingDevice(simple).code, "deny"))
    assert "was denied" in words(page)

    files = {f"{'é' * 90}{number}.jpg": bytes(range(250)) * 40 for number in range(248)}
    files |= {"video.mp4": bytes(5 << 20), "a.json": request_from(simple, 1)}
    assert len(leases_in(after_signing_in("you chose", lambda: upload(owner, files)))) == 1

    new = {"current": PASSWORD, "new": PASSWORD, "again": PASSWORD}
    page = after_signing_in("change the password", lambda: owner.post("/password", **new))
    assert "not changed yet" in notice_in(page)


def test_activity_identifies_both_devices_by_their_present_names(daemon):
    key = daemon.issue(seats=2)
    desk, target = daemon.machine().activate(key), daemon.add_device(key, "laptop")
    owner = Owner(daemon.url).sign_in(key)
    with Client(daemon.url) as client:
        fleet.switch_device(client, desk.device.require_key(), target, False)
    owner.post("/devices", device=desk.id, action="renamed", name="desk")
    desk.activate(key)
    owner.post("/password", current=PASSWORD, new=PASSWORD, again=PASSWORD)
    line = f"laptop was switched off. {target} .{{20}} · The device desk {desk.id}"
    for device in ("", target, desk.id):
        assert re.search(line, words(owner.get("/activity", device=device)))
    page = words(owner.get("/activity"))
    assert (page.count("desk was activated"), page.count("Someone signed in")) == (2, 1)


def test_activity_has_one_revocation_however_late_the_devices_are_switched_off(simple):
    key = simple.issue()
    Caller(simple).enrol(new_token(simple, key, "office"))
    owner = Owner(simple.url).sign_in(key)
    for devices in ("", "on"):
        owner.post("/enrolment/revoke", name="office", devices=devices)
    page = words(owner.get("/activity"))
    assert (page.count("was revoked"), page.count("was switched off")) == (1, 1)


def test_a_bad_address_or_form_gets_a_page_in_plain_words(simple):
    owner = Owner(simple.url).sign_in(simple.issue(allow_air_gap=True))
    for path in ("/devices?page=0", "/activity?device=x", "/sign-out", "/enrolment/revoke", "/a/"):
        page = owner.get(path)
        assert page.status_code in (400, 404, 405)
        assert "There is no page at this address" in words(page)
    assert "That form is too large" in words(owner.post("/enrolment", name="x" * 70_000))
    assert "names no device" in words(owner.post("/devices", device="\0", action="off"))
    assert "No request was answered" in words(owner.post("/air-gap", days="30", files="{"))
    page = owner.session.get(simple.url, headers={"Host": "other.invalid"})
    assert page.text.startswith("This licence service has no public address")


def test_the_waiting_code_is_kept_while_the_owner_looks_through_all_devices(simple):
    key = simple.issue(seats=30)
    for number in range(30):
        simple.add_device(key, f"pc-{number:02}", ago=DAY)
    owner, code = Owner(simple.url).sign_in(key), PendingDevice(simple).code

    def follow(page, text):
        address = html.unescape(re.search(f'href="([^"]*)">{text}<', page.text)[1])
        return owner.get(address if address[0] == "/" else f"/devices{address}")

    page = follow(follow(owner.get("/activate", user_code=code), "See all devices"), "Next")
    page = submit(owner, page, "/devices", 'value="renamed"', name="pc-99")
    assert "Page 2" in words(page)
    page = submit(owner, page, "/devices", "Switch off pc-29", action="off")
    assert "Waiting for the device" in words(submit(owner, page, "/activate", decision="approve"))
