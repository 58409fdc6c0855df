"""`veizik chat` while this user's `veizik serve` runs."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGTERM, SIGTSTP

import psutil
import pytest

from tests.chat.test_session import Recorder, start
from tests.support.damage import flip_a_bit
from tests.support.needs import wait_for
from tests.support.processes import engine_of, has_ended
from veizik.chat import saved
from veizik.engine import control
from veizik.guard.engine import check_engine
from veizik_base.errors import MachineError

DENSE = "qwen35_0p8b"
ASK = ("chat", DENSE, "Hi", "--max-tokens", 4, "--temperature", 0, "--debug")
OWN_ENGINE = "debug: Starting "


@contextmanager
def server_of(user):
    with user.start("serve", "--port", 0, "--context", 512, "--json", stderr=None) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def requests_held(user):
    return sum(model["requests"] for model in user("ps", "--json").json())


@pytest.fixture(scope="module")
def served(world, tmp_path_factory):
    user = world.new_user(tmp_path_factory.mktemp("served"))
    with server_of(user) as process:
        yield user, process


def test_two_questions_cause_one_load_and_import_little(served):
    user, server = served
    first = user(*ASK)
    engine = engine_of(server)
    command = [sys.executable, "-X", "importtime", "-m", "veizik", *map(str, ASK), "--no-stdin"]
    second = subprocess.run(command, env=user.env, capture_output=True, text=True, check=True)
    assert OWN_ENGINE not in first.err + second.stderr
    assert engine_of(server) == engine
    imported = {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}
    assert "veizik.engine.client" in imported
    assert not imported & {
        "veizik.engine.server",
        "rich",
        "prompt_toolkit",
        "jsonschema",
        "requests",
    }

    own = user(*ASK, "--threads", 1)
    assert "--threads needs an engine of its own" in own.err
    assert OWN_ENGINE in own.err
    assert first.out == second.stdout == own.out != ""


def test_the_server_makes_room_for_a_long_text(served):
    result = served[0](*ASK, "--json", stdin="é" * 400)
    assert OWN_ENGINE not in result.err
    assert result.json()["prompt_tokens"] > 800


def test_an_idle_chat_holds_nothing_and_outlasts_an_unload(served):
    user, _ = served
    with start(user, DENSE) as chat:
        chat.ask("One", Recorder())
        wait_for(lambda: requests_held(user) == 0, "the chat to let go")
        user("stop", DENSE)
        chat.ask("Two", Recorder())
        assert not chat.engine.own
        assert len(chat.conversation.turns) == 2


def test_a_frozen_server_or_engine_is_passed_over(served):
    user, server = served
    user(*ASK)
    with frozen(server.pid):
        error = user(*ASK).err
    assert "did not answer" in error
    assert OWN_ENGINE in error
    with frozen(engine_of(server).pid):
        assert OWN_ENGINE in user(*ASK).err


def test_a_wait_for_the_server_ends_if_it_stops_answering(served):
    user, server = served
    answers = [False, True]
    for connection in control.connections(user.home):
        with frozen(server.pid), pytest.raises(MachineError):
            connection.ask(control.GetStatus(), control.Status, 0.01, answers.pop)
    assert answers == []


def test_a_server_of_another_version_is_passed_over(served, monkeypatch, caplog):
    monkeypatch.setattr(control, "__version__", "0.0.0")
    caplog.set_level("DEBUG", "veizik")
    with start(served[0], DENSE) as chat:
        assert chat.engine.own
    assert "passed over: it is veizik" in caplog.text


def test_chat_makes_its_own_checks_and_outlasts_the_server(user):
    with server_of(user) as server, start(user, DENSE) as chat:
        chat.ask("One", Recorder())
        assert not chat.engine.own
        (lease,) = user.home.state.rglob("lease.json")
        kept = lease.read_bytes()
        with frozen(server.pid):  # Asking it would leave a debug line.
            lease.unlink()
            refused = user.start(*ASK, "--no-stdin")
            assert b"passed over" not in refused.communicate()[1]
            assert refused.returncode == 70
            lease.write_bytes(kept)
        server.kill()
        server.wait()
        chat.ask("Two", Recorder())
        assert chat.engine.own
        assert len(chat.conversation.turns) == 2


def test_a_changed_engine_is_refused_though_the_server_has_the_model(user):
    with server_of(user):
        user(*ASK)
        flip_a_bit(check_engine(user.home).binaries.parent / "catalogue.json")
        assert not user("chat", DENSE, "Hi", code=4).out


def fork_of(process):
    """The process that runs a handed-over question. It alone shares the command's stdout."""

    def find():
        stdout = Path(f"/proc/{process.pid}/fd/1").readlink()
        for other in psutil.process_iter():
            with suppress(OSError):
                if (
                    other.pid != process.pid
                    and Path(f"/proc/{other.pid}/fd/1").readlink() == stdout
                ):
                    return other
        return None

    return wait_for(find, "the standby's fork")


def test_a_question_runs_in_the_standby_with_the_callers_streams_and_exit_code(served):
    user, _ = served
    with user.start("chat", DENSE, "--max-tokens", 4, "--json", stdin=subprocess.PIPE) as process:
        fork = fork_of(process)
        out, _ = process.communicate("Café?".encode())
    assert (process.returncode, json.loads(out)["generated_tokens"]) == (0, 4)
    assert saved.load_last(user.home).conversation.turns[0].question == "Café?"
    wait_for(lambda: has_ended(fork), "the fork to end")
    assert "nothing" in user("chat", "nothing", "Hi", code=2).err


@pytest.mark.parametrize(("number", "code"), [(SIGINT, 130), (SIGTERM, 143), (SIGKILL, -9)])
def test_the_standbys_fork_is_suspended_and_ended_with_its_caller(served, number, code):
    user, _ = served
    with user.start("chat", DENSE, stdin=subprocess.PIPE) as process:
        fork = fork_of(process)
        wait_for(lambda: user("ps", "--json").json(), "the model")
        process.send_signal(SIGTSTP)
        wait_for(lambda: fork.status() == psutil.STATUS_STOPPED, "the fork to stop")
        wait_for(
            lambda: psutil.Process(process.pid).status() == fork.status(), "the caller to stop"
        )
        process.send_signal(number)
        process.send_signal(SIGCONT)
        assert process.wait() == code
        wait_for(lambda: has_ended(fork), "the fork to end")


def test_a_caller_in_a_sandbox_is_not_handed_over_and_the_standby_ends_with_the_server(user):
    program = "import sys, veizik.cli.standby as it; sys.argv[1:] = ['version']; print(it.ask([]))"
    no_new_privileges = "import ctypes; ctypes.CDLL(None).prctl(38, 1, 0, 0, 0); "

    def outcome(first=""):
        command = [sys.executable, "-c", first + program]
        done = subprocess.run(command, env=user.env, input="", capture_output=True, text=True)
        return done.stdout.split()[-1]

    with server_of(user):
        wait_for(lambda: outcome() == "0", "the standby")
        assert outcome(no_new_privileges) == "None"
    wait_for(lambda: outcome() == "None", "the standby to end")
