"""A client is installed, updated, rolled back, checked and removed, and always stays whole."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.installer.vendor import RecordingReporter, running_version
from tests.support.needs import wait_for
from tests.support.stand_in_client import LAUNCHER, QUICK, client_id, sign_client, sign_engine
from veizik.device import clients as device_clients
from veizik.device import update_check
from veizik.site import installed_client
from veizik.site.client import Client
from veizik_base.errors import IntegrityError, MachineError, UnavailableError, UsageError
from veizik_base.platform.processes import users_of
from veizik_installer import install as installer
from veizik_installer.clients import Clients
from veizik_installer.store import Origin, Store
from veizik_installer.verify import verify_pack
from veizik_licensing.licence_key import new_key


def release(vendor, version, launcher=QUICK, **options):
    """Release a client, and return its archive."""
    sign_client(vendor.publisher, vendor.folder / "client", version, launcher=launcher)
    vendor.publisher.release(vendor.release_folder, **options)
    return vendor.release_folder / client_id(version).file_name


def clients_of(vendor, store):
    return Clients(store, Origin(str(vendor.release_folder), vendor.root), RecordingReporter())


def whole_version(clients):
    """The version that the command leads to, which must be the record's, and as signed."""
    installed = clients.installed()
    assert clients.publisher.command.resolve() == installed.path / "bin/veizik"
    return verify_pack(installed).pack.version


def unpacked(clients):
    return sorted(it.name.partition("-")[0] for it in clients.publisher.clients.iterdir())


@pytest.fixture
def command(tmp_path):
    return tmp_path / "prefix/bin/veizik"


@pytest.fixture
def clients(vendor, customer, command):
    clients = clients_of(vendor, customer)
    clients.install(release(vendor, "1.0.0"), command, None)
    return clients


@pytest.fixture
def client(vendor, cli, command):
    """The command that `install-client` wrote, with the engine installed."""
    sign_engine(vendor.publisher, vendor.folder / "engine", "1.0.0")
    archive = release(vendor, "1.0.0", LAUNCHER)
    unpacked = replace(cli, program=vendor.folder / "client/bin/veizik")
    options = ("--source", vendor.release_folder, "--prefix", command.parents[1])
    said = unpacked("install-client", "--archive", archive, *options).err
    assert f"export PATH={command.parent}:" in said
    assert "`veizik install MODEL`" in said
    vendor.install(Store(cli.home.data))
    return replace(cli, program=command)


def test_an_archive_that_the_index_lacks_or_withdraws_is_refused(vendor, store, command, tmp_path):
    vendor.pack("1.0.0")
    archive, clients = release(vendor, "1.0.0"), clients_of(vendor, store)
    (tmp_path / "changed").write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(IntegrityError, match="signed index"):
        clients.install(tmp_path / "changed", command, None)
    archive = shutil.copy(archive, tmp_path)
    vendor.publisher.withdraw_client("1.0.0")
    with pytest.raises(UnavailableError, match=r"withdrawn client 1\.0\.0"):
        clients.install(Path(archive), command, None)
    assert not os.path.lexists(command)


def test_another_program_is_not_overwritten(vendor, customer, command):
    command.parent.mkdir(parents=True)
    command.write_text("theirs")
    with pytest.raises(UsageError, match="another program"):
        clients_of(vendor, customer).install(release(vendor, "1.0.0"), command, None)
    assert command.read_text() == "theirs"


def test_an_older_script_mends_the_command_and_keeps_the_newer_client(vendor, clients, command):
    old = vendor.release_folder / client_id("1.0.0").file_name
    release(vendor, "1.1.0")
    clients.update(None)
    command.unlink()
    assert clients.install(old, command, None).version == whole_version(clients) == "1.1.0"
    assert command.resolve() == clients.publisher.command.resolve()


