"""`veizik chat` as people use it: on a terminal, and in a pipe."""

import json
import re

import psutil
import pytest
from PIL import Image

from tests.cli.chat.terminal import CTRL_C, CTRL_D, ENTER, UP, Terminal, pasted
from tests.support.cli import EXECUTABLE
from tests.support.damage import flip_a_bit
from tests.support.needs import wait_for
from tests.support.processes import has_ended
from veizik.chat import saved
from veizik.device.licensee import Licensee
from veizik.guard.engine import check_engine

DENSE, MOE = "qwen35_0p8b", "qwen36_35b_a3b"
WIDE = 250  # A message that holds a temporary path then stays on one line.


def chat(user, *arguments, **options):
    return Terminal([EXECUTABLE, "chat", *arguments], user.env, **options)


def turns(user, name):
    return saved.load(saved.locate(user.home, name)).turns


def engine_of(terminal):
    terminal.wait_for_prompt()
    children = psutil.Process(terminal.process.pid).children()
    return next(child for child in children if child.name() == "llama-server")


def test_a_conversation_is_remembered_saved_and_continued(user):
    model = ("smollm2_135m", "--temperature", 0, "--max-tokens", 24, "--context", 512)
    with chat(user, *model, columns=WIDE) as terminal:
        terminal.enter("My cat is called Biscuit. Say OK.")
        assert "Biscuit" in terminal.enter("What is my cat called?").partition("\n")[2]
        read, reused = re.search(r"Read +(\d+) .* reused (\d+)", terminal.enter("/stats")).groups()
        assert int(read) < 25 < int(reused)
        assert "Saved in" in terminal.enter("/save cat")
        terminal.enter("/clear")
        assert "Biscuit" not in terminal.enter("What is my cat called?")
        assert "exists already" in terminal.enter("/save cat")
        assert "is not a file" in terminal.enter("/save /")
        assert "Loaded 2 turns" in terminal.enter("/load cat")
        assert "does not apply to this model" in terminal.enter("/image cat.png")
        assert "does not apply to this model" in terminal.enter("/think on")
        engine = engine_of(terminal)
        terminal.type("/exit" + ENTER)
        assert terminal.exit_code() == 0
    assert has_ended(engine)
    assert "Biscuit" in user("chat", *model, "--load", "cat", stdin="What is my cat called?").out


def test_editing_pastes_and_history(user):
    with chat(user, DENSE, "--max-tokens", 3) as terminal:
        terminal.enter("world\x01hello ")  # Ctrl-A goes to the start.
        terminal.enter(pasted("one\r\n\r\n/exit\r\ntwo"))
        terminal.enter("a\x1b\rb")
        terminal.enter('"""\rc\r\rd\r"""')
        terminal.enter(" /exit")
        terminal.type("never sent" + CTRL_C)
        terminal.wait(lambda text: "never sent" in text and text.endswith(">>>"))
        terminal.enter("/save first")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    typed = ["hello world", "one\n\n/exit\ntwo", "a\nb", "c\n\nd", " /exit"]
    assert [turn.question for turn in turns(user, "first")] == typed
    assert " /exit" not in saved.read_history(user.home)

    with chat(user, DENSE, "--max-tokens", 3) as terminal:
        terminal.wait_for_prompt()
        terminal.type("/sy\t")
        terminal.wait(lambda text: text.endswith("/system"))
        terminal.type("\x15" + UP)  # Ctrl-U clears the line.
        terminal.wait(lambda text: text.endswith(">>> /save first"))


def test_ctrl_c_stops_an_answer_and_keys_typed_meanwhile_wait(user):
    with chat(user, DENSE) as terminal:
        terminal.wait_for_prompt()
        before = len(terminal.text)
        terminal.type("Never stop" + ENTER)
        terminal.wait(lambda text: len(text) > before + 200)
        terminal.type("/save stopped" + ENTER + CTRL_C)
        terminal.wait(lambda text: "Saved in" in text)
        assert terminal.text.count("/save stopped") == 1
        shown = terminal.text.partition("Never stop")[2].partition("Stopped.")[0]
        (turn,) = turns(user, "stopped")
        # The last piece can be kept and not yet drawn.
        assert "".join(turn.answer.split()).startswith("".join(shown.split()))
        assert len(shown) > 150
        terminal.wait_for_prompt()
        terminal.type(CTRL_C)
        terminal.wait(lambda text: "To leave" in text and text.endswith(">>>"))
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0


