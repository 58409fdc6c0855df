import hashlib
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.needs import wait_for
from tests.support.processes import busy_processes
from veizik.run import runner
from veizik.run.folders import Folders
from veizik.run.saved_run import SavedRun
from veizik.run.settings import RunSettings
from veizik_base.errors import InputError, MachineError
from veizik_base.report import SILENT, Reporter
from veizik_base.schema import canonical_json

SHORT = ("run", "qwen35_0p8b", "Hello", "--tokens", 400, "--checkpoint-every", 5)


def saved_tokens(folder):
    path = folder / "checkpoint" / "checkpoint.json"
    return len(json.loads(path.read_bytes())["run"]["tokens"]) if path.exists() else -1


def kill_after(user, arguments, folder, tokens, delay=0.0):
    with user.start(*arguments, "--out", folder) as process:
        wait_for(lambda: saved_tokens(folder) >= tokens or process.poll(), "a checkpoint")
        time.sleep(delay)  # Only to vary where in a segment the kill lands.
        process.kill()
    assert process.returncode in (-9, 0)


@pytest.fixture(scope="module")
def killed(reader, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed") / "story"
    kill_after(reader, SHORT, folder, 10)
    assert 10 <= saved_tokens(folder) < 400
    return folder


@pytest.fixture
def story(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "story")


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("smollm2_135m", ("--tokens", 60)),
        ("any-bytes", ("--tokens", 500)),
        ("any-bytes", ("--tokens", 500, "--seed", 7, "--temperature", 1.2)),
        ("qwen36_35b_a3b", ("--tokens", 300, "--seed", 1, "--mode", "low-memory")),
    ],
)
def test_text_after_kills_is_byte_identical(user, tmp_path, model, options):
    # This model writes stray bytes, so that characters are cut across segments.
    user("import", "any-bytes", tiny_qwen.dense(any_token=True).gguf())
    command = ("run", model, "Once upon a time", "--ignore-eos", "--checkpoint-every", 7, *options)
    user(*command, "--out", tmp_path / "whole")

    folder, chance = tmp_path / "cut", random.Random(1)
    for tokens in (0, 7, 21):
        kill_after(user, (*command, "--resume"), folder, tokens, chance.uniform(0, 0.02))
    done = saved_tokens(folder)
    record = user(*command, "--resume", "--out", folder, "--json").json()

    assert (folder / "gen.txt").read_bytes() == (tmp_path / "whole" / "gen.txt").read_bytes()
    assert record["resumed_tokens"] == done >= 21
    # Each segment reads only the last token of the one before.
    assert record["read_tokens"] == -(-(record["generated_tokens"] - done) // 7)


def test_resume_from_brings_its_own_prompt_and_settings(reader, story, tmp_path):
    whole = reader(*SHORT).out
    before = saved_tokens(story)
    copy = ("--out", tmp_path, "--name", "copy")
    assert reader("run", "qwen35_0p8b", "--resume-from", "story", *copy).out == whole
    assert saved_tokens(story) == before
    assert reader("run", "qwen35_0p8b", "--resume-from", story).out == whole
    again = reader("run", "qwen35_0p8b", "--resume-from", story)
    assert (again.out, "had finished" in again.err) == (whole, True)


def test_a_checkpoint_cannot_change_between_being_read_and_being_continued(reader, story, tmp_path):
    def meanwhile(folders, *other, code):
        """Resume, and run another command just after the checkpoint has been read."""
        results = []

        class Overlapping(Reporter):
            def note(self, message):
                if message.startswith("Continuing after"):
                    results.append(reader(*SHORT, *other, code=code))

        runner.run(reader.home, "qwen35_0p8b", RunSettings(), folders, len, Overlapping())
        return results[0]

    in_place, copy = ("--resume", "--out", story), ("--resume-from", story, "--out", tmp_path / "b")
    copying = Folders(tmp_path / "a", story, True)
    assert "Another run" in meanwhile(copying, *in_place, code=1).err
    whole = meanwhile(copying, *copy, code=0).out  # Two runs may copy from one.
    untouched = shutil.copytree(story, tmp_path / "untouched")
    assert "Another run" in meanwhile(Folders(story, story), *in_place, code=1).err
    assert (story / "gen.txt").read_bytes() == whole.encode()
    shutil.copytree(untouched, story, dirs_exist_ok=True)
    assert "Another run" in meanwhile(Folders(story, story), *copy, code=1).err


def test_a_full_disk_names_the_file_and_the_run_can_be_resumed(reader, tmp_path):
    command = ("run", "qwen35_0p8b", "Hello", "--tokens", 15, "--checkpoint-every", 5)
    state, text = tmp_path / "checkpoint" / "state-10.bin", tmp_path / "gen.txt"
    settings = RunSettings("Hello", tokens=15, checkpoint_every=5)

    def fill_the_disk(piece):
        state.symlink_to("/dev/full")

    with pytest.raises(MachineError, match=r"state-10\.bin: No space left") as refusal:
        runner.run(reader.home, "qwen35_0p8b", settings, Folders(tmp_path), fill_the_disk, SILENT)
    assert "--resume" in refusal.value.hint
    assert (saved_tokens(tmp_path), state.is_symlink()) == (5, False)

    text.unlink()
    text.symlink_to("/dev/full")
    assert f"{text}: No space left" in reader(*command, "--resume", "--out", tmp_path, code=1).err
    text.unlink()
    assert reader(*command, "--resume", "--out", tmp_path).out == reader(*command).out


def test_a_full_standard_output_is_named(reader):
    buffered = reader.env | {"PYTHONUNBUFFERED": ""}
    with (
        Path("/dev/full").open("wb") as full,
        reader.start(*SHORT, stdout=full, env=buffered) as process,
    ):
        assert b"standard output: No space left" in process.communicate()[1]
    assert process.returncode == 1


def test_resume_with_no_checkpoint_starts_again_and_says_so(reader, tmp_path):
    command = ("run", "qwen35_0p8b", "Hello", "--tokens", 3)
    assert "from the beginning" in reader(*command, "--resume", "--out", tmp_path).err
    assert "--out or --name" in reader(*command, "--resume", code=2).err
    assert "no checkpoint" in reader(*command, "--resume-from", tmp_path, code=3).err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("qwen35_0p8b", "Goodbye"), "another prompt"),
        (("qwen35_0p8b", "--checkpoint-every", 6), "--checkpoint-every 5"),
        (("qwen35_0p8b", "--seed", 1), "no --seed"),
        (("qwen35_0p8b", "--mode", "quality"), "--mode balanced"),
        (("qwen36_35b_a3b",), "is of qwen35_0p8b"),
    ],
)
def test_checkpoint_with_other_settings_is_refused(reader, story, arguments, reason):
    text = (story / "gen.txt").read_bytes()
    assert reason in reader("run", *arguments, "--resume", "--out", story, code=2).err
    assert (story / "gen.txt").read_bytes() == text


