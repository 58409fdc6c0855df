"""Follows each recovery procedure of docs/vendor/licence-service.md, with its own commands."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from tests.installer.vendor import Vendor
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, Clock, Daemon
from veizik.device.lease import obtain_lease
from veizik.device.licensee import Licensee
from veizik_base.errors import NotActivatedError, UsageError
from veizik_installer.store import Store
from veizik_licensing.daemon import backup, rotation, vendor
from veizik_licensing.daemon.server import serving
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.state import State
from veizik_licensing.device.activation import Device
from veizik_licensing.device.client import Client, UnreachableError
from veizik_manifests.keys import PublicKey, load_private_key

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/vendor/licence-service.md").read_text()


class Business:
    """A running service, a publisher that pins it, and the vendor's command line."""

    def __init__(self, daemon, cli):
        self.daemon, self.cli, self.key = daemon, cli, daemon.issue(seats=5)
        self.publisher = Vendor(daemon.folder / "publisher")
        self.publisher.publisher.amend(daemon.url, daemon.authority)
        self.publisher.release("1.0.0")

    def commands(self, heading):
        section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        lines = re.search(r"(?s)```sh\n(.*?)```", section)[1].splitlines()
        return [shlex.split(line)[1:] for line in lines]

    def run(self, words, *more, code=0):
        words = [word.replace("/var/lib/veizik", str(self.daemon.state)) for word in words]
        words = [self.publisher.state if word == "vendor" else word for word in words]
        return self.cli(*words, *more, cwd=self.daemon.folder, code=code)

    def customer(self, name):
        return Customer(self, Cli(self.daemon.folder / name))


class Customer:
    def __init__(self, business, cli):
        self.cli, self.store = cli, Store(cli.home.data)
        business.publisher.install(self.store)
        self.activate(business.key)

    def activate(self, key):
        licensee = Licensee.current(self.cli.home)
        with licensee.connect() as client:
            licensee.device().activate(client, key, PASSWORD, "file")

    def start(self):
        return obtain_lease(self.cli.home, self.store.require(), ("any",))


@pytest.fixture
def business(simple, cli):
    return Business(simple, cli)


def test_after_a_theft_of_the_authority_key_devices_update_and_renew_by_themselves(business):
    daemon, prompt = business.daemon, business.customer("prompt")
    late = business.customer("late")
    stolen = shutil.copytree(daemon.state, daemon.folder / "stolen")
    first = prompt.start()
    (daemon.state / "keys/authority.pem").unlink()

    for command in business.commands("Replace the authority key"):
        business.run(command)
    assert prompt.start() == first
    lapsed = msgspec.structs.replace(first, expires_at=0, grace_ends_at=0)
    old_signer = State.load(stolen).load_signer()
    Licensee.current(late.cli.home).records.lease_file.write_text(
        json.dumps(old_signer.sign(lapsed))
    )
    with pytest.raises(NotActivatedError, match="veizik update"):
        late.start()

    for customer in (prompt, late):
        customer.cli("update")
        assert customer.cli("status", "--json", code=70).json()["reason"] == "key_revoked"
        renewed = customer.start()
        assert (renewed.licence_id, renewed.nonce != first.nonce) == (first.licence_id, True)

    records = Licensee.current(prompt.cli.home).records
    records.lease_file.write_text(json.dumps(old_signer.sign(first)))
    assert not records.standing().usable

    backup.restore(daemon.folder / "licences.backup", daemon.folder / "restored", None, 0)
    assert State.load(daemon.folder / "restored").authority == records.authority


def test_a_replica_is_out_of_service_until_it_has_the_new_keys(tmp_path, postgres_server, http):
    with Daemon(tmp_path, postgres_server.new_schema(), Clock()) as daemon:
        key, folder = daemon.issue(), shutil.copytree(daemon.state, tmp_path / "replica")
        machine = daemon.machine().activate(key)
        with Service(folder, daemon.clock) as replica, serving(replica) as url:
            with Service(daemon.state) as command:
                rotation.rotate_authority(command)
            daemon.clock.now += 1
            with pytest.raises(UsageError, match="Another replica"):
                rotation.rotate_authority(replica)
            with pytest.raises(UsageError, match="to each replica"):
                Service(folder)
            assert http.get(f"{url}/v1/authority").status_code == 503

            for name in ("authority.json", "keys/signing.json"):
                assert http.get(f"{url}/healthz").status_code == 503
                with pytest.raises(UnreachableError, match="has a fault"):
                    machine.renew(url)
                shutil.copy(daemon.state / name, folder / name)
            assert http.get(f"{url}/healthz").status_code == 200
            with Client(daemon.url) as client:
                pinned = client.authority_key()
            assert pinned != daemon.authority
            machine.records = replace(machine.records, authority=pinned)
            machine.device = Device(machine.records)
            assert machine.renew(url).state == machine.renew().state == "active"


