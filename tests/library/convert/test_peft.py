"""Converted adapters against transformers with peft, and what must be refused."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.support import lora, synthetic, tiny_qwen
from veizik.library.adapters import find_adapter, read_adapter
from veizik.library.convert import layout, peft
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.convert.conversion import convert_model
from veizik.library.convert.metadata import header_of
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.gguf_header import read_header
from veizik_base.errors import InputError

TOKENS = [40, 300, 77, 512, 65, 901, 66, 1200, 90, 71]
LINEAR = [*(f"in_proj_{name}" for name in ("qkv", "z", "a", "b")), "out_proj"]
ATTENTION = [f"{name}_proj" for name in "qkvo"]
SHARED = ["gate_proj", "up_proj", "down_proj", "shared_expert_gate"]
ALL = {"target_modules": "all-linear", "r": 4, "lora_alpha": 4}
ADAPTERS = {
    "smollm2": ("smollm2", ALL),
    "dense": ("dense", ALL),
    # The engine joins two weights of which this changes only one, and it has one scale for all.
    "uneven": (
        "dense",
        {"target_modules": ["in_proj_z", "in_proj_a", "in_proj_b", "q_proj"], "use_rslora": True}
        | {"rank_pattern": {"in_proj_a": 2}, "alpha_pattern": {r"layers\.1\..*in_proj_z": 3}},
    ),
    "moe": (
        "moe",
        {"target_modules": [*LINEAR, *ATTENTION, *SHARED, "embed_tokens", "lm_head"]}
        | {"r": 4, "lora_alpha": 2},
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("peft")
    pinned = find_model(read_catalogue(BUNDLED_CATALOGUE).models, "smollm2_135m").variants[-1]
    names, (repo, revision) = [file.name for file in pinned.files], pinned.snapshot
    bases = {
        "smollm2": Path(snapshot_download(repo, revision=revision, allow_patterns=names)),
        "dense": tiny_qwen.dense().checkpoint,
        "moe": tiny_qwen.moe().checkpoint,
    }
    jobs = [
        {"do": "adapt", "folder": bases[base], "output": scratch / name}
        | {"tokens": TOKENS, "config": config}
        for name, (base, config) in ADAPTERS.items()
    ]
    script = [Path(__file__).with_name("oracles.py"), synthetic.llama_cpp_source()]
    command = [sys.executable, "-B", *script, json.dumps(jobs, default=str)]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return {name: (bases[base], scratch / name) for name, (base, _) in ADAPTERS.items()}


@pytest.mark.parametrize(
    ("name", "separate"), [*((name, False) for name in ADAPTERS), ("dense", True)]
)
def test_engine_gives_the_logits_of_peft(folders, engine, tmp_path, monkeypatch, name, separate):
    (checkpoint, folder), base = folders[name], tmp_path / "base.gguf"
    with monkeypatch.context() as patch:
        if separate:  # as in the Hub's GGUF files of dense Qwen
            usual, apart = layout._linear_attention, {"separate_projections": True}
            patch.setattr(layout, "_linear_attention", lambda b, shape: usual(b, shape | apart))
        convert_model(open_checkpoint(checkpoint), base, "f32")
    header = read_header(base)
    assert not separate or "blk.0.attn_gate.weight" in header.tensors
    adapter = find_adapter(folder, [header], tmp_path).paths[0]

    post = engine(base, "--lora", adapter, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    reply = post("/completion", prompt=TOKENS, n_predict=1, n_probs=200, temperature=0)
    top = reply["completion_probabilities"][0]["top_logprobs"]
    oracle = json.loads((folder / "oracle.json").read_bytes())
    error = {
        way: max(abs(values[each["id"]] - each["logprob"]) for each in top)
        for way, values in oracle.items()
    }
    assert error["adapted"] < 0.005
    assert error["plain"] > 0.5
    base.unlink()


def test_checkpoint_and_its_gguf_file_give_the_same_adapter(folders, tmp_path):
    checkpoint, folder = folders["dense"]
    headers = header_of(open_checkpoint(checkpoint)), read_header(tiny_qwen.dense().gguf())
    first, second = (find_adapter(folder, [it], tmp_path).paths[0].read_bytes() for it in headers)
    assert first == second


def ones(*shape):
    return np.ones(shape, np.float32)


DOWN = "base_model.model.model.layers.1.mlp.down_proj"
REFUSED = {
    "DoRA": ({"use_dora": True}, "use_dora"),
    "another method": ({"peft_type": "IA3"}, "IA3"),
    "a changed base": ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
    "activated": ({"alora_invocation_tokens": [1, 2]}, "alora"),
    "experts": ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
    "an unknown option": ({"use_magic": True}, "use_magic"),
    "a slow pattern": ({"alpha_pattern": {"(.|.|.)*(.|.)*[0-9]": 1}}, "timed out"),
    "a huge pattern": ({"alpha_pattern": {"(a{99999}){99999}": 1}}, "damaged"),
    "a wrong pattern": ({"alpha_pattern": {"[": 1}}, "wrong pattern"),
    "a whole weight": ({"extra": {"base_model.model.lm_head.weight": ones(8, 8)}}, "low-rank"),
    "a bias": ({"extra": {f"{DOWN}.lora_B.bias": ones(256)}}, "low-rank"),
    "unequal ranks": ({"extra": {f"{DOWN}.lora_A.weight": ones(3, 512)}}, "don't match"),
    "NaN": ({"extra": {f"{DOWN}.lora_A.weight": ones(4, 512) * np.nan}}, "not numbers"),
    "another size": ({"modules": {"model.layers.1.mlp.up_proj": (128, 512)}}, "the shape"),
    "more layers": ({"modules": {"model.layers.9.mlp.up_proj": (256, 512)}}, "layers.9"),
    "a vision tower": ({"modules": {"model.visual.blocks.0.attn.qkv": (8, 8)}}, "visual"),
    "tied output": ({"modules": {"lm_head": (256, 2048)}}, "lm_head"),
    "tied embeddings": ({"modules": {"model.embed_tokens": (2048, 256)}}, "also uses for output"),
    "nothing": ({"modules": {}}, "changes nothing"),
}


@pytest.mark.parametrize(("options", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_the_engine_would_apply_otherwise_is_refused(tmp_path, monkeypatch, options, cause):
    monkeypatch.setattr(peft, "_PATTERN_SECONDS", 0.5)
    folder = lora.peft_folder(tmp_path / "peft", **options)
    with pytest.raises(InputError, match=cause):
        find_adapter(folder, [read_header(tiny_qwen.dense().gguf())], tmp_path)


def test_untrained_part_is_no_obstacle(tmp_path):
    module = "model.visual.blocks.0.attn.qkv"
    zero = {f"base_model.model.{module}.lora_B.weight": ones(8, 4) * 0}
    folder = lora.peft_folder(tmp_path / "peft", 0, lora.MODULES | {module: (8, 8)}, zero)
    found = find_adapter(folder, [read_header(tiny_qwen.dense().gguf())], tmp_path)
    assert found.paths[0].read_bytes() == lora.gguf_file(tmp_path / "plain.gguf").read_bytes()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.attn_norm.weight": (256,)}, "not half of"),
        ({"blk.1.ffn_up.weight.lora_a": (4, 256)}, "not half of"),
        ({"blk.1.ffn_up.weight.lora_a": (4, 256), "blk.1.ffn_up.weight.lora_b": (8, 4)}, "shape"),
        (
            {"blk.7.ffn_up.weight.lora_a": (4, 256), "blk.7.ffn_up.weight.lora_b": (8, 4)},
            "not have",
        ),
    ],
)
def test_gguf_adapter_that_does_not_fit_is_refused(tmp_path, tensors, cause):
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "qwen35")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name, shape in tensors.items():
        writer.add_tensor(name, ones(*shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(InputError, match=cause):
        read_adapter(path, [read_header(tiny_qwen.dense().gguf())])