def test_checkpoint_from_other_weights_is_refused(reader, story):
    other = ("--weights", tiny_qwen.dense().gguf("q8_0"))
    assert "other weights" in reader(*SHORT, *other, "--resume", "--out", story, code=2).err


@pytest.mark.parametrize("pattern", ["state-*.bin", "checkpoint.json"])
def test_damaged_checkpoint_is_refused(reader, story, pattern):
    for path in (story / "checkpoint").glob(pattern):
        if path.stat().st_size:
            flip_a_bit(path)
    assert "damaged" in reader(*SHORT, "--resume", "--out", story, code=3).err


def test_resume_from_finds_a_name_under_a_new_out_and_takes_a_dot_for_here(tmp_path, monkeypatch):
    report, new = tmp_path / "runs" / "report", tmp_path / "new"
    report.mkdir(parents=True)
    monkeypatch.setenv("VEIZIK_OUT", str(report.parent))
    monkeypatch.chdir(report)
    assert Folders.choose(new, None, False, "report") == Folders(new, report, True)
    assert Folders.choose(None, None, False, ".") == Folders(report, report, True)


def test_unreadable_checkpoint_is_an_input_error(tmp_path):
    (tmp_path / "checkpoint" / "checkpoint.json").mkdir(parents=True)
    with pytest.raises(InputError, match="Could not read"):
        SavedRun.load(tmp_path)


def test_speed_is_measured_with_a_checkpoint_after_every_token(reader):
    command = ("run", "qwen35_0p8b", "Hello", "--tokens", 3, "--checkpoint-every", 1)
    assert reader(*command, "--json").json()["tokens_per_second"] > 0
    assert "1 token, stopped" in reader("run", "qwen35_0p8b", "Hello", "--tokens", 1).err


def test_other_work_changes_neither_a_greedy_text_nor_its_resume(reader, tmp_path):
    # Past 256 tokens the engine divides its attention among the threads, so their number matters.
    prompt = " ".join(f"Boat {number} came in." for number in range(45))
    story = ("run", "smollm2_135m", prompt, "--tokens", 24, "--ignore-eos", "--checkpoint-every", 4)
    alone = reader(*story, "--out", tmp_path / "alone", "--json").json()
    assert alone["prompt_tokens"] > 256
    with busy_processes(len(os.sched_getaffinity(0))):
        kill_after(reader, story, tmp_path / "busy", 8)
    resumed = reader(*story, "--out", tmp_path / "busy", "--resume", "--json").json()
    assert (resumed["text"], resumed["threads"]) == (alone["text"], alone["threads"])


def test_checkpoint_from_before_the_choice_of_repacking_is_repacked_as_it_was(reader, story):
    path = story / "checkpoint" / "checkpoint.json"
    record = json.loads(path.read_text())
    del record["run"]["repack"]
    record["sha256"] = hashlib.sha256(canonical_json(record["run"])).hexdigest()
    path.write_text(json.dumps(record))
    launch = reader(*SHORT, "--out", story, "--resume", "--debug").err
    assert "--load-mode none" in launch
    assert "--no-repack" not in launch
