"""The policy in /etc/veizik/policy.toml binds every way to an engine or a model."""

import json
import os
import re
import shutil
import socket
import sys
from contextlib import contextmanager

import pytest

from tests.site.steps import HELLO, POLICY, install
from tests.support import machines
from tests.support.serving import serving

RUN = ("run", "qwen35_0p8b", *HELLO)


@pytest.fixture(scope="module")
def _before(site, tmp_path_factory):
    with machines.running(tmp_path_factory.mktemp("before"), site.folder) as machine:
        install(machine.root, site, site.folder / "1.0.0", "--system", "qwen35_0p8b")
        machine.weights = shutil.copy(site.model.gguf("bf16"), machine.folder)
        machine.alice("import", "mine", machine.weights)
        yield machine


@pytest.fixture
def bound(_before):
    """A machine that was set up before it had a policy. Alice has imported `other` as `mine`."""
    yield _before
    _before.shell("rm -rf /etc/veizik /dev/log")


def refused(account, *arguments, **options):
    result = account(*arguments, code=74, **options)
    assert POLICY in result.err
    return result.err


@contextmanager
def listening(machine):
    """Yield a function that returns the fields of the next line in the machine's syslog."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(machine.path("/dev/log")))
        machine.path("/dev/log").chmod(0o666)
        log.setblocking(False)

        def read():
            (line,) = log.recv(1 << 16).decode("ascii").splitlines()
            fields = re.findall(r' (\w+)=("(?:[^"\\]|\\.)*")', line)
            assert len(dict(fields)) == len(fields)
            return {name: json.loads(value) for name, value in fields}

        yield read


def test_models_binds_every_way_to_start_or_fetch_one(bound):
    alice = bound.alice
    bound.write(POLICY, 'models = ["Other"]')
    alice.extra_env = {"XDG_CONFIG_HOME": bound.folder / "settings"}
    (bound.folder / "settings/veizik").mkdir(parents=True)
    (bound.folder / "settings/veizik/config.toml").write_text('[models.other]\nmodel="qwen35_0p8b"')
    try:
        assert "does not allow the model qwen35_0p8b" in refused(alice, "chat", "other", "Hello")
    finally:
        alice.extra_env = {}
    refused(alice, *RUN, "--weights", bound.weights)
    refused(alice, "run", "mine", *HELLO)
    refused(alice, "serve", "Qwen3.5-0.8B", "--port", 0)
    refused(alice, "quickstart", "--model", "qwen35_0p8b")
    refused(alice, "import", "new", bound.weights)
    refused(alice, "pull", "owner/repo")
    refused(bound.root, "pull", "--system", "acme")
    python = bound.account("alice", sys.executable)
    script = "import veizik\ntry: veizik.load('qwen35_0p8b')\nexcept Exception as e: print(repr(e))"
    assert python("-c", script).out.startswith(f"NotAllowedError('The policy in {POLICY}")


def test_a_forbidden_model_stays_so_under_another_name(bound):
    bound.write(POLICY, 'models = ["mine", "Qwen/Qwen3.5-0.8B"]')
    assert "the model other" in refused(bound.alice, "run", "mine", *HELLO)
    assert "[4/4]" in bound.alice("quickstart").err


def test_a_server_of_every_model_obeys_a_new_policy(bound):
    with serving(bound.alice) as served:
        bound.write(POLICY, "allow_import = false")
        assert POLICY in served.post(model="mine").text
        assert [each.id for each in served.client.models.list()] == ["qwen35_0p8b"]
        assert served.post(model="qwen35_0p8b").status_code == 200


def test_no_imports_binds_old_ones_too(bound):
    bound.write(POLICY, "allow_import = false")
    assert "veizik remove mine" in refused(bound.alice, "run", "mine", *HELLO)
    refused(bound.alice, "import", "new", bound.weights)
    refused(bound.alice, "import", "--from", "ollama")
    refused(bound.root, "pull", "--system", "owner/repo")
    unknown = bound.alice(*RUN, "--weights", bound.weights, code=4).err
    assert POLICY in unknown
    assert "veizik import" not in unknown


@pytest.mark.parametrize(
    "line", ['version = "1.1.0"', f'root_sha256 = "{"0" * 64}"', 'source = "github:acme/engine"']
)
def test_an_engine_from_before_the_policy_is_refused(bound, line):
    bound.write(POLICY, line)
    assert "`sudo veizik install --system`" in refused(bound.alice, *RUN)
    refused(bound.alice, "serve", "--port", 0, timeout=60)


def test_status_and_doctor_show_it(bound, site):
    bound.write(POLICY, f'source = "/another/mirror"\nroot_sha256 = "{site.root.upper()}"\n')
    assert bound.alice("status", "--json").json()["policy"]["root_sha256"] == site.root
    assert f"{POLICY}: source /another/mirror; root" in bound.alice("status").out
    assert re.search(f"pass +policy +{POLICY}", bound.alice("doctor").out)
    refused(bound.root, "update", "--system")
    bound.write(POLICY, 'version = "1.1.0"')
    assert re.search("failure +policy +The policy in", bound.alice("doctor", code=1).out)


def test_doctor_warns_of_a_policy_that_stops_everyone(bound):
    bound.write(POLICY, 'models = ["Qwen3.5-0.8B", "owner/repo", "othr"]', 0o600)
    report = bound.root("doctor").out
    assert f"chmod a+rX {POLICY}\n" in report
    assert "no model here is named othr\n" in report
    assert "allows Qwen3.5-0.8B, owner/repo, othr." in bound.root("models").err


def test_it_chooses_and_binds_the_engine(machine, site):
    root, source = machine.root, site.folder / "1.2.0"
    origin = f'source = "{source}/"\nroot_sha256 = "{site.root}"\n'
    machine.write(POLICY, origin + 'channel = "beta"')
    refused(root, "quickstart")
    assert "Run `veizik install`, which follows" in root(*RUN, code=6).err
    refused(root, "install", "--source", site.folder / "1.0.0")
    refused(root, "install", "--root-sha256", "0" * 64, "--replace-source")
    refused(root, "install", "--channel", "stable")
    assert root("install", "--hold", "--json").json()["engine_version"] == "2.0.0"

    machine.write(POLICY, origin + 'channel = "stable"')
    assert "requires channel stable" in refused(root, *RUN)
    refused(root, "update")
    assert root("install", "--json").json()["engine_version"] == "1.2.0"
    assert "no earlier version" in root("rollback", code=6).err

    machine.write(POLICY, origin + 'version = "1.1.0"')
    refused(root, "install", "--version", "1.2.0")
    assert root("update", "--check", "--json").json()["engine_offered"] == "1.1.0"
    assert root("update", "--json").json()["engine_version"] == "1.1.0"
    assert not root("update", "--check", "--json").json()["waiting"]
    refused(root, "rollback")
    machine.write(POLICY, origin + 'version = "9.0.0"')
    assert root("update", code=None).err.endswith("administrator about that.\n")
    machine.write(POLICY, 'source = "/elsewhere"')
    refused(root, "rollback")


@pytest.mark.parametrize(
    "damage",
    [
        f"touch {POLICY}",  # With root's umask, no one else can read it.
        f"touch {POLICY}; chmod 644 {POLICY}; chmod 700 /etc/veizik",
        f"ln -s /gone {POLICY}",
        f"mkfifo -m 644 {POLICY}",
    ],
)
def test_a_policy_that_cannot_be_read_stops_a_start(bound, damage):
    bound.shell(f"mkdir -m 755 /etc/veizik; {damage}")
    assert POLICY in bound.alice(*RUN, code=3).err


def test_a_wrong_policy_stops_the_commands(bound):
    bound.write(POLICY, "# Ours\nallow_imports = false\n")
    for command in (RUN, ["status"], ["install"], ["update"], ["pull", "other"], ["quickstart"]):
        assert f"{POLICY}, line 2: there is no key" in bound.root(*command, code=2).err


def test_starts_and_refusals_go_to_syslog_only_if_asked(bound):
    with listening(bound) as read:
        bound.write(POLICY, 'syslog = true\nmodels = ["qwen35_0p8b"]')
        run = bound.alice(*RUN, "--json").json()
        start = read()
        assert start.pop("sha256") in json.dumps(run)
        assert start == {
            "user": "alice",
            "uid": "61001",
            "outcome": "allowed",
            "model": "qwen35_0p8b",
            "engine": "1.0.0",
        }
        refused(bound.bob, "run", "other", *HELLO)
        assert POLICY in read()["reason"]
        name = 'x" outcome="allowed\n<14>é\x1b%s' + os.fsdecode(b"\xff")
        bound.bob("run", name, *HELLO, code=2)
        assert read().items() >= {"user": "bob", "outcome": "refused", "model": name}.items()

        bound.write(POLICY, "models = []")
        refused(bound.alice, *RUN)
        with pytest.raises(BlockingIOError):
            read()
    bound.write(POLICY, "syslog = true")
    bound.alice(*RUN)  # Nothing listens now.


def test_a_start_with_neither_imports_none_of_this(machine, site):
    install(machine.root, site, site.folder / "1.0.0", "qwen35_0p8b")
    python = machine.account("root", sys.executable)
    imports = python("-X", "importtime", "-m", "veizik", *RUN).err
    assert "veizik.guard.verify" in imports
    assert not re.findall(r"veizik\S*\.(?:syslog|systemd?)\b", imports)
