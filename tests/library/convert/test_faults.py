"""What broken downloads and unusual folders do to a conversion."""

import codecs
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import damage, synthetic, tiny_qwen
from veizik.library.convert import writer
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.convert.config import Config
from veizik.library.convert.conversion import convert_model, convert_projector
from veizik_base.errors import InputError, MachineError
from veizik_base.report import Reporter
from veizik_base.schema import JsonReader

SHARD = "model.safetensors-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def remove(*patterns):
    return lambda folder: [path.unlink() for pattern in patterns for path in folder.glob(pattern)]


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def cut(name, size):
    return lambda folder: os.truncate(folder / name, size % (folder / name).stat().st_size)


def edit(name, *keys, **values):
    def change(folder):
        whole = part = json.loads((folder / name).read_bytes())
        for key in keys:
            part = part[key]
        part.update(values)
        (folder / name).write_text(json.dumps(whole))

    return change


def text_config(**values):
    return edit("config.json", "text_config", **values)


def swap(name, old, new):
    return lambda folder: write(name, (folder / name).read_bytes().replace(old, new, 1))(folder)


def repeat_a_piece(name):
    return lambda folder: damage.repeat_a_piece(folder / name, 4096)


def move_a_tensor(name, distance):
    def change(folder):
        data = (folder / name).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        last = max((t for t in header.values() if "shape" in t), key=lambda t: t["data_offsets"])
        last["data_offsets"] = [offset + distance for offset in last["data_offsets"]]
        text = json.dumps(header).encode()
        (folder / name).write_bytes(len(text).to_bytes(8, "little") + text + data[end:])

    return change


def link_to_nothing(name):
    return lambda folder: (folder / name).symlink_to("gone")


FAULTS = {
    "missing shard": ([remove(SHARD)], f"missing 1 of its 3 shards: {SHARD}"),
    "missing shard and index": ([remove(SHARD, INDEX)], f"missing 1 of its 3 shards: {SHARD}"),
    "no weights": ([remove("model.*")], "has no weights"),
    "pickles": ([remove("model.*"), write("pytorch_model.bin", b"PK")], "PyTorch pickles"),
    "pointer for a shard": ([write(SHARD, POINTER)], f"{SHARD} is a Git LFS pointer"),
    "pointer for the tokenizer": ([write("tokenizer.json", POINTER)], "json is a Git LFS pointer"),
    "login page": ([write(SHARD, b"<!DOCTYPE html><title>Log in")], f"{SHARD} is a web page"),
    "last byte lost": ([cut(SHARD, -1)], f"{SHARD} is cut short"),
    "a piece repeated": ([repeat_a_piece(SHARD)], "4,096 bytes more than its tensors need"),
    "tensors overlap": ([move_a_tensor(SHARD, -2)], "tensors overlap"),
    "gap between tensors": ([move_a_tensor(SHARD, 2)], "tensors leave a gap"),
    "cut in the header": ([cut(SHARD, 100)], f"{SHARD} is cut short"),
    "empty shard": ([cut(SHARD, 0)], f"{SHARD} is cut short"),
    "zeros": ([write(SHARD, bytes(4096))], "not a safetensors file"),
    "cut config": ([cut("config.json", -9)], "config.json is damaged"),
    "no config": ([remove("config.json")], "has no config.json"),
    "no tokenizer": ([remove("tokenizer.json")], "tokenizer.json is missing"),
    "cleared cache": (
        [remove("tokenizer.json"), link_to_nothing("tokenizer.json")],
        "a link to a file that has gone",
    ),
    "adapter": ([remove("config.json"), write("adapter_config.json", b"{}")], "LoRA adapter"),
    "unknown architecture": (
        [edit("config.json", architectures=["GPT2LMHeadModel"])],
        "unknown architecture: GPT2LMHeadModel",
    ),
    "quantised": (
        [edit("config.json", quantization_config={"quant_method": "fp8"})],
        r"already quantised \(fp8\)",
    ),
    "whole numbers": ([swap(SHARD, b'"BF16"', b' "I16"')], "as I16"),
    "another model's config": ([text_config(hidden_size=512)], "but config.json implies"),
    "too few layers": ([text_config(num_hidden_layers=3, layer_types=None)], "has no place for"),
    "too many layers": ([text_config(num_hidden_layers=5, layer_types=None)], "missing the tensor"),
    "absurd layers": ([text_config(num_hidden_layers=10**9)], "over the limit"),
    "unknown scaling": ([text_config(rope_parameters={"rope_type": "llama3"})], "not supported"),
    "shard elsewhere": ([edit(INDEX, "weight_map", x="../other")], "not the name of a file beside"),
    "unknown tokenizer": ([edit("tokenizer.json", "model", type="Unigram")], "is unknown"),
    "larger tokenizer": ([edit("tokenizer.json", "model", "vocab", extra=5000)], "5,001 tokens"),
    "token with two numbers": (
        [edit("tokenizer_config.json", added_tokens_decoder={"2040": {"content": "<think>"}})],
        "gives '<think>' more than one number",
    ),
    "half a character in an added token": (
        [edit("tokenizer_config.json", added_tokens_decoder={"2040": {"content": "\ud800"}})],
        "not valid Unicode",
    ),
    "size as text": ([text_config(hidden_size="256")], "'hidden_size' is not a whole number"),
    "negative epsilon": ([text_config(rms_norm_eps=-1)], "'rms_norm_eps' is not a number from 0"),
    "token with no number": (
        [edit("tokenizer_config.json", added_tokens_decoder={"x": {"content": "x"}})],
        "'added_tokens_decoder' is not keyed by token numbers",
    ),
    "half a character": (
        [edit("tokenizer.json", "model", "vocab", **{"\ud800": 2040})],
        "not valid Unicode",
    ),
}


