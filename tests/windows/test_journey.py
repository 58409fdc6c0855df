"""A customer's whole journey under Wine, in order: each test leaves the machine to the next."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import httpx
import pytest

from tests.support import minilm, tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.hub import FakeHub
from tests.support.needs import wait_for
from tests.support.starting import guard
from tests.support.windows_shop import FOR_WINDOWS, selling
from tests.support.wine import windows_path

FRANCE = "The capital of France is"
QUESTION = "What is the capital of France?"
PROGRAM = """\
import requests, veizik

device = veizik.Device()
print(device.status().state)
with device.serve("acme") as server:
    headers = {"Authorization": f"Bearer {server.key}"}
    print(requests.get(f"{server.url}/models", headers=headers).status_code)
llm = veizik.load("acme")
print(llm("The capital of France is", max_tokens=3, temperature=0)["choices"][0]["text"])
"""
POST = "import json, requests as r, sys; print(r.post(sys.argv[1], json=json.load(sys.stdin)).text)"


@pytest.fixture(scope="module")
def weights(reader):
    return guard(reader.home, "smollm2_135m").weights.model.path


@pytest.fixture(scope="module")
def shop(weights, tmp_path_factory):
    with selling(tmp_path_factory.mktemp("shop"), weights) as shop:
        yield shop


@pytest.fixture(scope="module")
def veizik(shop, machine):
    (temporary := shop.folder / "临时, files").mkdir()
    for name in ("TEMP", "TMP"):
        machine.program(["reg", "add", r"HKCU\Environment", "/f"])("/v", name, "/d", temporary)
    return shop.customer(machine)


@pytest.fixture(scope="module")
def home(machine):
    return machine.local / "veizik"


@pytest.fixture
def python(veizik, home):
    """The client's Python. Unlike the launcher, it is the process that a signal must reach."""
    return min(home.glob("data/publishers/*/clients/*/python/python.exe"))


