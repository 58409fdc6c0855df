"""Writes a catalogue model's true shape with random weights, to measure memory and speed.

    python benchmarks/random_weights.py qwen35_9b 9b.gguf --type q4_k_m --mtp
    python benchmarks/random_weights.py qwen36_35b_a3b mmproj.gguf --type projector
    python benchmarks/random_weights.py qwen35_0p8b folder --type checkpoint --mtp

Quantised blocks are made directly from random bytes, so a file takes about as long as the disk
needs. What such a model says means nothing.
"""

from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from harness import argument_parser

from tests.support import synthetic
from veizik.engine.memory.formats import requantise
from veizik.library.convert import formats, layout, metadata, vocabulary, writer
from veizik.library.convert.config import Config
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.gguf_header import Header, Tensor
from veizik_base.disk import require_space
from veizik_base.errors import UsageError, VeizikError
from veizik_base.platform.files import replacing
from veizik_base.report import format_size
from veizik_base.schema import JsonReader

TYPES = ("q8_0", "q4_k_m", "q4_0", "q3_k_m")
# Where a block keeps its 16-bit scale, and its scale for offsets if it has one.
_SCALE_PLACES = {
    Type.Q8_0: (0,),
    Type.Q4_0: (0,),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
}
_SPREAD = 0.02
_CHUNK = 1 << 20
# SmolLM2's rows are no multiple of a k-quant's block, and its real weights are small anyway.
_QWEN = ("qwen35", "qwen35moe")


def write_model(model, output, type="q4_k_m", *, mtp=False):
    """Write a GGUF file with the shape of `model`, a catalogue entry."""
    config, reader = _config(model), JsonReader("The tokenizer")
    mtp_layers = model.shape["mtp_num_hidden_layers"] if mtp else 0
    values = metadata.describe_model(config, mtp_layers) | vocabulary.describe_tokenizer(
        reader.convert(synthetic.tokenizer_json(model.shape["vocab_size"]), vocabulary.Tokenizer),
        reader.convert(synthetic.tokenizer_config(), vocabulary.Settings),
        model.shape["vocab_size"],
        config.token_ids,
    )
    values["tokenizer.chat_template"] = synthetic.chat_template()
    tensors = list(layout.model_layout(model.architecture, model.shape, mtp_layers, ()))
    plain = Header({}, {tensor.name: Tensor(tensor.shape[::-1], 0, 0) for tensor in tensors})
    mixed = requantise(plain, type).tensors
    _write(output, values, type, [(tensor, Type(mixed[tensor.name].type)) for tensor in tensors])


def write_projector(model, output):
    values = metadata.describe_projector(_config(model), metadata.QWEN_PIXEL_SCALING)
    tensors = layout.projector_layout(model.shape["vision"])
    _write(output, values, "f16", [(tensor, writer.type_of(tensor, "f16")) for tensor in tensors])


def write_checkpoint(model, folder, *, mtp=True):
    """Write a BF16 safetensors folder, with the vision tower."""
    shape = dict(_config(model).shape) | ({} if mtp else {"mtp_num_hidden_layers": 0})
    synthetic.write_checkpoint(folder, model.architecture, shape)


def _config(model):
    if model.architecture not in _QWEN:
        raise UsageError(f"{model.key} is no Qwen model.", "Pull its real weights instead.")
    return Config.read(synthetic.config_json(model.shape), JsonReader("The shape"))


def _write(output, values, type, tensors):
    rng = np.random.Generator(np.random.SFC64(0))
    sizes = [writer.byte_size(tensor.count, kind) for tensor, kind in tensors]
    with replacing(output) as partial:
        require_space(output.parent, sum(sizes))
        writer.write_header(partial, values | {"general.name": "Random weights"}, type, tensors)
        with partial.open("ab") as file:
            for (tensor, kind), size in zip(tensors, sizes, strict=True):
                for done in range(0, tensor.count, _CHUNK):
                    file.write(_random(rng, tensor, kind, min(_CHUNK, tensor.count - done)))
                file.write(bytes(writer.padded(size) - size))


def _random(rng, tensor, kind, count):
    if kind in _SCALE_PLACES:
        return random_blocks(rng, kind, count, _SPREAD / _unit_spread(kind))
    values = rng.standard_normal(count, np.float32) * _SPREAD
    if tensor.change == "minus exp":
        values = -np.exp(values)
    elif len(tensor.shape) == 1 and tensor.name.endswith(".weight"):
        values += 1  # a norm's gain
    return formats.encode(values, kind)


def random_blocks(rng, kind, count, scale):
    size = writer.byte_size(count, kind)
    words = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint16)[: size // 2]
    blocks = words.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1] // 2)
    # Random signs centre the weights on zero.
    signs = blocks[:, _SCALE_PLACES[kind][0] // 2] & 0x8000
    for place in _SCALE_PLACES[kind]:
        blocks[:, place // 2] = signs | np.float16(scale).view(np.uint16)
    return blocks.view(np.uint8)


@cache
def _unit_spread(kind):
    sample = random_blocks(np.random.default_rng(0), kind, 1 << 16, 1)
    return float(gguf.dequantize(sample, kind).std())


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", choices=[*TYPES, "projector", "checkpoint"], default="q4_k_m")
    parser.add_argument("--mtp", action="store_true", help="add the MTP layer")
    given = parser.parse_args()
    try:
        model = find_model(read_catalogue(BUNDLED_CATALOGUE).models, given.model)
        if given.type == "checkpoint":
            write_checkpoint(model, given.output, mtp=given.mtp)
        elif given.type == "projector":
            write_projector(model, given.output)
        else:
            write_model(model, given.output, given.type, mtp=given.mtp)
    except VeizikError as error:
        parser.exit(1, f"{error}\n")
    files = given.output.iterdir() if given.output.is_dir() else [given.output]
    print(f"{given.output}: {format_size(sum(file.stat().st_size for file in files))}")


if __name__ == "__main__":
    main()