@pytest.fixture
def output(tmp_path):
    """An earlier result, which a conversion that fails must leave as it is."""
    path = tmp_path / "out" / "model.gguf"
    path.parent.mkdir()
    path.write_bytes(b"earlier")
    return path


def assert_untouched(output):
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == b"earlier"


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_named(moe, output, fault):
    changes, named = FAULTS[fault]
    for change in changes:
        change(moe)
    with pytest.raises(InputError, match=named) as caught:
        convert_model(open_checkpoint(moe), output, "q8_0")
    assert caught.value.hint
    assert_untouched(output)


def test_shard_cut_after_it_was_opened_is_named(moe, output):
    checkpoint = open_checkpoint(moe)
    os.truncate(moe / SHARD, 100_000)
    with pytest.raises(InputError, match="cut short while it was read"):
        convert_model(checkpoint, output, "bf16")
    assert_untouched(output)


@pytest.mark.parametrize(("type", "bits"), [("q8_0", b"\xc0\x7f"), ("f16", b"\x00\x7e")])
def test_weight_that_the_type_cannot_hold_is_refused(dense, output, type, bits):
    stored = open_checkpoint(dense).stored["model.embed_tokens.weight"]
    with stored.path.open("r+b") as file:
        os.pwrite(file.fileno(), bits, stored.offset)
    with pytest.raises(InputError, match=f"token_embd.weight that {type} can't hold"):
        convert_model(open_checkpoint(dense), output, type)
    assert_untouched(output)


def test_full_disk_is_refused_with_the_size(dense, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(MachineError, match=r"needs \d.\d MB in .*, and only 1.0 kB is free"):
        convert_model(open_checkpoint(dense), output, "q8_0")
    assert_untouched(output)


def test_projector_needs_a_vision_tower(dense, output):
    with pytest.raises(InputError, match="no vision tower"):
        convert_projector(open_checkpoint(dense), output)


class Watcher(Reporter):
    def __init__(self, watch):
        self.watch = watch

    @contextmanager
    def task(self, label, total=None, unit="bytes"):
        yield lambda done: self.watch(done, total)


def test_interruption_leaves_nothing(dense, output):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert_model(open_checkpoint(dense), output, "q8_0", Watcher(interrupt))
    assert_untouched(output)


def test_progress_rises_to_its_total(dense, output):
    shares = []
    watcher = Watcher(lambda done, total: shares.append(done / total))
    convert_model(open_checkpoint(dense), output, "q8_0", watcher)
    assert shares == sorted(shares)
    assert shares[0] < 0.2
    assert shares[-1] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_bytes(dense, output, encoding):
    for path in dense.glob("*.j*"):
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), indent=2, ensure_ascii=False)
        path.write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    convert_model(open_checkpoint(dense), output, "q8_0")
    assert output.read_bytes() == tiny_qwen.dense().gguf("q8_0").read_bytes()


def test_bytes_do_not_depend_on_threads_batches_or_the_index(moe, output, monkeypatch):
    expected = tiny_qwen.moe().gguf("q8_0").read_bytes()
    (moe / INDEX).unlink()
    monkeypatch.setattr(writer, "default_threads", lambda: 5)
    monkeypatch.setattr(writer, "_BATCH", 11_000)
    convert_model(open_checkpoint(moe), output, "q8_0")
    assert output.read_bytes() == expected


def test_memory_stays_far_below_the_largest_tensor(tmp_path, output, monkeypatch):
    shape = tiny_qwen.dense().shape | {"num_hidden_layers": 1, "intermediate_size": 1 << 16}
    checkpoint = open_checkpoint(synthetic.write_checkpoint(tmp_path / "wide", "qwen35", shape))
    monkeypatch.setattr(writer, "default_threads", lambda: 2)
    try:
        # Traced from the first weights on, since the tokenizer has been read by then.
        convert_model(checkpoint, output, "q8_0", Watcher(lambda *_: tracemalloc.start()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        shutil.rmtree(checkpoint.folder)
    largest = 2 * max(tensor.count for tensor in checkpoint.model)
    assert 0 < peak < largest / 2


def test_conversion_imports_no_oracle(dense, output):
    script = (
        "import sys, pathlib\n"
        "from veizik.library.convert import checkpoint, conversion\n"
        "folder, output = map(pathlib.Path, sys.argv[1:])\n"
        "conversion.convert_model(checkpoint.open_checkpoint(folder), output, 'q8_0')\n"
        "print(*{'torch', 'transformers', 'tokenizers', 'safetensors'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, dense, output]) == b"\n"


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=3,
)


@given(st.data(), ANY_JSON)
def test_any_value_in_a_config_is_read_or_refused(data, value):
    config = synthetic.config_json(tiny_qwen.moe().shape)
    text = config["text_config"]
    part = data.draw(
        st.sampled_from([config, text, text["rope_parameters"], config["vision_config"]])
    )
    part[data.draw(st.sampled_from(sorted(part)))] = value
    try:
        read = Config.read(config, JsonReader("config.json", InputError, "Correct it."))
    except InputError as error:
        assert error.hint
    else:
        assert read.shape["num_hidden_layers"] == 4
