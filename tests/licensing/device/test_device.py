"""How a device copes with wrong clocks, faulty proxies and locked keyrings."""

import getpass
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import keyring
import pytest
from keyring.backend import KeyringBackend
from keyring.backends import null
from keyring.errors import KeyringLocked

from tests.support.daemon import PASSWORD
from veizik_base.errors import (
    IntegrityError,
    MachineError,
    NotActivatedError,
    NotAllowedError,
    UnavailableError,
)
from veizik_base.hints import LicenceCommand, Support
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor
from veizik_licensing.device.client import Client, UnreachableError
from veizik_licensing.device.keystore import KeyringUnavailableError, KeyStore
from veizik_licensing.protocol import OfflineRequest
from veizik_manifests.keys import PublicKey


def test_a_clock_set_back_is_noticed_and_a_fresh_lease_mends_an_honest_mistake(simple):
    machine = simple.machine().activate(simple.issue())
    machine.skew = 400 * DAY
    assert machine.standing.reason == "lease_ended"
    machine.skew = 0
    assert machine.standing.reason == "clock_set_back"
    assert machine.renew().state == "active"


@pytest.mark.parametrize("skew", [-400 * DAY, 400 * DAY])
def test_a_wrong_clock_neither_shortens_nor_stretches_a_lease(simple, skew):
    machine = simple.machine()
    machine.skew = skew
    assert machine.activate(simple.issue()).standing.state == "active"
    simple.clock.now += 14 * DAY
    assert machine.standing.reason == "lease_ended"


def test_by_file_only_a_fresh_lease_mends_the_clock(simple, tmp_path):
    key, machine = simple.issue(seats=2), simple.machine()

    def answer(name, asker=machine):
        asker.device.write_request(tmp_path / "request")
        request = OfflineRequest.load(tmp_path / "request")
        asker.device.write_request(tmp_path / "asked-twice")
        simple.clock.now += 1
        vendor.answer_request(simple.service, key, request, DAY, tmp_path / name)
        return tmp_path / name

    first = answer("first")
    machine.device.import_lease(first)
    machine.skew = 30 * DAY
    assert machine.standing.state == "expired"
    machine.skew = 0
    assert machine.device.import_lease(first).reason == "clock_set_back"
    machine.device.deactivate(None)
    assert machine.device.import_lease(first).reason == "clock_set_back"
    assert machine.device.import_lease(answer("second")).state == "active"

    for wrong, fault in (
        (first, "older than"),
        (answer("other", simple.machine()), "is for device"),
        (tmp_path / "request", "not a lease"),
    ):
        with pytest.raises(NotActivatedError, match=fault):
            machine.device.import_lease(wrong)
    assert machine.standing.state == "active"


