from pathlib import Path

import pytest

from tests.support import tiny_qwen
from tests.support.processes import engine_of
from veizik.model.gguf_header import read_header


def launched(user, *arguments):
    """The number format of the engine's file, then its command line."""
    with user.start("run", *arguments, "Hello", "--tokens", 50_000) as process:
        assert process.stdout.read(1), process.stderr.read()
        engine = engine_of(process)
        words = engine.cmdline()
        descriptor = Path(words[words.index("--model") + 1]).readlink().name
        header = read_header(Path(f"/proc/{engine.pid}/fd/{descriptor}"))
        process.terminate()
    return " ".join([header.type, *words])


@pytest.mark.parametrize(
    ("mode", "present", "absent"),
    [
        ("quality", ("q8_0", "--cache-type-k f16"), "--spec-type"),
        ("balanced", ("q4_k_m", "--cache-type-k f16"), "--spec-type"),
        ("fast", ("q4_k_m", "--spec-type ngram-mod"), "draft-mtp"),
        ("ultrafast", ("q4_0", "--spec-type ngram-mod"), "draft-mtp"),
        ("low-memory", ("q3_k_m", "--cache-type-k q8_0", "--no-repack"), "--spec-type"),
    ],
)
def test_each_mode_starts_its_own_weights_and_settings(user, mode, present, absent):
    line = launched(user, "qwen35_0p8b", "--mode", mode)
    assert [words for words in present if words not in line] == []
    assert absent not in line


def test_fast_mode_drafts_with_the_mtp_layer_where_there_is_one(user):
    user("import", "drafting", tiny_qwen.dense(mtp=True).checkpoint)
    assert "--spec-type draft-mtp" in launched(user, "drafting", "--mode", "fast")
    assert "--spec-type" not in launched(user, "drafting")


def test_mode_makes_do_with_coarse_weights_and_says_so(user, tmp_path):
    coarse = tmp_path / "coarse.gguf"
    user("convert", tiny_qwen.dense().checkpoint, "--output", coarse, "--type", "q4_k_m")
    user("import", "coarse", coarse)
    result = user("run", "coarse", "Hello", "--tokens", 2, "--mode", "quality", "--json")
    assert (result.json()["mode"], result.json()["weights"]["type"]) == ("quality", "q4_k_m")
    assert "runs its settings on the q4_k_m weights" in result.err
