"""Root installs once, with a umask of 077, and the other accounts use what it installed."""

import shutil

import pytest

from tests.site.steps import HELLO, POLICY, SYSTEM, files_of, install, offer
from tests.support import lora, machines
from tests.support.daemon import PASSWORD
from tests.support.needs import unavailable
from tests.support.serving import serving

UNITS = "/etc/systemd/system"


@pytest.fixture(scope="module")
def shared(site, tmp_path_factory):
    """A machine with the engine, a lease, and qwen35_0p8b in its default mode."""
    with machines.running(tmp_path_factory.mktemp("shared"), site.folder) as machine:
        machine.shell(f"mkdir {SYSTEM}")  # As for a mount point, and so with mode 700.
        install(machine.root, site, offer(machine, site, "1.0.0"), "--system", "qwen35_0p8b")
        yield machine


def test_an_account_runs_the_one_copy_with_no_set_up(shared):
    before = files_of(shared.path(SYSTEM))
    assert shared.bob("run", "qwen35_0p8b", *HELLO, "--json").json()["generated_tokens"] == 2
    status = shared.bob("status", "--json").json()
    assert (status["state"], status["system"]) == ("active", True)
    assert status["device_id"] == shared.root("device-id").out.strip()
    assert files_of(shared.path(SYSTEM)) == before
    kept = [path for path in shared.bob.folder.rglob("*") if path.is_file()]
    assert {path.name for path in kept if "clocks" not in path.parts} == {"gen.txt", "run.json"}
    assert shared.shell(f"find {SYSTEM} ! -type l -writable", "bob", code=None).out == ""
    assert "PRIVATE KEY" in shared.shell(f"grep -rIh 'PRIVATE KEY' {SYSTEM}/state").out
    assert shared.shell(f"grep -rIhs 'PRIVATE KEY' {SYSTEM}/state", "bob", code=None).out == ""


@pytest.mark.parametrize(
    "command",
    [
        "install",
        "update",
        "rollback",
        "repair",
        "uninstall",
        "pull other --from /media",
        "remove qwen35_0p8b",
        "remove qwen35_0p8b --mode fast",
    ],
)
def test_an_account_is_told_the_administrators_command(shared, command):
    assert f"`sudo veizik {command} --system`" in shared.alice(*command.split(), code=2).err


def test_an_account_is_told_how_to_get_missing_weights(shared):
    missing = shared.alice("run", "other", *HELLO, code=3)
    assert "`sudo veizik pull other --system`" in missing.err
    command = ("run", "qwen35_0p8b", *HELLO, "--mode", "low-memory")
    assert "pull qwen35_0p8b --mode low-memory --system`" in shared.alice(*command, code=3).err
    shared.root("pull", "qwen35_0p8b", "--mode", "low-memory")  # Root needs no --system.
    shared.alice(*command)
    assert not list(shared.alice.folder.rglob("*.gguf"))


def test_doctor_and_verify_pass_for_an_account(shared):
    checks = {each["name"]: each for each in shared.alice("doctor", "--json").json()}
    assert {checks[name]["verdict"] for name in ("install root", "lease", "keyring")} == {"pass"}
    assert "renewal timer" not in checks
    found = shared.alice("verify", "--json").json()["weights"]
    assert found
    assert all(each["path"].startswith(SYSTEM) for each in found)


def test_root_writes_nothing_in_the_home_that_sudo_kept(shared, site):
    home = shared.account("bob").folder / "kept"
    shared.shell(f"mkdir {home}", "bob")
    shared.shell(f"rm -r {SYSTEM}/state/weights/digests")
    changing = ("update --check", "repair", "pull qwen35_0p8b", "activate --refresh", "install")
    for command in ("verify", "doctor", "status", "device-id", "devices", *changing):
        code = None if command == "doctor" else 0
        shared.root(*command.split(), "--system", env={"HOME": home}, code=code)
        assert list(home.iterdir()) == [], command
    assert shared.shell(f"find {SYSTEM}/state/weights ! -readable", "bob").out == ""


