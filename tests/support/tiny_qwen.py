"""Tiny Qwen models with seeded random weights, Qwen's special tokens and its real chat template.

    model = tiny_qwen.moe(mtp=True)
    model.checkpoint          a Hugging Face folder
    model.gguf("q8_0")        or f32, f16, bf16; every width also suits the engine's k-quants
    model.projector()         the MoE model alone has a vision tower
    model.catalogue_entry()   for the "models" list of a catalogue's JSON
    model.hub_files()         the path of each file that the entry names

Each is made once in a test session and shared, so copy a file before changing it. Greedy output is
plain ASCII that never ends of itself, unless `any_token` allows stray bytes and special tokens.
"""

import atexit
import hashlib
import json
import re
import shutil
import string
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support import synthetic
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.convert.conversion import convert_model, convert_projector
from veizik.model.catalogue import BUNDLED_CATALOGUE

REVISION = "0" * 40
_TEXT = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    # With two and four heads, reordering the value heads would be its own inverse.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "vocab_size": 2048,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 512,
}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 256,
    "num_position_embeddings": 64,
}


@dataclass(frozen=True)
class TinyQwen:
    key: str
    like: dict  # the catalogue's entry for the real model that it stands for
    shape: dict
    checkpoint: Path

    @property
    def repo(self):
        return f"tests/{self.key}"

    def gguf(self, type="q8_0"):
        path = self.checkpoint.with_name(f"{self.key}-{type}.gguf")
        if not path.exists():
            convert_model(open_checkpoint(self.checkpoint), path, type)
        return path

    def projector(self):
        path = self.checkpoint.with_name("mmproj-F16.gguf")
        if not path.exists():
            convert_projector(open_checkpoint(self.checkpoint), path)
        return path

    def catalogue_entry(self, key=None, types=("q8_0",)):
        """Options, thinking and sampling are the real model's; `key` may be its key too."""
        origin = {"repo": self.repo, "revision": REVISION}
        mtp = self.shape["mtp_num_hidden_layers"] > 0
        files = [origin | _pin(self.gguf(type)) | {"type": type, "mtp": mtp} for type in types]
        if "vision" in self.shape:
            files.append(origin | _pin(self.projector()) | {"type": "f16", "role": "projector"})
        key = key or self.key
        names = {} if key == self.like["key"] else {"key": key, "name": key, "aliases": []}
        checkpoint = origin | {"files": [_pin(path) for path in sorted(self.checkpoint.iterdir())]}
        return self.like | names | {"shape": self.shape, "files": files, "checkpoint": checkpoint}

    def hub_files(self, types=("q8_0",)):
        paths = [*self.checkpoint.iterdir(), *map(self.gguf, types)]
        paths += [self.projector()] if "vision" in self.shape else []
        return {path.name: path for path in paths}


def dense(*, mtp=False, any_token=False):
    """Like Qwen3.5-0.8B: tied embeddings, one file, thinking off by default."""
    return _make("qwen35_0p8b", mtp, any_token)


def moe(*, mtp=False, any_token=False):
    """Like Qwen3.6-35B-A3B: experts, a vision tower, three shards, thinking on by default."""
    return _make("qwen36_35b_a3b", mtp, any_token)


@cache
def _make(real_key, mtp, any_token):
    models = json.loads(BUNDLED_CATALOGUE.read_bytes())["models"]
    like = next(model for model in models if model["key"] == real_key)
    shape = like["shape"] | _TEXT | {"mtp_num_hidden_layers": int(mtp)}
    vision = shape.pop("vision")
    experts = "num_experts" in shape
    shape |= _EXPERTS | {"vision": vision | _VISION} if experts else {"intermediate_size": 512}
    key = "tiny_qwen" + "_moe" * experts + "_mtp" * mtp + "_any" * any_token
    folder = Path(tempfile.mkdtemp(prefix=f"{key}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    checkpoint = synthetic.write_checkpoint(
        folder / "checkpoint",
        like["architecture"],
        shape,
        # The template's own words keep a prompt with tools short.
        words=re.findall(" ?[A-Za-z]+", synthetic.chat_template()),
        shards=3 if experts else 1,
        spread=0.08,
        muted=() if any_token else _awkward_tokens(shape["vocab_size"]),
    )
    return TinyQwen(key, like, shape, checkpoint)


def _awkward_tokens(vocab_size):
    plain = f"{string.ascii_letters}{string.digits} .,".encode()
    stray = [number for number, byte in enumerate(synthetic.BYTE_LETTERS) if byte not in plain]
    return [*stray, *range(synthetic.first_added_token(vocab_size), vocab_size)]


def _pin(path):
    data = path.read_bytes()
    return {"name": path.name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