def test_two_clients_are_kept_and_a_channel_binds(vendor, clients):
    release(vendor, "1.1.0")
    release(vendor, "2.0.0", channel="beta")
    assert clients.update(None).version == "1.1.0"
    assert clients.update(None) is None
    installer.install(clients.store, channel="beta")
    assert clients.update(None).version == whole_version(clients) == "2.0.0"
    assert unpacked(clients) == ["1.1.0", "2.0.0"]
    assert len(list(clients.publisher.archives.iterdir())) == 3


def test_a_withdrawn_client_is_replaced_and_not_kept(vendor, clients):
    release(vendor, "1.1.0")
    clients.update(None)
    vendor.publisher.withdraw_client("1.1.0")
    assert clients.update(None).version == whole_version(clients) == "1.0.0"
    assert unpacked(clients) == ["1.0.0"]
    with pytest.raises(UnavailableError, match="no earlier client"):
        clients.rollback(print)


def test_a_lost_record_does_not_cost_the_client(clients):
    (clients.publisher.path / "installed.json").write_text("{")
    (clients.publisher.client_link / "notes.txt").unlink()
    assert clients.repair()
    installer.repair(clients.store)
    assert whole_version(clients) == "1.0.0"


def test_a_link_to_an_unknown_client_is_led_back(clients):
    clients.publisher.client_link.unlink()
    clients.publisher.client_link.symlink_to("clients/unknown")
    assert clients.repair()
    assert whole_version(clients) == "1.0.0"


def lose_record(clients, how):
    path = clients.publisher.path / "installed.json"
    if how == "deleted":
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"client": {}, "commands": []}))


@pytest.mark.parametrize("how", ["deleted", "rewritten"])
def test_a_client_that_no_record_names_is_reported_and_mended(vendor, client, how):
    clients = clients_of(vendor, Store(client.home.data))
    (clients.installed().path / "notes.txt").write_text("changed")
    lose_record(clients, how)
    assert "No record vouches" in client("verify", code=4).err
    checks = {it["name"]: it for it in client("doctor", "--json", code=1).json()}
    assert checks["client"]["verdict"] == "failure"
    client("repair")
    assert (whole_version(clients), running_version(clients.store)) == ("1.0.0", "1.0.0")


@pytest.mark.parametrize("how", ["deleted", "rewritten"])
def test_uninstall_needs_no_record(vendor, client, how):
    clients = clients_of(vendor, Store(client.home.data))
    lose_record(clients, how)
    assert "where the `veizik` link" in client("uninstall").err
    assert unpacked(clients) == []


def test_uninstall_finds_the_default_command_with_no_record(clients, command, monkeypatch):
    monkeypatch.setattr(device_clients, "default_prefix", lambda _: command.parents[1])
    lose_record(clients, "deleted")
    site = SimpleNamespace(data=clients.store.folder, system=False)
    assert device_clients.uninstall(site, RecordingReporter()) == ["1.0.0"]
    assert not os.path.lexists(command)


def test_the_command_is_there_wherever_a_repair_stops(vendor, clients, tmp_path):
    (notes := clients.installed().path / "notes.txt").unlink()
    (notes / "added").mkdir(parents=True)
    copies, home = tmp_path / "copies", clients.store.folder.parent
    arguments = ("kill", "repair_client", home, copies, vendor.release_folder, vendor.root)
    subprocess.run([sys.executable, "-m", "tests.installer.interrupt", *arguments], check=True)
    for copy in copies.iterdir():
        stopped = clients_of(vendor, Store(copy / "data"))
        assert stopped.publisher.command.read_text() == QUICK
        stopped.repair()
        assert whole_version(stopped) == "1.0.0"


@pytest.mark.parametrize("module", ["tuf", "zstandard", "veizik.device.installing"])
def test_a_client_that_could_not_update_is_not_used(vendor, clients, module):
    release(
        vendor, "1.1.0", LAUNCHER.replace("runpy.run", f'sys.modules["{module}"] = None\nrunpy.run')
    )
    with pytest.raises(MachineError, match=module):
        clients.update(None)
    assert whole_version(clients) == "1.0.0"


