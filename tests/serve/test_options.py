"""The options of `serve` that are settled before any model is needed."""

import shlex
import shutil
import subprocess

import pytest

from tests.support.needs import unavailable
from tests.support.serving import error_of, serving
from veizik.serve.http.access import Access


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--host 0.0.0.0", "--require-auth"),
        ("--host example.test:80", "not an IP address"),
        ("--allow-origin *", "not an origin"),
        ("--idle soon", "never"),
        ("--weights model.gguf", "needs a MODEL"),
        ("qwen35_9b --idle 1m", "does not apply"),
    ],
)
def test_a_bad_option_says_why(cli, arguments, reason):
    assert reason in cli("serve", *arguments.split(), code=2).err


def test_an_origin_may_be_pasted_as_an_address():
    origins = Access(origins=["HTTPS://Notes.example.test:443/", "http://localhost:5173"]).origins
    assert origins == {"https://notes.example.test", "http://localhost:5173"}


def test_beyond_loopback_any_name_works_with_a_key(reader, tmp_path):
    (keys := tmp_path / "keys").write_text("a-key\n")
    options = ("--host", "0.0.0.0", "--require-auth", "--keyfile", keys)
    with serving(reader, *options, key="a-key") as served:
        assert "unencrypted" in served.log
        named = {"Host": "workstation.example.test:8000"}
        assert served.http.get("/v1/models", headers=named).is_success
        page = {**named, "Origin": "http://workstation.example.test:8000"}
        error_of(served.http.get("/v1/models", headers=page), 403, "origin_not_allowed")
        del served.http.headers["Authorization"]
        error_of(served.http.get("/v1/models", headers=named), 401, "invalid_api_key")


def test_systemd_accepts_the_unit_and_reads_its_command_as_given(cli, tmp_path):
    if not shutil.which("systemd-analyze"):
        unavailable("systemd-analyze is not installed")
    (tmp_path / 'my "clés" 100%').write_text("a-key\n")
    options = ("--keyfile", 'my "clés" 100%', "--port", 0, "--no-log-requests", "--detach")
    unit = tmp_path / "veizik.service"
    unit.write_text(cli("serve", *options, "--systemd-unit", cwd=tmp_path).out)
    done = subprocess.run(
        ["systemd-analyze", "--user", "--man=no", "verify", unit],
        env=cli.env | {"XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": "debug"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"{unit}:" not in done.stderr  # A line that systemd ignores is reported in this way.
    (command,) = (line for line in done.stdout.splitlines() if "Command Line:" in line)
    assert shlex.split(command)[-4:] == [
        "serve",
        "--port=0",
        f'--keyfile={tmp_path}/my "clés" 100%',
        "--no-log-requests",
    ]
    assert f"VEIZIK_HOME={cli.folder}" in done.stdout
