import json
import shutil
from pathlib import Path

import pytest

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.starting import guard
from veizik.library.importing import read_weights
from veizik.model.gguf_header import read_header
from veizik.model.store import WeightsStore
from veizik_base.errors import InputError, IntegrityError

HELLO = ("Hello", "--tokens", 8)


@pytest.fixture
def own(parts, tmp_path):
    folder = tmp_path / "mes poids é"
    folder.mkdir()
    return [Path(shutil.copy(part, folder)) for part in parts]


def test_split_model_answers_as_the_whole_file_does_and_every_part_is_checked(user, own):
    user("import", "whole", tiny_qwen.dense(any_token=True).gguf())
    imported = user("import", "split", own[1], "--json").json()
    assert imported["weights"] == [str(own[0])]
    assert imported["bytes"] == sum(part.stat().st_size for part in own)
    assert user("run", "split", *HELLO).out == user("run", "whole", *HELLO).out
    for part in own:
        good = part.read_bytes()
        flip_a_bit(part)
        with pytest.raises(IntegrityError, match=part.name):
            guard(user.home, "split")
        part.write_bytes(good)
    own[2].unlink()
    assert own[2].name in user("run", "split", *HELLO, code=3).err


def test_split_model_can_be_moved_and_quantised(user, own, tmp_path):
    user("import", "split", own[0].parent)
    moved = own[0].parent.rename(tmp_path / "moved")
    assert guard(user.home, "split", weights=moved).weights.model.type == "q4_k_m"
    first, whole = moved / own[0].name, tmp_path / "whole.gguf"
    assert guard(user.home, "split", weights=first).weights.model.path == first
    user("convert", moved / own[2].name, "--type", "q4_0", "--output", whole)
    source = read_header(tiny_qwen.dense(any_token=True).gguf())
    assert read_header(whole).tensors.keys() == source.tensors.keys()


def test_record_that_pins_only_the_first_part_does_not_run(user, own):
    user("import", "split", own[0])
    path = WeightsStore(user.home).records_folder("split") / "import.json"
    record = json.loads(path.read_text())
    assert record["format"] == 3
    del record["originals"][0]["pins"][1:]
    path.write_text(json.dumps(record))
    with pytest.raises(IntegrityError, match="not all have a digest"):
        guard(user.home, "split")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda parts: parts[1].unlink(), "00002-of-00003.gguf is missing"),
        (lambda parts: shutil.copy(parts[1], parts[2]), "is not part 3 of 3"),
        (lambda parts: parts[0].rename(parts[0].with_name("A.gguf")), "its name does not say so"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-5000]), "cut short"),
    ],
)
def test_parts_that_do_not_make_a_model_are_refused(own, spoil, words):
    spoil(own)
    with pytest.raises(InputError, match=words):
        read_weights(own[0].parent, None)
