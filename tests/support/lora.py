"""Seeded random LoRA adapters for the tiny dense Qwen model, saved as peft saves them."""

import numpy as np
from safetensors.numpy import save_file

from tests.support import synthetic, tiny_qwen
from veizik.library.convert.peft import convert_adapter
from veizik.model.gguf_header import read_header

# Each module's inputs and outputs.
MODULES = {
    "model.layers.0.linear_attn.in_proj_z": (256, 256),
    "model.layers.1.mlp.down_proj": (512, 256),
    "model.layers.3.self_attn.o_proj": (512, 256),
}


def peft_folder(folder, seed=0, modules=MODULES, extra=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    random, tensors = np.random.default_rng(seed), dict(extra)
    for module, (inputs, outputs) in modules.items():
        for half, shape in (("A", (4, inputs)), ("B", (outputs, 4))):
            values = random.normal(0, 0.3, shape).astype(np.float32)
            tensors.setdefault(f"base_model.model.{module}.lora_{half}.weight", values)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": False} | config
    synthetic.write_json(folder / "adapter_config.json", config)
    return folder


def gguf_file(path, seed=0):
    folder = peft_folder(path.with_suffix(".peft"), seed)
    convert_adapter(folder, read_header(tiny_qwen.dense().gguf()), path)
    return path
