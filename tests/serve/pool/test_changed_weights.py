"""No answer of `serve` or `chat` succeeds once the weights have changed under the engine."""

import os
import shutil
import subprocess
from contextlib import nullcontext

import pytest

from tests.support import tiny_qwen
from tests.support.minilm import EMBEDDER, RERANKER
from tests.support.needs import wait_for
from tests.support.serving import HELLO, error_of, read_all, serving

BODY = {"model": "mine", "messages": HELLO, "input": "Hi", "prompt": "Hi", "max_tokens": 2}
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


def fine_tune(path):
    """Write other weights of the same shape into the same file, as `cp` does."""
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


def truncate(path):
    os.truncate(path, 0)


def imported(world, folder, source):
    user = world.new_user(folder / "home", pulled=False)
    weights = shutil.copyfile(source, folder / "mine.gguf")
    user("import", "mine", weights)
    return user, weights


@pytest.fixture
def mine(world, tmp_path):
    return imported(world, tmp_path, tiny_qwen.dense().gguf())


def ready(served):
    return served.http.get("/readyz").status_code == 200


@pytest.mark.parametrize("change", [fine_tune, truncate])
def test_a_pinned_model_fails_every_open_answer_and_comes_back(mine, change):
    user, weights = mine
    with serving(user, "mine", "--slots", 2) as served:
        engine = served.engine
        stream = served.open_request(stream=True, max_tokens=4000)
        whole = served.open_request(max_tokens=4000)
        served.wait_for_metric("slots_busy", 2)
        assert stream.recv(12) == b"HTTP/1.1 200"
        change(weights)
        assert not ready(served)
        for reply in (events := read_all(stream), read_all(whole)):
            assert "model_unavailable" in reply
        assert "[DONE]" not in events
        for path in PATHS:
            for streamed in (False, True):
                assert served.http.post(path, json=BODY | {"stream": streamed}).status_code == 503
        wait_for(lambda: "was not loaded" in served.log, "the fresh check")
        assert not engine.is_running()
        assert not ready(served)

        if change is fine_tune:
            user("import", "mine", weights)
        else:
            shutil.copyfile(tiny_qwen.dense().gguf(), weights)
        wait_for(lambda: ready(served), "the model to load")
        assert served.post().status_code == 200


def test_a_model_on_demand_outlasts_a_rename_but_not_a_write(mine):
    user, weights = mine
    with serving(user, "--context", 512) as served:
        before, engine = served.chat(model="mine").choices, served.engine
        shutil.copyfile(weights, weights.with_suffix(".new")).replace(weights)
        assert served.chat(model="mine").choices == before
        assert served.engine == engine

        user("stop", "mine")
        served.chat(model="mine")
        fine_tune(weights)
        error_of(served.post(model="mine"), 503, "model_unavailable")
        shutil.copyfile(tiny_qwen.dense().gguf(), weights)
        assert served.chat(model="mine").choices == before


@pytest.mark.parametrize(("key", "path"), [(EMBEDDER, "/v1/embeddings"), (RERANKER, "/v1/rerank")])
def test_vectors_and_scores_fail_too(user, tmp_path, key, path):
    user("pull", key)
    with serving(user, key) as served:
        source = next(it.path for it in served.engine.memory_maps() if it.path.endswith(".gguf"))
        weights = shutil.copyfile(source, tmp_path / "mine.gguf")
    user("import", "mine", weights)
    body = {"input": "Hi", "query": "Hi", "documents": ["Hello"]}
    with serving(user, "mine") as served:
        assert served.http.post(path, json=body).status_code == 200
        fine_tune(weights)
        error_of(served.http.post(path, json=body), 503, "model_unavailable")


@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("change", [fine_tune, truncate])
def test_chat_exits_4_and_does_not_save_the_answer(mine, borrowed, change):
    user, weights = mine
    ask = ("chat", "mine", "A marked question", "--max-tokens", 4000, "--temperature", 0, "--debug")
    with (
        serving(user, "--context", 8192) if borrowed else nullcontext(),
        user.start(*ask, stdin=subprocess.DEVNULL) as chat,
    ):
        assert chat.stdout.read(1)
        change(weights)
        error = chat.communicate()[1].decode()
    assert chat.returncode == 4, error
    assert "changed while it was in use" in error
    assert ("debug: Starting " in error) != borrowed
    stored = (path for path in user.folder.rglob("*.json*") if path.is_file())
    assert not any(b"A marked question" in path.read_bytes() for path in stored)
