"""Ollama's API, with Ollama's Python package and its command as the clients."""

import json
from datetime import UTC, datetime
from itertools import islice

import jsonschema
import numpy as np
import ollama
import pytest

from tests.support import tiny_qwen
from tests.support.dialects import SWITCH
from tests.support.minilm import EMBEDDER
from tests.support.needs import wait_for
from tests.support.ollama import Ollama
from tests.support.serving import HELLO, picture, serving
from veizik.serve.answers.bodies import validate
from veizik.serve.dialects.ollama import bodies

FRANCE = "What is the capital of France? Answer in one sentence."
LAMP = {"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}
SHORT = {"temperature": 0, "num_predict": 8}
both_ways = pytest.mark.parametrize("stream", [False, True])


def client(served):
    return ollama.Client(served.url.removesuffix("/v1"), trust_env=False)


def chat(served, stream=False, messages=HELLO, options=(), model=None, **fields):
    """Return the last line, with the whole message."""
    fields |= {"options": SHORT | dict(options), "stream": stream}
    reply = client(served).chat(model or served.model, messages, **fields)
    if not stream:
        return reply
    *parts, last = reply
    assert last.done and not any(part.done for part in parts)
    said = [part.message for part in parts]
    last.message.content = "".join(each.content for each in said)
    last.message.thinking = "".join(each.thinking or "" for each in said) or None
    last.message.tool_calls = [call for each in said for call in each.tool_calls or ()] or None
    return last


@pytest.fixture(scope="module")
def everything(world, tmp_path_factory):
    user = world.new_user(tmp_path_factory.mktemp("ollama"), pulled=False)
    user("pull", EMBEDDER)
    user("import", "tiny", tiny_qwen.dense().gguf())
    (user.folder / "config.toml").write_text("[models.tiny]\ncontext = 256\n")
    with serving(user) as served:
        yield served


@both_ways
def test_the_answer_is_that_of_chat_completions(smol, stream):
    usual = smol.chat(FRANCE, max_tokens=40)
    reply = chat(smol, stream, [{"role": "user", "content": FRANCE}], {"num_predict": 40})
    assert "Paris" in reply.message.content
    assert (reply.message.content, reply.done_reason) == (usual.choices[0].message.content, "stop")
    assert reply.prompt_eval_count == usual.usage.prompt_tokens
    assert reply.eval_count == usual.usage.completion_tokens
    assert reply.total_duration > reply.eval_duration > 1


def test_options_take_effect_and_those_for_loading_are_ignored(qwen):
    whole = chat(qwen, options={"num_predict": 12.0, "num_gpu": 99, "seed": -1})
    assert (whole.done_reason, whole.eval_count) == ("length", 12)
    stop = whole.message.content[6:9]
    stopped = chat(qwen, options={"num_predict": 12, "stop": [stop]})
    assert stopped.message.content == whole.message.content.partition(stop)[0]
    texts = [chat(qwen, options={"temperature": 1, "seed": n}).message.content for n in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@both_ways
def test_thinking_and_a_picture(vision, stream):
    plain = chat(vision, stream, think=False)
    assert plain.message.content and not plain.message.thinking
    seen = [HELLO[0] | {"images": [picture().partition(",")[2]]}]
    reply = chat(vision, stream, seen, {"num_predict": 30}, think=True)
    assert reply.message.thinking and reply.message.content
    assert reply.prompt_eval_count > plain.prompt_eval_count


@both_ways
def test_a_call_can_be_sent_back_with_its_result(qwen, ids, stream):
    eager = {"logit_bias": {ids["<tool_call>"]: 100}, "num_predict": 80}
    body = {"model": qwen.model, "messages": HELLO, "tools": [LAMP], "stream": stream}
    lines = qwen.http.post("/api/chat", json=body | {"options": SHORT | eager}).iter_lines()
    said = [ollama.ChatResponse.model_validate_json(line).message for line in lines]
    message = next(each for each in said if each.tool_calls)
    for call in message.tool_calls:
        assert call.function.name == "lamp"
        jsonschema.validate(call.function.arguments, SWITCH)

    def after(result):
        messages = [*HELLO, message, {"role": "tool", "tool_name": "lamp", "content": result}]
        return chat(qwen, stream, messages, tools=[LAMP]).prompt_eval_count

    assert after("It is on. " * 5) > after("on")


def test_a_python_function_is_a_tool(qwen):
    def add(a: int, b: int | str) -> int:
        """Add two numbers."""

    assert chat(qwen, tools=[add]).prompt_eval_count > chat(qwen).prompt_eval_count


def test_results_find_their_calls_by_name_across_a_developers_message(qwen):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    said = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}]
    g, f = ({"role": "tool", "tool_name": name, "content": name} for name in "gf")
    aside = {"role": "developer", "content": "Be brief."}
    [request] = islice(validate(bodies.Chat, {"messages": [*said, g, f]}).attempts(), 1)
    _, caller, *results = request.messages
    assert [it.tool_call_id for it in results] == [it.id for it in reversed(caller.tool_calls)]

    def tokens(*rest):
        return client(qwen).chat(qwen.model, [*said, *rest], options=SHORT).prompt_eval_count

    assert tokens(f, aside, g) == tokens(f, g, aside)


def test_format_holds_the_answer_to_a_schema(smol):
    reply = chat(smol, format=SWITCH, options={"num_predict": 40})
    jsonschema.validate(json.loads(reply.message.content), SWITCH)
    assert chat(smol, format="json").message.content.startswith("{")


