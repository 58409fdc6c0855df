"""`veizik chat MODEL "question"`, as scripts use it."""

import json
import os
import subprocess

import jsonschema
import pytest

from tests.cli.chat.terminal import Terminal
from tests.support.cli import EXECUTABLE
from veizik.chat import saved
from veizik.chat.answer_schema import AnswerSchema
from veizik.chat.models import means_a_model
from veizik_base.errors import InputError, MachineError, UsageError

DENSE, MOE = "qwen35_0p8b", "qwen36_35b_a3b"
SHORT = (DENSE, "--max-tokens", 2)


def last_turns(user):
    return saved.load_last(user.home).conversation.turns


def shell(user, script, **options):
    ask = f'ask() {{ "$0" chat {DENSE} --max-tokens 2 "$@"; }}; '
    command = ["bash", "-c", ask + script, EXECUTABLE]
    return subprocess.run(command, env=user.env, capture_output=True, text=True, **options)


def schema_file(folder, schema):
    (folder / "schema.json").write_text(schema if isinstance(schema, str) else json.dumps(schema))
    return folder / "schema.json"


def test_piped_text_follows_the_question_and_thinking_stays_out_of_stdout(user):
    piped = "café\r\nnotes\r\n".encode("utf-16")
    result = user("chat", MOE, "Summarise:", "--max-tokens", 8, "--json", stdin=piped)
    (turn,) = last_turns(user)
    assert turn.question == "Summarise:\n\ncafé\nnotes"
    assert turn.thinking.strip() in result.err
    assert turn.thinking.strip() not in result.out
    reply = result.json()
    assert (reply["text"], reply["generated_tokens"]) == (turn.answer, 8)
    assert reply["prompt_tokens"] > 10


def test_the_last_conversation_is_continued_unless_it_was_not_saved(user):
    assert "no conversation" in user("chat", "--continue", code=3).err
    user("chat", *SHORT, "One", "--system", "Be brief.")
    user("chat", *SHORT, "Secret", "--no-save")
    user("chat", "-c", "Two?", "--max-tokens", 2)
    last = saved.load_last(user.home)
    assert [turn.question for turn in last.conversation.turns] == ["One", "Two?"]
    assert (last.model, last.conversation.system) == (DENSE, "Be brief.")
    assert (user.home.state / "last-question.json").stat().st_mode & 0o777 == 0o600


def test_a_question_does_not_replace_the_conversation_that_was_typed(user):
    def type_in(line, *arguments):
        with Terminal([EXECUTABLE, "chat", *arguments, "--max-tokens", 2], user.env) as terminal:
            terminal.enter(line)

    type_in("One", DENSE)
    user("chat", *SHORT, "Aside", stdin="piped")
    assert [turn.question for turn in last_turns(user)] == ["Aside\n\npiped"]
    type_in("Two", "--continue")
    user("chat", "--continue", "And three?", "--max-tokens", 2)
    turns = saved.load(user.home.state / "last-chat.json").turns
    assert [turn.question for turn in turns] == ["One", "Two", "And three?"]


def test_the_only_argument_of_continue_is_a_question_unless_it_names_a_model(user):
    with (user.home.config_folder / "config.toml").open("a") as config:
        config.write(f'[models.poet]\nmodel = "{DENSE}"\n')
    models, questions = [DENSE, "qwen35_0p8", "poet"], ["shorter", "Why?", "2", "为什么", "And so?"]
    assert [each for each in models + questions if means_a_model(user.home, each)] == models


def test_an_open_and_empty_pipe_does_not_hang_the_question(user):
    with user.start("chat", *SHORT, "Hi", stdin=subprocess.PIPE) as process:
        assert process.wait(120) == 0
        assert b"--no-stdin" in process.stderr.read()
    assert last_turns(user)[0].question == "Hi"