def test_root_imports_for_everyone_and_an_account_for_itself(shared, site):
    checkpoint = shutil.copytree(site.model.checkpoint, shared.folder / "tune")
    for gguf in checkpoint.glob("*.gguf"):
        gguf.unlink()
    checkpoint.chmod(0o700)
    closed = shared.root("import", "--system", "tune", checkpoint, code=3)
    assert f"because of the permissions of {checkpoint}." in closed.err
    shared.shell(f"chmod -R a+rX {checkpoint}")
    with serving(shared.alice) as served:
        shared.root("import", "--system", "tune", checkpoint)
        assert served.post(model="tune").status_code == 200

    shared.alice("import", "mine", shutil.copy(site.model.gguf(), shared.folder))
    shared.alice("run", "mine", *HELLO)
    listed = {row["key"] for row in shared.root("models", "--json").json()}
    assert {"tune", "mine"} & listed == {"tune"}
    shared.alice("remove", "mine")
    shared.root("remove", "--system", "tune")
    assert not list(shared.path(f"{SYSTEM}/cache").rglob("tune*"))


def test_adapters_of_root_and_of_an_account_share_the_installs_base(shared):
    folder = lora.peft_folder(shared.folder / "peft")
    shared.shell(f"chmod -R a+rX {folder}")
    shared.root("import", "--system", "ours", folder, "--base", "qwen35_0p8b")
    shared.alice("import", "mine", folder, "--base", "qwen35_0p8b")
    for name in ("ours", "mine"):
        weights = shared.alice("run", name, *HELLO, "--json").json()["weights"]
        assert weights["path"].startswith(SYSTEM)
        assert weights["adapter_sha256"]
    shared.alice("remove", "mine")
    shared.root("remove", "--system", "ours")
    shared.alice("run", "qwen35_0p8b", *HELLO)


def test_advice_about_an_accounts_import_never_names_the_shared_model(shared, site):
    weights = shutil.copy(site.model.gguf(), shared.folder / "both.gguf")
    shared.root("import", "--system", "both", weights)
    shared.alice("import", "both", weights)
    (record,) = shared.alice.folder.rglob("models/both/import.json")
    record.write_text("{")
    assert "Run `veizik remove both`, then" in shared.alice("run", "both", *HELLO, code=4).err
    shared.alice("remove", "both")
    shared.alice("run", "both", *HELLO)
    shared.root("remove", "--system", "both")


def test_an_account_with_veizik_home_pulls_into_it(shared, site):
    own = shared.alice.folder / "pod"
    env = site.hub | {"VEIZIK_HOME": own, "HF_HUB_CACHE": own / "hub"}
    pulled = shared.alice("pull", "other", "--json", env=env).json()
    assert pulled["path"].startswith(str(own))
    assert shared.alice("pull", "qwen35_0p8b", "--json", env=env).json()["path"].startswith(SYSTEM)
    assert "--system`" in shared.root("update", env={"VEIZIK_HOME": own}, code=2).err


def test_systemd_accepts_the_units_and_their_command_renews(shared):
    if not shutil.which("systemd-analyze"):
        unavailable("systemd-analyze is not installed")
    timer = f"{UNITS}/timers.target.wants/veizik-renew.timer"
    checked = shared.shell(f"systemd-analyze verify {UNITS}/veizik-renew.service {timer}")
    assert "veizik" not in checked.out + checked.err
    service = shared.shell(f"cat {UNITS}/veizik-renew.service", "alice").out
    (command,) = (line[10:] for line in service.splitlines() if line.startswith("ExecStart="))
    before = files_of(shared.path(f"{SYSTEM}/state/machines"))
    shared.shell(f"cd /; env -i {command}")
    assert files_of(shared.path(f"{SYSTEM}/state/machines")) != before
    shared.alice("status")


