"""Withdrawals and updates reach a device with its renewals."""

import dataclasses
import hashlib
import json
import re
import shutil
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.installer.vendor import Mirror, RecordingReporter, Vendor
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD
from tests.support.drip import dripping
from tests.support.github import Reply, Server
from tests.support.needs import wait_for
from tests.support.released import RELEASED, export
from veizik import __version__
from veizik.device import background, checking, downloads, lease
from veizik.device.licensee import Licensee
from veizik.device.news import withdrawn
from veizik_base.blobs import open_store
from veizik_base.errors import UnavailableError
from veizik_base.report import SILENT
from veizik_base.times import DAY, HOUR
from veizik_installer import install as installer
from veizik_installer import updates, web
from veizik_installer.store import Origin, Store
from veizik_licensing.daemon import stock
from veizik_licensing.daemon import vendor as operations
from veizik_licensing.device.activation import Device
from veizik_licensing.device.client import Client, UnreachableError
from veizik_licensing.protocol import OfflineRequest
from veizik_manifests.catalogue import Model
from veizik_manifests.index_hint import IndexHint

PAGE = Path(__file__).parents[2] / "docs/reference/device-data.md"


class Site:
    """A vendor with a service, a weights store and a web server, and one activated customer."""

    def __init__(self, daemon, folder):
        self.daemon, self.vendor, self.cli = daemon, Vendor(folder / "vendor"), Cli(folder / "user")
        self.publisher, self.weights = self.vendor.publisher, folder / "weights"
        self.publisher.amend(daemon.url, daemon.authority)
        self.vendor.pack("1.0.0")
        self.publisher.release(self.vendor.release_folder, weights_to=str(self.weights))
        stock.attach(daemon.service, str(self.weights))
        self.mirror, self.home = Mirror(self.vendor.release_folder), self.cli.home
        self.store = Store(self.home.data)
        self.first = self.vendor.install(self.store, self.mirror.url).installed
        self.licensee, self.key = Licensee.of(self.home, self.first), daemon.issue()
        self.news = self.licensee.news
        self.activate()

    def activate(self, ago=0):
        self.daemon.clock.now -= ago
        device = Device(dataclasses.replace(self.licensee.records, clock=self.daemon.clock))
        with self.licensee.connect() as client:
            device.activate(client, self.key, PASSWORD, "file").require()
        self.daemon.clock.now += ago

    def renew(self):
        """Renew and start, and return whether the source was asked."""
        self.daemon.clock.now += 1
        standing, failure = self.licensee.try_renewal(self.licensee.records.standing(), 60)
        assert (standing.state, failure) == ("active", "")
        return self.start()

    def start(self):
        before = len(self.mirror.requests)
        lease.require_lease(self.home, self.first, ())
        return len(self.mirror.requests) > before

    def wait(self, seconds):
        """Make the last attempt at a check that much older."""
        self.news._write("due", replace(self.news.due, tried_at=self.news.due.tried_at - seconds))

    def notes(self, **options):
        heard = RecordingReporter()
        self.news.mention_updates(self.store.installed(), heard, **options)
        return heard.notes

    def refusal(self, model=None):
        return withdrawn(self.home, self.first, model)

    def release_model(self, version):
        self.vendor.add_model(version)
        self.publisher.release()

    def pull(self):
        updates.check(self.store)
        updates.use_model(self.store, self.store.require().models.slot("acme").offered)


@pytest.fixture
def detached(simple, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0,))
    made = Site(simple, tmp_path)
    with closing(made.mirror):
        yield made


@pytest.fixture
def site(detached, monkeypatch):
    """Checks run in the foreground, so that a test knows when there was none."""

    def check(licensee):
        checking.check_source(licensee.home, licensee.root_sha256, 60)

    monkeypatch.setattr(background, "check_in_background", check)
    return detached


def test_a_start_past_half_the_lease_sets_off_what_stops_a_withdrawn_engine(detached):
    detached.activate(ago=4 * DAY)
    detached.publisher.withdraw("1.0.0")
    assert detached.refusal() is None
    detached.start()
    wait_for(lambda: detached.news.latest.checked_at, "the check")
    with pytest.raises(UnavailableError, match=r"withdrawn engine 1\.0\.0"):
        detached.store.require()


def test_a_device_that_only_ever_activates_again_still_gets_news(site):
    site.publisher.withdraw("1.0.0")
    with site.licensee.connect() as client:
        site.licensee.device().activate(client, site.key, PASSWORD, "file")
    assert site.start()
    assert site.refusal()


def test_the_index_is_fetched_only_when_it_has_changed(site):
    assert [site.start(), site.renew(), site.renew()] == [False, True, False]
    site.publisher.refresh()
    assert not site.renew()
    site.vendor.release("1.1.0")
    assert [site.renew(), site.renew()] == [True, False]
    assert [it for it in site.mirror.requests if "1.1.0" in it.path] == []
    site.news._write("latest", replace(site.news.latest, checked_at=int(time.time()) - 31 * DAY))
    assert site.renew()


