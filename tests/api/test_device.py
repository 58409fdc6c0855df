"""`veizik.Device`, against a real release, licence service and engine."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path

import openai
import psutil
import pytest

import veizik
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, Owner
from tests.support.enrolment import new_token
from tests.support.needs import wait_for
from tests.support.processes import has_ended

ROOT = Path(__file__).parents[2]
HELLO = {"model": "qwen35_0p8b", "messages": [{"role": "user", "content": "Hello"}]}


def example():
    return re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/user/python.md").read_text())[1]


@pytest.fixture(autouse=True)
def shared_cache(world, monkeypatch):
    monkeypatch.setenv("VEIZIK_CACHE", str(world.cache))


def test_the_example_application_goes_from_nothing_to_an_answer(vendor, cli, tmp_path):
    (home := tmp_path / "the app").mkdir()
    (home / "config.toml").write_text("threads = 1\n")
    done = subprocess.run(
        [sys.executable, "-c", example(), home, vendor.release, vendor.root, "acme", "Hello"],
        input=f"{vendor.daemon.issue()}\n{PASSWORD}\n",
        env=cli.env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"Fetching acme.*: ([\d,]{7,}) of \1\n", done.stdout)
    assert "Answer:" in done.stdout
    assert not cli.folder.exists()


def test_a_type_checker_sees_real_types(tmp_path):
    mistakes = """
a: int = veizik.Device().status().state
b: int = veizik.Device().serve("acme").url
c: int = veizik.Device().models()[0].key
d: int = veizik.load("acme")("Hello")
e: int = veizik.Device().load("acme").create_chat_completion([], stream=True)
veizik.load("acme", mode=3)
veizik.Device().pull("acme", on_progress=lambda done: None)
"""
    # Checking the types of `openai` would take most of the time.
    program = example().replace("from openai import OpenAI", "from typing import Any\nOpenAI: Any")
    (tmp_path / "app.py").write_text(program + mistakes)
    check = ("--strict", "--disable-error-code", "misc", "--cache-dir", ROOT / ".mypy_cache/app")
    command = [sys.executable, "-m", "mypy", *check, "app.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    first = program.count("\n") + 2
    wrong = {int(line) for line in re.findall(r"app.py:(\d+): error", said)}
    assert wrong == set(range(first, first + 7)), said


def test_two_devices_keep_apart_and_print_nothing(vendor, tmp_path, capfd):
    before = dict(os.environ)
    first, second = veizik.Device(tmp_path / "first"), veizik.Device(str(tmp_path / "second"))
    assert first.install(vendor.release, vendor.root).changed
    assert (first.status().reason, second.status().reason) == ("not_activated", "no_engine")
    second.install(str(vendor.release), vendor.root)
    key = vendor.daemon.issue(plan="small", expires="1d")
    with pytest.raises(veizik.UnavailableError):
        first.activate(key=key, password="not the password")
    assert first.activate(token=new_token(vendor.daemon, key)).plan == "small"

    other, owner = vendor.daemon.issue(plan="large"), Owner(vendor.daemon.url)
    approved = second.activate(on_approval=lambda url, code: owner.sign_in(other).decide(code))
    assert (approved.plan, first.status().plan) == ("large", "small")
    assert (first.deactivate().state, second.status().state) == ("inactive", "active")
    assert (dict(os.environ), capfd.readouterr()) == (before, ("", ""))

    command = Cli(tmp_path / "second")
    assert json.loads(json.dumps(asdict(second.status()))) == command("status", "--json").json()
    assert [asdict(model) for model in second.models()] == command("models", "--json").json()


def test_update_brings_a_pulled_model_to_its_next_version(vendor, tmp_path):
    device = veizik.Device(tmp_path)
    device.install(vendor.release, vendor.root)
    assert device.pull("acme").version == "1.0.0"
    assert not device.update().changed
    vendor.sell("acme", "1.1.0", private=False)
    steps = []
    assert device.update(lambda *step: steps.append(step)).models == {"acme": "1.1.0"}
    assert any("acme" in label and done == total for label, done, total in steps)


@pytest.mark.parametrize(
    "call",
    [
        lambda device: device.activate(),
        lambda device: device.activate(key="a key"),
        lambda device: device.activate(token="not a token"),
        lambda device: device.activate(key="a key", password="word", on_approval=print),
        lambda device: device.install(source=3),
        lambda device: device.pull(None),
        lambda device: device.serve(None),
        lambda device: device.serve("acme", context="8k"),
        lambda device: veizik.Device(""),
    ],
)
def test_a_wrong_call_is_a_usage_error(tmp_path, call):
    with pytest.raises(veizik.UsageError):
        call(veizik.Device(tmp_path))


def test_a_server_that_cannot_start_raises_the_documented_error(world, reader, tmp_path):
    inactive = world.new_user(tmp_path / "inactive", activated=False)
    for home, model, error in (
        (tmp_path / "empty", "qwen35_0p8b", veizik.UnavailableError),
        (inactive.folder, "qwen35_0p8b", veizik.NotActivatedError),
        (reader.folder, "qwen35_0p9b", veizik.UsageError),
    ):
        with pytest.raises(error) as raised:
            veizik.Device(home).serve(model)
        assert raised.value.hint


def test_the_server_is_this_programs_alone_and_ends_with_the_block(reader):
    started, others = [], psutil.Process().children(recursive=True)
    # The thread ends before the server is used, as a worker of a window does.
    device = veizik.Device(reader.folder)
    thread = threading.Thread(target=lambda: started.append(device.serve("qwen35_0p8b")))
    thread.start()
    thread.join()
    with started[0] as server:
        processes = [it for it in psutil.Process().children(recursive=True) if it not in others]
        assert "llama-server" in [process.name() for process in processes]
        assert server.url.startswith("http://127.0.0.1:")
        assert server.key not in repr([server, *((it.cmdline(), it.environ()) for it in processes)])
        assert server.url not in reader("ps", "--json").out
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=server.url, api_key="another").chat.completions.create(**HELLO)

        create = openai.OpenAI(base_url=server.url, api_key=server.key).chat.completions.create
        schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
        reply = create(**HELLO, response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads(reply.choices[0].message.content) in ("yes", "no")
        unread = create(**HELLO, stream=True, extra_body={"ignore_eos": True})
    assert all(map(has_ended, processes))
    unread.close()
    server.close()


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_server_ends_with_the_program(reader, ending):
    # A fork, such as a worker of `multiprocessing`, keeps the program's pipes open.
    program = """
import os, sys, veizik
veizik.Device().serve("qwen35_0p8b")
if os.fork() == 0:
    os.read(int(sys.argv[1]), 1)
    os._exit(0)
print(flush=True)
input()
"""
    waiting, release = os.pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [waiting]}
    command = [sys.executable, "-c", program, str(waiting)]
    with (
        os.fdopen(waiting),
        os.fdopen(release, "w"),
        subprocess.Popen(command, env=reader.env, **pipes) as app,
    ):
        app.stdout.readline()
        family = psutil.Process(app.pid).children(recursive=True)
        (engine,) = (process for process in family if process.name() == "llama-server")
        server, folder = engine.parent(), Path(engine.cwd())
        if ending == "kill":
            app.send_signal(signal.SIGKILL)
        else:
            os.write(app.stdin.fileno(), b"\n")
        wait_for(lambda: has_ended(server) and has_ended(engine), "the server to end")
    assert not folder.exists()
