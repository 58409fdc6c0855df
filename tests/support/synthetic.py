"""Qwen checkpoints of any shape with random weights, laid out as Qwen publishes its own."""

import json
import random
import re
import string
from itertools import product
from math import prod

import numpy as np

from tests.support.cli import SHARED_CACHE
from veizik.library.convert.layout import is_linear, model_layout, projector_layout
from veizik.library.convert.vocabulary import QWEN35_PATTERN
from veizik.vendor import packs as packer
from veizik_base.report import SILENT

# In the order of Qwen's vocabulary, which they end.
ADDED_TOKENS = [
    *(f"<|{name}|>" for name in ("endoftext", "im_start", "im_end")),
    *(f"<|{name}_{edge}|>" for name in ("object_ref", "box", "quad", "vision")
      for edge in ("start", "end")),
    *(f"<|{name}_pad|>" for name in ("vision", "image", "video")),
    "<tool_call>", "</tool_call>",
    *(f"<|fim_{name}|>" for name in ("prefix", "middle", "suffix", "pad")),
    "<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>", "<think>", "</think>",
]  # fmt: skip
_SPECIAL = ADDED_TOKENS[:14]
# Qwen's models have this many embeddings that no token uses.
SPARE_TOKENS = 250
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes each byte as a printable character.
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + n) for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CHUNK = 1 << 20


def llama_cpp_source():
    return packer.source_folder(SHARED_CACHE, SILENT) / "vendor" / "llama.cpp"


def chat_template(name="Qwen3.5-4B"):
    """A real one, from the engine's source."""
    return (llama_cpp_source() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


def first_added_token(vocab_size):
    return vocab_size - SPARE_TOKENS - len(ADDED_TOKENS)


def tokenizer_json(vocab_size, words=()):
    """A tokenizer with a merge for each token, as a trained one has. It knows `words` whole."""
    vocab = {letter: number for number, letter in enumerate(BYTE_LETTERS.values())}
    merges = []
    for left, right in _candidate_merges(words, vocab):
        if len(vocab) == first_added_token(vocab_size):
            break
        if left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append([left, right])
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    as_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    split = {
        "type": "Split",
        "pattern": {"Regex": QWEN35_PATTERN},
        "behavior": "Isolated",
        "invert": False,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": text, **exact, "special": text in _SPECIAL}
            for number, text in enumerate(ADDED_TOKENS, len(vocab))
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
        "post_processor": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def _candidate_merges(words, vocab):
    # Words with a space come first, or the merges inside other words would break them up.
    for word in sorted(set(words), key=lambda word: (not word.startswith(" "), word)):
        spelt = "".join(BYTE_LETTERS[byte] for byte in word.encode())
        yield from ((spelt[:end], spelt[end]) for end in range(1, len(spelt)))
    letters, space = string.ascii_lowercase, BYTE_LETTERS[ord(" ")]
    for length in range(3):
        for *stem, last in product(space + letters, *[letters] * (length + 1)):
            yield "".join(stem), last
    short = [token for token in vocab if re.fullmatch(f"{space}?[a-z]{{2,4}}", token)]
    endings = [token for token in short if not token.startswith(space)]
    chance = random.Random(0)
    while True:
        yield chance.choice(short), chance.choice(endings)


def tokenizer_config():
    return {
        "tokenizer_class": "Qwen3_5Tokenizer",
        "add_prefix_space": False,
        "clean_up_tokenization_spaces": False,
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
    }


def config_json(shape):
    """The config.json of a model with a catalogue's `shape`."""
    moe = "num_experts" in shape
    family = "qwen3_5_moe" if moe else "qwen3_5"
    added = {text: n for n, text in enumerate(ADDED_TOKENS, first_added_token(shape["vocab_size"]))}
    rope = dict(shape["rope"])
    text = {k: v for k, v in shape.items() if k not in ("rope", "vision", "num_shared_experts")}
    text |= {
        "model_type": f"{family}_text",
        "eos_token_id": added["<|endoftext|>"],
        "layer_types": [
            "linear_attention" if is_linear(shape, layer) else "full_attention"
            for layer in range(shape["num_hidden_layers"])
        ],
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "rope_parameters": {"rope_type": "default", "rope_theta": rope.pop("theta"), **rope},
    }
    return {
        "architectures": [f"Qwen3_5{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": family,
        "tie_word_embeddings": shape["tie_word_embeddings"],
        "image_token_id": added["<|image_pad|>"],
        "video_token_id": added["<|video_pad|>"],
        "vision_start_token_id": added["<|vision_start|>"],
        "vision_end_token_id": added["<|vision_end|>"],
        "text_config": text,
    } | ({"vision_config": {"model_type": family, **shape["vision"]}} if "vision" in shape else {})


def tensor_shapes(architecture, shape):
    """Each tensor of a checkpoint, by its published name."""
    tensors = list(model_layout(architecture, shape, shape["mtp_num_hidden_layers"], ()))
    if "vision" in shape:
        tensors += projector_layout(shape["vision"])
    return {
        re.sub(
            "^visual", "model.visual", re.sub("^model", "model.language_model", part.source)
        ): part.shape
        for tensor in tensors
        for part in tensor.parts
    }


def write_checkpoint(folder, architecture, shape, *, words=(), shards=1, spread=0.02, muted=()):
    """Weights have the deviation `spread`. Tokens in `muted` are never the first choice."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config_json(shape))
    write_json(folder / "tokenizer.json", tokenizer_json(shape["vocab_size"], words))
    write_json(folder / "tokenizer_config.json", tokenizer_config())
    (folder / "chat_template.jinja").write_text(chat_template(), encoding="utf-8")
    if "vision" in shape:
        scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        write_json(folder / "preprocessor_config.json", scaling)

    shapes = tensor_shapes(architecture, shape)
    files = [f"model.safetensors-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[n * shards // len(shapes)] for n, name in enumerate(sorted(shapes))}
    for file in files:
        held = {name: shapes[name] for name, place in places.items() if place == file}
        _write_shard(folder / file, held, spread, list(muted))
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")


def _write_shard(path, shapes, spread, muted):
    # Qwen keeps these few in 32 bits.
    wide = {name for name in shapes if name.endswith(("A_log", "linear_attn.norm.weight"))}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    order = sorted(shapes, key=lambda name: name not in wide)
    for name in order:
        start, end = end, end + prod(shapes[name]) * (4 if name in wide else 2)
        kind = "F32" if name in wide else "BF16"
        header[name] = {"dtype": kind, "shape": shapes[name], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for values in _random_rows(name, shapes[name], spread, muted):
                bf16 = values.view(np.uint16)[:, 1::2]
                file.write((values if name in wide else bf16).tobytes())


def _random_rows(name, shape, spread, muted):
    # Seeded by name, so that a tensor is the same with or without the others.
    chance = np.random.default_rng(list(name.encode()))
    gain = name.endswith("linear_attn.norm.weight") or re.search(r"visual.*norm\d?\.weight", name)
    rows, step = prod(shape[:-1]), max(_CHUNK // shape[-1], 1)
    for first in range(0, rows, step):
        uniform = chance.random((min(step, rows - first), shape[-1]), np.float32)
        values = (uniform - 0.5) * (spread * 12**0.5) + bool(gain)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            values[np.isin(np.arange(first, first + len(values)), muted)] /= 16
        yield values
