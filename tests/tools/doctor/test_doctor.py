import json
from pathlib import Path

from tests.support.damage import flip_a_bit


def checks(user, code):
    return {check["name"]: check for check in user("doctor", "--json", code=code).json()}


def test_healthy_install_has_no_failure_and_is_left_unchanged(user):
    def snapshot():
        return {path: path.read_bytes() for path in user.folder.rglob("*") if path.is_file()}

    before = snapshot()
    found = checks(user, 0)
    assert snapshot() == before
    assert found["engine"]["verdict"] == "pass"
    assert {"install root", "veizik's files", "keyring", "clock", "disk", "CPU", "GPU"} < set(found)
    assert all(check["remedy"] for check in found.values() if check["verdict"] != "pass")


def test_each_fault_is_a_failure_with_its_remedy(user):
    flip_a_bit(Path(user("version", "--json").json()["engine_path"], "bin", "libggml.so"))
    (user.home.config_folder / "config.toml").write_text("thread = 2\n")
    found = checks(user, 1)
    assert "bin/libggml.so" in found["engine"]["detail"]
    assert "veizik repair" in found["engine"]["remedy"]
    assert (found["settings"]["verdict"], found["CPU"]["verdict"]) == ("failure", "pass")


def test_new_machine_is_told_how_to_install_and_nothing_is_made(cli):
    assert "veizik quickstart" in cli("doctor", code=1).out
    assert not cli.folder.exists()


def test_folders_that_cannot_be_used_are_failures_not_the_end(cli, tmp_path):
    (tmp_path / "file").touch()
    cli.extra_env |= {"VEIZIK_HOME": tmp_path / ("h" * 300), "VEIZIK_CACHE": tmp_path / "file"}
    found = checks(cli, 1)
    assert (found["settings"]["verdict"], found["disk"]["verdict"]) == ("failure", "failure")


def test_a_report_names_the_licence_and_holds_no_secret_or_prompt(user, tmp_path):
    config, report = user.home.config_folder / "config.toml", tmp_path / "report.json"
    config.write_text('[models.mine]\nsystem = "Plan the merger"\ncontext = 512\n')
    user.extra_env |= {"HF_TOKEN": "hunter2", "HTTPS_PROXY": "http://ann:hunter2@127.0.0.1:9"}
    user("doctor", "--report", report)
    found, status = json.loads(report.read_text()), user("status", "--json").json()
    assert found["status"] == status and status["licence_id"]
    assert found["install"]["engine"]["version"]
    assert found["settings"]["models"]["mine"] == {"system": "[left out]", "context": 512}
    assert "HF_TOKEN" in found["variables_set"]
    secrets = json.loads(user.home.embedded_credentials.read_text())
    for private in ("merger", "hunter2", secrets["key"], secrets["password"]):
        assert private not in report.read_text()


def test_a_report_of_a_broken_machine_leaves_out_what_its_errors_quote(cli, tmp_path):
    report = tmp_path / "report.json"
    cli.home.config_folder.mkdir(parents=True)
    (cli.home.config_folder / "config.toml").write_text("system = Plan the merger\n")
    assert "merger" in cli("doctor", "--report", report, code=1).out
    assert "line 1: this is not valid TOML" in report.read_text()
    assert "merger" not in report.read_text()
