"""`veizik convert`, as a user types it."""

import shutil

import pytest

from tests.support import tiny_qwen
from veizik.engine.memory.formats import requantise
from veizik.library.export import export
from veizik.model.gguf_header import read_header
from veizik_base.errors import InputError, MachineError, UnavailableError, UsageError
from veizik_base.report import SILENT


def test_checkpoint_converts_with_nothing_installed(cli, tmp_path):
    model, output = tiny_qwen.moe(mtp=True), tmp_path / "new földer" / "my model.gguf"
    done = cli("convert", model.checkpoint, "--output", output, "--json")
    projector = output.with_name("mmproj-my model.gguf")
    assert done.json() == {
        "output": str(output),
        "size": output.stat().st_size,
        "type": "bf16",
        "architecture": "qwen35moe",
        "mtp": True,
        "projector": str(projector),
    }
    assert "Converting to bf16" in done.err
    assert output.read_bytes() == model.gguf("bf16").read_bytes()
    assert projector.read_bytes() == model.projector().read_bytes()


def test_projector_can_be_left_out(cli, tmp_path):
    folder = tiny_qwen.moe().checkpoint
    done = cli("convert", folder, "-o", "a.gguf", "--type", "Q8_0", "--no-projector", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]
    assert done.out.startswith(f"Wrote {tmp_path / 'a.gguf'} (q8_0, ")
    assert "veizik import" in done.err


def test_an_output_that_is_a_link_stays_one(cli, tmp_path):
    model, links = tiny_qwen.moe(), (tmp_path / "a.gguf", tmp_path / "mmproj-a.gguf")
    for link in links:
        link.symlink_to(f"other disk/{link.name}")
    export(cli.home, model.checkpoint, links[0], None, SILENT, projector=True)
    assert all(link.is_symlink() for link in links)
    assert links[0].read_bytes() == model.gguf("bf16").read_bytes()
    assert links[1].read_bytes() == model.projector().read_bytes()


def test_missing_shard_exits_3(cli, moe, tmp_path):
    next(moe.glob("*00003-of-*")).unlink()
    assert "missing 1 of its 3 shards" in cli("convert", moe, "-o", tmp_path / "a", code=3).err


@pytest.mark.parametrize(
    ("source", "output", "type", "error", "named"),
    [
        ("nowhere", "a.gguf", None, InputError, "does not exist"),
        ("my modèle/model.safetensors", "a.gguf", None, InputError, "only one file"),
        ("my modèle", "a.gguf", "q9", UsageError, "no type 'q9'"),
        ("my modèle", ".", None, UsageError, "is a folder"),
        ("my modèle", "my modèle/model.safetensors", None, UsageError, "being converted"),
        ("my modèle", "q8.gguf/a.gguf", None, MachineError, "Could not write"),
        ("my modèle", "a.gguf", "q4_k_m", UnavailableError, "needs the engine"),
        ("q8.gguf", "a.gguf", None, UsageError, "already a GGUF file"),
        ("q8.gguf", "q8.gguf", "q4_0", UsageError, "being converted"),
        ("mmproj.gguf", "a.gguf", "q4_0", InputError, "vision projector"),
    ],
)
def test_refusal_changes_nothing(cli, dense, tmp_path, source, output, type, error, named):
    shutil.copy(tiny_qwen.dense().gguf(), tmp_path / "q8.gguf")
    shutil.copy(tiny_qwen.moe().projector(), tmp_path / "mmproj.gguf")
    before = {path: path.stat().st_size for path in tmp_path.rglob("*")}
    with pytest.raises(error, match=named):
        export(cli.home, tmp_path / source, tmp_path / output, type, SILENT, projector=True)
    assert {path: path.stat().st_size for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(("make", "type"), [(tiny_qwen.dense, "q3_k_m"), (tiny_qwen.moe, "q4_k_m")])
def test_engine_quantises_a_checkpoint_as_fit_expects(user, engine, tmp_path, make, type):
    model, output = make(mtp=True), tmp_path / "out" / "a.gguf"
    user("convert", model.checkpoint, "-o", output, "--type", type, "--no-projector")
    assert list(output.parent.iterdir()) == [output]
    made, expected = read_header(output), requantise(read_header(model.gguf("bf16")), type)
    assert (made.type, made.mtp) == (type, True)
    assert {name: tensor.type for name, tensor in made.tensors.items()} == {
        name: tensor.type for name, tensor in expected.tensors.items()
    }
    reply = engine(output)("/completion", prompt="Hello", n_predict=4, ignore_eos=True)
    assert reply["tokens_predicted"] == 4


def test_quantising_coarse_weights_again_gets_a_warning(user, tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    assert (
        "warning" not in user("convert", tiny_qwen.dense().gguf(), "-o", first, "--type=q4_0").err
    )
    assert "adds to the loss" in user("convert", first, "-o", second, "--type=q3_k_m").err
    assert read_header(second).type == "q3_k_m"