def test_updates_leave_a_running_server_alone(machine, site):
    root = machine.root
    install(root, site, offer(machine, site, "1.0.0"), "--system", "acme")
    packs, weights = (machine.path(f"{SYSTEM}/{name}") for name in ("data", "state/weights"))
    root("pull", "--system", "acme", "--mode", "ultrafast")
    with serving(machine.alice, "acme", "--threads", 1) as served:
        for version in ("1.1.0", "1.2.0"):
            offer(machine, site, version)
            assert root("update", "--system", "--json").json()["models"][0]["version"] == version
        assert len(list(packs.glob("publishers/*/packs/*"))) == 3
        assert len(list(weights.rglob("*.gguf"))) == 3
        assert served.chat().usage.completion_tokens
    machine.bob("run", "acme", *HELLO, "--mode", "ultrafast")  # An account could not convert it.
    machine.shell(f"chmod a+rx {site.folder}")
    machine.bob("bundle", "acme", "--output", "drive", "--no-wheels")  # It reads TUF's files.
    root("rollback", "--system", "acme")
    root("rollback", "--system")
    assert machine.bob("show", "acme", "--json").json()["version"] == "1.1.0"
    assert machine.bob("run", "acme", *HELLO, "--json").json()["engine_version"] == "1.1.0"

    (engine,) = packs.glob("publishers/*/packs/1.1.0*/bin/llama-server")
    engine.write_bytes(b"changed")
    assert "`sudo veizik repair --system`" in machine.bob("run", "acme", *HELLO, code=4).err
    assert "`sudo veizik repair --system`" in root("verify", "--system", code=4).err
    machine.shell(f"chmod -R go= {SYSTEM}")
    root("repair", "--system")
    machine.bob("verify")
    machine.bob("status")
    secrets = f"find {SYSTEM}/state -name key.pem -o -name private | xargs stat -c %a"
    assert set(machine.shell(secrets).out.split()) == {"600", "700"}

    root("uninstall", code=2)
    root("uninstall", "--system", "--weights", "--activation")
    assert not list(machine.path(UNITS).rglob("veizik*"))
    assert not list(machine.path(SYSTEM).rglob("*.gguf"))
    assert machine.bob("status", "--json", code=70).json()["system"] is False


def test_an_accounts_own_engine_comes_first_until_it_is_uninstalled(machine, site):
    alice, origin = machine.alice, ("--source", site.folder / "1.0.0", "--root-sha256", site.root)
    machine.shell(f"chmod a+rx {site.folder}")
    alice("install", *origin)
    assert "cron" in machine.root("install", "--system", *origin).err
    assert alice("version", "--json").json()["engine_path"].startswith(str(alice.folder))
    assert "own engine is used" in alice("doctor", code=1).out
    assert alice("status", "--system", "--json", code=70).json()["system"]
    alice("uninstall")
    (publisher,) = alice.folder.rglob("publishers/*")
    (publisher / "packs" / ".left-by-a-kill").mkdir(parents=True)
    assert alice("version", "--json").json()["engine_path"].startswith(SYSTEM)


def test_a_machine_is_rolled_out_with_a_token_and_shares_homes(shared, site, tmp_path):
    owner = ("--key", site.key, "--password-stdin")
    token = shared.alice("enrolment", "create", "office", "--uses", 200, *owner, stdin=PASSWORD).out
    with machines.running(tmp_path, site.folder, homes=shared.alice.folder.parent) as second:
        second.write(POLICY, f'source = "{site.folder / "1.1.0"}"\nroot_sha256 = "{site.root}"')
        second.write("/run/veizik-token", token, 0o600)
        for _ in range(2):  # Configuration management runs the same steps again.
            second.root("install", "--system")
            second.root("activate", "--system", "--token-file", "/run/veizik-token")
            second.root("pull", "--system", "qwen35_0p8b", env=site.hub)
        machines_in_turn = (shared, second, shared)
        runs = [it.alice("run", "qwen35_0p8b", *HELLO, "--json").json() for it in machines_in_turn]
        assert [run["engine_version"] for run in runs] == ["1.0.0", "1.1.0", "1.0.0"]
        assert second.alice("device-id").out != shared.alice("device-id").out
    tokens = shared.alice("enrolment", "list", *owner, "--json", stdin=PASSWORD).json()
    assert tokens[0]["uses"] == 1


def test_a_running_systemd_is_told_of_the_timer(machine, site):
    machine.shell("mkdir -p /run/systemd/system")
    machine.write("/run/bin/systemctl", '#!/bin/sh\necho "$*" >> /run/calls\n', 0o755)
    env = {"PATH": f"/run/bin:{machine.root.env['PATH']}"}
    origin = ("--source", site.folder / "1.0.0", "--root-sha256", site.root)
    assert "cron" not in machine.root("install", "--system", *origin, env=env).err
    machine.root("uninstall", "--system", env=env)
    assert machine.path("/run/calls").read_text().splitlines() == [
        "daemon-reload",
        "start veizik-renew.timer",
        "stop veizik-renew.timer veizik-renew.service",
        "daemon-reload",
    ]
