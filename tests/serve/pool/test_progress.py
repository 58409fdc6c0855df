"""A server takes slots as they are needed, and says what each model is doing."""

import json

import pytest

from tests.support.needs import wait_for
from tests.support.serving import QWEN, serving

MODEL = QWEN[0]
LONG = [{"role": "user", "content": "Say more of this. " * 3000}]


@pytest.fixture
def served(user):
    with serving(user, "--mode", "quality", "--log-requests") as served:
        yield served


def rows(user):
    return json.loads(user("ps", "--json").out)


def test_more_slots_are_loaded_only_for_requests_at_once_and_neither_waits(user, served):
    for _ in range(3):
        served.chat(model=MODEL)
    assert [row["slots"] for row in rows(user)] == [1]
    with served.open_request(model=MODEL, stream=True) as endless:
        endless.recv(1)
        served.chat(model=MODEL)
        assert served.metric("slots_busy") == 1
        first, second = rows(user)
        assert (first["phase"], first["slots"]) == ("writing", 1)
        assert first["answers"][0]["written_tokens"] > 0
        assert second["phase"] == "idle" and second["slots"] > 1
    served.wait_for_metric("models_loaded", 1)
    assert served.metric("model_loads_total") == 2


def test_ps_and_the_log_say_how_far_a_long_prompt_got(user, served):
    def read():
        return [it["read_tokens"] for row in rows(user) for it in row["answers"]] > [0]

    with served.open_request(model=MODEL, messages=LONG):
        wait_for(read, "some of the prompt to be read")
        assert "1 request; reading " in user("ps").out
    wait_for(lambda: f"s, {MODEL}, left while reading " in served.log, "the log's line")