def test_a_slow_command_in_a_pipeline_is_waited_for(user, tmp_path):
    slow = "(until grep -qs -e Waiting -e warning err; do sleep 0.1; done; echo late)"
    done = shell(user, f'{slow} | "$0" chat {DENSE} --max-tokens 2 Hi 2> err', cwd=tmp_path)
    assert done.returncode == 0
    assert last_turns(user)[0].question == "Hi\n\nlate"


@pytest.mark.parametrize(
    "loop",
    ['while read q; do ask "$q"; done < qs', 'cat qs | while read q; do ask "$q" --no-stdin; done'],
)
def test_a_loop_keeps_its_lines(user, tmp_path, loop):
    (tmp_path / "qs").write_text("One\nTwo\n")
    assert len(shell(user, loop, cwd=tmp_path).stdout.splitlines()) == 2
    assert last_turns(user)[0].question == "Two"


def test_a_reader_that_has_gone_ends_the_answer_quietly(reader):
    read, write = os.pipe()
    os.close(read)
    with reader.start("chat", DENSE, "Hi", "--no-stdin", "--no-save", stdout=write) as process:
        os.close(write)
        assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "said"),
    [
        ([DENSE, "Hi"], b"\x89PNG\r\n\x1a\n\0\0", 3, "not UTF-8"),
        ([DENSE, " "], "", 2, "question is empty"),
        ([DENSE, "Hi", "--lines"], "", 2, "not both"),
        ([], "", 2, "no model"),
    ],
    ids=["binary", "blank", "lines", "model"],
)
def test_what_cannot_be_asked_is_refused(reader, arguments, stdin, code, said):
    result = reader("chat", *arguments, stdin=stdin, code=code)
    assert said in result.err
    assert not result.out


def test_random_weights_keep_to_a_schema_or_print_nothing(user, tmp_path):
    schema = {
        "$defs": {"code": {"type": "string", "pattern": r"^[a-z]{2}\/\d{2}$"}},
        "properties": {"code": {"$ref": "#/$defs/code"}, "n": {"enum": [3, 4]}},
        "required": ["code", "n"],
    }
    ask = ("chat", MOE, "Hi", "--schema", schema_file(tmp_path, schema))
    jsonschema.validate(user(*ask, "--max-tokens", 200).json(), schema)
    cut = user(*ask, "--max-tokens", 4, code=2)
    assert (cut.out, "incomplete" in cut.err) == ("", True)

    schema_file(tmp_path, {"const": 3, "multipleOf": 2})
    broken = user(*ask, "--max-tokens", 100, code=1)
    assert (broken.out, "3 is not a multiple of 2" in broken.err) == ("", True)


@pytest.mark.parametrize(
    ("schema", "error", "said"),
    [
        ("{", InputError, "not JSON"),
        ('{"maximum": 1e999}', InputError, "finite"),
        ("[]", UsageError, "object"),
        ({"type": "text"}, UsageError, r"\$\.type"),
        ({"$ref": "other.json"}, UsageError, "within this schema"),
        ({"minItems": 3000}, UsageError, "2,000"),
        ('{"items":' * 2000 + "{}" + "}" * 2000, UsageError, "too deeply"),
    ],
    ids=range(7),
)
def test_a_schema_that_cannot_be_enforced_is_refused(tmp_path, schema, error, said):
    with pytest.raises(error, match=said):
        AnswerSchema(schema_file(tmp_path, schema))


def test_an_older_draft_is_validated_and_control_characters_are_escaped(tmp_path):
    schema = AnswerSchema(schema_file(tmp_path, {"items": [{"type": "string"}]}))
    assert schema.checked('[ "é\x9b"\n]') == '["é\\u009b"]'
    with pytest.raises(MachineError, match="not of type"):
        schema.checked("[1]")


