"""The real licence daemon, in a thread or as a process, and machines to activate on it."""

import html
import re
import secrets
import time
from contextlib import ExitStack, contextmanager

import requests

from tests.support.cli import EXECUTABLE, Cli
from veizik_installer.slots import Slot
from veizik_installer.store import AcceptedPack, Origin, PublisherRecord, Store
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import owners
from veizik_licensing.daemon.seating import leases, seats
from veizik_licensing.daemon.server import ListenOptions, serving
from veizik_licensing.daemon.service import Service, initialise
from veizik_licensing.daemon.terms import licences
from veizik_licensing.device import fleet
from veizik_licensing.device.activation import Device
from veizik_licensing.device.client import Client, OAuthError
from veizik_licensing.device.records import Records
from veizik_licensing.licence_key import new_key
from veizik_licensing.protocol import DEVICE_GRANT, Description
from veizik_manifests.keys import PrivateKey
from veizik_manifests.manifest import PackId

PASSWORD = "correct horse battery"


class Clock:
    """A clock that stands still until a test moves it."""

    def __init__(self):
        self.now = int(time.time())

    def __call__(self):
        return self.now


class Machine:
    """A device with a folder, an id and a clock of its own."""

    def __init__(self, daemon, folder, device_id):
        self.daemon, self.id, self.skew = daemon, device_id, 0
        self.records = Records(
            folder, device_id, daemon.authority, lambda: daemon.service.clock() + self.skew
        )
        self.device = Device(self.records)

    @property
    def standing(self):
        return self.records.standing()

    def activate(self, key, password=PASSWORD, url=None):
        with Client(url or self.daemon.url) as client:
            self.device.activate(client, key, password, "file").require()
        return self

    def renew(self, url=None):
        with Client(url or self.daemon.url) as client:
            return self.device.renew(client)

    def deactivate(self):
        with Client(self.daemon.url) as client:
            self.device.deactivate(client)


class Daemon:
    def __init__(self, folder, database=None, clock=time.time):
        self.folder, self.state, self.clock = folder, folder / "service", clock
        self.authority = initialise(self.state, database).authority
        self.service = Service(self.state, clock)
        self.url, self._port, self._machines = None, 0, 0
        self._listening = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *details):
        self.stop()
        self.service.database.close()

    def start(self, **options):
        """Start listening. After a `stop`, this uses the same port again."""
        self.stop()
        listen_options = ListenOptions(port=self._port, **options)
        self.url = self._listening.enter_context(serving(self.service, listen_options))
        self._port = int(self.url.rpartition(":")[2])

    def stop(self):
        self._listening.close()

    def issue(self, password=PASSWORD, **terms):
        key = new_key()
        with self.service.writing("vendor") as tx:
            checked = licences.Terms().changed(tx.now, {"owner": "Acme", "plan": "pro", **terms})
            licences.issue(tx, checked, key, owners.hash_password(password))
        return key

    def do(self, operation, *arguments):
        """Run one of the vendor's operations."""
        with self.service.writing("vendor") as tx:
            return operation(tx, *arguments)

    def summary(self, key):
        return self.do(lambda tx: vendor.summary(tx, licences.find(tx, key)))

    def devices(self, key):
        found = self.do(lambda tx: seats.list_devices(tx, licences.find(tx, key), None))
        return {device.id: device for device in found}

    def switch(self, key, device, on):
        with Client(self.url) as client:
            return fleet.switch_device(client, (key, PASSWORD), device, on)

    def add_device(self, key, name, ago=0, offline_seconds=None, system="Debian 12", id=None):
        """Give a seat to a device that was last seen `ago` seconds ago, and return its id."""
        device = Description(id or secrets.token_hex(8), name, system)
        request = leases.DeviceRequest(device.id, offline_seconds=offline_seconds)
        self.clock.now -= ago
        self.do(lambda tx: leases.activate(tx, licences.find(tx, key, lock=True), device, request))
        self.clock.now += ago
        return device.id

    def machine(self, device_id=None):
        """Return a new machine, or given an id, another account on an existing one."""
        self._machines += 1
        folder = self.folder / f"machine-{self._machines}"
        return Machine(self, folder, device_id or f"{self._machines:04x}".ljust(16, "d"))

    def user(self, name="user", url=None):
        """Return the command, in a home that uses this daemon and has no engine files."""
        cli, root = Cli(self.folder / name), "a" * 64
        pack = AcceptedPack(
            PackId("qwen", "cpu", "1.0.0", "linux-x86_64"), root, root, self.authority
        )
        store = Store(cli.home.data)
        store.publisher(root).write(
            PublisherRecord(
                licence_service=url or self.url,
                licence_key=self.authority,
                engine=Slot(current=pack),
            )
        )
        store.set_origin(Origin(str(self.folder / "no release"), root))
        return cli


@contextmanager
def daemon_process(state, *options, program=EXECUTABLE):
    """Yield `veizik licensing serve` once it listens. It has a `url` and a `log` file."""
    log = state.with_name(f"{state.name}.log")
    with log.open("ab") as file:
        arguments = ("licensing", "serve", "--state", state, "--port", 0, *options)
        process = Cli(state.parent / "vendor-home", program=program).start(*arguments, stderr=file)
    with process:
        try:
            line = process.stdout.readline().decode()
            assert line.startswith("Listening on "), log.read_text()
            process.url, process.log = line.split()[-1], log
            yield process
        finally:
            process.terminate()


class PendingDevice:
    def __init__(self, daemon, **description):
        self.client, self.key = Client(daemon.url), PrivateKey.generate()
        form = {"client_id": "veizik", **description}
        self.offer = self.client.call("POST", "/oauth/device_authorization", self.key, data=form)
        self.code = self.offer["user_code"]

    def poll(self, key=None, **changes):
        form = {"client_id": "veizik", "grant_type": DEVICE_GRANT, **self.offer, **changes}
        try:
            return self.client.call("POST", "/oauth/token", key or self.key, data=form)
        except OAuthError as error:
            return error.code


class Owner:
    """Fills in the owner's pages as a browser would."""

    def __init__(self, url):
        self.url, self.session = url, requests.Session()
        self.session.trust_env = False
        self.session.headers["Accept"] = "text/html"

    def get(self, path, **query):
        return self.session.get(self.url + path, params=query)

    def post(self, path, **form):
        csrf = re.search('name="csrf" value="(.*?)"', self.get("/password").text)[1]
        return self.session.post(self.url + path, data={"csrf": csrf, **form})

    def sign_in(self, key, password=PASSWORD):
        page = self.post("/sign-in", key=key, password=password)
        assert "Sign out" in page.text, words(page)
        return self

    def decide(self, code, decision="approve"):
        return self.post("/activate", user_code=code, decision=decision)


def words(page):
    """Return a page's visible text on one line."""
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page.text)).split())
