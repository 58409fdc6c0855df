"""What an engine has read outlasts it, and is never another's or a damaged state.

The model is the tiny Qwen, whose linear layers can't be rewound.
"""

import json
import os
import re
import stat
import time

import pytest

from tests.serve.test_callers import key_file
from tests.support.damage import flip_a_bit
from tests.support.needs import wait_for
from tests.support.serving import QWEN, serving

OPENING = " ".join(f"Rule {number} is to be brief." for number in range(70))
SERVE = ("--mode", "quality", "--context", 4096, "--log-requests")
CHAT = ("--mode", "quality", "--system", OPENING, "--max-tokens", 6, "--temperature", 0, "--json")


def ask(served, *turns, key=None):
    """Return the tokens of the prompt that were read, those that were reused, and the answer."""
    roles = ["user", "assistant"] * len(turns)
    said = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    reply = served.chat(
        [{"role": "system", "content": OPENING}, *said],
        model=QWEN[0],
        extra_headers={"Authorization": f"Bearer {key}"} if key else None,
    )
    reused = reply.usage.prompt_tokens_details.cached_tokens
    return reply.usage.prompt_tokens - reused, reused, reply.choices[0].message.content


def chat(user, question, *options, model=QWEN[0]):
    done = user("chat", model, question, *CHAT, *options)
    assert done.code == 0, done.err
    return json.loads(done.out)


def reused_by_chat(*arguments, **named):
    return chat(*arguments, **named)["timings"]["reused_tokens"]


def files(user):
    return sorted(user.home.saved_prompts.glob("*/*.state"))


def test_a_server_restores_an_opening_and_a_conversation_after_an_unload_and_a_kill(user):
    with serving(user, *SERVE) as served:
        opening, reused, answer = ask(served, "Why?")
        assert opening > 600 and reused == 0
        wait_for(lambda: files(user), "the state to be saved during a pause")
        turns = ["Why?", answer]
        for number in range(3):
            turns.append(f"Go on with part {number}. " * 12)
            turns.append(ask(served, *turns)[2])
            user("stop", QWEN[0])
        expected = ask(served, *turns, "And then?")
        # As in a loaded engine, the snapshot before the last question is the one that is used.
        assert expected[0] < 200 and expected[1] > opening + 200
        wait_for(lambda: f"{QWEN[0]}, {expected[0]} tokens read at " in served.log, "the log", 10)
        assert f"/s, {expected[1]} reused, 8 written at " in served.log
    assert len(files(user)) == 2  # the first turn, for its opening, and the last
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(user)} == {0o600}
    with serving(user, *SERVE, "--slots", 2) as served:
        read, reused, _ = ask(served, "Another session begins.")
        assert read < 40 and reused > opening - 30
        _, reused, answer = ask(served, *turns, "And then?")
        assert reused >= expected[1] and answer == expected[2]
    with serving(user, *SERVE, "--no-save") as served:
        assert ask(served, *turns, "And then?")[1:] == (0, expected[2])


def test_chat_shares_its_state_with_a_server_and_run_uses_none(user):
    assert reused_by_chat(user, "Why?", "--no-save") == 0 and not files(user)
    first = chat(user, "Why?")
    timings = first["timings"]
    assert timings["read_tokens"] == first["prompt_tokens"] > 600
    assert min(timings[name] for name in ("read_rate", "start_seconds", "first_token_seconds")) > 0
    again = chat(user, "Why?")
    assert again["timings"]["read_tokens"] < 8 and again["text"] == first["text"]
    assert reused_by_chat(user, "Why?", "--seed", 1) == 0
    saved = files(user)
    assert user("run", *QWEN[:1], OPENING, "--mode", "quality", "--tokens", 2).code == 0
    with serving(user, *SERVE) as served:
        reused = reused_by_chat(user, "How?")
        assert reused > 600
        assert served.metric("model_loads_total") == 1
        line = rf"chat [\d.]+ s, {QWEN[0]}, \d+ tokens read at .*, {reused} reused, 6 written"
        wait_for(lambda: re.search(line, served.log), "the log", 10)
        chat(user, "A secret. " * 200, "--no-save")
        user("stop")
        assert files(user) == saved
    with serving(user, *SERVE):
        chat(user, "No secret. " * 200)
        user("stop")
    assert reused_by_chat(user, "No secret. " * 200) > 1200


def test_a_damaged_old_or_foreign_state_is_read_again(user):
    first = chat(user, "Why?")
    flip_a_bit(files(user)[0])
    again = chat(user, "Why?")
    assert (again["timings"]["reused_tokens"], again["text"]) == (0, first["text"])

    [path] = files(user)
    assert reused_by_chat(user, "Why?", "--mode", "fast") == 0
    [other] = set(files(user)) - {path}
    other.replace(path)
    assert reused_by_chat(user, "Why?") == 0

    [path] = files(user)
    os.utime(path, (0, time.time() - 8 * 24 * 3600))
    assert reused_by_chat(user, "Why?") == 0
    assert not path.exists()


def test_keys_store_nothing_unless_asked_and_then_each_has_its_own(user, tmp_path):
    keys = key_file(tmp_path, "ab")
    for options in ((), ("--save",)):
        assert not files(user)
        with serving(user, *QWEN, *keys, *options, key="a") as served:
            ask(served, "Why?")
            user("stop")
    with serving(user, *QWEN, *keys, "--save", key="a") as served:
        assert ask(served, "Why?", key="b")[1] == 0
        assert ask(served, "Why?")[1] > 600


def test_the_setting_turns_it_off_and_an_unusable_folder_fails_no_answer(user):
    settings = user.folder / "config.toml"
    settings.write_text("save_prompts = false\n" + (usual := settings.read_text()))
    chat(user, "Why?")
    assert not user.home.saved_prompts.exists()
    settings.write_text(usual)
    user.home.saved_prompts.touch()
    chat(user, "Why?")


@pytest.mark.parametrize("free", [0, 100_000])
def test_old_files_make_way_when_the_disk_is_short(cli, monkeypatch, free):
    from veizik.engine import saved_prompts

    (folder := cli.home.saved_prompts / "model").mkdir(parents=True)
    for number in range(8):
        (path := folder / f"{number}.state").write_bytes(bytes(10_000))
        os.utime(path, (0, time.time() - 100 * number))
    monkeypatch.setattr(saved_prompts, "free_space", lambda folder: free)
    assert saved_prompts.trim(cli.home, 25_000) == bool(free)
    assert [path.stem for path in files(cli)] == ["0", "1"]


def test_remove_deletes_the_states_and_a_running_server_writes_no_more(user):
    from tests.support import tiny_qwen

    user("import", "mine", tiny_qwen.dense().gguf())
    chat(user, "Why?", model="mine")
    assert files(user)
    with serving(user, "mine") as served:
        assert user("remove", "mine").code == 0
        served.chat(OPENING)
        user("stop")
    assert not [*user.home.saved_prompts.iterdir()]
