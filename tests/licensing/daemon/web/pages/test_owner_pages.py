"""The owner's pages for tokens, air gaps and activity, over HTTP and on both databases."""

import base64
import io
import re
import zipfile

import msgspec

from tests.support.daemon import PASSWORD, Owner, words
from tests.support.enrolment import Caller, enrolled, new_token
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.terms import licences
from veizik_licensing.protocol import Description, OfflineRequest
from veizik_licensing.versions import Versions
from veizik_manifests.keys import PrivateKey, PublicKey


def request_from(daemon, number, name="lab", publisher=None):
    key, device = PrivateKey.generate(), Description(f"{number:016x}", name, "Debian 12")
    publisher = publisher or daemon.authority.fingerprint
    return OfflineRequest(publisher, device, "nonce", PublicKey.of(key)).sign(key)


def csrf_of(page):
    return re.search('name="csrf" value="(.*?)"', page.text)[1]


def upload(owner, files, **form):
    parts = [("requests", file) for file in files.items()]
    form = {"csrf": csrf_of(owner.get("/password")), "days": "365", **form}
    return owner.session.post(f"{owner.url}/air-gap", data=form, files=parts, timeout=120)


def leases_in(page):
    found = re.search('href="data:application/zip;base64,(.*?)"', page.text)
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(found[1]))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def token_in(page):
    return re.search("vz[ex]_[0-9a-f]+", page.text)[0]


def test_each_request_gets_a_result_and_a_lost_download_costs_no_seat(daemon, tmp_path):
    key, machine = daemon.issue(allow_air_gap=True, seats=2), daemon.machine()
    machine.device.write_request(tmp_path / "request.json", "file")
    real, other = (tmp_path / "request.json").read_text(), request_from(daemon, 1, "../<b>Zoë")
    files = {
        "saved on Windows.json": real.replace("\n", "\r\n").encode("utf-16"),
        "copy.json": real,
        "<i>photo.jpg": b"\xff\xd8\xff\xe0\0",
        "cut.json": real[:200],
        "empty.json": "",
        "video.mp4": bytes(3 << 20),
        "elsewhere.json": request_from(daemon, 2, publisher="0" * 64),
        "other.json": other,
        "clone.json": request_from(daemon, 1, "../<b>Zoë"),
        "one too many.json": request_from(daemon, 3),
    }
    owner = Owner(daemon.url).sign_in(key)
    for _ in range(2):
        page = upload(owner, files, days="90")
        assert "3 of 10 requests answered" in words(page)
        assert daemon.summary(key)["seats_used"] == 2
    for result in (
        "copy.json Not answered .{0,80} is a copy",
        "<i>photo.jpg Not answered The file is not UTF-8",
        "video.mp4 Not answered The file is too large",
        "cut.json Not answered The request file",
        "elsewhere.json Not answered lab · That request is for another publisher",
        "one too many.json Not answered lab · No seat is free",
        "clone.json Answered ../<b>Zoë .{0,80} the same device id",
    ):
        assert re.search(result, words(page)), words(page)
    mine, *theirs = leases_in(page).items()
    assert [name for name, _ in theirs] == ["b-Zo-0000000000000001.json"]
    (tmp_path / mine[0]).write_bytes(mine[1])
    lease = machine.device.import_lease(tmp_path / mine[0]).require()
    assert lease.expires_at == daemon.clock.now + 90 * DAY


def test_two_hundred_requests_fit_in_one_upload(simple):
    owner = Owner(simple.url).sign_in(simple.issue(allow_air_gap=True, seats=200))
    files = {f"{number}.json": request_from(simple, number) for number in range(200)}
    assert len(leases_in(upload(owner, files))) == 200


def test_an_upload_that_may_not_be_answered_takes_no_seat(simple):
    key, files = simple.issue(allow_air_gap=True, seats=9), {"a.json": request_from(simple, 1)}
    owner = Owner(simple.url).sign_in(key)
    assert "Your sign-in has ended" in words(upload(Owner(simple.url), files))
    assert upload(owner, files, csrf="wrong").status_code == 403
    assert "not on offer" in words(upload(owner, files, days="3650"))
    assert "No file was chosen" in words(upload(owner, {"": b""}))
    assert "250" in words(upload(owner, {str(number): b"" for number in range(251)}))
    simple.do(vendor.set_status, key, "suspended")
    assert "is suspended" in words(upload(owner, files))
    assert simple.summary(key)["seats_used"] == 0


def test_the_pages_offer_only_what_the_terms_allow(simple):
    key = simple.issue(allow_air_gap=False, allow_ephemeral=False)
    owner, files = Owner(simple.url).sign_in(key), {"a.json": request_from(simple, 1)}
    assert not re.search("Air gaps|Ephemeral", words(owner.get("/enrolment")))
    for page in (owner.get("/air-gap"), upload(owner, files)):
        assert (page.status_code, "has no air-gap leases" in words(page)) == (403, True)
    assert simple.summary(key)["seats_used"] == 0
    terms = {"allow_air_gap": True, "allow_ephemeral": True, "channels": ["beta"]}
    simple.do(vendor.amend, key, terms)
    assert re.search("Air gaps.*Ephemeral", words(owner.get("/enrolment")))
    assert "channels from stable to stable, beta" in words(owner.get("/activity"))