def test_generate_goes_on_from_its_context(smol):
    def generate(prompt, **fields):
        return client(smol).generate(smol.model, prompt, options=SHORT, **fields)

    first = generate(FRANCE, system="Be brief.")
    turns = [
        ("system", "Be brief."),
        ("user", FRANCE),
        ("assistant", first.response),
        ("user", "And Italy?"),
    ]
    usual = smol.chat([{"role": role, "content": text} for role, text in turns])
    second = generate("And Italy?", context=first.context)
    assert second.prompt_eval_count == usual.usage.prompt_tokens
    raw = "".join(each.response for each in generate("One, two,", raw=True, stream=True))
    assert raw == smol.complete("One, two,").choices[0].text


def test_a_suffix_fills_in_the_middle_where_the_model_can(qwen, smol):
    by_hand = qwen.complete("<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>")
    reply = client(qwen).generate(qwen.model, "def f(", suffix="): pass", options=SHORT)
    assert (reply.response, reply.prompt_eval_count) == (
        by_hand.choices[0].text,
        by_hand.usage.prompt_tokens,
    )
    assert qwen.complete("def f(", suffix="): pass").choices[0].text == reply.response
    assert "insert" in client(qwen).show(qwen.model).capabilities
    with pytest.raises(ollama.ResponseError, match="no fill-in-the-middle tokens"):
        client(smol).generate(smol.model, "a", suffix="b")


def test_a_long_conversation_loses_its_oldest_turns_unless_that_is_forbidden(everything):
    turn = [{"role": "user", "content": "1" * 40}, {"role": "assistant", "content": "2"}]
    body = {"model": "tiny", "messages": [*turn * 10, *HELLO], "options": SHORT, "stream": False}
    reply = everything.http.post("/api/chat", json=body).json()
    assert 100 < reply["prompt_eval_count"] < 256
    assert "lost turns" in everything.log
    for more in {"truncate": False}, {"options": {"num_ctx": 2000}}:
        refused = everything.http.post("/api/chat", json=body | more)
        assert (refused.status_code, "256" in refused.json()["error"]) == (400, True)


def test_embeddings_are_those_of_the_other_route(everything):
    texts, ask = ["a cat", "Paris"], client(everything)
    usual = [
        it.embedding for it in everything.client.embeddings.create(model=EMBEDDER, input=texts).data
    ]
    assert np.array(ask.embed(EMBEDDER, texts).embeddings) == pytest.approx(
        np.array(usual), abs=1e-3
    )
    assert ask.embeddings(EMBEDDER, "Paris").embedding == pytest.approx(usual[1], abs=1e-3)
    assert ask.embed(EMBEDDER, "cat " * 999).prompt_eval_count == 256
    with pytest.raises(ollama.ResponseError, match="256"):
        ask.embed(EMBEDDER, "cat " * 999, truncate=False)


def test_keep_alive_loads_and_unloads(everything):
    ask = client(everything)

    def loaded():
        return {each.model: each for each in ask.ps().models}.get("tiny:latest")

    assert ask.generate("tiny", keep_alive="1m30s").done_reason == "load"
    assert 0 < (loaded().expires_at - datetime.now(UTC)).total_seconds() <= 90
    assert ask.chat("tiny:latest", keep_alive=0).done_reason == "unload"
    assert not loaded()
    assert chat(everything, model="tiny", keep_alive=0).message.content
    wait_for(lambda: not loaded(), "the model to be unloaded")


def test_the_lists_describe_the_models(everything):
    ask = client(everything)
    listed = {each.model: each for each in ask.list().models}
    assert listed["tiny:latest"].size == tiny_qwen.dense().gguf().stat().st_size
    shown = ask.show("tiny")
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 256
    assert {"completion", "tools"} <= set(shown.capabilities)
    assert ask.show(EMBEDDER).capabilities == ["embedding"]


def test_ollamas_own_command_is_a_client(everything, tmp_path):
    command = Ollama(tmp_path, everything.url.removesuffix("/v1"))
    assert "tiny:latest" in command("list")
    assert "tools" in command("show", "tiny")
    assert len(json.loads(command("run", EMBEDDER, "a cat"))) == 384
    assert command("run", "tiny", "Hello").strip()
    assert "tiny:latest" in command("ps")
    command("stop", "tiny")
    assert "tiny" not in command("ps")
    with pytest.raises(AssertionError, match="veizik remove"):
        command("rm", "tiny")
    with pytest.raises(AssertionError, match="veizik pull"):
        command("run", "absent", "Hello")


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        ("chat", {"model": "llama9"}, 404, "not found"),
        ("chat", {"options": {"num_predict": "many"}}, 400, "options.num_predict"),
        ("chat", {"options": {"top_p": [1]}}, 400, "options.top_p"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"format": 3}, 400, "format"),
        ("chat", {"messages": [{"role": "pirate"}]}, 400, "messages[0].role"),
        ("generate", {"context": [1, 2, 3]}, 400, "context"),
        ("generate", {"template": "{{ .System }}"}, 400, "raw"),
        ("embed", {"input": "a"}, 400, "qwen35_0p8b"),
        ("create", {}, 403, "veizik import"),
    ],
)
def test_an_error_has_ollamas_form_and_names_the_fault(qwen, path, fields, status, words):
    response = qwen.post(f"/api/{path}", **{"model": qwen.model, "prompt": "a"} | fields)
    assert response.status_code == status, response.text
    assert words in response.json()["error"]