@pytest.mark.parametrize("fault", ["no store", "no hint", "damaged", "another publisher's", "old"])
def test_without_a_usable_hint_each_renewal_checks(site, fault):
    store = open_store(str(site.weights))
    hint = IndexHint.read_from(store)
    site.renew()
    if fault == "no store":
        site.daemon.service.weights = None
    elif fault == "no hint":
        shutil.rmtree(site.weights)
    elif fault == "damaged":
        store.write_note("index.json", b"\xff{")
    elif fault == "old":
        replace(hint, version=1).write_to(store)
    else:
        replace(hint, root_sha256="b" * 64).write_to(store)
    assert [site.renew(), site.start(), site.renew()] == [True, False, True]


def test_a_store_that_hangs_holds_up_no_renewal(site, monkeypatch):
    let_go = threading.Event()
    monkeypatch.setattr(
        site.daemon.service.weights, "read_note", lambda name: let_go.wait() and None
    )
    try:
        assert [site.renew(), site.renew()] == [True, True]
    finally:
        let_go.set()


def test_a_publisher_that_cannot_write_the_hint_still_withdraws(site):
    shutil.rmtree(site.weights)
    site.publisher.withdraw("1.0.0")
    assert "up to 30 days" in site.vendor.heard.warnings[-1]
    assert not site.weights.exists()
    assert site.renew()
    assert site.refusal()


@pytest.mark.parametrize("fault", ["down", "stale", "forged"])
def test_a_bad_source_stops_nothing_and_is_tried_again_later(site, fault, tmp_path):
    site.mirror.folder = shutil.copytree(site.vendor.release_folder, tmp_path / "mirror")
    site.publisher.withdraw("1.0.0")
    if fault == "down":
        shutil.rmtree(site.mirror.folder)
    elif fault == "forged":
        timestamp = site.mirror.folder / "timestamp.json"
        timestamp.write_text(re.sub(r'"version": ?\d+', '"version": 99', timestamp.read_text()))
    assert site.renew()
    site.mirror.folder = site.vendor.release_folder
    assert (site.start(), site.refusal()) == (False, None)
    site.wait(HOUR)
    assert site.start()
    assert (site.refusal().message, site.news.due) == (
        "The publisher has withdrawn engine 1.0.0.",
        None,
    )


def test_a_source_that_never_finishes_is_given_up(site):
    with site.licensee.connect() as client:
        site.licensee.device().renew(client)
    with dripping() as source:
        site.store.set_origin(Origin(source.url, site.vendor.root))
        checking.check_source(site.home, site.vendor.root, 0.2)
        assert not source.gave_up.is_set()
        assert site.news.due


def test_each_update_is_mentioned_once_and_only_while_it_waits(site):
    site.release_model("1.0.0")
    site.pull()
    site.vendor.release("1.1.0")
    site.renew()
    site.news.mention_updates(site.first, SILENT)
    assert site.notes(pinned=True) == []
    assert site.notes() == ["An update is waiting: engine 1.1.0. `veizik update` installs it."]
    assert site.notes() == []
    site.release_model("2.0.0")
    site.renew()
    assert site.notes() == ["An update is waiting: acme 2.0.0. `veizik update` installs it."]
    site.vendor.release("1.2.0")
    site.renew()
    installer.update(site.store)
    assert site.notes() == []


def test_a_running_version_is_stopped_even_after_an_update_has_replaced_it(site):
    site.release_model("1.0.0")
    site.pull()
    running = Model(key="acme", name="Acme", version="1.0.0", architecture="llama")
    site.release_model("2.0.0")
    site.publisher.withdraw_model("acme", "1.0.0")
    site.renew()
    site.pull()
    assert site.refusal(running).message == "The publisher has withdrawn acme 1.0.0."
    assert site.refusal(replace(running, version="2.0.0")) is None
    site.vendor.release("1.1.0")
    site.publisher.withdraw("1.0.0")
    installer.update(site.store)
    assert site.refusal()
    assert withdrawn(site.home, site.store.require(), None) is None


@pytest.mark.parametrize("forged", ["engine", "model"])
def test_a_running_forgery_is_stopped_for_good(site, tmp_path, forged):
    honest = site.vendor.open(shutil.copytree(site.vendor.state, tmp_path / "copy"), overwrite=True)
    if forged == "engine":
        site.vendor.release("6.6.6")
        installer.update(site.store)
    site.release_model("6.6.6")
    site.pull()
    running, model = site.store.require(), Model(key="acme", name="Acme", version="6.6.6")
    assert withdrawn(site.home, running, model) is None
    site.vendor.add_model("1.0.0", publisher=honest)
    honest.release()
    for learn in (updates.check, installer.update, lambda store: site.pull(), updates.check):
        learn(site.store)
        assert f"{forged.replace('model', 'acme')} 6.6.6" in str(
            withdrawn(site.home, running, model)
        )
    assert withdrawn(site.home, site.store.require(), replace(model, version="1.0.0")) is None