@contextmanager
def answering(status, body):
    """Stands where the daemon should be, as a faulty proxy or cache would."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize(
    ("status", "body"),
    [(401, "<h1>No</h1>"), (403, '{"error": "blocked"}'), (502, ""), (200, "<p>Wi-Fi"), (302, "")],
)
def test_a_proxy_error_is_told_from_a_refusal(simple, status, body):
    with answering(status, body) as url, pytest.raises(UnreachableError, match=f"HTTP {status}"):
        simple.machine().activate(simple.issue(), url=url)


@pytest.mark.parametrize(("status", "kind"), [(403, NotAllowedError), (409, UnavailableError)])
def test_a_refusal_with_an_unknown_code_is_shown(simple, status, kind):
    body = json.dumps({"error": "unheard_of", "error_description": "Not today.", "hint": "Wait."})
    with answering(status, body) as url, pytest.raises(kind) as refused:
        simple.machine().activate(simple.issue(), url=url)
    assert (refused.value.message, refused.value.hint) == ("Not today.", "Wait.")


def test_a_wrong_address_is_not_blamed_on_the_network(simple):
    with pytest.raises(UnavailableError, match="has no such address"):
        simple.machine().activate(simple.issue(), url=f"{simple.url}/elsewhere")


def test_the_hints_of_known_refusals_are_marked(simple):
    key = simple.issue()
    machine = simple.machine().activate(key)
    simple.do(vendor.set_status, key, "suspended")
    assert Support in map(type, machine.renew().hint.parts)
    machine.device.keys.delete()
    machine.device.keys.obtain("file")
    with pytest.raises(NotActivatedError) as unknown:
        machine.renew()
    assert LicenceCommand in map(type, unknown.value.hint.parts)


def test_only_a_signed_and_fresh_refusal_marks_a_device(simple):
    key = simple.issue()
    machine = simple.machine().activate(key)
    simple.switch(key, machine.id, False)
    machine.renew()
    old = json.loads(machine.records.lease_file.read_bytes())
    machine.activate(key)
    for body, error in (
        ({"error": "device_off", "error_description": "Off."}, NotAllowedError),
        ({"refusal": old}, IntegrityError),
        ({"refusal": {**old, "signatures": []}}, IntegrityError),
    ):
        with answering(403, json.dumps(body)) as url, pytest.raises(error):
            machine.renew(url)
        assert machine.standing.state == "active"


def test_if_saving_the_lease_fails_activating_again_is_harmless(simple):
    key, machine = simple.issue(seats=1), simple.machine()
    machine.records.lease_file.mkdir(parents=True)
    with pytest.raises(MachineError):
        machine.activate(key)
    machine.records.lease_file.rmdir()
    assert machine.renew().state == machine.activate(key).standing.state == "active"
    assert len(simple.devices(key)) == 1


class Ring(KeyringBackend):
    priority = 0

    def __init__(self):
        super().__init__()
        self.secrets, self.fault = {}, lambda: None
        keyring.set_keyring(self)

    def get_password(self, service, name):
        self.fault()
        return self.secrets.get(name)

    def set_password(self, service, name, secret):
        self.fault()
        self.secrets[name] = secret

    def delete_password(self, service, name):
        del self.secrets[name]


def test_the_key_moves_between_the_keyring_and_a_private_file(tmp_path):
    ring, keys, file = Ring(), KeyStore(tmp_path, 60), tmp_path / "key.pem"
    public = PublicKey.of(keys.obtain(None))
    assert (keys.place(), len(ring.secrets), file.exists()) == ("keyring", 1, False)
    assert PublicKey.of(keys.obtain("file")) == PublicKey.of(keys.obtain(None)) == public
    assert (ring.secrets, file.stat().st_mode & 0o777) == ({}, 0o600)
    assert PublicKey.of(keys.obtain("keyring")) == PublicKey.of(keys.load()) == public
    assert not file.exists()
    keys.delete()
    assert (keys.load(), ring.secrets) == (None, {})


@pytest.mark.parametrize("hangs", [True, False])
def test_a_locked_keyring_is_not_a_missing_key(tmp_path, hangs):
    ring, keys, unlocked = Ring(), KeyStore(tmp_path / "old", 60), threading.Event()
    public = PublicKey.of(keys.obtain(None))

    def fault():
        if hangs:
            unlocked.wait()
        raise KeyringLocked

    ring.fault, keys.timeout_seconds = fault, 0.05
    with pytest.raises(KeyringUnavailableError, match="--key-store file"):
        keys.obtain(None)
    fresh = KeyStore(tmp_path / "new", 0.05)
    with pytest.raises(KeyringUnavailableError):
        fresh.obtain("keyring")
    fresh.obtain(None)
    assert fresh.place() == "file"

    unlocked.set()
    ring.fault, keys.timeout_seconds = lambda: None, 60
    assert PublicKey.of(keys.load()) == public


def test_a_failed_activation_does_not_lose_the_key_in_a_locked_keyring(simple):
    def locked():
        raise KeyringLocked

    ring, machine, key = Ring(), simple.machine(), simple.issue()
    machine.device.keys.timeout_seconds = 60
    with Client(simple.url) as client:
        machine.device.activate(client, key, PASSWORD, "keyring")
    ring.fault = locked
    with pytest.raises(UnavailableError, match="password is wrong"):
        machine.activate(key, "a slip of the hand")
    ring.fault = lambda: None
    assert machine.renew().state == "active"


def test_a_keyring_that_prompts_or_is_disabled_is_unavailable_not_empty(tmp_path):
    ring, keys = Ring(), KeyStore(tmp_path, 60)
    keys.obtain("keyring")
    ring.fault = lambda: getpass.getpass()
    with pytest.raises(KeyringUnavailableError, match="asks for a password"):
        keys.load()
    keyring.set_keyring(null.Keyring())
    with pytest.raises(KeyringUnavailableError, match="is disabled"):
        keys.load()
