"""`serve` with no model: loading, unloading, and the commands that talk to it."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.dialects import anthropic_error, message, respond
from tests.support.needs import wait_for
from tests.support.processes import has_ended
from tests.support.serving import HELLO, error_of, read_all, serving
from veizik.engine import control
from veizik_base.errors import VeizikError

SETTINGS = """
threads = 1
[models.one]
context = 512
[models.two]
context = 512
[models.terse]
model = "one"
context = 128
system = "Answer in as few words as you can."
temperature = 0
"""


def with_models(world, folder):
    user = world.new_user(folder, pulled=False)
    for name in ("one", "two"):
        user("import", name, tiny_qwen.dense().gguf())
    (user.folder / "config.toml").write_text(SETTINGS)
    return user


@pytest.fixture(scope="module")
def owner(world, tmp_path_factory):
    return with_models(world, tmp_path_factory.mktemp("owner"))


@pytest.fixture(scope="module")
def server(owner):
    with serving(owner, "--max-models", 1, "--allow-origin", "app://obsidian.md") as served:
        yield served


def ask(home, request, kind):
    """Send a request on the private socket, which is quicker than a command."""
    for connection in control.connections(home):
        return connection.ask(request, kind, None)
    raise AssertionError("No server is running.")


def loaded(user):
    return [row.model for row in ask(user.home, control.GetStatus(), control.Status).models]


@pytest.fixture
def served(server, owner):
    """The shared server, with no model loaded."""
    for name in loaded(owner):
        ask(owner.home, control.Stop(name), control.Stopped)
    return server


def engines(served):
    return psutil.Process(served.process.pid).children()


def test_it_lists_what_is_here_and_loads_nothing(served):
    names = {model.id for model in served.client.models.list()}
    assert {"one", "two", "terse"} <= names
    assert "qwen35_9b" not in names
    assert "veizik pull qwen35_9b" in error_of(
        served.post(model="Qwen3.5-9B"), 404, "model_not_found"
    )
    assert "one, two" in error_of(served.post(model="gpt-4"), 404, "model_not_found")
    assert "names no model" in error_of(served.post(), 400, "invalid_value")
    assert not engines(served)


def test_requests_that_arrive_together_cause_one_load(served, owner):
    before = served.metric("model_loads_total")
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: served.post(model="one"), range(8)))
    assert [reply.status_code for reply in replies] == [200] * 8
    assert served.metric("model_loads_total") == before + 1

    (row,) = owner("ps", "--json").json()
    assert (row["model"], row["devices"], row["context"]) == ("one", ["CPU"], 512)
    assert row["memory_bytes"] > 0 and row["idle_seconds"] >= 0
    assert "Unloaded one." in owner("stop", "ONE").out
    assert not engines(served)
    assert "not loaded" in owner("stop", "one").err
    assert "Did you mean one?" in owner("stop", "onne", code=2).err


def test_an_alias_with_a_smaller_context_joins_a_load_that_has_begun(served, owner):
    before = served.metric("model_loads_total")
    with control.hold(owner.home, control.Hold("two")):  # It keeps the load waiting.
        first = served.open_request(model="one", max_tokens=2)
        served.wait_for_metric("requests_open", 2)
        second = served.open_request(model="terse", max_tokens=2)
        served.wait_for_metric("requests_open", 3)
    assert all("200 OK" in read_all(each) for each in (first, second))
    assert served.metric("model_loads_total") == before + 2


def test_an_alias_shares_the_engine_and_has_its_own_settings(served):
    plain = served.chat(model="one")
    engine = served.engine
    terse = [served.post(model="terse", max_tokens=30).json() for _ in range(2)]
    assert served.engine == engine
    assert terse[0]["choices"] == terse[1]["choices"]
    assert served.client.models.retrieve("terse").max_model_len == 128
    unlimited = served.post(model="terse", max_tokens=None, ignore_eos=True).json()
    assert unlimited["usage"]["total_tokens"] == 128
    assert terse[0]["usage"]["prompt_tokens"] > plain.usage.prompt_tokens


def test_max_tokens_is_a_ceiling_and_a_long_prompt_is_refused(served):
    for path, fields in (("/v1/chat/completions", {}), ("/v1/completions", {"prompt": "Hello"})):
        reply = served.post(path, model="one", max_tokens=100_000, ignore_eos=True, **fields).json()
        assert reply["usage"]["total_tokens"] == 512
        assert reply["choices"][0]["finish_reason"] == "length"
    long = [{"role": "user", "content": "many words " * 600}]
    error_of(served.post(model="one", messages=long), 400, "context_length_exceeded")


def test_responses_and_messages_load_a_model_and_follow_its_settings(served):
    counted = served.post("/v1/messages/count_tokens", model="terse").json()["input_tokens"]
    assert counted == served.chat(model="terse", reasoning_effort="none").usage.prompt_tokens
    fields = {"model": "terse", "ignore_eos": True, "reasoning_budget_tokens": 0}
    response = respond(served, True, max_output_tokens=32_000, **fields)
    assert (response.status, response.usage.total_tokens) == ("incomplete", 128)
    assert response.usage.input_tokens == counted
    reply = message(served, True, max_tokens=32_000, **fields)
    assert reply.stop_reason == "model_context_window_exceeded"
    # A request's own system message takes the place of the configured one.
    assert respond(served, instructions="A", **fields).usage.input_tokens < counted
    anthropic_error(served.post("/v1/messages", model="claude"), 404, "not_found_error")


def test_a_busy_model_finishes_before_it_makes_room_and_starves_nobody(served, owner):
    served.chat(model="one")
    first = served.engine
    first.suspend()
    try:
        running = served.open_request(model="one", max_tokens=20)
        served.wait_for_metric("slots_busy", 1)
        other = served.open_request(model="two", max_tokens=2)
        wait_for(lambda: "two waits for one" in served.log, "the eviction to begin")
        later = served.open_request(model="one", max_tokens=2)
        served.wait_for_metric("requests_open", 3)
        assert served.metric("slots_busy") == 1
        assert engines(served) == [first]
    finally:
        first.resume()
    assert '"completion_tokens": 20' in read_all(running)
    assert all("200 OK" in read_all(each) for each in (other, later))
    assert loaded(owner) == ["one"]
    assert has_ended(first)


def test_a_killed_engine_is_loaded_again_by_the_next_request(served, owner):
    served.chat(model="one")
    served.engine.kill()
    wait_for(lambda: not loaded(owner), "the engine's end to be noticed")
    assert served.post(model="one").status_code == 200


def test_models_come_change_and_go_while_it_runs(served, owner, tmp_path):
    weights = tmp_path / "three.gguf"
    weights.write_bytes(tiny_qwen.dense().gguf().read_bytes())
    (owner.folder / "config.toml").write_text(f"{SETTINGS}[models.three]\ncontext = 256\n")
    owner("import", "three", weights)
    before = served.chat(model="three").system_fingerprint

    owner("import", "three", tiny_qwen.moe().gguf())
    assert served.chat(model="three").system_fingerprint != before

    owner("import", "three", weights)
    flip_a_bit(weights)
    assert str(tmp_path) not in error_of(served.post(model="three"), 503, "model_unavailable")
    assert str(weights) in served.log

    owner("import", "three", tiny_qwen.dense().gguf())
    served.chat(model="three")
    owner("remove", "three")
    error_of(served.post(model="three"), 404, "model_not_found")
    wait_for(lambda: not engines(served), "the removed model to be unloaded")


def test_a_mistake_in_the_settings_is_not_blamed_on_the_request(served, owner):
    settings = owner.folder / "config.toml"
    settings.write_text("threads = ")
    try:
        assert str(settings) not in error_of(served.post(model="one"), 503, "model_unavailable")
        assert f"one was not loaded. {settings}" in served.log
    finally:
        settings.write_text(SETTINGS)


def test_a_refused_hold_leaves_no_traceback_in_the_log(served, owner):
    with (
        pytest.raises(VeizikError, match="nosuch"),
        control.hold(owner.home, control.Hold("nosuch")),
    ):
        pass
    assert served.post(model="one").status_code == 200
    assert "Traceback" not in served.log


def test_a_held_model_stays_until_its_holder_lets_go(served, owner):
    before = served.metric("model_loads_total")
    with control.hold(owner.home, control.Hold("one", context=1024)) as (engine, _):
        assert engine.context == 1024
        assert served.metric("model_loads_total") == before + 1
        assert Path(engine.socket).is_socket()
        waiting = served.open_request(model="two", max_tokens=2)
        served.wait_for_metric("requests_open", 2)
        assert [each.cwd() for each in engines(served)] == [str(Path(engine.socket).parent)]
    assert "200 OK" in read_all(waiting)


@pytest.mark.parametrize("model", ["one", "two"])
def test_a_suspended_holder_keeps_no_request_waiting(served, owner, model):
    program = (
        "import os, signal; from veizik.engine import control; from veizik.site import Site\n"
        "with control.hold(Site.locate(), control.Hold('two')):\n"
        "    os.kill(os.getpid(), signal.SIGSTOP)"
    )
    with (
        ExitStack() as other_slots,
        subprocess.Popen([sys.executable, "-c", program], env=owner.env) as holder,
    ):
        try:
            wait_for(lambda: psutil.Process(holder.pid).status() == "stopped", "the holder to stop")
            for _ in range(int(served.metric("slots")) - 1 if model == "two" else 0):
                other_slots.enter_context(control.hold(owner.home, control.Hold("two")))
            assert served.post(model=model).status_code == 200
        finally:
            holder.send_signal(signal.SIGKILL)


def test_a_socket_folder_that_others_can_enter_is_not_used(served, owner):
    folder = control.servers_folder(owner.home)
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o755)
    try:
        assert list(control.connections(owner.home)) == []
    finally:
        folder.chmod(0o700)


def test_a_second_server_says_who_has_the_port(served, owner):
    message = owner("serve", "--port", served.port, code=1).err
    assert f"veizik is already serving on port {served.port}" in message
    assert str(served.process.pid) in message

    served.process.send_signal(signal.SIGSTOP)  # A server of one model is as silent while it loads.
    try:
        message = owner("serve", "--port", served.port, code=1).err
    finally:
        served.process.send_signal(signal.SIGCONT)
    assert f"perhaps your `veizik serve` (process {served.process.pid})" in message


def test_only_the_allowed_origin_gets_cors(served):
    def preflight(origin):
        asked = {"Method": "POST", "Headers": "authorization,content-type"}
        headers = {f"Access-Control-Request-{name}": value for name, value in asked.items()}
        return served.http.options("/v1/chat/completions", headers={"Origin": origin, **headers})

    origin = "app://obsidian.md"
    allowed = preflight(origin)
    assert allowed.is_success
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    replies = [allowed]
    for fields in ({"model": "one", "stream": True}, {"model": "unknown"}):
        body = {"messages": HELLO, "max_tokens": 2, **fields}
        replies.append(
            served.http.post("/v1/chat/completions", json=body, headers={"Origin": origin})
        )
    assert [reply.status_code for reply in replies[1:]] == [200, 404]
    assert all(reply.headers["Access-Control-Allow-Origin"] == origin for reply in replies)
    for other in ("https://obsidian.md", "app://obsidian.md.example", "null", "http://localhost:3"):
        for reply in (preflight(other), served.http.get("/v1/models", headers={"Origin": other})):
            assert not [name for name in reply.headers if name.startswith("access-control")]
            assert reply.status_code == 403 or other.startswith("http://localhost")


def test_a_model_outside_the_plan_is_refused_alone_and_no_licence_fault_ends_the_server(
    world, tmp_path
):
    user = with_models(world, tmp_path)
    licence = json.loads(user.home.embedded_credentials.read_text())
    named = ("--state", user.home.embedded_licensing, "--key", licence["key"])
    with serving(user) as served:
        assert all(served.post(model=name).is_success for name in ("one", "two"))
        assert sorted(loaded(user)) == ["one", "two"]
        user("licensing", "amend", *named, "--models", "one,qwen35_0p8b")
        user("activate", "--refresh")
        wait_for(lambda: loaded(user) == ["one"], "the model to be unloaded")
        assert "does not cover two" in error_of(served.post(model="two"), 403, "licence_refused")
        assert served.post(model="one").status_code == 200
        assert served.http.get("/readyz").status_code == 200

        (machine,) = (user.home.state / "machines").iterdir()
        (machine / "identity.json").write_text("damaged")
        wait_for(lambda: not loaded(user), "the model to be unloaded")
        error_of(served.post(model="one"), 403, "not_activated")


def test_a_client_is_not_told_how_to_install_the_engine_again(world, tmp_path):
    user = world.new_user(tmp_path, pulled=False)
    user("import", "one", tiny_qwen.dense().gguf())
    with serving(user) as served:
        user("uninstall")
        refusal = error_of(served.post(model="one"), 503, "model_unavailable")
        assert refusal == "No engine is installed."
        assert "veizik install" in served.log


def test_a_detached_server_unloads_the_idle_and_stops_on_command(world, tmp_path):
    user = with_models(world, tmp_path)
    (user.folder / "config.toml").write_text("threads = 1\n")
    options = ("--port", 0, "--idle", "1s", "--slots", 1, "--json")
    started = user("serve", "--detach", *options, timeout=120).json()
    process = psutil.Process(started["pid"])
    try:
        body = {"model": "one", "messages": HELLO, "max_tokens": 2}
        url = f"{started['url']}/chat/completions"
        assert httpx.post(url, json=body, trust_env=False, timeout=120).is_success
        log = user.home.state / "serve.log"
        wait_for(lambda: "Unloaded one: it was idle." in log.read_text(), "the idle model to go")
        assert "65,536 tokens a request" in log.read_text()
        assert not process.children()
        port = httpx.URL(url).port
        assert "already serving" in user("serve", "--detach", "--port", port, code=1).err
        assert user("stop", "--json").json()["servers"] == [started["url"]]
        wait_for(lambda: has_ended(process), "the server to end")
    finally:
        if not has_ended(process):
            process.kill()
    assert "No server is running" in user("ps").err
    assert not list(control.servers_folder(user.home).iterdir())


def test_a_detached_server_finds_relative_weights_again_after_its_engine_dies(world, tmp_path):
    user, weights = with_models(world, tmp_path), tiny_qwen.dense().gguf()
    command = ("serve", "one", "--detach", "--port", 0, "--json")
    started = user(*command, env={"VZ_WEIGHTS": weights.name}, cwd=weights.parent).json()
    process, log = psutil.Process(started["pid"]), user.home.state / "serve.log"
    try:
        process.children()[0].kill()
        wait_for(lambda: "Loaded one" in log.read_text() or has_ended(process), "the restart")
        assert not has_ended(process), log.read_text()
    finally:
        if not has_ended(process):
            process.kill()


def test_a_detached_server_that_is_killed_as_it_starts_is_reported(tmp_path):
    program = (
        "import os, pathlib, signal; from veizik_base.platform.background import detach\n"
        "if callable(detach(pathlib.Path('log'))): os.kill(os.getpid(), signal.SIGKILL)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert b"MachineError: The server was ended by a signal" in done.stderr


def test_a_start_needs_an_engine_and_a_lease(cli, world, tmp_path):
    cli("serve", "--port", 0, code=6)
    world.new_user(tmp_path / "new", activated=False)("serve", "--port", 0, "--detach", code=70)


def test_an_embedding_model_loads_on_demand_and_only_for_its_own_job(served, owner):
    owner("pull", "minilm_l6")
    assert "/v1/embeddings" in error_of(served.post(model="minilm_l6"), 400, "wrong_model_kind")
    assert not engines(served)
    vectors = served.client.embeddings.create(model="minilm_l6", input=["one", "two"]).data
    assert [len(each.embedding) for each in vectors] == [384, 384]
    assert loaded(owner) == ["minilm_l6"]
