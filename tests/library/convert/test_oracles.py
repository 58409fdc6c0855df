"""Conversion against llama.cpp's converter, transformers and the tokenizers library."""

import base64
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from tokenizers import Tokenizer

from tests.support import synthetic, tiny_qwen
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.convert.conversion import TYPES, convert_model, convert_projector
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.gguf_header import read_header
from veizik.prompt.normalise import normalise

PROMPT, COUNT = "The capital of France is", 16
SMOLLM2 = find_model(read_catalogue(BUNDLED_CATALOGUE).models, "smollm2_135m")
CONVERSIONS = [
    *((name, type) for name in ("dense", "moe") for type in TYPES),
    ("resaved_dense", "f16"),
    ("resaved_moe", "bf16"),
    ("tuned", "f32"),
    ("smollm2", "bf16"),
]
# llama.cpp's converter guesses these from the folder's name, on which our output must not depend.
GUESSED = {f"general.{key}" for key in ("name", "basename", "finetune", "version", "size_label")}
TEXTS = [
    "It's 2026: they'll've paid $1,234.50 (I'M sure).\r\n\r\n\tNext  line   \n",
    "def f(x):\n    return x**2  # squared\n\n\n",
    "Ärger, naïve café, Łódź, İstanbul, Tiếng Việt",
    "cafe\u0301 and A\u030a, decomposed; \u1112\u1161\u11ab",
    "Привет, мир! Γειά σου κόσμε. Բարեւ, გამარჯობა",
    "你好，世界。日本語のテキスト、カタカナ。한국어 문장",
    "مَرْحَبًا بالعالم ١٢٣ שָׁלוֹם עולם",
    "नमस्ते दुनिया, বাংলা, தமிழ், สวัสดีชาวโลก, ሰላም",
    "🙂 👩🏽‍💻 👨‍👩‍👧‍👦 🇬🇧 ❤️ 1️⃣ 🫠",
    "½ ² Ⅷ ∑ 𝒳 \u00a0no-break\u3000wide\u200bzero",
    "<|im_start|>user\nhi<|im_end|>\n<think>a</think><tool_call>",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each checkpoint by name, and under "oracle" what the oracles made of them."""
    scratch = tmp_path_factory.mktemp("oracles")
    pin = SMOLLM2.variants[-1].snapshot
    names = [file.name for file in SMOLLM2.variants[-1].files]
    found = {
        "dense": tiny_qwen.dense(mtp=True).checkpoint,
        "moe": tiny_qwen.moe(mtp=True).checkpoint,
        "smollm2": Path(snapshot_download(pin.repo, revision=pin.revision, allow_patterns=names)),
        "tuned": tune(shutil.copytree(tiny_qwen.dense(mtp=True).checkpoint, scratch / "tuned")),
        # As a fine-tune leaves them: 32 bits, other shards, experts one by one, no MTP layer.
        "resaved_dense": scratch / "resaved_dense",
        "resaved_moe": scratch / "resaved_moe",
        "oracle": scratch,
    }
    jobs = [
        {"do": "generate", "folder": found[name], "output": scratch / f"{name}.json"}
        | {"prompt": PROMPT, "count": COUNT, "save_to": found.get(f"resaved_{name}")}
        for name in ("dense", "moe", "smollm2")
    ]
    jobs += [
        {"do": "convert", "folder": found[name], "output": scratch / f"{name}-{type}.gguf"}
        | {"type": type, "flags": ["--no-mtp"] if name.startswith("resaved") else []}
        | {"splitter": None if name == "smollm2" else "qwen35"}
        for name, type in CONVERSIONS
    ]
    projector = {"output": scratch / "mmproj.gguf", "type": "f16", "flags": ["--mmproj"]}
    jobs.append({"do": "convert", "folder": found["moe"], **projector})
    script = [Path(__file__).with_name("oracles.py"), synthetic.llama_cpp_source()]
    done = subprocess.run(
        [sys.executable, "-B", *script, json.dumps(jobs, default=str)], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    yield found
    shutil.rmtree(scratch)


def tune(folder):
    """Adds what Qwen's own folders have, and the longer context that its model card describes."""
    config = json.loads((folder / "config.json").read_bytes())
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
    config["text_config"]["rope_parameters"] |= yarn
    synthetic.write_json(folder / "config.json", config)
    advice = {"do_sample": True, "temperature": 1, "top_p": 0.95, "top_k": 20}
    synthetic.write_json(folder / "generation_config.json", advice)
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added.append(added[0] | {"id": added[-1]["id"] + 1, "content": "<tts_pad>"})
    settings = synthetic.tokenizer_config() | {
        "added_tokens_decoder": {t.pop("id"): t for t in added}
    }
    synthetic.write_json(folder / "tokenizer_config.json", settings)
    return folder


@pytest.fixture
def converted(tmp_path):
    def convert(folder, type):
        convert_model(open_checkpoint(folder), tmp_path / "ours.gguf", type)
        return tmp_path / "ours.gguf"

    yield convert
    (tmp_path / "ours.gguf").unlink(missing_ok=True)


def keys_of(reader):
    skipped = GUESSED | {"GGUF.kv_count"}
    return {k: (f.types, f.contents()) for k, f in reader.fields.items() if k not in skipped}


def assert_same(ours, theirs):
    ours, theirs = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    assert keys_of(ours) == keys_of(theirs)
    expected = {tensor.name: tensor for tensor in theirs.tensors}
    assert {tensor.name for tensor in ours.tensors} == set(expected)
    for tensor in ours.tensors:
        other = expected[tensor.name]
        assert tensor.tensor_type == other.tensor_type, tensor.name
        assert list(tensor.shape) == list(other.shape), tensor.name
        if tensor.name.endswith("ssm_a"):  # PyTorch's exponential can be one bit out.
            np.testing.assert_array_max_ulp(tensor.data, other.data, maxulp=1)
        else:
            assert np.array_equal(tensor.data, other.data), tensor.name


@pytest.mark.parametrize(("name", "type"), CONVERSIONS)
def test_tensors_and_metadata_equal_llama_cpps(folders, converted, name, type):
    assert_same(converted(folders[name], type), folders["oracle"] / f"{name}-{type}.gguf")


def test_projector_equals_llama_cpps(folders, tmp_path):
    convert_projector(open_checkpoint(folders["moe"]), tmp_path / "mmproj.gguf")
    assert_same(tmp_path / "mmproj.gguf", folders["oracle"] / "mmproj.gguf")


@pytest.mark.parametrize("name", ["dense", "moe", "resaved_dense", "resaved_moe", "smollm2"])
def test_greedy_tokens_equal_transformers(folders, converted, engine, name):
    expected = json.loads((folders["oracle"] / f"{name.removeprefix('resaved_')}.json").read_text())
    post = engine(converted(folders[name], "f32"), "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    reply = post("/completion", prompt=PROMPT, n_predict=COUNT, temperature=0, return_tokens=True)
    assert reply["tokens"] == expected
    assert len(set(expected)) > COUNT // 2, "a model that repeats itself proves little"


def test_smollm2_has_the_catalogues_shape_and_reads_only_the_catalogues_files(folders):
    checkpoint = open_checkpoint(folders["smollm2"])
    assert (checkpoint.config.architecture, checkpoint.config.shape) == (
        SMOLLM2.architecture,
        SMOLLM2.shape,
    )
    assert {path.name for path in checkpoint.files} == {
        file.name for file in SMOLLM2.variants[-1].files
    }


def assert_tokenizes_alike(engine, weights, folder):
    post, header = engine(weights), read_header(weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in TEXTS:
        expected = tokenizer.encode(text).ids
        found = post("/tokenize", content=normalise(header, text), add_special=True)["tokens"]
        assert found == expected, text
        back = tokenizer.decode(expected, skip_special_tokens=False)
        assert post("/detokenize", tokens=expected)["content"] == back, text


def test_smollm2_tokenizes_as_its_own_tokenizer_does(folders, converted, engine):
    assert_tokenizes_alike(engine, converted(folders["smollm2"], "q8_0"), folders["smollm2"])


def test_qwen_tokenizes_as_its_own_tokenizer_does(dense, converted, engine):
    # Merges across every kind of boundary, so that splitting text in the wrong place shows.
    words = [word for text in TEXTS[:-1] for word in text.replace(" ", "\0 ").split("\0")]
    size = tiny_qwen.dense().shape["vocab_size"]
    synthetic.write_json(dense / "tokenizer.json", synthetic.tokenizer_json(size, words))
    assert_tokenizes_alike(engine, converted(dense, "q8_0"), dense)


@pytest.mark.parametrize("make", [tiny_qwen.dense, tiny_qwen.moe])
def test_engine_drafts_with_the_mtp_layer(engine, make):
    post = engine(make(mtp=True).gguf(), "--spec-type", "draft-mtp")
    timings = post("/completion", prompt=PROMPT, n_predict=COUNT, temperature=0)["timings"]
    assert timings["predicted_n"] == COUNT
    assert timings["draft_n"] > 0


def test_engine_sees_images_through_the_projector(engine):
    post = engine(tiny_qwen.moe().gguf(), "--mmproj", tiny_qwen.moe().projector())

    def answer(colour):
        Image.new("RGB", (128, 128), colour).save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        reply = post("/v1/chat/completions", messages=messages, max_tokens=8, temperature=0)
        return reply["choices"][0]["message"]

    assert answer("red") != answer("blue")