def test_commands_change_the_model_the_settings_and_the_last_answer(user, tmp_path):
    (tmp_path / "my notes.txt").write_text("Buy milk.\r\n", "utf-16")
    lines = (
        *("/set max_tokens 8", "/set parameter top_k 7", "/file 'my notes.txt'", "Read", "Next"),
        *("/save ./before.json", f"/model {MOE}", "/set context 512", "/retry", "/stats", "/model"),
    )
    result = user("chat", DENSE, "--lines", stdin="\n".join(lines), cwd=tmp_path)
    before, after = saved.load(tmp_path / "before.json").turns, last_turns(user)
    assert [t.question for t in after] == ["Read\n\nThe file my notes.txt:\nBuy milk.", "Next"]
    assert after[0] == before[0]
    assert after[1].thinking and not before[1].thinking
    for said in ("top_k 7", "of 512 tokens", "Wrote        8 tokens", f"{MOE} (in use)"):
        assert said in result.out


def test_settings_and_aliases_apply_and_options_override_them(user):
    with (user.home.config_folder / "config.toml").open("a") as config:
        config.write(f"[models.{DENSE}]\ntop_k = 7\ntemperature = 0.3\ncontext = 640\n")
        config.write(f'[models.poet]\nmodel = "{DENSE}"\nsystem = "Rhyme."\n')
    script = f"/system\n/stats\n/model {MOE}\n/system"
    out = user("chat", "poet", "--temperature", 0.5, "--lines", stdin=script).out
    for said in ("Rhyme.", "top_k 7", "temperature 0.5", "640 tokens", "no system message"):
        assert said in out
    assert "apply only to chat, serve" in user("run", "poet", "Hi", "--tokens", 1).err


def test_run_points_to_chat(reader):
    result = reader("run", "smollm2_135m", "Why is the sky blue?", stdin="notes")
    assert result.out == ""
    assert "does not read the piped input" in result.err
    assert "To ask a question, use `veizik chat smollm2_135m" in result.err
    for prompt_file in ("-", "/dev/stdin"):
        quiet = reader("run", DENSE, "--prompt-file", prompt_file, "--tokens", 2, stdin="notes")
        assert "veizik chat" not in quiet.err


@pytest.mark.parametrize(
    ("option", "hint"),
    [("--temprature", "Did you mean --temperature?"), ("--system", "an option of `veizik chat`")],
)
def test_run_suggests_what_an_option_meant(cli, option, hint):
    error = cli("run", DENSE, "Hi", option, 1, code=2).err
    assert f"{option} does not apply to this model" in error
    assert hint in error


def test_a_batch_answers_each_line_by_itself_and_outlasts_a_bad_one(user, tmp_path):
    ask = ("chat", DENSE, "--lines", "--temperature", 0, "--context", 256)
    lines = f"\ufeffHi\r\n\r\n{'word ' * 500}\r\n/exit\r\nHi"
    result = user(*ask, "--json", "--max-tokens", 3, stdin=lines, code=2)
    first, long, slash, again = map(json.loads, result.out.splitlines())
    assert [each["line"] for each in (first, long, slash, again)] == [1, 3, 4, 5]
    assert "too long" in long["error"]
    assert "Line 3: " in result.err
    assert slash["generated_tokens"] == 3
    assert (first["text"], first["prompt_tokens"]) == (again["text"], again["prompt_tokens"])
    assert not (user.home.state / "last-question.json").exists()

    (schema := tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    answers = user(*ask, "--schema", schema, stdin=lines, code=2).out.splitlines()
    assert [json.loads(each) in ("yes", "no") for each in answers] == [True, False, True, True]
    assert answers[1] == "null"


def test_continuing_keeps_what_was_set_unless_a_flag_is_given(user):
    user("chat", DENSE, "--lines", stdin="/set max_tokens 2\nHi\n/set top_k 7\n/set context 300")
    shown = user("chat", "-c", "--lines", stdin="/set").out.split()
    now = dict(zip(shown[::2], shown[1::2], strict=True))
    assert (now["max_tokens"], now["top_k"], now["context"]) == ("2", "7", "300")
    assert user("chat", "-c", "More?", "--json", "--max-tokens", 3).json()["generated_tokens"] == 3