def test_update_goes_to_no_older_client(vendor, clients, cli, monkeypatch):
    release(vendor, "2.0.0", channel="beta")
    assert clients.update("beta").version == "2.0.0"
    assert clients.update(None) is None
    for module in (device_clients, installed_client):
        monkeypatch.setattr(module, "running_client", lambda: Client(clients.installed().path))
    assert device_clients.pending(cli.home, clients.publisher.read()) is None


def test_update_and_repair_need_no_engine(vendor, cli, command):
    clients = clients_of(vendor, Store(cli.home.data))
    clients.install(release(vendor, "1.0.0", LAUNCHER), command, None)
    client = replace(cli, program=command)
    release(vendor, "1.1.0", LAUNCHER)
    assert client("update", "--json").json()["client"]["version"] == "1.1.0"
    lose_record(clients, "deleted")
    assert "No engine is installed yet" in client("repair").err
    assert whole_version(clients) == "1.1.0"


def test_repair_fetches_the_client_if_its_archive_is_gone(clients):
    shutil.rmtree(clients.publisher.archives)
    (clients.installed().path / "notes.txt").unlink()
    assert clients.repair()
    assert whole_version(clients) == "1.0.0"


@pytest.mark.parametrize(
    ("fault", "name"), [("kill", "update"), ("full", "update"), ("kill", "rollback")]
)
def test_one_whole_client_is_left_wherever_a_switch_stops(vendor, clients, tmp_path, fault, name):
    release(vendor, "1.1.0")
    if name == "rollback":
        clients.update(None)
    copies, home = tmp_path / "copies", clients.store.folder.parent
    arguments = (fault, f"{name}_client", home, copies, vendor.release_folder, vendor.root)
    subprocess.run([sys.executable, "-m", "tests.installer.interrupt", *arguments], check=True)
    found = set()
    for copy in copies.iterdir():
        stopped = clients_of(vendor, Store(copy / "data"))
        found.add(whole_version(stopped))
        if name == "update":
            stopped.update(None)
        elif not (copy / "told").exists():
            stopped.rollback(print)
        assert whole_version(stopped) == {"update": "1.1.0", "rollback": "1.0.0"}[name]
        assert unpacked(stopped) == ["1.0.0", "1.1.0"]
    assert found == {"1.0.0", "1.1.0"}


def test_update_goes_on_under_the_new_client_and_rollback_returns(vendor, client, cli, tmp_path):
    log = tmp_path / "log"
    vendor.pack("1.0.1")
    archive = release(vendor, "1.1.0", LAUNCHER.replace("exec ", f'echo "$@" >> {log}\nexec '))
    found = client("update", "--check", "--json").json()
    assert (found["client"]["offered"], found["client"]["size"]) == (
        "1.1.0",
        archive.stat().st_size,
    )
    assert found["engine_size"] == vendor.released("1.0.1").stat().st_size
    done = client("update", "--json").json()
    assert (done["client"]["version_before"], done["engine_version"]) == ("1.0.0", "1.0.1")
    assert log.read_text().splitlines() == ["--version", "install-client --help", "update --json"]
    version = client("version", "--json").json()
    assert (version["client_version"], version["client_path"]) == ("1.1.0", done["client"]["path"])
    assert client("rollback", "--client", "--json").json()["version"] == "1.0.0"
    # An install by pip changes no client, and says how to get one.
    assert "pip install --upgrade" in cli("update").err
    assert cli("version", "--json").json()["client_version"] is None
    assert whole_version(clients_of(vendor, Store(cli.home.data))) == "1.0.0"


