"""A server that has an ephemeral token, as it runs in a container."""

import json
import signal
import time
from contextlib import contextmanager

import pytest

from tests.device.vendor import selling, token_file
from tests.support import machines
from tests.support.cli import EXECUTABLE
from tests.support.needs import wait_for
from tests.support.serving import QWEN, serving
from veizik_base.times import HOUR
from veizik_licensing.daemon.access import enrolment
from veizik_licensing.daemon.terms import licences

EXPIRY = "lease_expiry_timestamp_seconds"
# Every mount becomes read-only, in a namespace of this command's own. Only /mnt can be written to.
LOCK_DOWN = """#!/bin/sh -e
for place in $(findmnt --list --noheadings --output TARGET); do
    mount -o remount,bind,ro "$place" 2> /dev/null || true
done
mount -t tmpfs none /mnt
exec setpriv --reuid 65532 --regid 65532 --clear-groups env HOME=/mnt TMPDIR=/mnt "$@"
"""


@pytest.fixture
def vendor(world, tmp_path):
    with selling(world, tmp_path / "vendor") as made:
        (tmp_path / "scratch").mkdir()
        made.customer.extra_env["TMPDIR"] = tmp_path / "scratch"
        yield made


def sell(vendor, **terms):
    """Give the customer an ephemeral token, and return the licence's key."""
    key = vendor.daemon.issue(**terms)
    token = token_file(vendor.daemon, key, "pods", ephemeral=True)
    vendor.customer.extra_env["VEIZIK_TOKEN_FILE"] = token
    return key


@contextmanager
def clock_ahead(daemon, seconds):
    daemon.service.clock = lambda: time.time() + seconds
    yield
    daemon.service.clock = time.time


def test_two_pods_of_one_read_only_image_take_two_seats_and_return_them(vendor, tmp_path):
    key, daemon = sell(vendor, seats=2), vendor.daemon
    with machines.running(tmp_path / "image", vendor.release) as image:
        image.root("install", "--system", *vendor.source)
        image.write("/run/secrets/token", (daemon.folder / "pods.token").read_text())
        image.write("/run/lock-down", LOCK_DOWN, 0o755)
        image.write(
            "/etc/pod", f'#!/bin/sh\nexec unshare -m sh -e /run/lock-down {EXECUTABLE} "$@"', 0o755
        )
        pod = image.account("root", "/etc/pod")
        pod.extra_env["VEIZIK_TOKEN_FILE"] = "/run/secrets/token"
        with serving(pod) as first, serving(pod) as second:
            assert len(daemon.devices(key)) == 2
            assert "seats" in pod("serve", "--port", 0, code=74).err
            for left, server in ((1, first), (0, second)):
                assert server.http.get("/readyz").status_code == 200
                server.process.terminate()
                assert server.process.wait(60) == 0
                assert len(daemon.devices(key)) == left


def test_a_pod_serves_through_an_outage_and_then_takes_a_seat_again(vendor):
    key, daemon = sell(vendor, lease="2s", grace="1s"), vendor.daemon
    with serving(vendor.customer, *QWEN) as server:
        (device,) = daemon.devices(key)
        daemon.stop()
        wait_for(lambda: "grace period" in server.log, "the lease to expire")
        assert server.metric("lease_grace_end_timestamp_seconds") > time.time() + HOUR
        assert server.post().status_code == 200
        assert "Could not reach" in vendor.customer("serve", "--port", 0, code=6).err
        with clock_ahead(daemon, 48 * HOUR):
            daemon.service.sweep()
        assert daemon.devices(key) == {}
        expired = server.metric(EXPIRY)
        daemon.start()
        wait_for(lambda: server.metric(EXPIRY) > expired, "a new lease")
        assert list(daemon.devices(key)) == [device]

        token = vendor.customer.extra_env["VEIZIK_TOKEN_FILE"].read_text()
        seen = json.dumps([server.engine.environ(), server.engine.cmdline(), server.log])
        assert token not in seen
        assert "TOKEN" not in seen


def test_a_restart_returns_the_seat_of_a_killed_server(vendor):
    key = sell(vendor, seats=1)
    with serving(vendor.customer) as killed:
        (old,) = vendor.daemon.devices(key)
        killed.process.kill()
    with serving(vendor.customer):
        (new,) = vendor.daemon.devices(key)
    assert new != old


def test_a_signal_while_the_service_is_answering_returns_the_seat(vendor):
    key, daemon = sell(vendor), vendor.daemon
    scratch = vendor.customer.extra_env["TMPDIR"]
    with vendor.customer.start("serve", *QWEN, "--port", 0) as process:
        try:
            with daemon.service.writing("test"):  # The enrolment waits for the database.
                wait_for(lambda: list(scratch.rglob("key.json")), "the request")
                process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
    (token,) = daemon.do(lambda tx: enrolment.list_tokens(tx, licences.find(tx, key)))
    assert (token["uses"], daemon.devices(key)) == (1, {})
    assert list(scratch.iterdir()) == []
