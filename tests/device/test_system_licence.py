"""One key and one lease for every account of a machine."""

import stat
import time
from dataclasses import replace

import pytest

from tests.device.vendor import selling, token_file
from tests.support import machines
from tests.support.daemon import PASSWORD
from tests.support.needs import wait_for
from tests.support.serving import serving
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor as operations

STATE = "/var/lib/veizik-system/state"
REFRESH = ("activate", "--refresh", "--system")


@pytest.fixture
def vendor(world, tmp_path):
    with selling(world, tmp_path / "vendor") as made:
        yield made


@pytest.fixture
def machine(vendor, tmp_path):
    with machines.running(tmp_path / "machine", vendor.release) as running:
        running.root("install", "--system", *vendor.source)
        yield running


def activate(machine, key, code=0):
    machine.root(
        "activate", "--system", "--key", key, "--password-stdin", stdin=PASSWORD, code=code
    )


def snapshot(machine):
    return {path: path.stat().st_mtime_ns for path in machine.path(STATE).rglob("*")}


def test_accounts_share_a_seat_and_a_server_follows_the_timer(machine, vendor):
    key = vendor.daemon.issue(seats=1)
    assert "`sudo veizik activate --system`" in machine.alice("serve", code=70).err
    activate(machine, key)
    (lease,) = machine.path(STATE).glob("machines/*/*/lease.json")
    for secret in (lease.with_name("key.pem"), lease.with_name("private")):
        assert not stat.S_IMODE(secret.stat().st_mode) & 0o077
    for command in (("activate", "--refresh"), ("deactivate", "--local")):
        assert "--system" in machine.bob(*command, code=2).err

    before = snapshot(machine)
    with serving(machine.alice) as server:
        first = server.metric("lease_expiry_timestamp_seconds")
        assert snapshot(machine) == before
        vendor.daemon.do(operations.set_status, key, "suspended")
        machine.root(*REFRESH, code=74)
        server.wait_for_metric("ready", 0)
        vendor.daemon.do(operations.set_status, key, "active")
        machine.root(*REFRESH)
        server.wait_for_metric("ready", 1)
        assert server.metric("lease_expiry_timestamp_seconds") > first
    assert vendor.daemon.summary(key)["seats_used"] == 1
    assert not [*machine.alice.folder.rglob("key*"), *machine.alice.folder.rglob("lease.json")]

    vendor.withdraw()
    machine.root(*REFRESH)
    assert "withdrawn" in machine.bob("serve", code=6).err
    machine.root("deactivate", "--system")
    assert vendor.daemon.summary(key)["seats_used"] == 0


def test_an_account_never_renews_and_is_told_who_can(machine, vendor):
    key = vendor.daemon.issue(lease="2s", grace="1s")
    activate(machine, key, code=None)  # On a slow machine it has run out already.
    wait_for(lambda: machine.bob("status", code=None).code == 70, "the lease to run out")
    before = snapshot(machine)
    for account in (machine.alice, machine.root):
        assert "`sudo veizik activate --refresh --system`" in account("serve", code=70).err
    assert snapshot(machine) == before


def test_an_ephemeral_server_of_roots_leaves_the_install_readable(machine, vendor):
    key = vendor.daemon.issue(lease="2s")
    token = token_file(vendor.daemon, key, "jobs", ephemeral=True)
    machine.write("/run/token", token.read_text())
    machine.root.extra_env |= {"VEIZIK_TOKEN_FILE": "/run/token", "TMPDIR": machine.root.folder}
    with serving(machine.root):
        vendor.withdraw()

        def heard():
            found = machine.root.folder.glob("veizik-seat-*/news/*/latest.json")
            return any(vendor.version in path.read_text() for path in found)

        wait_for(heard, "news of the withdrawal")
    assert machine.shell("find /var/lib/veizik-system/data ! -perm -o=r").out == ""


def test_the_timer_leaves_an_air_gap_lease_alone(machine, vendor):
    key, request, answer = vendor.daemon.issue(), machine.root.folder / "r", machine.folder / "a"
    asked = machine.root("activate", "--system", "--offline-request", request)
    assert "`sudo veizik activate --offline-lease FILE --system`" in asked.err
    service = ("--state", vendor.daemon.state, "--key", key)
    vendor.customer("licensing", "offline", *service, request, "--output", answer)
    machine.root("activate", "--system", "--offline-lease", answer)
    machine.root(*REFRESH)
    assert machine.alice("status", "--json").json()["offline"]


def test_an_account_keeps_its_own_record_of_the_time(simple, tmp_path):
    root = simple.machine().activate(simple.issue())
    ahead = {"seconds": 3 * DAY}
    account = replace(
        root.records,
        own_clock=tmp_path / "alice" / "clock.json",
        clock=lambda: time.time() + ahead["seconds"],
    )
    assert account.standing().usable
    ahead["seconds"] = 0
    assert account.standing().reason == "clock_set_back"
    assert root.standing.usable  # One account's record binds no other.
    root.renew()
    assert account.standing().usable
