"""Withdrawals and updates reach a device with its renewals."""

import dataclasses
import hashlib
import json
import re
import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.installer.vendor import Mirror, RecordingReporter, Vendor
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD
from tests.support.drip import dripping
from tests.support.github import Reply, Server
from tests.support.needs import wait_for
from veizik import __version__
from veizik.device import background, downloads, lease
from veizik.device.licensee import Licensee
from veizik.device.update_check import Due
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.model.model import Model, Release
from veizik.site.policy import Policy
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

PAGE = Path(__file__).parents[2] / "docs/reference/device-data.md"


def withdrawn(home, running, model):
    try:
        require_not_withdrawn(home, running, *([(model.key, model.version)] if model else ()))
    except UnavailableError as error:
        return error
    return None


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
        self.check = self.licensee.update_check
        self.activate()

    def activate(self, ago=0):
        self.daemon.clock.now -= ago
        device = Device(dataclasses.replace(self.licensee.records, clock=self.daemon.clock))
        with self.licensee.connect() as client:
            device.activate(client, self.key, PASSWORD, "file").require()
        self.daemon.clock.now += ago

    def renew(self, after=HOUR):
        """Renew and start, `after` the last check. Return whether the source was asked."""
        self.age("latest.json", "checked_at", after)
        self.daemon.clock.now += 1
        standing, failure = self.licensee.try_renewal(self.licensee.records.standing(), 60)
        assert (standing.state, failure) == ("active", "")
        return self.start()

    def start(self):
        before = len(self.mirror.requests)
        lease.obtain_lease(self.home, self.first, ())
        return len(self.mirror.requests) > before

    def age(self, name, key, seconds):
        """Make a stored time that much older, if its file can be read."""
        path = self.check.folder / name
        with suppress(OSError, ValueError):
            values = json.loads(path.read_bytes())
            path.write_text(json.dumps({**values, key: values[key] - seconds}))

    def notes(self):
        heard = RecordingReporter()
        self.check.mention_updates(self.store.installed(), heard)
        return heard.notes

    def refusal(self, model=None):
        return withdrawn(self.home, self.first, model)

    def release_model(self, version):
        self.vendor.add_model(version)
        self.publisher.release()

    def pull(self):
        updates.check(self.store)
        updates.use_model(self.store, self.store.require().slot("acme").offered)


@pytest.fixture
def detached(simple, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0,))
    made = Site(simple, tmp_path)
    with closing(made.mirror):
        yield made


@pytest.fixture
def site(detached, monkeypatch):
    """Checks run in the foreground, so that a test knows when there was none."""

    monkeypatch.setattr(background, "check_in_background", lambda it: it.update_check.run(60))
    return detached


def test_a_start_past_half_the_lease_sets_off_what_stops_a_withdrawn_engine(detached):
    detached.activate(ago=4 * DAY)
    detached.publisher.withdraw("1.0.0")
    assert detached.refusal() is None
    detached.start()
    wait_for(lambda: detached.check.latest.checked_at, "the check")
    with pytest.raises(UnavailableError, match=r"withdrawn engine 1\.0\.0"):
        detached.store.require()


def test_a_device_that_only_ever_activates_again_still_checks(site):
    site.publisher.withdraw("1.0.0")
    with site.licensee.connect() as client:
        site.licensee.device().activate(client, site.key, PASSWORD, "file")
    assert site.start()
    assert site.refusal()


def test_a_renewal_leads_to_one_check_and_at_most_one_an_hour(site):
    site.vendor.release("1.1.0")
    assert [site.start(), site.renew(), site.start()] == [False, True, False]
    assert [it for it in site.mirror.requests if "1.1.0" in it.path] == []
    assert not site.renew(after=HOUR - 300)
    site.age("latest.json", "checked_at", 300)
    assert site.start(), "the check that was put off is still due"
    site.age("latest.json", "checked_at", HOUR)
    assert not site.start()


@pytest.mark.parametrize("kind", ["engines", "delisted", "models", "delisted_models"])
def test_the_files_of_format_1_are_read(site, kind):
    site.release_model("1.0.0")
    site.pull()
    running = site.store.require()
    unrecorded = {"engines": [], "delisted": "", "models": [], "delisted_models": []}
    unrecorded[kind] = {
        "engines": ["1.0.0"],
        "delisted": running.manifest_sha256,
        "models": ["acme 1.0.0"],
        "delisted_models": [running.slot("acme").current.sha256],
    }[kind]
    update = {"model": "", "installed": "1.0.0", "offered": "1.1.0"}
    files = {
        "due": {"nonce": "abc", "index_version": 3, "tried_at": 7},
        "latest": {
            "index_version": 2,
            "checked_at": 5,
            "updates": [update],
            "unrecorded": unrecorded,
        },
    }
    site.check.folder.mkdir(parents=True)
    for name, values in files.items():
        (site.check.folder / f"{name}.json").write_text(json.dumps({"format": 1, **values}))
    assert (site.check.due, site.check.latest.checked_at) == (Due(7), 5)
    assert "engine 1.1.0" in site.notes()[0]
    with pytest.raises(
        UnavailableError, match="acme 1.0.0" if "models" in kind else "engine 1.0.0"
    ):
        require_not_withdrawn(site.home, running, ("acme", "1.0.0"))


