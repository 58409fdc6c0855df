"""Starting, queueing, failing and stopping."""

import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace

import openai
import psutil
import pytest

from tests.support.damage import flip_a_bit
from tests.support.needs import wait_for
from tests.support.processes import has_ended
from tests.support.serving import HELLO, QWEN, error_of, read_all, serving
from veizik_installer.store import Store

ENDLESS = ("--context", "128k")  # A request with no limit then outlasts any test.


@contextmanager
def paused(process):
    """While the engine is stopped, no request can finish."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_it_says_where_it_runs_and_its_curl_line_works(reader):
    process = reader.start("serve", *QWEN, "--port", 0, "--context", 64, "--log-requests")
    try:
        banner = "".join(process.stdout.readline().decode() for _ in range(4))
        assert re.search(r"http://127\.0\.0\.1:\d+/v1\n.*CPU, 1 thread", banner)
        listening = psutil.Process(process.pid).net_connections()
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        assert not psutil.Process(process.pid).children()[0].net_connections()
        line = f"{banner.splitlines()[-1]} --noproxy '*'"
        answer = subprocess.run(line, shell=True, capture_output=True, check=True).stdout
        assert json.loads(answer)["usage"]["total_tokens"] == 64
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    finally:
        process.kill()
        log = process.communicate()[1].decode()
    assert "200 POST /v1/chat/completions" in log
    assert "Hello" not in log


def test_it_needs_an_engine(cli):
    cli("serve", *QWEN, code=6)


def test_a_bad_start_says_why(reader, tmp_path):
    def refused(*arguments, code):
        return reader("serve", "--port", 0, *arguments, code=code, timeout=60).err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused(*QWEN, "--port", taken.getsockname()[1], code=1)
    assert "--host" in refused(*QWEN, "--host", "0.0.0.0", code=2)
    assert "auto" in refused(*QWEN, "--context", "lots", code=2)
    assert "262,144" in refused(*QWEN, "--context", 300_000, code=2)
    assert "does not apply" in refused("smollm2_135m", "--reasoning", "on", code=2)
    assert "--keyfile" in refused(*QWEN, "--require-auth", code=2)
    keys = tmp_path / "keys"
    assert str(keys) in refused(*QWEN, "--require-auth", "--keyfile", keys, code=3)
    keys.write_text("# none yet\n\n")
    assert "holds no key" in refused(*QWEN, "--require-auth", "--keyfile", keys, code=3)


def test_keys_hosts_and_reasoning_follow_the_options(reader, tmp_path):
    (keys := tmp_path / "keys").write_text("first-key\nsecond-key\n")
    options = ("--require-auth", "--keyfile", keys, "--allow-host", "llm.example.test")
    more = ("--reasoning", "on", "--context", "auto", "--log-requests")
    with serving(reader, *QWEN, *options, *more, key="second-key") as served:
        assert served.chat().choices[0].message.reasoning_content
        assert served.started["context"] > 4096
        assert served.client.models.list().data[0].max_model_len == served.started["context"]
        with pytest.raises(openai.AuthenticationError) as refusal:
            served.client.with_options(api_key="first-key2").models.list()
        assert refusal.value.code == "invalid_api_key"

        del served.http.headers["Authorization"]
        assert served.http.get("/v1/models", headers={"x-api-key": "first-key"}).is_success
        assert served.http.get("/v1/models", headers={"x-api-key": "other"}).status_code == 401
        for response in (served.post(), served.http.get("/metrics"), served.http.get("/slots")):
            assert "missing" in error_of(response, 401, "invalid_api_key")
        proxied = {"Host": "llm.example.test", "Origin": "https://llm.example.test"}
        for path in ("/health", "/healthz", "/readyz"):
            assert served.http.get(path, headers=proxied).json() == {"status": "ok"}
        assert "-key" not in served.log


@pytest.fixture(scope="module")
def two_slots(reader):
    with serving(reader, *QWEN, *ENDLESS, "--slots", 2, "--queue", 1) as served:
        yield served


def test_requests_run_together_and_the_queue_is_bounded(two_slots):
    with paused(two_slots.engine):
        waiting = [two_slots.open_request(max_tokens=4) for _ in range(3)]
        two_slots.wait_for_metric("queued", 1)
        assert two_slots.metric("slots_busy") == 2
        response = two_slots.post()
        error_of(response, 503, "server_busy")
        assert response.headers["Retry-After"].isdigit()
        assert two_slots.http.get("/readyz").status_code == 200
    assert all('"completion_tokens": 4' in read_all(connection) for connection in waiting)
    assert two_slots.log.count("The queue is full") == 1


def test_200_calls_at_once_are_all_answered_by_default(qwen):
    async def ask_together():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        options = {"base_url": qwen.url, "api_key": "a", "max_retries": 0, "http_client": http}
        async with openai.AsyncOpenAI(**options) as client:
            ask = {"model": qwen.model, "messages": HELLO, "max_tokens": 1}
            return await asyncio.gather(
                *(client.chat.completions.create(**ask) for _ in range(200))
            )

    assert [reply.usage.completion_tokens for reply in asyncio.run(ask_together())] == [1] * 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request_and_no_other(two_slots, stream):
    with two_slots.open_request(stream=True) as stays:
        with two_slots.open_request(stream=stream):
            two_slots.wait_for_metric("slots_busy", 2)
            with two_slots.open_request(stream=stream):
                two_slots.wait_for_metric("queued", 1)
            two_slots.wait_for_metric("queued", 0)
        two_slots.wait_for_metric("requests_open", 1)
        # The engine has two slots, so this is answered only if it has dropped the other.
        assert two_slots.chat().usage.completion_tokens == 8
        assert two_slots.metric("slots_busy") == 1
        assert b"200 OK" in stays.recv(100)
    two_slots.wait_for_metric("requests_open", 0)
    assert two_slots.metric("slots_busy") == 0


def test_a_dead_engine_is_verified_and_started_again(user):
    with serving(user, *QWEN, *ENDLESS) as served:
        whole = served.open_request()
        stream = served.chat(max_tokens=None, stream=True, extra_body={"ignore_eos": True})
        served.wait_for_metric("slots_busy", 2)
        served.engine.kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert re.match(r"HTTP/1.1 503.*engine_unavailable", read_all(whole), re.DOTALL)
        served.wait_for_metric("engine_restarts_total", 1)
        served.wait_for_metric("ready", 1)
        assert served.chat().usage.completion_tokens == 8

        flip_a_bit(Store(user.home.data).require().path / "sbom.cdx.json")
        served.engine.kill()
        assert served.process.wait() == 4
        assert "sbom.cdx.json" in served.log


def test_it_outlives_a_logout_and_is_not_ready_while_its_engine_is_frozen(reader):
    runtime = tempfile.mkdtemp(dir="/tmp")  # pytest's own paths are too long for a socket.
    logged_in = replace(reader, extra_env=reader.extra_env | {"XDG_RUNTIME_DIR": runtime})
    with serving(logged_in, *QWEN) as served:
        engine = served.engine
        shutil.rmtree(runtime)
        assert served.post().status_code == 200

        with paused(engine):
            wait_for(lambda: served.http.get("/readyz").status_code == 503, "the freeze to show")
            assert "not responding" in error_of(served.post(), 503, "engine_unavailable")
        served.wait_for_metric("ready", 1)
        assert served.post().status_code == 200
        assert served.engine == engine


def test_half_a_header_is_cut_off_but_a_long_request_is_not(reader):
    with serving(reader, *QWEN, *ENDLESS) as served, served.open_request(stream=True):
        with socket.create_connection(("127.0.0.1", served.port), timeout=40) as half:
            half.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
            assert half.recv(1) == b""
        assert served.metric("slots_busy") == 1


def test_sigterm_lets_open_requests_finish(reader):
    with serving(reader, *QWEN, "--slots", 1) as served:
        engine = served.engine
        with paused(engine):
            waiting = [served.open_request(max_tokens=20, stream=way) for way in (True, False)]
            served.wait_for_metric("queued", 1)
            served.process.terminate()
            wait_for(lambda: "Finishing 2 open requests" in served.log, "the drain")
        assert all('"finish_reason": "length"' in read_all(each) for each in waiting)
        assert served.process.wait() == 0
        assert not engine.is_running()


def test_signals_that_come_together_count_as_one(reader):
    with serving(reader, *QWEN) as served:
        with paused(served.engine):
            waiting = served.open_request(max_tokens=20)
            served.wait_for_metric("slots_busy", 1)
            # Two of one kind would merge while the server is stopped.
            for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGCONT):
                served.process.send_signal(number)
            wait_for(lambda: "Finishing 1 open request." in served.log, "the drain")
        assert '"finish_reason": "length"' in read_all(waiting)
        assert served.process.wait() == 130


def test_a_second_signal_stops_at_once(reader):
    with serving(reader, *QWEN, *ENDLESS) as served:
        connection = served.open_request()
        served.wait_for_metric("slots_busy", 1)
        served.process.terminate()
        wait_for(lambda: "Finishing 1 open request." in served.log, "the drain")
        time.sleep(0.3)  # A quicker one counts as the first, repeated.
        served.process.terminate()
        assert "engine_unavailable" in read_all(connection)
        assert served.process.wait() == 0


def test_the_engine_dies_with_a_killed_server(reader):
    with serving(reader, *QWEN) as served:
        engine = served.engine
        served.process.kill()
    wait_for(lambda: has_ended(engine), "the engine to end")