def test_a_client_that_does_not_start_is_not_used_and_stops_no_engine(vendor, client):
    vendor.pack("1.0.1")
    release(vendor, "1.1.0", "#!/bin/sh\necho no such library >&2\nexit 1\n")
    assert "no such library" in client("update", code=1).err
    store = Store(client.home.data)
    assert (whole_version(clients_of(vendor, store)), running_version(store)) == ("1.0.0", "1.0.1")


def test_a_running_command_keeps_its_files_and_a_unit_outlasts_them(vendor, client):
    clients = clients_of(vendor, Store(client.home.data))
    assert f"ExecStart={clients.publisher.command} serve" in client("serve", "--systemd-unit").out
    reads_stdin = ("install", "--key", new_key(), "--password-stdin")
    with client.start(*reads_stdin, stdin=subprocess.PIPE) as waiting:
        try:
            wait_for(lambda: users_of([clients.installed().path]), "the client to start")
            for version in ("1.1.0", "1.2.0"):
                release(vendor, version)
                clients.update(None)
            assert waiting.poll() is None
            assert unpacked(clients) == ["1.0.0", "1.1.0", "1.2.0"]
        finally:
            waiting.kill()
    clients.update(None)
    assert unpacked(clients) == ["1.1.0", "1.2.0"]


def test_damage_and_withdrawal_are_reported(vendor, client):
    def doctor():
        return {it["name"]: it for it in client("doctor", "--json", code=None).json()}["client"]

    clients = clients_of(vendor, Store(client.home.data))
    (clients.installed().path / "added.py").touch()
    (clients.installed().path / "client.json").unlink()
    assert "added: added.py\n  missing: client.json" in client("verify", code=4).err
    assert doctor()["verdict"] == "failure"
    assert "Repaired the client" in client("repair").out
    assert doctor()["verdict"] == "pass"
    vendor.publisher.withdraw_client("1.0.0")
    assert "Client 1.0.0 is withdrawn" in client("update", "--check").out
    assert "withdrawn client 1.0.0" in doctor()["detail"]


def test_the_update_check_tells_of_a_new_and_a_withdrawn_client(vendor, clients, cli, monkeypatch):
    running = Client(clients.installed().path)
    for module in (update_check, device_clients, installed_client):
        monkeypatch.setattr(module, "running_client", lambda: running)
    release(vendor, "1.1.0")
    vendor.publisher.withdraw_client("1.0.0")
    check, heard = update_check.UpdateCheck(cli.home, vendor.root), RecordingReporter()
    check.run(60)
    check.mention_updates(clients.store.require(), heard)
    assert "withdrawn client 1.0.0" in heard.warnings[0]
    assert "waiting: client 1.1.0" in heard.notes[0]


def test_a_check_after_quickstart_says_that_it_asked_no_publisher(vendor, cli, store):
    vendor.release("1.0.0", to=cli.home.embedded / "release")
    vendor.install(store, cli.home.embedded / "release")
    said = cli("update", "--check").out
    assert "no publisher was asked" in said
    assert "up to date" not in said


def test_another_home_uses_the_client_and_does_not_own_it(vendor, client, tmp_path):
    other = replace(client, folder=tmp_path / "other")
    assert other("install", "--json").json()["source"] == str(vendor.release_folder)
    release(vendor, "1.1.0", LAUNCHER)
    assert other("update", "--json").json()["client"]["path"].startswith(str(client.folder))
    assert other("uninstall", "--json").json()["clients"] == []
    # A client that was only unpacked, as inside an application, is never changed.
    release(vendor, "1.2.0")
    inside = shutil.copytree(client.program.resolve().parents[1], tmp_path / "app")
    application = replace(client, program=inside / "bin/veizik")
    assert "program that it came with" in application("update").err


def test_uninstall_removes_the_client_unless_asked(client, vendor):
    client("uninstall", "--keep-client")
    assert client("uninstall", "--json").json()["clients"] == ["1.0.0"]
    assert not os.path.lexists(client.program)
    assert unpacked(clients_of(vendor, Store(client.home.data))) == []
