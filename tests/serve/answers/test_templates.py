"""Other makers' real chat templates, which refuse much that Qwen's takes."""

import shutil
from dataclasses import replace

import pytest

from tests.support import synthetic, tiny_qwen
from tests.support.dialects import SWITCH
from tests.support.serving import serving

TEMPLATES = {
    "gemma": "google-gemma-2-2b-it",
    "nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "ministral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "llama": "meta-llama-Llama-3.2-3B-Instruct",
}
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
# A letter for each message's role. A digit is an assistant's message with that many calls.
HISTORIES = ["u1taau", "suu", "usu", "uasu", "uaau", "sau", "u1tu", "u1ts", "u2ttau", "u1u", "utu"]


@pytest.fixture(scope="module")
def owner(world, tmp_path_factory):
    user, dense = world.new_user(tmp_path_factory.mktemp("user")), tiny_qwen.dense()
    for key, name in TEMPLATES.items():
        folder = shutil.copytree(dense.checkpoint, tmp_path_factory.mktemp(key) / "checkpoint")
        (folder / "chat_template.jinja").write_text(synthetic.chat_template(name))
        user("import", key, replace(dense, checkpoint=folder).gguf())
    return user


@pytest.fixture(scope="module")
def served(owner):
    with serving(owner, "--context", 2048, "--slots", 1) as served:
        yield served


def history(letters, words):
    messages, waiting = [], []
    for place, letter in enumerate(letters):
        message = {"role": ROLES.get(letter, "assistant"), "content": words}
        if letter.isdigit():
            waiting = [f"call_{place}_{number}" for number in range(int(letter))]
            function = {"name": "lamp", "arguments": '{"on": true}'}
            calls = [{"id": each, "function": function} for each in waiting]
            message = {"role": "assistant", "tool_calls": calls}
        elif letter == "t" and waiting:
            message["tool_call_id"] = waiting.pop()
        messages.append(message)
    return messages


@pytest.mark.parametrize("model", TEMPLATES)
def test_any_order_of_turns_is_answered_and_no_text_is_lost(served, model):
    tools = [] if model == "gemma" else [{"function": {"name": "lamp", "parameters": SWITCH}}]

    def length(letters, words):
        response = served.post(model=model, messages=history(letters, words), tools=tools)
        assert response.status_code == 200, (letters, response.text)
        return response.json()["usage"]["prompt_tokens"]

    for letters in HISTORIES:
        texts = sum(letter.isalpha() for letter in letters)
        assert length(letters, "12") - length(letters, "1") == texts, letters


@pytest.mark.parametrize("model", ["gemma", "llama"])
def test_show_lists_tools_for_the_models_that_the_server_gives_them_to(owner, served, model):
    takes = served.post(model=model, tools=[{"function": {"name": "f"}}]).status_code == 200
    assert takes == (model == "llama")
    assert (", tools\n" in owner("show", model).out) == takes