def test_thinking_system_messages_and_images(user, tmp_path):
    Image.new("RGB", (96, 64), "red").save(tmp_path / "my café.jpg")
    with chat(user, MOE, "--max-tokens", 4, "--system", "Old.", cwd=tmp_path) as terminal:
        assert "/image FILE" in terminal.enter("/help")
        assert "Old." in terminal.enter("/system")
        terminal.enter("/system Be brief.")
        assert "can't be read" in terminal.enter("/image missing.png")
        assert "6 tokens" in terminal.enter("/image my\\ café.jpg")
        terminal.enter("Look")
        assert "Thinking is off" in terminal.enter("/think")
        terminal.enter("Again")
        terminal.enter("/save ./talk.json")
    conversation = saved.load(tmp_path / "talk.json")
    thought, answered = conversation.turns
    assert conversation.system == "Be brief."
    assert (len(thought.pictures), len(answered.pictures)) == (1, 0)
    assert f"\x1b[2m{thought.thinking.strip()}".encode() in terminal.raw
    assert f"\x1b[2m{answered.answer.strip()}".encode() not in terminal.raw

    other = user("chat", DENSE, "--max-tokens", 2, "--load", tmp_path / "talk.json", stdin="Hi")
    assert "can't see this conversation's images" in other.err


def test_a_dead_engine_is_checked_again_and_the_conversation_survives(user):
    with chat(user, DENSE, "--max-tokens", 3) as terminal:

        def kill_the_engine():
            engine = engine_of(terminal)
            engine.kill()
            wait_for(lambda: not engine.is_running(), "the engine to end")

        terminal.enter("One")
        kill_the_engine()
        assert "starting it again" in terminal.enter("Two")
        kill_the_engine()
        flip_a_bit(check_engine(user.home).binaries / "llama-server")
        assert "bin/llama-server" in terminal.enter("Three")
        terminal.enter("/save kept")
    assert [turn.question for turn in turns(user, "kept")] == ["One", "Two"]


def test_piped_input_is_one_message_and_stdout_is_its_answer(reader, tmp_path):
    greedy = (DENSE, "--temperature", 0, "--max-tokens", 8)
    text = "/exit\nis not a command here"
    answer = reader("chat", *greedy, stdin=f"{text}\r\n".encode("utf-16")).out
    alone = reader("run", DENSE, text, "--chat", "--tokens", 8, "--out", tmp_path).out
    assert answer.strip() == alone.strip() != ""


def test_piped_lines_are_turns_and_thinking_goes_to_stderr(reader, tmp_path):
    script = (
        f"One\r\n\r\n/think off\r\nTwo\r\n/save {tmp_path}/a.json\r\n/load nothing\r\nThree\r\n"
    )
    result = reader("chat", MOE, "--max-tokens", 4, "--lines", stdin=script, code=3)
    one, two = json.loads((tmp_path / "a.json").read_text())["turns"]
    assert result.out == f"{one['answer']}\n{two['answer']}\n"
    assert one["thinking"] in result.err
    assert "no saved conversation 'nothing'" in result.err


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "said"),
    [
        (["smollm2_135m", "--reasoning", "on"], "Hi", 2, "does not apply to this model"),
        (["smollm2_135m", "--context", 9000], "Hi", 2, "8,192"),
        ([DENSE, "--context", 64], "word " * 100, 2, "too long for a context of 64"),
        ([DENSE], "\n", 3, "empty"),
    ],
    ids=["reasoning", "context", "long", "empty"],
)
def test_what_cannot_be_done_is_refused(reader, arguments, stdin, code, said):
    result = reader("chat", *arguments, stdin=stdin, code=code)
    assert said in result.err
    assert not result.out


def test_it_needs_an_activated_device(world, tmp_path):
    world.new_user(tmp_path, activated=False)("chat", DENSE, stdin="Hi", code=70)


def test_saving_asks_before_it_replaces_what_another_chat_saved(user):
    user("chat", DENSE, "--lines", stdin="/save trip")
    with chat(user, DENSE, "--load", "trip", columns=WIDE) as terminal:
        terminal.wait_for_prompt()
        user("chat", DENSE, "--load", "trip", "--max-tokens", 2, "--lines", stdin="Hi\n/save")
        assert "has changed" in terminal.enter("/save")
        assert len(turns(user, "trip")) == 1
        assert "Saved in" in terminal.enter("/save")
        assert "Saved in" in terminal.enter("/save")
    assert not turns(user, "trip")


def test_an_open_chat_renews_its_lease_and_obeys_what_it_hears(user):
    licence = json.loads((user.home.embedded / "licence.json").read_text())
    named = ("--state", user.home.embedded / "licensing", "--key", licence["key"])
    user("licensing", "amend", *named, "--lease", "4s")
    user("activate", "--refresh")
    (lease,) = user.home.state.rglob("lease.json")

    with chat(user, DENSE, "--max-tokens", 2) as terminal:
        terminal.wait_for_prompt()
        first = lease.read_bytes()
        wait_for(lambda: lease.read_bytes() != first, "a renewal", 30)
        assert "error" not in terminal.enter("First")

        user("licensing", "suspend", *named)
        records = Licensee.current(user.home).records
        wait_for(lambda: not records.standing().usable, "the chat to hear of it")
        assert "suspended" in terminal.enter("Refused")
        user("licensing", "resume", *named)
        terminal.enter("Second")
        terminal.enter("/save kept")
    assert [turn.question for turn in turns(user, "kept")] == ["First", "Second"]
