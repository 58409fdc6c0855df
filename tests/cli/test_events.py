"""With --events, stderr has JSON lines and nothing else."""

import json
import signal

import pytest
import requests

from tests.licensing.conftest import no_system_keyring, simple  # noqa: F401

KEYS = {
    "progress": {"label", "done", "total"},
    "note": {"message"},
    "warning": {"message"},
    "approval": {"url", "code"},
    "error": {"code", "message", "hint"},
}


def events(text):
    found = [json.loads(line) for line in text.splitlines()]
    assert all(set(each) == {"event", *KEYS[each["event"]]} for each in found)
    return found


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("--events", "no-such-command"), 2),
        (("pull", "--events", "--no-such-flag"), 2),
        (("run", "qwen35_9b", "Hello", "--events"), 6),
    ],
)
def test_an_error_has_its_exit_code(cli, arguments, code):
    (error,) = events(cli(*arguments, code=code).err)
    assert (error["event"], error["code"]) == ("error", code)
    assert error["message"]
    assert error["hint"]


def test_progress_ends_at_its_total_and_stdout_is_as_usual(world, tmp_path):
    user = world.new_user(tmp_path)
    user("uninstall")
    done = user("install", "--json", "--events", "--debug")
    assert done.json()["changed"]
    assert any(it.get("total") and it["done"] == it["total"] for it in events(done.err))


def test_thinking_is_notes(reader):
    arguments = ("chat", "qwen35_0p8b", "Hello", "--reasoning", "on", "--max-tokens", 8, "--events")
    assert "note" in {each["event"] for each in events(reader(*arguments).err)}


def test_approval_and_ctrl_c(simple):  # noqa: F811
    with simple.user().start("activate", "--no-browser", "--events") as process:
        (approval,) = events(process.stderr.readline())
        assert approval["url"].startswith(simple.url)
        assert approval["code"]
        process.send_signal(signal.SIGINT)
        assert events(process.stderr.read())[-1]["code"] == process.wait() == 130


def test_a_servers_log(reader):
    arguments = ("serve", "qwen35_0p8b", "--port", 0, "--log-requests", "--json", "--events")
    with reader.start(*arguments) as process, requests.Session() as http:
        http.trust_env = False
        http.get(json.loads(process.stdout.readline())["url"] + "/models").raise_for_status()
        process.terminate()
        assert any("/v1/models" in it.get("message", "") for it in events(process.stderr.read()))