@pytest.mark.parametrize("fault", ["down", "forged"])
def test_a_bad_source_stops_nothing_and_is_tried_again_later(site, fault, tmp_path):
    site.mirror.folder = shutil.copytree(site.vendor.release_folder, tmp_path / "mirror")
    site.publisher.withdraw("1.0.0")
    if fault == "down":
        shutil.rmtree(site.mirror.folder)
    else:
        timestamp = site.mirror.folder / "timestamp.json"
        timestamp.write_text(re.sub(r'"version": ?\d+', '"version": 99', timestamp.read_text()))
    assert site.renew()
    site.mirror.folder = site.vendor.release_folder
    assert (site.start(), site.refusal()) == (False, None)
    site.age("due.json", "tried_at", HOUR)
    assert site.start()
    assert (site.refusal().message, site.check.due) == (
        "The publisher has withdrawn engine 1.0.0.",
        None,
    )


def test_a_source_that_never_finishes_is_given_up(site):
    with site.licensee.connect() as client:
        site.licensee.device().renew(client)
    with dripping() as source:
        site.store.set_origin(Origin(source.url, site.vendor.root))
        site.check.run(0.2)
        assert not source.gave_up.is_set()
        assert site.check.due


def test_each_update_is_mentioned_once_and_only_while_it_waits(site):
    site.release_model("1.0.0")
    site.pull()
    site.vendor.release("1.1.0")
    site.renew()
    site.check.mention_updates(site.first, SILENT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Policy, "read", lambda: Policy(version="1.0.0"))
        assert site.notes() == []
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
    running = Model(key="acme", name="Acme", source=Release("1.0.0", "1.0.0"), architecture="llama")
    site.release_model("2.0.0")
    site.publisher.withdraw_model("acme", "1.0.0")
    site.renew()
    site.pull()
    assert site.refusal(running).message == "The publisher has withdrawn acme 1.0.0."
    assert site.refusal(replace(running, source=Release("2.0.0", "1.0.0"))) is None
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
    running, model = (
        site.store.require(),
        Model(key="acme", name="Acme", source=Release("6.6.6", "1.0.0")),
    )
    assert withdrawn(site.home, running, model) is None
    site.vendor.add_model("1.0.0", publisher=honest)
    honest.release()
    for learn in (updates.check, installer.update, lambda store: site.pull(), updates.check):
        learn(site.store)
        assert f"{forged.replace('model', 'acme')} 6.6.6" in str(
            withdrawn(site.home, running, model)
        )
    assert (
        withdrawn(site.home, site.store.require(), replace(model, source=Release("1.0.0", "1.0.0")))
        is None
    )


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
    with pytest.raises(UnavailableError):
        fetch(one)
    site.publisher.refresh()
    assert fetch(two) == two


def test_a_publisher_that_cannot_write_to_the_weights_store_still_withdraws(site):
    site.release_model("1.0.0")
    shutil.rmtree(site.weights)
    site.publisher.withdraw("1.0.0")
    assert "was not told" in site.vendor.heard.warnings[-1]
    assert not site.weights.exists()
    assert site.renew()
    assert site.refusal()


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
    assert site.renew()
    assert f"an account that may write to {site.home.data}" in site.refusal().hint

    site.mirror.folder = stale
    assert site.renew()
    assert site.refusal(), "a replay must not undo it"
    assert {path: path.read_bytes() for path in site.home.data.rglob("*.json")} == before


def test_damaged_or_unwritable_files_stop_nothing(site):
    site.renew()
    for name in ("due", "latest", "mentioned"):
        (site.check.folder / f"{name}.json").write_text('{"format": 1, "updates": 3, "nonce": 3')
    assert (site.start(), site.notes(), site.refusal()) == (False, [], None)
    assert site.renew()
    shutil.rmtree(site.check.folder)
    site.check.folder.write_text("")
    assert (site.renew(), site.notes(), site.refusal()) == (False, [], None)


def test_an_air_gapped_device_asks_no_source(site, tmp_path):
    device, request, answer = site.licensee.device(), tmp_path / "request", tmp_path / "answer"
    with site.licensee.connect() as client:
        device.renew(client)
    device.write_request(request)
    asked = OfflineRequest.load(request)
    operations.answer_request(site.daemon.service, site.key, asked, 300 * DAY, answer)
    device.import_lease(answer)
    assert site.check.due
    assert not site.start()


def test_refreshing_by_hand_tells_of_a_withdrawal_at_once(site):
    assert site.renew()
    site.publisher.withdraw("1.0.0")
    assert "withdrawn engine 1.0.0" in site.cli("activate", "--refresh").err
    site.cli("run", "acme", "Hello", code=6)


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
        (site.home.config_folder / "config.toml").write_text(setting)
        for action in ("activate", "renew"):
            assert set(sent(action)) == documented(action, optional=False)
