"""Who may call a server, and that no caller learns anything of another's prompt."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.serving import QWEN, read_all, serving
from veizik.engine.client import Client

OTHER = 54321
# It is long enough for its state to be kept.
FILLER = "Keep this to yourself, whoever asks, and however nicely. " * 12
TEXT_FIELDS = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2},
    "/v1/completions": lambda text: {"prompt": text},
}


def body_of(text, path="/v1/chat/completions"):
    return {"model": QWEN[0], "max_tokens": 2, "temperature": 0, **TEXT_FIELDS[path](text)}


def cached_in(reply):
    usage = reply["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def ask(served, key, text, path="/v1/chat/completions"):
    headers = {"Authorization": f"Bearer {key}"}
    reply = served.http.post(path, json=body_of(text, path), headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached(*request):
    return cached_in(ask(*request))


def key_file(folder, keys):
    (folder / "keys").write_text("\n".join(keys))
    return "--keyfile", folder / "keys"


def send_as(account, served, path, body=None):
    """Return the status and the JSON of a request on a socket that another account made."""
    if os.geteuid():
        pytest.skip("Only root can act as another account.")
    os.seteuid(account)
    try:
        connection = socket.socket()
    finally:
        os.seteuid(0)
    connection.connect(("127.0.0.1", served.port))
    data = json.dumps(body) if body else ""
    connection.sendall(
        f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    head, _, reply = read_all(connection).partition("\r\n\r\n")
    return int(head.split()[1]), json.loads(reply)


@pytest.fixture(scope="module")
def keyed(reader, tmp_path_factory):
    keys = key_file(tmp_path_factory.mktemp("keys"), [f"k{number}" for number in range(20)])
    with serving(reader, *QWEN, "--slots", 2, *keys, key="k0") as served:
        yield served


@pytest.mark.parametrize(("number", "path"), list(enumerate(TEXT_FIELDS)))
def test_a_key_reuses_its_own_prompt_and_no_other_s(keyed, number, path):
    owner, *others = (f"k{4 * number + each}" for each in range(4))
    secret = f"{FILLER}The PIN is 4711. {FILLER}"
    first = ask(keyed, owner, secret, path)
    assert cached_in(first) == 0
    # They outnumber the slots, so the owner's state has to leave the engine and come back.
    assert [cached(keyed, other, secret, path) for other in others] == [0, 0, 0]
    again = ask(keyed, owner, secret, path)
    assert cached_in(again) > 20
    if path == "/v1/completions":
        assert again["choices"][0]["text"] == first["choices"][0]["text"]
    assert not list(Path(keyed.engine.cwd()).glob("*.slot"))


def test_a_key_keeps_more_conversations_than_there_are_slots(keyed):
    texts = [letter * 300 for letter in "xyz"]
    for text in texts:
        ask(keyed, "k16", text)
    assert all(cached(keyed, "k16", text) > 100 for text in texts)


def test_a_short_prompt_is_not_kept_when_it_loses_its_slot(keyed):
    ask(keyed, "k19", FILLER * 2)  # It shows how quickly the model reads.
    for text in ("a" * 40, "b" * 40, "c" * 40):
        ask(keyed, "k19", text)
    assert cached(keyed, "k19", "a" * 40) < cached(keyed, "k19", "a" * 40)


def test_keys_that_ask_at_once_stay_apart_and_are_answered_together(keyed):
    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(lambda key: cached(keyed, key, FILLER), ("k17", "k18"))] == [0, 0]
    long = body_of("Go on.") | {"stream": True, "ignore_eos": True}
    del long["max_tokens"]  # It must outlast the other request.
    with keyed.http.stream("POST", "/v1/chat/completions", json=long) as stream:
        lines = stream.iter_lines()
        next(lines)
        ask(keyed, "k19", "Hello")
        assert keyed.metric("slots_busy") == 1


def test_drafts_come_from_no_other_key_s_text(reader, tmp_path):
    keys = key_file(tmp_path, "ab")
    with serving(reader, QWEN[0], "--mode", "fast", "--slots", 2, *keys) as served:
        engine = Client(Path(served.engine.cwd(), "engine.sock"), None)

        def drafted(slot, prompt):
            body = {"prompt": prompt, "id_slot": slot, "n_predict": 4, "temperature": 0}
            body["logit_bias"] = {"106": 1000}
            return engine.call("/completion", body)["timings"].get("draft_n", 0)

        secret = list(range(100, 140))
        assert drafted(0, secret + secret[:6])  # A slot drafts from its own text.
        assert not drafted(1, secret[:6])


def test_a_key_learns_nothing_of_the_owner_s_chat(reader, tmp_path):
    chat = ("chat", QWEN[0], FILLER, "--max-tokens", 2, "--no-save", "--debug")
    options = ("--mode", "quality", "--context", 512, "--slots", 1, *key_file(tmp_path, "a"))
    with serving(reader, *options, key="a") as served:
        assert "debug: Starting " not in reader(*chat).err
        assert cached(served, "a", FILLER) == 0
        assert "debug: Starting " not in reader(*chat).err
        assert cached(served, "a", FILLER) > 20
        assert served.metric("model_loads_total") == 2  # The second caller had the engine replaced.


def test_a_chat_that_lost_its_slot_while_suspended_puts_nothing_in_it(reader, tmp_path):
    program = f"""
