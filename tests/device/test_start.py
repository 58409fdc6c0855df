"""What a start does with each kind of lease."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from msgspec import structs

from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, Daemon
from tests.support.drip import dripping
from tests.support.needs import wait_for
from veizik.device import embedded
from veizik.device import lease as licence
from veizik.device.licensee import Licensee
from veizik.device.seat import give_up_seat
from veizik.site import EMBEDDED_SERVICE
from veizik.tools.doctor.examine import examine
from veizik.tools.doctor.licence import check_licence
from veizik.vendor import quickstart
from veizik_base.errors import (
    NotActivatedError,
    NotAllowedError,
)
from veizik_base.report import Reporter
from veizik_base.times import DAY
from veizik_installer.install import uninstall
from veizik_installer.store import Store
from veizik_licensing.daemon import vendor
from veizik_licensing.device.identity import regenerate_id


class Starter(Reporter):
    """A home whose lease was given `age` seconds ago."""

    def __init__(self, daemon, age=0, **terms):
        self.cli, self.warnings = daemon.user(), []
        self.home = self.cli.home
        self.installed = Store(self.home.data).require()
        self.licensee = Licensee.of(self.home, self.installed)
        self.records = self.licensee.records
        daemon.clock.now -= age
        self.key = daemon.issue(**terms)
        machine = daemon.machine(self.records.device_id).activate(self.key)
        daemon.clock.now += age
        shutil.copytree(machine.records.folder, self.records.folder)
        self.first = self.records.statement()

    def warn(self, message):
        self.warnings.append(message)

    def start(self, model="qwen35_2b"):
        return licence.obtain_lease(self.home, self.installed, (model,), self)

    def verdicts(self):
        return {check.name: check.verdict for check in check_licence(self.licensee)}


def test_a_valid_start_imports_nothing_heavy_and_needs_no_service(simple):
    starter = Starter(simple)
    simple.stop()
    program = (
        "import sys; from veizik.site import Site; from veizik_installer.store import Store;"
        "from veizik.device.lease import obtain_lease;"
        "h = Site.locate(); obtain_lease(h, Store(h.data).require(), ('m',));"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], env=starter.cli.env)
    heavy = {b"requests", b"keyring", b"filelock", b"joserfc", b"sqlalchemy", b"http.client"}
    assert not heavy & set(loaded.split())


def test_past_half_the_lease_a_start_leaves_the_renewal_to_a_detached_process(simple):
    starter = Starter(simple, age=4 * DAY)
    assert starter.start() == starter.first
    wait_for(lambda: starter.records.statement() != starter.first, "the renewer")
    assert starter.start().issued_at == simple.clock.now
    assert starter.warnings == []


def test_in_an_outage_early_renewal_is_tried_hourly_and_costs_nothing(simple):
    starter = Starter(simple, age=4 * DAY)
    simple.stop()
    licence.renew_if_due(starter.home, starter.installed, starter)
    simple.start()
    licence.renew_if_due(starter.home, starter.installed, starter)
    assert (starter.start(), starter.warnings) == (starter.first, [])
    later = replace(starter.records, clock=lambda: starter.records.clock() + 3600)
    assert later.claim_renewal(later.standing())


def test_grace_runs_with_a_warning_until_the_service_is_back(simple):
    starter = Starter(simple, age=8 * DAY)
    simple.stop()
    assert starter.start() == starter.first
    assert "grace period" in starter.warnings[0]
    assert "Could not reach" in starter.warnings[0]
    assert starter.cli("status", "--json", code=1).json()["state"] == "grace"
    assert starter.verdicts()["lease"] == starter.verdicts()["activation service"] == "warning"
    simple.start()
    assert starter.start() != starter.first
    assert len(starter.warnings) == 1


def test_a_service_that_drips_its_answer_does_not_hold_up_a_start(simple, monkeypatch):
    monkeypatch.setattr(licence, "_START_TIMEOUT_SECONDS", 1)
    starter = Starter(simple, age=8 * DAY)
    with dripping() as service:
        starter.installed = structs.replace(starter.installed, licence_service=service.url)
        assert starter.start() == starter.first
        assert not service.gave_up.is_set()
    assert "did not answer in time" in starter.warnings[0]


def test_after_grace_a_start_stops_and_the_key_alone_renews(simple):
    starter = Starter(simple, age=15 * DAY)
    simple.stop()
    with pytest.raises(NotActivatedError, match="ran out"):
        starter.start()
    assert starter.cli("status", "--json", code=70).json()["state"] == "expired"
    simple.start()
    assert starter.start().issued_at == simple.clock.now


def test_a_refusal_holds_through_an_outage_and_lifts_by_itself(simple):
    starter = Starter(simple, age=8 * DAY)
    simple.do(vendor.set_status, starter.key, "suspended")
    for _ in range(2):
        with pytest.raises(NotAllowedError, match="suspended"):
            starter.start()
        simple.stop()
    simple.do(vendor.set_status, starter.key, "active")
    simple.start()
    assert starter.start().plan == "pro"


def test_a_model_outside_the_plan_is_refused_until_the_vendor_adds_it(simple):
    starter = Starter(simple, models=["qwen35_2b"], expires="3d")
    starter.start()
    assert "The licence ends in 3 days" in starter.warnings[0]
    with pytest.raises(NotAllowedError, match="does not cover qwen35_9b"):
        starter.start("qwen35_9b")
    simple.do(vendor.amend, starter.key, {"models": []})
    assert starter.start("qwen35_9b").models == ()


def test_a_copied_or_damaged_lease_is_refused(simple):
    starter = Starter(simple, seats=2)
    other = simple.machine().activate(starter.key)
    shutil.copytree(other.records.folder, starter.records.folder, dirs_exist_ok=True)
    with pytest.raises(NotActivatedError, match=f"is for device {other.id}"):
        starter.start()
    starter.cli("activate", "--refresh", code=70)
    starter.cli("deactivate")
    assert other.renew().state == "active"
    starter.records.lease_file.write_bytes(other.records.lease_file.read_bytes()[:-40])
    with pytest.raises(NotActivatedError, match="damaged"):
        starter.start()


def test_doctor_changes_nothing(simple):
    starter = Starter(simple, age=DAY)
    before = {path: path.read_bytes() for path in starter.records.folder.iterdir()}
    assert starter.verdicts() == dict.fromkeys(
        ("activation service", "lease", "keyring", "clock"), "pass"
    )
    assert {path: path.read_bytes() for path in starter.records.folder.iterdir()} == before


@pytest.mark.parametrize("reachable", [True, False])
def test_forgetting_returns_the_seat_or_says_that_it_could_not(simple, reachable):
    starter = Starter(simple)
    if not reachable:
        simple.stop()
    give_up_seat(starter.licensee, starter, force=True)
    assert starter.records.standing().state == "inactive"
    assert not (starter.records.folder / "key.pem").exists()
    assert simple.summary(starter.key)["seats_used"] == len(starter.warnings) == (not reachable)


def test_forgetting_another_devices_lease_leaves_that_device_on(simple):
    starter = Starter(simple)
    regenerate_id(starter.home.state)
    give_up_seat(Licensee.current(starter.home), starter, force=True)
    assert not starter.records.lease_file.exists()
    assert simple.devices(starter.key)[starter.records.device_id].enabled


@pytest.mark.parametrize("command", [("deactivate",), ("uninstall", "--activation")])
def test_a_seat_can_be_given_back_after_an_uninstall(simple, command):
    starter = Starter(simple)
    uninstall(Store(starter.home.data))
    starter.cli(*command)
    assert simple.summary(starter.key)["seats_used"] == 0


def test_an_uninstall_deletes_a_key_that_never_had_a_lease_and_asks_no_service(simple, tmp_path):
    user = simple.user()
    user("activate", "--offline-request", tmp_path / "request")
    assert list(user.folder.rglob("key.pem"))
    simple.stop()
    assert "seat" not in user("uninstall", "--activation").err
    assert list(user.folder.rglob("key.pem")) == []


def test_a_clone_takes_a_new_id_and_the_original_keeps_running(simple, tmp_path):
    original = Starter(simple, seats=2)
    clone = Cli(shutil.copytree(original.cli.folder, tmp_path / "clone"))
    # The image also holds an activation with a publisher that it used before.
    store, folder = Store(clone.home.data), Licensee.current(clone.home).records.folder
    store.publisher("b" * 64).write(store.publisher(folder.name).read())
    shutil.copytree(folder, folder.with_name("b" * 64))
    regenerated = clone("device-id", "--regenerate")
    assert regenerated.out.strip() != original.first.device_id
    assert f"stays taken until device {original.first.device_id}" in regenerated.err
    assert list(clone.folder.rglob("key.pem")) == []
    clone("activate", "--key", original.key, "--password-stdin", stdin=PASSWORD)
    assert original.licensee.try_renewal(original.records.standing(), 60)[1] == ""
    assert simple.summary(original.key)["seats_used"] == 2


def test_deactivating_under_a_new_id_says_that_the_old_seat_stays_taken(simple):
    starter = Starter(simple)
    regenerate_id(starter.home.state)
    done = starter.cli("deactivate")
    assert done.out == "This device was not activated.\n"
    assert f"stays taken until device {starter.first.device_id}" in done.err


def test_a_device_that_the_service_has_forgotten_is_told_to_activate(simple):
    starter = Starter(simple, age=40 * DAY, reclaim=True)
    simple.service.sweep()
    with pytest.raises(NotActivatedError, match="ran out") as stopped:
        starter.start()
    assert stopped.value.hint == "Run `veizik activate`."
    starter.cli("activate", "--key", starter.key, "--password-stdin", stdin=PASSWORD)
    assert starter.start().issued_at == simple.clock.now


def test_doctor_reports_a_damaged_identity_and_goes_on(simple):
    starter = Starter(simple)
    (starter.records.folder.parent / "identity.json").write_text("{")
    checks = {check.name: check for check in examine(starter.home)}
    assert checks["device id"].verdict == "failure"
    assert "identity.json" in checks["device id"].detail
    assert "CPU" in checks


def test_a_self_signed_home_can_be_copied_and_never_decays(tmp_path):
    first = Cli(tmp_path / "user")
    authority = embedded.prepare(first.home.embedded_licensing)
    assert embedded.prepare(first.home.embedded_licensing) == authority
    with Daemon(tmp_path) as lender:
        lender.authority = authority
        lender.user(url=EMBEDDED_SERVICE)
    installed = Store(first.home.data).require()
    quickstart.activate(first.home, installed)
    credentials = first.home.embedded_credentials
    lease = licence.obtain_lease(first.home, installed, ("any",))
    quickstart.activate(first.home, installed)
    assert licence.obtain_lease(first.home, installed, ("any",)) == lease
    assert credentials.stat().st_mode & 0o777 == 0o600
    secret = json.loads(credentials.read_bytes())
    assert secret["password"] != PASSWORD

    copy = Cli(shutil.copytree(first.folder, tmp_path / "a copy é 100%?"))
    shutil.rmtree(first.folder)
    licensee = Licensee.of(copy.home, installed)
    later = replace(licensee.records, clock=lambda: lease.issued_at + 400 * DAY)
    assert later.standing().state == "expired"
    assert "self-signed" in copy("status").out
    assert licence.obtain_lease(copy.home, installed, ("any",)) != lease
    copy("activate", "--key", secret["key"], "--password-stdin", stdin=secret["password"])