def test_the_service_learns_of_public_models_and_refuses_withdrawn_files(site):
    def fetch(data):
        digest = hashlib.sha256(data).hexdigest()
        with downloads.private_file(site.home, site.first, "acme", "", digest).open(0) as body:
            return b"".join(body.chunks)

    site.key = site.daemon.issue(models=["acme"])
    site.activate()
    stock.record(site.daemon.service)
    one, two = (site.vendor.add_model(it, private=True) for it in ("1.0.0", "2.0.0"))
    site.vendor.add_model("1.0.0", "free")
    site.publisher.release()
    assert stock.known_models(site.daemon.service) == ["acme", "free"]

    site.publisher.withdraw_model("acme", "1.0.0")
    with pytest.raises(UnavailableError, match="withdrawn this version of acme"):
        fetch(one)
    assert fetch(two) == two
    (site.weights / "_models.json").write_text("{")
    assert fetch(two) == two


def test_a_data_folder_that_cannot_be_changed_still_hears_of_a_withdrawal(site):
    # Permissions would not stop root, but a lock that can't be opened stops everyone.
    (site.home.data / ".lock").unlink(missing_ok=True)
    (site.home.data / ".lock").mkdir()
    before = {path: path.read_bytes() for path in site.home.data.rglob("*.json")}
    site.vendor.release("1.1.0")
    stale = shutil.copytree(site.vendor.release_folder, site.vendor.folder / "stale")
    assert site.renew()
    assert "engine 1.1.0" in site.notes()[0]
    site.publisher.withdraw("1.0.0")
    assert [site.renew(), site.renew()] == [True, False]
    assert f"an account that may write to {site.home.data}" in site.refusal().hint

    site.mirror.folder, site.daemon.service.weights = stale, None
    assert site.renew()
    assert site.refusal(), "a replay must not undo it"
    assert {path: path.read_bytes() for path in site.home.data.rglob("*.json")} == before


def test_damaged_or_unwritable_news_stops_nothing(site):
    site.renew()
    for name in ("due", "latest", "mentioned"):
        (site.news.folder / f"{name}.json").write_text('{"format": 1, "updates": 3, "nonce": 3')
    assert (site.start(), site.notes(), site.refusal()) == (False, [], None)
    assert site.renew()
    shutil.rmtree(site.news.folder)
    site.news.folder.write_text("")
    assert (site.renew(), site.notes(), site.refusal()) == (False, [], None)


def test_an_air_gapped_device_asks_no_source(site, tmp_path):
    device, request, answer = site.licensee.device(), tmp_path / "request", tmp_path / "answer"
    with site.licensee.connect() as client:
        device.renew(client)
    device.write_request(request)
    asked = OfflineRequest.load(request)
    operations.answer_request(site.daemon.service, site.key, asked, 300 * DAY, answer)
    device.import_lease(answer)
    assert site.news.due
    assert not site.start()


def test_refreshing_by_hand_tells_of_a_withdrawal_at_once(site):
    site.publisher.withdraw("1.0.0")
    assert "withdrawn engine 1.0.0" in site.cli("activate", "--refresh").err
    site.cli("run", "acme", "Hello", code=6)


def test_a_released_client_accepts_a_lease_that_names_the_index(site, tmp_path):
    old = Cli(site.cli.folder, program=export(RELEASED[0], tmp_path).program)
    assert old("activate", "--refresh", "--json").json()["state"] == "active"
    assert site.licensee.records.statement().index.root_sha256 == site.vendor.root


def test_the_docs_list_exactly_what_a_device_sends(site):
    site.release_model("1.0.0")
    site.pull()
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (.*?) \|", PAGE.read_text())

    def documented(action, *, optional=True):
        chosen = (row for row in rows if optional or "optional" not in row[1])
        return {name for name, when in chosen if action in when.lower()}

    def sent(action):
        with closing(Server(lambda request: Reply(503))) as server, Client(server.url) as client:
            extra = (site.key, PASSWORD) if action == "activate" else ()
            with pytest.raises(UnreachableError):
                getattr(site.licensee.device(), action)(client, *extra)
        (request,) = server.requests
        usual = {
            "Host",
            "Accept",
            "Accept-Encoding",
            "Connection",
            "Content-Type",
            "Content-Length",
        }
        assert set(request.headers) - usual == {"User-Agent", "DPoP"}
        fields = {}
        for name, value in json.loads(request.body).items():
            parts = value.items() if isinstance(value, dict) else [("", value)]
            fields |= {f"{name}.{part}".rstrip("."): inner for part, inner in parts}
        return fields

    for action in ("activate", "renew"):
        assert set(sent(action)) == documented(action)
    assert [sent("renew")[f"versions.{name}"] for name in ("veizik", "engine", "models")] == [
        __version__,
        "1.0.0",
        {"acme": "1.0.0"},
    ]
    for setting in ("report_versions = false", 'report_versions = "no"'):
        (site.home.config / "config.toml").write_text(setting)
        for action in ("activate", "renew"):
            assert set(sent(action)) == documented(action, optional=False)