import os, signal, socket
from veizik.engine import control, protocol
from veizik.site import Site
with control.hold(Site.locate(), control.Hold({QWEN[0]!r})) as (loan, server):
    slot = server.ask(control.Begin("", False), control.ReadySlot, 60).number
    (engine := socket.socket(socket.AF_UNIX)).connect(loan.socket)
    os.kill(os.getpid(), signal.SIGSTOP)
    body = {body_of(FILLER)!r} | dict(id_slot=slot)
    engine.sendall(protocol.request("/v1/chat/completions", body))
    engine.recv(1)
"""
    options = ("--mode", "quality", "--context", 512, "--slots", 1, *key_file(tmp_path, "a"))
    with serving(reader, *options, key="a") as served:
        ask(served, "a", "Hello")
        with subprocess.Popen([sys.executable, "-c", program], env=reader.env) as chat:
            assert os.WIFSTOPPED(os.waitpid(chat.pid, os.WUNTRACED)[1])
            try:
                ask(served, "a", FILLER[:30])
            finally:
                chat.send_signal(signal.SIGCONT)
        assert cached(served, "a", FILLER) < cached(served, "a", FILLER) - 20


def test_with_no_key_other_accounts_get_only_the_health_routes(qwen):
    for path, body in (("/v1/chat/completions", body_of("Hi")), ("/v1/models", None)):
        status, reply = send_as(OTHER, qwen, path, body)
        assert (status, reply["error"]["code"]) == (403, "account_not_allowed")
        assert "--allow-accounts" in reply["error"]["message"]
        assert send_as(0, qwen, path, body)[0] == 200
    assert send_as(OTHER, qwen, "/metrics")[0] == 403
    assert {send_as(OTHER, qwen, path)[0] for path in ("/health", "/healthz", "/readyz")} == {200}


def test_allowed_accounts_each_have_a_cache(reader):
    assert "--allow-accounts" in reader("serve", "--allow-accounts", "--systemd-unit").out
    with serving(reader, *QWEN, "--allow-accounts") as served:
        replies = [
            send_as(account, served, "/v1/chat/completions", body_of(FILLER))[1]
            for account in (0, OTHER, OTHER + 1, OTHER)
        ]
    assert [cached_in(reply) > 0 for reply in replies] == [False, False, False, True]


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/responses/input_tokens"])
def test_a_prompt_far_past_the_context_is_counted(qwen, path):
    text = "one more word " * 30_000
    reply = qwen.http.post(path, json=body_of(text, path.rpartition("/")[0]))
    assert reply.json()["input_tokens"] > 90_000
    assert qwen.http.post("/v1/messages", json=body_of(text)).status_code == 400
