"""The owner's pages in real Chromium. The screenshots stay in the test's temporary folder."""

import re
import shutil
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.daemon import PASSWORD, Daemon, PendingDevice
from tests.support.needs import unavailable
from veizik_base.times import DAY, HOUR
from veizik_installer import updates
from veizik_installer.publish import Publisher
from veizik_installer.store import Store
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import owners, password_links
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.terms import licences

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or unavailable("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails the test if the content policy blocks anything, or anything comes from elsewhere."""
    faults = []
    with browser.new_context(viewport={"width": 1040, "height": 720}, device_scale_factor=2) as own:
        page = own.new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
    assert faults == []


def sign_in_by_keyboard(page, key):
    expect(page.get_by_label("Licence key")).to_be_focused()
    page.keyboard.type(key.lower())
    page.keyboard.press("Tab")
    page.keyboard.type(PASSWORD)
    page.keyboard.press("Enter")


def test_approve_then_switch_off_and_the_next_refresh_and_run_are_refused(user, page, tmp_path):
    run = ("run", "qwen35_0p8b", "Hello", "--tokens", 2)
    with Daemon(tmp_path) as daemon:
        publisher = Publisher(user.home.embedded / "publisher")
        publisher.amend(daemon.url, daemon.authority, user.home.embedded / "release")
        updates.check(Store(user.home.data))
        key = daemon.issue(seats=3)
        user(*run, code=70)

        with user.start("activate", "--no-browser", text=True) as activation:
            try:
                link, code = (activation.stderr.readline().split()[-1] for _ in range(2))
                page.goto(link)
                page.screenshot(path=tmp_path / "sign-in.png")
                sign_in_by_keyboard(page, key)
                expect(page.get_by_text(code)).to_be_visible()
                expect(page.get_by_text(user("device-id").out.strip())).to_be_visible()
                page.screenshot(path=tmp_path / "approve.png")
                page.get_by_role("button", name="Approve").click()
                expect(page.get_by_role("heading")).to_have_text("Device approved")
                page.screenshot(path=tmp_path / "approved.png")
                assert "Activated on the pro plan" in activation.communicate()[0]
            finally:
                activation.kill()
        assert activation.returncode == 0
        user(*run)

        page.get_by_role("link", name="See your devices").click()
        page.get_by_role("button", name="Switch off").click()
        expect(page.get_by_role("status")).to_contain_text(" is off. It stops when")
        assert "switched off" in user("activate", "--refresh", code=74).err
        assert "switched off" in user(*run, code=74).err

        page.get_by_role("button", name="Switch on").click()
        expect(page.get_by_role("status")).to_contain_text(" is on.")
        user(*run)


def test_the_device_list_works_by_keyboard_and_on_a_phone(simple, page, tmp_path):
    key = simple.issue(owner="Example Ltd", plan="Team", seats=5, expires="300d")
    for device_id, name, system, ago, offline in (
        ("c41f09be7a2d5583", "old-laptop", "Ubuntu 22.04.5 LTS, x86_64", 20 * DAY, None),
        ("5be07d1c93aa4f26", "lab-vault", "Rocky Linux 9.5, x86_64", 12 * DAY, 180 * DAY),
        ("8d3a61f0c7e2b914", "gpu-server-01", "Ubuntu 24.04.2 LTS, x86_64", 5 * HOUR, None),
        ("2f9c4e71ab06d83e", "localhost", "Fedora Linux 42, x86_64", 0, None),
    ):
        simple.add_device(key, name, ago, offline, system, device_id)
    simple.switch(key, "old-laptop", False)
    page.goto(simple.url)
    sign_in_by_keyboard(page, key)

    def rename(old, new):
        page.get_by_role("button", name=f"Rename {old}").press("Enter")
        expect(page.get_by_label(f"New name for {old}")).to_be_focused()
        page.screenshot(path=tmp_path / "rename.png")
        page.keyboard.press("Control+A")
        page.keyboard.insert_text(new)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=new)).to_be_visible()

    rename("localhost", "design-workstation")
    page.get_by_role("link", name="Devices").click()
    expect(page.get_by_role("status")).to_have_count(0)
    expect(page.get_by_text("3 of 5 in use")).to_be_visible()
    page.screenshot(path=tmp_path / "devices.png")

    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    rename("old-laptop", '<b>"Zoë"</b> ' + "long" * 20)
    simple.do(vendor.amend, key, {"expires": "3d"})
    for path in ("devices", "activate", "password"):
        page.goto(f"{simple.url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        page.screenshot(path=tmp_path / f"phone-{path}.png", full_page=True)
    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_title(re.compile("Sign in"))


@pytest.fixture
def phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page


@pytest.mark.parametrize("knows_commands", [True, False])
def test_a_tap_beside_the_rename_dialog_reaches_nothing_behind_it(
    simple, phone, tmp_path, knows_commands
):
    key = simple.issue(seats=3)
    for name in ("one", "two", "three"):
        simple.add_device(key, name)
    phone.goto(simple.url)
    sign_in_by_keyboard(phone, key)
    rename, dialog = phone.get_by_role("button", name="Rename one"), phone.get_by_role("dialog")
    expect(rename).to_be_visible()
    if not knows_commands:
        forget = "all => all.forEach(button => button.removeAttribute('commandfor'))"
        phone.locator("button").evaluate_all(forget)
    behind = phone.get_by_role("button", name="Switch off two")
    behind.scroll_into_view_if_needed()
    box = behind.bounding_box()
    rename.click()
    assert dialog.evaluate("dialog => dialog.matches(':modal')") == knows_commands
    phone.screenshot(path=tmp_path / "phone-rename.png")
    phone.mouse.click(box["x"] + 20, box["y"] + 20)
    dialog.get_by_role("button", name="Cancel").click()
    expect(dialog).to_have_count(0)
    rename.press("Enter")
    phone.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    expect(rename).to_be_focused()
    assert simple.summary(key)["seats_used"] == 3


def test_the_owner_keeps_their_place_and_sees_each_notice_once(simple, phone, tmp_path):
    key = simple.issue(seats=60)
    for number in range(55):
        simple.add_device(key, f"Ноутбук {number:02}")
    place, notice = f"{simple.url}/devices?q=ноутбук&page=2", phone.get_by_role("status")

    def expect_notice_in_place(text):
        expect(notice).to_contain_text(text)
        expect(notice).to_be_in_viewport()
        expect(phone.get_by_role("searchbox")).to_have_value("ноутбук")
        expect(phone.get_by_text("Page 2")).to_be_visible()

    phone.goto(place)
    sign_in_by_keyboard(phone, key)
    phone.get_by_role("button", name="Switch off Ноутбук 40").dblclick(delay=60)
    expect_notice_in_place("Ноутбук 40 is off")
    phone.screenshot(path=tmp_path / "phone-notice.png")
    assert simple.summary(key)["seats_used"] == 54
    for key_name in ("Tab", "Tab", "Enter"):
        phone.keyboard.press(key_name)
    expect_notice_in_place("Ноутбук 40 is on")
    phone.get_by_role("link", name="Password").click()
    expect(phone).to_have_title(re.compile("password"))
    phone.go_back()
    expect(phone.get_by_text("Page 2")).to_be_visible()
    expect(notice).to_have_count(0)

    simple.clock.now += 12 * HOUR
    phone.get_by_role("button", name="Rename Ноутбук 41").click()
    phone.get_by_label("New name for Ноутбук 41").fill("spare")
    phone.keyboard.press("Enter")
    expect(phone.get_by_role("alert")).to_contain_text("Your sign-in has ended")
    phone.screenshot(path=tmp_path / "phone-ended.png")
    sign_in_by_keyboard(phone, key)
    expect_notice_in_place("renamed to spare")
    expect(phone.get_by_role("heading", name="spare")).to_be_in_viewport()


def test_making_room_and_approving_survive_an_ended_sign_in_and_double_clicks(
    simple, phone, tmp_path
):
    key, device = simple.issue(seats=2), simple.machine()
    device.activate(key).deactivate()
    # Only a device whose last lease has ended can be removed.
    simple.do(lambda tx: seats.update(tx, licences.find(tx, key).id, device.id, runs_until=0))
    simple.add_device(key, "old-laptop", ago=9 * DAY)
    simple.add_device(key, "lab-vault", ago=20 * DAY, offline_seconds=90 * DAY)
    pending = PendingDevice(simple)
    phone.goto(pending.offer["verification_uri_complete"])
    sign_in_by_keyboard(phone, key)
    expect(phone.get_by_role("button", name="Approve")).to_be_disabled()
    phone.screenshot(path=tmp_path / "phone-full.png", full_page=True)
    simple.do(vendor.reset_password, key, owners.hash_password(PASSWORD))
    phone.get_by_role("button", name="Switch off").click()
    sign_in_by_keyboard(phone, key)
    expect(phone.get_by_role("status")).to_contain_text("old-laptop is off")

    phone.get_by_role("button", name="Approve").dblclick(delay=20)
    expect(phone.get_by_role("heading")).to_have_text("Waiting for the device")
    phone.screenshot(path=tmp_path / "phone-waiting.png")
    pending.poll()
    expect(phone.get_by_role("heading")).to_have_text("Device approved")
    phone.reload()
    expect(phone.get_by_role("heading")).to_have_text("Device approved")

    phone.get_by_role("link", name="Password").click()
    phone.get_by_label("Current password").fill(PASSWORD)
    for label in ("New password, at least", "New password again"):
        phone.get_by_label(label).fill("another password")
    phone.get_by_role("button", name="Change the password").dblclick(delay=20)
    expect(phone.get_by_role("status")).to_contain_text("The password was changed")
    phone.screenshot(path=tmp_path / "phone-deactivated.png", full_page=True)
    phone.get_by_role("button", name="Remove").click()
    expect(phone.get_by_role("status")).to_contain_text("was removed")
    assert device.id not in simple.devices(key)


def test_the_second_click_of_a_double_click_hits_nothing_that_the_first_brought_up(simple, page):
    key = simple.issue(seats=60)
    for number in range(55):
        simple.add_device(key, f"pc-{number:02}")
    page.goto(simple.url)
    sign_in_by_keyboard(page, key)
    expect(page.get_by_text("55 of 60 in use")).to_be_visible()
    animations = page.context.new_cdp_session(page)
    animations.send("Animation.enable")

    def click_then_at_once(first, second):
        """The browser's animations stand still, so the test's own speed does not matter."""
        first.hover()
        animations.send("Animation.setPlaybackRate", {"playbackRate": 0})
        first.click()
        second.click(force=True)
        animations.send("Animation.setPlaybackRate", {"playbackRate": 1})

    def button(name):
        return page.get_by_role("button", name=name)

    click_then_at_once(page.get_by_role("link", name="Next"), button("Switch off pc-27"))
    click_then_at_once(button("Rename pc-27"), button("Save"))
    click_then_at_once(button("Cancel"), button("Switch off pc-28"))
    button("Switch off pc-29").click()
    expect(page.get_by_text("54 of 60 in use")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("pc-29 is off")


def test_a_link_sends_no_secret_in_an_address_and_a_wrong_password_is_retyped_hidden(simple, page):
    key, sent = simple.issue(), []
    ended, link = (simple.do(password_links.create, key, simple.url)["password_link"] for _ in "12")
    page.on("request", lambda request: sent.append((request.url, request.headers.get("referer"))))
    page.goto(ended, wait_until="commit")
    expect(page.get_by_role("alert")).to_contain_text("This link has been used")
    for address in (link, link.replace("#", "?"), link):  # 0.1.0 sent links with a query.
        sent.clear()
        page.goto(address, wait_until="commit")
        expect(page.get_by_text("It is for the licence of Acme")).to_be_visible()
    for label in ("New password, at least", "New password again"):
        page.get_by_label(label).fill("a new password")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("The password is set")
    assert link.partition("=")[2] not in str(sent)

    sign_in_by_keyboard(page, key)
    expect(page.get_by_role("alert")).to_contain_text("the password is wrong")
    expect(page.get_by_label("Password")).to_be_focused()
    page.keyboard.type("a new password\n")
    expect(page.get_by_role("heading", name="Devices")).to_be_visible()


@pytest.fixture
def prefixed(simple):
    """The daemon's public address, behind a proxy that serves it under /vz and nowhere else."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/vz/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection(simple.url.removeprefix("http://"), timeout=60)) as behind:
                behind.request(self.command, self.path[3:], body, dict(self.headers))
                answer = behind.getresponse()
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(answer.read())

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        url = f"http://127.0.0.1:{proxy.server_port}/vz"
        simple.start(public_url=url)
        Thread(target=proxy.serve_forever, daemon=True).start()
        yield url
        proxy.shutdown()


def test_tokens_air_gaps_and_activity_work_on_a_phone_under_a_prefix(
    simple, prefixed, phone, tmp_path
):
    key, vault = simple.issue(allow_air_gap=True, seats=201), simple.machine()
    for number in range(200):
        simple.add_device(key, f"workstation-{number:03}")
    vault.device.write_request(tmp_path / "vault.json", "file")
    (tmp_path / "notes.txt").write_text("not a request" * 200_000)

    def look(name):
        assert phone.evaluate("document.documentElement.scrollWidth") == 360
        phone.screenshot(path=tmp_path / f"phone-{name}.png")

    phone.goto(f"{prefixed}/enrolment")
    sign_in_by_keyboard(phone, key)
    phone.get_by_label("Name").fill("office")
    look("tokens")
    phone.get_by_role("button", name="Make the token").dblclick(delay=20)
    expect(phone.get_by_text(re.compile("^vze_"))).to_be_in_viewport()
    look("token")
    phone.get_by_role("link", name="Done").click()
    phone.get_by_role("button", name="Revoke: office").click()
    phone.get_by_role("dialog").get_by_role("button", name="Revoke").click()
    expect(phone.get_by_role("status")).to_have_text("The token office is revoked.")

    phone.get_by_role("link", name="Air gaps").click()
    files = [tmp_path / "vault.json", tmp_path / "notes.txt"]
    phone.get_by_label("Request files").set_input_files(files)
    simple.clock.now += 12 * HOUR
    phone.get_by_role("button", name="Answer the requests").click()
    sign_in_by_keyboard(phone, key)
    with phone.expect_download() as download:
        phone.get_by_role("link", name="Download 1 lease").click()
    look("air-gap")
    shutil.unpack_archive(download.value.path(), tmp_path / "leases", "zip")
    vault.device.import_lease(*(tmp_path / "leases").iterdir()).require()

    phone.goto(f"{prefixed}/devices?q={vault.id}")
    phone.get_by_role("button", name="Return the seat of").click()
    look("return")
    phone.get_by_role("dialog").get_by_role("button", name="Return the seat").click()
    expect(phone.get_by_text("200 of 201 in use")).to_be_visible()

    phone.get_by_role("link", name="Activity").click()
    expect(phone.get_by_text("The air-gap seat of")).to_be_visible()
    look("activity")
    phone.get_by_role("link", name="Next").click()
    expect(phone.get_by_text("Page 2")).to_be_visible()
