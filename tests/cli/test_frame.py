import re
import subprocess
import sys

import pytest
import typer

from tests.support.cli import EXECUTABLE
from veizik import __version__
from veizik.cli.main import COMMANDS, build_app

HEAVY = {"requests", "tuf", "pydantic", "keyring", "rich", "numpy", "joserfc", "huggingface_hub"}


def walk(command, path):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, f"{path} {name}")


def test_every_help_has_an_example():
    commands = dict(walk(typer.main.get_command(build_app(COMMANDS)), "veizik"))
    assert "veizik licensing issue" in commands
    assert [path for path, command in commands.items() if "Example" not in command.help] == []


def test_bare_command_shows_the_help(cli):
    assert "quickstart" in cli().out


def test_unknown_command_gets_a_suggestion(cli):
    assert "install" in cli("instal", code=2).err


@pytest.mark.parametrize(
    ("line", "offered"), [("veizik ro", "rollback"), ("veizik run qwen35_9", "qwen35_9b")]
)
def test_shell_completion_offers_commands_and_models(cli, line, offered):
    words = {"COMP_WORDS": line, "COMP_CWORD": line.count(" "), "_VEIZIK_COMPLETE": "complete_bash"}
    assert cli(env=words).out.split() == [offered]


def test_prompt_that_starts_with_a_dash_is_no_call_for_help(cli):
    assert "No engine" in cli("run", "qwen35_9b", "- the list", code=6).err
    assert "--max-tokens" in cli("run", "-h").out


def test_closed_streams_are_no_fault(cli):
    assert (
        subprocess.run(["sh", "-c", '"$0" version <&- >&-', EXECUTABLE], env=cli.env).returncode
        == 0
    )


def test_version_with_no_engine(cli):
    nothing = dict.fromkeys(
        ("backend", "engine_version", "engine_path", "client_version", "client_path")
    )
    assert cli("version", "--json").json() == {"version": __version__, **nothing}


@pytest.mark.parametrize(
    "command", [("version",), ("status",), ("device-id",), ("run", "qwen35_0p8b", "Hello")]
)
def test_start_imports_no_heavy_library(reader, command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "veizik", *command],
        env=reader.env,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported & HEAVY == set()


def test_debug_explains_the_choices_of_a_start(reader):
    arguments = ("run", "qwen35_0p8b", "Hello", "--tokens", 1)
    assert "debug:" not in reader(*arguments).err
    explained = reader(*arguments, "--debug")
    assert "debug: Starting " in explained.err
    assert "--threads 1" in explained.err
    assert "slots 1, " in explained.err
    assert not re.search(r"debug: .*[A-Z]\w+\(\w+=", explained.err), "It shows a Python object."
    assert "debug:" not in explained.out


def test_a_bad_duration_names_its_flag(cli):
    assert "--budget 'soon' is not" in cli("tune", "smollm2_135m", "--budget", "soon", code=2).err


def test_an_options_value_is_never_taken_for_help_or_debug(cli, tmp_path):
    state = ("--state", tmp_path / "service")
    cli("licensing", "init", *state)
    terms = ("--plan", "-h", "--owner", "--debug", "--password-stdin", "--json")
    issued = cli("licensing", "issue", *state, *terms, stdin="a password").json()
    assert (issued["plan"], issued["owner"]) == ("-h", "--debug")
    assert "--max-tokens" in cli("--debug", "run", "--name", "--", "--chat", "-h").out


def test_question_without_quotes_is_told_to_use_them(cli):
    assert "Put quotes round" in cli("chat", "smollm2_135m", "why", "is", "it", code=2).err
