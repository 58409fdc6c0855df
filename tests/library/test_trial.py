"""What an import or a pull accepts, runs."""

import shutil

import numpy as np
import pytest

from tests.support import lora, tiny_qwen
from tests.support.gguf_files import rewrite
from tests.support.hub import FakeHub
from veizik.library.pull import Puller
from veizik.model.store import WeightsStore
from veizik_base.errors import InputError
from veizik_base.report import SILENT

FAULTS = {
    "number of tensors": {"tensors": {"dense.0.weight": np.zeros((8, 8), np.float32)}},
    "key not found": {"without": ["qwen35.attention.layer_norm_rms_epsilon"]},
    "wrong shape": {"values": {"qwen35.feed_forward_length": 1024}},
}


@pytest.fixture
def model():
    return tiny_qwen.dense(any_token=True).gguf()


@pytest.mark.parametrize("reason", FAULTS)
def test_a_file_that_the_engine_can_not_load_is_not_imported(reader, model, tmp_path, reason):
    (path,) = rewrite(model, tmp_path / "odd.gguf", **FAULTS[reason])
    assert reason in reader("import", "odd", path, code=3).err
    assert "odd" not in WeightsStore(reader.home).recorded()


def test_such_a_file_is_not_downloaded(reader, model, tmp_path, monkeypatch):
    (path,) = rewrite(model, tmp_path / "odd.gguf", **FAULTS["key not found"])
    with FakeHub() as hub:
        hub.add("Acme/Odd-GGUF", {"Odd-Q8_0.gguf": path})
        hub.patch(monkeypatch, tmp_path / "hub")
        with pytest.raises(InputError, match="key not found"):
            Puller(reader.home, SILENT).pull("Acme/Odd-GGUF")
    assert not list(tmp_path.rglob("blobs/*"))


def test_parts_that_do_not_belong_are_left_out(user, tmp_path):
    smollm = user("show", "smollm2_135m", "--json").json()["files"][0]["path"]
    shutil.copy(smollm, tmp_path / "model.gguf")
    shutil.copy(tiny_qwen.moe().projector(), tmp_path / "mmproj-f16.gguf")
    lora.gguf_file(tmp_path / "stray.gguf")
    shutil.rmtree(tmp_path / "stray.peft")
    result = user("import", "mine", tmp_path, "--json")
    assert "That projector is left out" in result.err
    assert "stray.gguf is a LoRA adapter" in result.err
    assert not result.json()["vision"]
    user("chat", "mine", "Hello", "--max-tokens", 2)
