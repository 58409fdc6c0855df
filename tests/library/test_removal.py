"""`remove` and `uninstall --weights` delete only what veizik fetched or made."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny_qwen
from tests.support.hub import FakeHub
from veizik.library.pull import Puller
from veizik_base.platform.linux import processes
from veizik_base.report import Reporter

MODEL, NAME = "qwen35_0p8b", "tiny_qwen-q8_0.gguf"
PULL = ("pull", MODEL, "--mode", "quality", "--json")
REMOVALS = [("remove", MODEL), ("remove", MODEL, "--mode", "quality"), ("uninstall", "--weights")]


@pytest.fixture
def user(world, tmp_path, monkeypatch):
    user, model = world.new_user(tmp_path / "home", pulled=False), tiny_qwen.dense()
    with FakeHub() as hub:
        hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        hub.add("Acme/Tiny-GGUF", {"Tiny-Q8_0.gguf": tiny_qwen.dense(any_token=True).gguf()})
        hub.patch(monkeypatch, tmp_path)
        user.extra_env["VEIZIK_CACHE"] = tmp_path / "cache"
        yield user


def download_as_another_program():
    from huggingface_hub import constants, hf_hub_download

    where = {"revision": tiny_qwen.REVISION, "endpoint": constants.ENDPOINT}
    return Path(hf_hub_download(tiny_qwen.dense().repo, NAME, **where))


@pytest.mark.parametrize("command", REMOVALS, ids=" ".join)
def test_another_programs_download_stays_though_a_pull_used_it(user, command):
    theirs = download_as_another_program()
    assert user(*PULL).json()["path"] == str(theirs.resolve())
    removed = user(*command, "--json")
    left = {"path": str(theirs), "reason": "not_fetched", "size": theirs.stat().st_size}
    assert (removed.json()["freed_bytes"], removed.json()["left"]) == (0, [left])
    blob = theirs.resolve()
    subprocess.run(removed.err.partition("free the space with: ")[2], shell=True, check=True)
    assert (blob.exists(), theirs.is_symlink()) == (False, False)


def test_a_copy_that_replaced_veiziks_download_stays(user):
    shutil.rmtree(Path(user(*PULL).json()["path"]).parents[1])
    theirs = download_as_another_program()
    user("remove", MODEL)
    assert theirs.is_file()


def test_a_download_stays_until_its_cache_is_selected_again(user, tmp_path):
    path = Path(user(*PULL).json()["path"])
    removed = user("remove", MODEL, "--json", env={"HF_HUB_CACHE": tmp_path / "other"})
    assert [each["reason"] for each in removed.json()["left"]] == ["other_cache"]
    assert path.is_file()
    removed = user("remove", MODEL, "--json")
    assert removed.json()["deleted_from"] == [str(path.parents[1])]
    assert f"Deleted from {path.parents[1]}" in removed.err
    assert not path.exists()


def test_a_conversion_in_another_cache_is_named(user, tmp_path):
    user("import", "raw", tiny_qwen.dense().checkpoint)
    user("run", "raw", "Hi", "--tokens", 1, env={"VEIZIK_CACHE": tmp_path / "big"})
    (made,) = (tmp_path / "big").rglob("*.gguf")
    removed = user("remove", "raw", "--json")
    left = {"path": str(made), "reason": "other_cache", "size": made.stat().st_size}
    assert left in removed.json()["left"]
    assert f"stays in {made.parent}" in removed.err


def test_a_download_is_still_known_after_an_archive_rounds_its_time(user):
    path = Path(user(*PULL).json()["path"])
    os.utime(path, (0, int(path.stat().st_mtime)))
    user("remove", MODEL)
    assert not path.exists()


def test_each_pull_closes_the_repository_in_the_default_cache(user, tmp_path):
    default = dict.fromkeys(("HF_HUB_CACHE", "HF_HOME"), "") | {"XDG_CACHE_HOME": tmp_path / "xdg"}
    for _ in range(2):
        repository = Path(user(*PULL, env=default).json()["path"]).parents[1]
        assert not repository.stat().st_mode & 0o077
        repository.chmod(0o755)


@pytest.mark.parametrize("name", [MODEL, "Acme/Tiny-GGUF"])
def test_nothing_is_removed_under_a_running_pull(user, name):
    refusals = []

    class Meddler(Reporter):
        def task(self, label, *arguments, **options):
            if label.startswith("Fetching"):
                for command in (("remove", name), ("uninstall", "--weights")):
                    refusals.append(user(*command, code=1).err)
            return super().task(label, *arguments, **options)

    assert Puller(user.home, Meddler()).pull(name)[1].present
    assert ["is pulling" in each for each in refusals] == [True, True]
    assert user("remove", name, "--json").json()["freed_bytes"]


def test_a_program_that_only_holds_the_weights_open_is_named(user):
    with Path(user(*PULL).json()["path"]).open("rb"):
        assert f"in use by process {os.getpid()}" in user("uninstall", "--weights").err


def test_a_program_that_loaded_the_model_is_named(user):
    user(*PULL)
    program = f"import veizik; model = veizik.load('{MODEL}', mode='quality'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", program], env=user.env, **pipes) as loaded:
        assert loaded.stdout.readline()
        warning = user("remove", MODEL).err.partition("in use by process ")[2].partition(".")[0]
        loaded.communicate(b"\n")
    assert str(loaded.pid) in warning.split(", ")


def test_a_process_that_cannot_be_inspected_is_found_by_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_uses", lambda *_: False)  # as for another account's
    with (tmp_path / "weights").open("wb") as file:
        assert processes.users_of([tmp_path / "weights"]) == []
        fcntl.flock(file, fcntl.LOCK_SH)
        assert processes.users_of([tmp_path / "weights"]) == [str(os.getpid())]