def test_an_air_gap_seat_is_returned_once(daemon):
    key = daemon.issue(seats=2)
    vault = daemon.add_device(key, "vault", offline_seconds=90 * DAY)
    laptop, owner = daemon.add_device(key, "laptop"), Owner(daemon.url).sign_in(key)
    assert "holds no air-gap seat" in words(owner.post("/devices", device=laptop, action="return"))
    for _ in range(2):
        page = words(owner.post("/devices", device=vault, action="return"))
        assert "The seat of vault was returned" in page and "1 of 2 in use" in page
    assert words(owner.get("/activity")).count("The air-gap seat of vault was returned") == 1


def test_a_token_is_shown_once_and_revoked_with_or_without_its_devices(daemon):
    key = daemon.issue(seats=5)
    owner, stranger = Owner(daemon.url).sign_in(key), Owner(daemon.url).sign_in(daemon.issue())
    form = {"name": "<b>Büro", "uses": "2", "expires": "7d"}
    assert "whole number" in words(owner.post("/enrolment", **form | {"uses": "two"}))
    csrf = csrf_of(owner.get("/enrolment"))
    token, again = (token_in(owner.post("/enrolment", csrf=csrf, **form)) for _ in range(2))
    assert token == again
    assert "already a token" in words(owner.post("/enrolment", **form))
    assert Caller(daemon).enrol(token) == "ok"
    listed = owner.get("/enrolment")
    assert "<b>Büro Active 1 of 2 uses · 1 device" in words(listed)
    assert token not in listed.text + owner.get("/activity").text

    assert "has no token" in words(stranger.post("/enrolment/revoke", name="<b>Büro"))
    assert "left as they were" in words(owner.post("/enrolment/revoke", name="<b>Büro"))
    assert daemon.summary(key)["seats_used"] == 1
    page = owner.post("/enrolment/revoke", name="<b>Büro", devices="on")
    assert "Switched off 1 device" in words(page)
    assert token not in owner.post("/enrolment", csrf=csrf, **form).text
    assert daemon.summary(key)["seats_used"] == 0


def test_activity_is_paged_and_holds_nothing_of_the_vendor_or_of_others(daemon):
    key, other = daemon.issue(seats=60, reference="order-17"), daemon.issue()
    daemon.add_device(other, "not-mine")
    ids = [daemon.add_device(key, f"desk {{{number}}}") for number in range(55)]
    with daemon.service.writing("token secret-shop") as tx:
        vendor.amend(tx, key, {"seats": 70, "reference": "order-18"})
        tx.audit("licence.noted", licences.find(tx, key).id, note="a bad payer")
    owner = Owner(daemon.url).sign_in(key)
    first, second = (words(owner.get("/activity", page=page)) for page in (1, 2))
    assert re.search("The licence was changed: seats from 60 to 70. .{20} · The vendor", first)
    assert "Next" in first and "Next" not in second and "was issued" in second
    assert (first + second).count("was activated") == 55
    assert not re.search("order-1|secret-shop|not-mine|payer|noted", first + second)
    one = words(owner.get("/activity", device=ids[3]))
    assert re.findall("desk .*? was activated", one) == ["desk {3} was activated"]
    assert "Sign in" in words(Owner(daemon.url).get("/activity"))


def test_activity_does_not_put_a_refused_renewal_down_to_the_vendor(simple):
    key = simple.issue(reclaim=True)
    late = simple.machine().activate(key)
    simple.clock.now += 7 * DAY
    simple.add_device(key, "newcomer")
    assert late.renew().reason == "seats_full"
    page = words(Owner(simple.url).sign_in(key).get("/activity"))
    assert re.search("every seat was taken. .{20} · A device", page)


def test_activity_does_not_name_the_token_that_moved_a_device_to_another_licence(simple):
    key = simple.issue()
    device = enrolled(simple, new_token(simple, key))
    assert device.enrol(new_token(simple, simple.issue(), "not-mine")) == "ok"
    page = words(Owner(simple.url).sign_in(key).get("/activity"))
    assert re.search("was deactivated. .{37} · The device host-", page)
    assert "not-mine" not in page


def test_devices_show_their_engine_and_models(simple):
    key = simple.issue()
    device, report = simple.add_device(key, "desk"), Versions(veizik="0.2.0", engine="1.4.0")
    text = msgspec.json.encode(msgspec.structs.replace(report, models={"acme": "2.0.1"})).decode()
    simple.do(lambda tx: seats.update(tx, licences.find(tx, key).id, device, versions=text))
    page = Owner(simple.url).sign_in(key).get("/devices")
    assert "veizik 0.2.0 · engine 1.4.0 · acme 2.0.1" in words(page)


def test_enrolment_commands(simple, tmp_path):
    key, admin, desk = (
        simple.issue(seats=5, allow_ephemeral=True),
        simple.user("admin"),
        simple.user("desk"),
    )

    def enrolment(*arguments, password=PASSWORD, **options):
        signed = (*arguments, "--key", key, "--password-stdin")
        return admin("enrolment", *signed, stdin=password, **options)

    made = enrolment("create", "office", "--uses", 2, "--debug")
    (tmp_path / "token").write_text(made.out)
    token = made.out.strip()
    assert token not in made.err and "up to 2 devices" in made.err
    desk("activate", "--token-file", tmp_path / "token")
    assert "--password-stdin" in desk("devices", code=6).err

    pods = enrolment("create", "pods", "--ephemeral", "--expires", "never", "--json").json()
    assert pods["token"].startswith("vzx_") and pods["expires_at"] is None
    assert re.search(r"office +active +1 of 2 +1 ", enrolment("list").out)
    enrolment("list", password="not the password", code=6)
    assert token not in enrolment("revoke", token, code=2).err
    revoked = enrolment("revoke", "office", "--devices", "--json").json()
    assert (revoked["state"], revoked["switched_off"]) == ("revoked", [*simple.devices(key)])