def test_a_lost_signing_key_is_replaced_and_a_stolen_one_revoked(business):
    daemon, customer = business.daemon, business.customer("customer")
    (rotate,) = business.commands("Rotate the signing key")
    stolen = business.run(["licensing", "init", "--state", "/var/lib/veizik", "--json"]).json()
    (daemon.state / "keys/signing.json").unlink()
    offline = shutil.move(daemon.state / "keys/authority.pem", daemon.folder / "safe.pem")
    assert "--authority-key" in business.run(rotate, code=3).err
    made = business.run(rotate, "--authority-key", offline, "--json").json()
    business.run(rotate, "--authority-key", offline)
    assert daemon.do(vendor.audit_log, None, 1)[0]["detail"]["was"] == made["fingerprint"]

    first, amend = customer.start(), ["publish", "amend", "--state", "vendor"]
    business.run(amend, "--revoke-signing-key", stolen["signing_fingerprint"])
    customer.cli("update")
    assert customer.start().nonce != first.nonce


def test_an_older_backup_is_restored_and_its_replaced_key_is_replaced_again(business):
    daemon, before = business.daemon, business.customer("before")
    back_up, restore = business.commands("Back up and restore")
    replace_key = business.commands("Replace the authority key")[:2]
    business.run(back_up)
    after = business.customer("after")
    for command in replace_key:
        business.run(command)

    daemon.stop()
    shutil.rmtree(daemon.state)
    business.run(restore)
    daemon.state = daemon.state.with_name("service-new")
    daemon.service.database.close()
    daemon.service = Service(daemon.state)
    daemon.start()
    for command in replace_key:
        business.run(command)
    for customer in (before, after):
        customer.cli("update")
    assert before.start().owner == "Acme"
    with pytest.raises(NotActivatedError, match="Run `veizik activate`"):
        after.start()
    after.activate(business.key)
    assert after.start().owner == "Acme"


def killed(name, source, copies):
    """Return the folder that each kill left."""
    command = [sys.executable, "-m", "tests.licensing.daemon.interrupt", name, source, copies]
    subprocess.run(command, cwd=ROOT, check=True)
    return list(copies.iterdir())


def test_a_killed_rotation_leaves_a_working_service_with_the_old_keys_or_the_new(simple, tmp_path):
    key, kept_old = simple.issue(), set()
    simple.stop()
    for folder in killed("rotate", simple.state, tmp_path / "copies"):
        with Service(folder) as service, service.reading() as tx:
            service.check_health()
            assert vendor.details(tx, key)["owner"] == "Acme"
            private = load_private_key(folder / "keys/authority.pem")
            assert service.state.authority == PublicKey.of(private)
        assert not (folder / "keys/next-authority.pem").exists()
        kept_old.add(service.state.authority == simple.authority)
    assert kept_old == {True, False}


def test_a_killed_restore_can_be_repeated(simple, tmp_path):
    key, file = simple.issue(), tmp_path / "saved"
    backup.back_up(simple.service, file)
    folders = killed("restore", file, tmp_path / "copies")
    unfinished = [folder for folder in folders if not (folder / "service.json").exists()]
    assert any((folder / "keys/authority.pem").exists() for folder in unfinished)
    for folder in unfinished:
        assert backup.restore(file, folder, None, 0)["licences"] == 1
        assert not (folder / ".restoring").exists()
        with Service(folder) as service, service.reading() as tx:
            service.check_health()
            assert vendor.details(tx, key)["owner"] == "Acme"


def test_a_restore_is_repeated_on_either_database_only_while_that_is_unchanged(
    simple, database, tmp_path
):
    file, folder = tmp_path / "saved", tmp_path / "restored"
    key = simple.issue()
    backup.back_up(simple.service, file)
    for _ in range(2):
        (folder / "service.json").unlink(missing_ok=True)
        backup.restore(file, folder, database, 0)
    with Service(folder) as service, service.writing("vendor") as tx:
        vendor.set_status(tx, key, "suspended")
    (folder / "service.json").unlink()
    with pytest.raises(UsageError, match="in use"):
        backup.restore(file, folder, database, 0)