def engines(machine):
    """Return the command lines of this machine's engines."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            line, variables = ((process / name).read_bytes() for name in ("cmdline", "environ"))
        except OSError:
            continue
        if b"llama-server.exe" in line and bytes(machine.prefix) in variables:
            found.append(line.decode().split("\0"))
    return found


def test_a_customer_installs_activates_and_gets_an_answer(shop, veizik, home):
    shop.pack("1.5.0")  # This is for Linux.
    shop.publish("release")
    assert veizik("install", "--json").json()["engine_version"] == "1.0.0"
    assert not list(home.rglob("llama-cli.exe"))
    veizik("pull", "acme", code=70)
    shop.activate(veizik)
    status = veizik("status", "--json").json()
    assert status["state"] == "active" and not list(home.rglob("key.pem"))  # It is in the vault.
    assert veizik("devices", "--json").json()[0]["this_device"]
    veizik("pull", "acme")
    (home / "config.toml").write_bytes(b"\xef\xbb\xbfthreads = 1\r\n")
    assert "Paris" in veizik("run", "acme", FRANCE, "--tokens", 4, "--temperature", 0).out
    answer = veizik("chat", "acme", "--temperature", 0, "--max-tokens", 20, stdin=QUESTION).out
    assert "Paris" in answer and "\r" not in answer
    checks = {it["name"]: it for it in veizik("doctor", "--json").json()}
    assert "your files and the network" in checks["sandbox"]["detail"]
    assert "acme" in veizik("fit", "acme").out


def test_a_run_resumes_in_a_long_folder_with_the_same_text(veizik, machine, python, tmp_path):
    out = tmp_path.joinpath("résultats 结果", *["long name " * 9 + "end"] * 3)
    options = (
        "A poem:\n",
        "--temperature",
        0,
        "--tokens",
        200,
        "--checkpoint-every",
        4,
        "--out",
        out,
    )
    with machine.program([python, "-m", "veizik"]).start(
        "run", "acme", *options, "--name", "First"
    ) as run:
        wait_for(lambda: list(out.glob("First/checkpoint/state-??*.bin")), "a later checkpoint")
        run.kill()
    wait_for(lambda: not engines(machine), "the engine to end with its parent")
    assert not (out / "First/run.json").exists()
    veizik("run", "acme", *options, "--name", "First", "--resume")
    veizik("run", "acme", *options, "--name", "unbroken")
    text = (out / "First/gen.txt").read_bytes()
    assert text == (out / "unbroken/gen.txt").read_bytes() and b"\n" in text and b"\r" not in text
    assert "is the same as" in veizik("run", "acme", *options, "--name", "FIRST", code=2).err
    assert "plain folder name" in veizik("run", "acme", *options, "--name", "CON", code=2).err


def test_a_changed_or_added_file_stops_the_start(veizik, home):
    [binaries] = home.glob("data/publishers/*/packs/*/bin")
    shutil.copy(binaries / "ggml.dll", binaries / "version.dll")
    assert "added: bin/version.dll" in veizik("run", "acme", "Hi", code=4).err
    (binaries / "version.dll").unlink()
    flip_a_bit(binaries / "llama.dll")
    assert "changed: bin/llama.dll" in veizik("run", "acme", "Hi", code=4).err
    assert veizik("repair", "--json").json()["changed"]


def test_the_engine_takes_no_dll_or_setting_from_the_account(veizik, machine, home, tmp_path):
    [binaries] = home.glob("data/publishers/*/packs/*/bin")
    for name in ("ggml-cpu-x64.dll", "ggml.dll", "libwinpthread-1.dll"):
        shutil.copy(binaries / "ggml-cpu-haswell.dll", tmp_path / name)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\nctx-size = nonsense\n")
    for folder in (machine.local.with_name("Roaming"), machine.prefix / "drive_c/ProgramData"):
        shutil.copytree(tmp_path / "llama.cpp", folder / "llama.cpp")
    with machine.program([binaries / "llama-server.exe"]).start("--version") as bare:
        assert b"using config file" in bare.stderr.readline()
        bare.kill()
    env = {"WINEPATH": windows_path(tmp_path)}
    done = veizik("run", "acme", FRANCE, "--tokens", 4, "--temperature", 0, cwd=tmp_path, env=env)
    assert "Paris" in done.out


def test_imports_have_names_that_no_file_may_have(veizik, machine, tmp_path):
    model = tiny_qwen.dense()
    stored = machine.local.parents[1] / ".lmstudio/models/me/Tiny-GGUF/tiny-q8_0.gguf"
    stored.parent.mkdir(parents=True)
    shutil.copy(model.gguf(), stored)
    veizik("import", "--from", "lmstudio")
    veizik("import", "CON", stored)
    with FakeHub() as hub:
        hub.add("me/other", {"other-q8_0.gguf": model.gguf().read_bytes()})
        env = {name: text for name, text in hub.env(tmp_path).items() if "/huggingface" not in text}
        veizik("pull", "me/other", env=env)
    names = {it["key"] for it in veizik("list", "--json").json()}
    assert names >= {"con", "tiny:q8_0", "other:q8_0"}
    assert (
        veizik("chat", "tiny:q8_0", "Hi", "--max-tokens", 2, "--json").json()["model"]
        == "tiny:q8_0"
    )
    veizik("remove", "other:q8_0")
    assert not list(machine.local.parents[1].glob(".cache/**/*.gguf"))
    veizik(
        "import", "vectors", shutil.copytree(minilm.checkpoint("minilm_l6"), tmp_path / "minilm")
    )
    assert len(json.loads(veizik("embed", "vectors", stdin="é\r\n").out)) == 384


def test_ctrl_c_exits_130(machine, python):
    direct = machine.program([python, "-m", "veizik"])
    with direct.start("run", "acme", "One, two,", "--tokens", 2000, "--temperature", 0) as run:
        assert run.stdout.read(1) and engines(machine)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
    assert not engines(machine)


def test_the_python_api_works_from_the_client(machine, python):
    state, status, text = machine.program([python, "-c"])(PROGRAM).out.splitlines()
    assert (state, status) == ("active", "200") and "Paris" in text


def test_everything_updates_while_a_server_answers(shop, veizik, machine, home, python, weights):
    # Under Wine the server keeps the pipes of Linux open, so their end is not waited for.
    with veizik.start("serve", "--detach", "--port", 0, "--json") as starter:
        url = json.loads(starter.stdout.readline())["url"]
        assert starter.wait(60) == 0
    body = {"model": "acme", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}

    # Wine finds a connection's process in /proc, slowly, and misses some on a busy machine.
    def says(words, program, *arguments, **options):
        def output():
            done = program(*arguments, code=None, **options)
            return done.out + done.err

        wait_for(lambda: words in output(), words, 120)

    def ask():
        poster = machine.program([python, "-c", POST, f"{url}/chat/completions"])
        says("Paris", poster, stdin=json.dumps(body))

    ask()
    # To Wine, this process is none of the account's.
    assert httpx.post(f"{url}/chat/completions", json=body, timeout=60).status_code == 403
    says("running server answers", veizik, "--debug", "chat", "acme", "Hi", "--max-tokens", 2)
    says("acme", veizik, "ps")
    assert "veizik stop" in veizik("remove", "acme", code=1).err
    # The folder of a run that was killed stays for a minute.
    addresses = shop.folder.glob("临时, files/veizik-engine-*/engine.sock")
    address = max(addresses, key=lambda it: it.stat().st_mtime)
    port, key = map(json.loads(address.read_bytes()).get, ("port", "key"))
    assert httpx.get(f"http://127.0.0.1:{port}/props").status_code == 401
    assert len(key) == 64 and not any(key in word for line in engines(machine) for word in line)
    for held in (next(home.rglob(name)) for name in ("acme-*.gguf", "llama_cpp/llama.py")):
        writer = machine.program([python, "-c", "import sys; open(sys.argv[1], 'r+b')"])
        assert "PermissionError" in writer.start(held).communicate()[1].decode()

    shop.pack_for_windows("1.1.0")
    shop.publish("client", "--version", "1.1.0", *FOR_WINDOWS)
    (newer := shop.folder / "newer.gguf").write_bytes(weights.read_bytes() + bytes(32))
    shop.publish("model", "add", "acme", newer, "--version", "1.1.0")
    shop.publish("release")
    with veizik.start("update") as update:
        assert update.wait(400) == 0, update.stderr.read1()
    version = veizik("version", "--json").json()
    assert (version["client_version"], version["engine_version"]) == ("1.1.0", "1.1.0")
    ask()
    says(url, veizik, "stop")
    assert not engines(machine)
    veizik("rollback", "--client")
    assert veizik("version", "--json").json()["client_version"] == "1.0.0"


def test_the_selftest_gets_the_right_results(veizik, tmp_path):
    done = veizik("selftest", "acme", "--output", tmp_path / "record.json", code=None)
    # Wine's own libraries count as the engine's memory, and are more than this small plan spares.
    assert done.code == 0 or re.search(r"CPU failed: it took [\d.]+ MB of memory, [^;]*$", done.out)
    assert "windows-x86_64" in (tmp_path / "record.json").read_text()


@pytest.mark.parametrize("command", ["publish init", "install --system", "serve --systemd-unit"])
def test_what_stays_on_linux_says_so_in_one_line(veizik, command):
    [line] = veizik(*command.split(), code=2).err.splitlines()
    assert line.endswith("works only on Linux.")


def test_uninstall_leaves_no_program(veizik, machine, home):
    registry = machine.program(["reg", "query", r"HKCU\Environment"])
    assert r"Programs\veizik\bin" in registry().out
    with veizik.start("uninstall", "--weights", "--activation") as removal:
        assert removal.wait(120) == 0, removal.stderr.read1()
    assert r"Programs\veizik\bin" not in registry().out

    def left():
        return [name for *_, names in os.walk(machine.local) for name in names]

    wait_for(lambda: not re.search(r"\.(exe|gguf)", " ".join(left())), "the deletion", 180)
