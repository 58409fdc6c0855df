"""Runs every command in docs/vendor/publishing.md with the real daemon, engine and client."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tests.installer.vendor import SCRIPT_TOOLS
from tests.support.cli import EXECUTABLE, Cli
from tests.support.github import GitHub
from tests.support.hub import FakeHub
from tests.support.starting import guard

MANUAL = Path(__file__).parents[2] / "docs/vendor/publishing.md"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def commands(text):
    return "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).splitlines()


def test_the_first_answer_takes_at_most_ten_commands():
    lines = commands(MANUAL.read_text())
    assert next(n for n, line in enumerate(lines, 1) if line.startswith("veizik run")) <= 10


def test_the_manual_takes_a_vendor_from_nothing_to_a_customers_run(world, reader, tmp_path):
    *lines, one_line = commands(MANUAL.read_text())
    # SmolLM2's real weights stand for the vendor's. Each version ends in another byte.
    weights = guard(reader.home, "smollm2_135m").weights.model.path.read_bytes()
    digests = []
    for number, name in enumerate(("model.gguf", "model-v2.gguf", "model-v3.gguf")):
        (tmp_path / name).write_bytes(data := weights[:-1] + bytes([weights[-1] ^ number]))
        digests.append(hashlib.sha256(data).hexdigest())
    cli = Cli(tmp_path / "home", {"VEIZIK_CACHE": world.cache})
    cli.folder.mkdir()
    (cli.folder / "config.toml").write_text("threads = 1\n")
    blanks, ran = {"8700": free_port()}, []
    with ExitStack() as stack:
        github, hub = stack.enter_context(closing(GitHub())), stack.enter_context(FakeHub())
        cli.extra_env |= github.env | {
            "PATH": f"{Path(EXECUTABLE).parent}:{cli.env['PATH']}",
            "GITHUB_TOKEN": github.token,
            "VEIZIK_KEY_PASSPHRASE": "long enough",
            "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
        }
        for line in lines:
            command = re.sub(
                r"\b(8700|HEX|KEY|FINGERPRINT)\b", lambda found: blanks[found[0]], line
            )
            name = " ".join(command.split()[1:3])
            if name == "licensing serve":
                daemon = stack.enter_context(cli.start(*shlex.split(command)[1:], cwd=tmp_path))
                stack.callback(daemon.terminate)
                assert daemon.stdout.readline().startswith(b"Listening")
                continue
            # Packing asks the Hub about every model; the stand-in knows none, and says so at once.
            extra = hub.env(tmp_path) if name == "publish pack" else {}
            env = cli.env | {key: str(value) for key, value in extra.items()}
            done = subprocess.run(
                ["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            if name == "run acme-chat":
                assert "Paris" in done.stdout
                ran.append(guard(cli.home, "acme-chat").weights.model.sha256)
            if name == "publish init":
                blanks["HEX"] = re.search(r"root_sha256: (\w+)", done.stdout)[1]
            if name == "licensing rotate-key":
                blanks["FINGERPRINT"] = re.search(r"--revoke-signing-key (\w+)", done.stderr)[1]
            if name == "licensing issue":
                blanks["KEY"] = re.search(r"[A-Z0-9]+(-[A-Z0-9]+){3,}", done.stdout)[0]
            if "--to github:" in command:
                told = done.stdout

        assert ran == digests[:2]
        assert cli("status", "--json", code=70).json()["reason"] == "key_revoked"
        cli("run", "acme-chat", "Hello", "--tokens", "1")
        assert guard(cli.home, "acme-chat").weights.model.sha256 == digests[2]
        assert cli("status", "--json").json()["state"] == "active"
        assert cli("version", "--json").json()["engine_version"] == "1.0.1"

        one_line = one_line.replace("https://github.com", github.env["VEIZIK_GITHUB_URL"])
        assert f"Customers run: {one_line}\n" in told
        customer = customer_after(one_line, tmp_path / "customer", github)
        password = (tmp_path / "password.txt").read_text()
        customer("install", "acme-chat", "--key", blanks["KEY"], "--password-stdin", stdin=password)
        question = ("run", "acme-chat", "The capital of France is", "--tokens", 8, "--threads", 1)
        assert "Paris" in customer(*question).out

        vendor = ("--state", tmp_path / "vendor", "--offline-keys", tmp_path / "drive")
        cli("publish", "client", *vendor, "--version", "1.1.0")
        cli("publish", "release", *vendor)
        assert customer("version", "--json").json()["client_version"] == "1.0.0"
        customer("update")
        versions = customer("version", "--json").json()
        assert (versions["client_version"], versions["engine_version"]) == ("1.1.0", "1.0.1")
        assert "Paris" in customer(*question).out

        server = customer("serve", "--detach", "--port", 0, "--json").json()
        try:
            said = customer("uninstall").err
            assert f"Stopped the server at {server['url']}" in said and "in use" not in said
        finally:
            with suppress(ProcessLookupError):
                os.kill(server["pid"], signal.SIGKILL)


def customer_after(line, home, github):
    """Run the line in an empty home, with no Python on the PATH. Return the installed command."""
    (tools := home / "tools").mkdir(parents=True)
    for tool in (*SCRIPT_TOOLS, "curl"):
        (tools / tool).symlink_to(shutil.which(tool))
    env = github.env | {"HOME": str(home), "PATH": str(tools), "VEIZIK_CACHE": str(home / "cache")}
    customer = Cli(home / "veizik", env, "sh")
    assert "export PATH=" in customer("-c", line).err
    return Cli(customer.folder, env, str(home / ".local/bin/veizik"))
