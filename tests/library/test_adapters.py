"""A user imports a LoRA adapter over a model that is here."""

import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.support import lora, tiny_qwen
from tests.support.hub import FakeHub
from tests.support.serving import serving

BASE = "qwen35_0p8b"
LOAD = """
import sys, veizik
llama = veizik.load(sys.argv[1], mode="quality")
print(llama("Hello", max_tokens=8, temperature=0)["choices"][0]["text"], end="")
"""


def text(user, model, *flags):
    record = user("run", model, "Hello", "--tokens", 8, "--json", *flags).json()
    return record["text"]


def test_adapter_changes_the_text_and_outlives_its_peft_folder(user, tmp_path):
    folder = lora.peft_folder(tmp_path / "my tune, v1")
    lora.peft_folder(folder / "checkpoint-500", seed=1)
    user("import", "tune", folder, "--base", BASE)
    shutil.rmtree(folder)
    user("import", "same", lora.gguf_file(tmp_path / "a,b.gguf"), "--base", BASE)
    user("import", "copied", lora.gguf_file(tmp_path / "c.gguf"), "--base", BASE, "--copy")
    (tmp_path / "c.gguf").unlink()

    tuned = text(user, "tune")
    assert (
        tuned == text(user, "same") == text(user, "copied") != text(user, BASE, "--mode", "quality")
    )
    loaded = subprocess.check_output([sys.executable, "-c", LOAD, "tune"], env=user.env, text=True)
    assert loaded == tuned
    shown, base = (user("show", name, "--json").json() for name in ("tune", BASE))
    assert [file["role"] for file in shown["files"]] == ["model", "adapter"]
    assert shown["files"][0] in base["files"]
    assert shown["thinking"] is True
    user("verify")


def test_changed_adapter_or_base_stops_the_start(user, tmp_path):
    adapter, base = lora.gguf_file(tmp_path / "a.gguf"), tmp_path / "base.gguf"
    shutil.copy(tiny_qwen.dense().gguf(), base)
    user("import", "base", base)
    user("import", "tune", adapter, "--base", "base")
    kept = shutil.copy(adapter, tmp_path / "kept.gguf")

    lora.gguf_file(adapter, seed=1)
    assert f"import tune {adapter} --base base" in user("run", "tune", "Hi", code=4).err
    assert str(adapter) in user("verify", code=4).err
    adapter.unlink()
    assert "The adapter of tune is not at" in user("run", "tune", "Hi", code=3).err
    text(user, "tune", "--weights", kept)

    shutil.copy(kept, adapter)
    shutil.copy(tiny_qwen.dense(any_token=True).gguf(), base)
    user("import", "base", base)
    assert "is not the file of base" in user("run", "tune", "Hi", code=4).err


def test_run_resumes_only_with_its_own_adapter(user, tmp_path):
    user("import", "tune", lora.gguf_file(tmp_path / "1.gguf"), "--base", BASE)
    run = ("run", "tune", "Hello", "--tokens", 4, "--checkpoint-every", 2, "--out", tmp_path / "o")
    record = user(*run, "--json").json()
    assert record["weights"]["adapter_sha256"]
    user(*run, "--resume")
    user("import", "tune", lora.gguf_file(tmp_path / "2.gguf", seed=1), "--base", BASE)
    assert "other weights" in user(*run, "--resume", code=2).err


def test_running_server_takes_up_a_new_adapter(user, tmp_path):
    ask = ("chat", "tune", "Hi", "--max-tokens", 4, "--temperature", 0, "--debug")
    user("import", "tune", lora.gguf_file(tmp_path / "1.gguf"), "--base", BASE)
    with serving(user, "--context", 512):
        first = user(*ask)
        user("import", "tune", lora.gguf_file(tmp_path / "2.gguf", seed=1), "--base", BASE)
        second = user(*ask)
    assert all("The running server answers" in each.err for each in (first, second))
    assert first.out != second.out


def test_adapter_uses_the_projector_of_its_base(user, tmp_path):
    folder = lora.peft_folder(tmp_path / "peft", 0, dict(list(lora.MODULES.items())[::2]))
    user("import", "tune", folder, "--base", "qwen36_35b_a3b")
    Image.new("RGB", (64, 64), "red").save(image := tmp_path / "red.png")
    record = user("run", "tune", "Hi", "--tokens", 2, "--image", image, "--json").json()
    assert record["weights"]["projector_sha256"] != record["weights"]["adapter_sha256"]
    assert record["sandbox"] == user("run", BASE, "Hi", "--tokens", 1, "--json").json()["sandbox"]


@pytest.mark.parametrize("order", [("tune", BASE), (BASE, "tune")])
def test_shared_files_go_with_the_last_model_that_needs_them(world, tmp_path, order):
    user, model = world.new_user(tmp_path / "home", pulled=False), tiny_qwen.dense()
    with FakeHub() as hub:
        hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        user.extra_env |= hub.env(tmp_path) | {"VEIZIK_CACHE": str(tmp_path / "cache")}
        folder = lora.peft_folder(tmp_path / "peft")
        assert f"pull {BASE}" in user("import", "tune", folder, "--base", BASE, code=3).err
        user("pull", BASE)
    user("import", "tune", folder, "--base", BASE)
    text(user, "tune", "--mode", "balanced")
    tune, base = (user("show", name, "--json").json()["weights"] for name in ("tune", BASE))
    assert tune[:-1] == base

    user("remove", order[0])
    text(user, order[1], "--mode", "balanced")
    assert user("show", order[1], "--json").json()["weights"][:2] == base
    user("remove", order[1])
    assert not [path for path in tmp_path.rglob("*.gguf") if "packs" not in path.parts]
    assert (folder / "adapter_model.safetensors").exists()


def test_adapter_is_never_taken_for_a_model_or_left_out(user, tmp_path):
    both = lora.peft_folder(shutil.copytree(tiny_qwen.dense().checkpoint, tmp_path / "both"))
    adapter = lora.gguf_file(tmp_path / "a.gguf")
    for path in (both, adapter, adapter.with_suffix(".peft")):
        assert "--base MODEL" in user("import", "tune", path, code=3).err
    assert "beside a model" in user("convert", both, "-o", tmp_path / "o.gguf", code=3).err
    whole = tiny_qwen.dense().gguf()
    assert "leave out --base" in user("import", "tune", whole, "--base", BASE, code=3).err
    assert "not a llama" in user("import", "tune", adapter, "--base", "smollm2_135m", code=3).err

    user("import", "tune", both, "--base", BASE)
    assert "an adapter already" in user("import", "two", adapter, "--base", "tune", code=2).err
