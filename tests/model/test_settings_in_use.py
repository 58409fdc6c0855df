"""Each setting takes effect in `chat`, `serve`, `embed` and `veizik.load`."""

import json
import subprocess
import sys

import pytest

from tests.support.gguf_files import rewrite
from tests.support.serving import error_of, serving
from tests.support.starting import guard

QUESTION = [{"role": "user", "content": "Count."}]
SCHEMA = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
CONFIG = """
threads = 1
[models.counter]
template = "count.jinja"
messages = [{role = "user", content = "1, 2, 3,"}, {role = "assistant", content = " 4,"}]
temperature = 0
stop = " 8"
[models.brief]
model = "counter"
max_tokens = 2
[models.named]
template = "chatml"
[models.stopped]
model = "named"
stop = ["Par"]
[models.caller]
template = "{% for it in tools or [] %}{{ it | tojson }}{% endfor %}{{ messages[-1].content }}"
[models.vectors]
pooling = "last"
truncate = true
context = 32
"""


@pytest.fixture(scope="module")
def user(world, tmp_path_factory):
    """SmolLM2 without its template, under several names."""
    folder = tmp_path_factory.mktemp("settings")
    user = world.new_user(folder / "home")
    source = guard(user.home, "smollm2_135m").weights.model.path
    (bare,) = rewrite(source, folder / "bare.gguf", without=["tokenizer.chat_template"])
    for name in ("bare", "counter", "named", "caller", "vectors"):
        user("import", name, bare)
    (user.folder / "count.jinja").write_text(
        "{% for m in messages[:-1] %}{{m.content}}{% endfor %}"
    )
    (user.folder / "config.toml").write_text(CONFIG)
    return user


def test_commands_follow_the_settings(user):
    assert user("chat", "counter", "Count.").out.strip() == "5, 6, 7,"
    assert user("chat", "brief", "Count.").out.strip() == "5"
    assert "set `template`" in user("chat", "bare", "Hi", code=2).err
    assert "set `pooling`" in user("embed", "bare", "Hi", code=2).err
    assert len(json.loads(user("embed", "vectors", "many words " * 50).out)) == 576
    assert user("show", "brief", "--json").json()["settings"]["stop"] == [" 8"]


def test_show_finds_tools_in_the_template_of_the_settings(user):
    shown = [user("show", name, "--json").json()["tools"] for name in ("caller", "named")]
    assert shown == [True, False]


def test_stop_setting_does_not_cut_the_json_of_chat(user, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA | {"additionalProperties": False}))
    answer = user("chat", "stopped", "Name a city.", "--schema", tmp_path / "schema.json").out
    assert json.loads(answer) == {"city": "Paris"}


def test_requests_get_the_settings_unless_they_have_their_own(user):
    with serving(user) as server:

        def answer(model, **fields):
            reply = server.client.chat.completions.create(model=model, messages=QUESTION, **fields)
            return reply.choices[0].message.content.strip()

        assert answer("counter") == "5, 6, 7,"
        assert answer("counter", stop=" 6") == "5,"
        assert answer("brief") == "5"
        assert answer("brief", max_tokens=5) == "5, 6"
        reply = server.client.responses.create(model="counter", input="Count.")
        assert reply.output_text.strip() == "5, 6, 7,"
        reply = server.client.responses.create(model="brief", input="Count.")
        assert reply.output_text.strip() == "5"
        wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
        assert (
            json.loads(answer("stopped", response_format=wanted, temperature=0))["city"] == "Paris"
        )
        assert "set `template`" in error_of(server.post(model="bare"), 400, "invalid_value")
        assert server.complete("1, 2,", model="bare").choices[0].text.startswith(" 3")
        assert (
            "Paris"
            in server.chat("What is the capital of France?", model="named").model_dump_json()
        )
        long = {"model": "vectors", "input": "many words " * 50}
        assert server.http.post("/v1/embeddings", json=long).json()["usage"]["total_tokens"] < 33
        assert server.http.post("/v1/embeddings", json=long | {"truncate": False}).is_client_error


def test_a_loaded_model_follows_the_settings(user):
    program = f"""if True:
        import veizik
        for name in ("counter", "brief", "bare"):
            try:
                reply = veizik.load(name).create_chat_completion({QUESTION})
                print(reply["choices"][0]["message"]["content"].strip())
            except veizik.VeizikError as error:
                print(error.message)
    """
    lines = subprocess.check_output([sys.executable, "-c", program], env=user.env, text=True)
    counted, brief, bare = lines.splitlines()
    assert (counted, brief) == ("5, 6, 7,", "5")
    assert "no chat template" in bare
