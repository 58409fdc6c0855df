"""Times the first token of `veizik chat MODEL "question"` against `ollama run`, cold and warm.

    python benchmarks/question.py [--large]

It uses the installed, activated engine, and starts a server of its own. Stop any other first.
Both sides get the same file, the same chat format, and a new question in each round.
"""

import json
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import gguf
import numpy as np
import peers
from harness import argument_parser, imported, in_turns, ratio, serving, spread, veizik, warm_memory

from tests.support.cli import EXECUTABLE
from veizik.cli.console import table

_ROUNDS = 15
_SETTLE_SECONDS = 0.5  # for the last answer to be cancelled
_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
_TEMPLATE = (
    f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n"
    "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"
)
# SmolLM2-1.7B, which has the small model's architecture and vocabulary.
_LARGE = {
    "llama.block_count": 24,
    "llama.embedding_length": 2048,
    "llama.feed_forward_length": 8192,
    "llama.attention.head_count": 32,
    "llama.attention.head_count_kv": 32,
    "general.file_type": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def default_file(scratch):
    """Return the file that SmolLM2 runs on by default."""
    veizik("pull", "smollm2_135m")
    record = veizik("run", "smollm2_135m", "a", "--tokens", 1, "--out", scratch / "out", "--json")
    return Path(json.loads(record)["weights"]["path"])


def large_shape(small, output):
    """Write SmolLM2-1.7B's shape with random weights, in Q8_0."""
    from random_weights import random_blocks

    writer, kind = gguf.GGUFWriter(output, "llama"), gguf.GGMLQuantizationType.Q8_0
    for name, field in gguf.GGUFReader(small).fields.items():
        if name.startswith(("llama.", "tokenizer.")) or name in _LARGE:
            value = _LARGE.get(name, field.contents())
            writer.add_key_value(name, value, field.types[0], field.types[-1])
    rng, (blocks, width, inner, *_) = np.random.default_rng(0), _LARGE.values()
    layer = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    layer |= {"attn_norm": None, "ffn_norm": None}
    shapes = {f"blk.{n}.{name}": shape for n in range(blocks) for name, shape in layer.items()}
    for name, shape in ({"token_embd": (49152, width), "output_norm": None} | shapes).items():
        if shape:
            data = random_blocks(rng, kind, shape[0] * shape[1], 0.0003).reshape(shape[0], -1)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        else:
            writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def compare(title, ours, theirs, rounds):
    def asking(first_token):
        numbers = count(10)

        def measure():
            time.sleep(_SETTLE_SECONDS)
            return first_token(f"{next(numbers)}. Why is the sky blue?")

        return measure

    samples = in_turns({"ours": asking(ours), "theirs": asking(theirs)}, rounds, warm_memory)
    return title, *(spread(each, 3) for each in samples.values()), f"{ratio(*samples.values()):.2f}"


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--large", action="store_true", help="use 1.8 GB of random weights")
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        weights = scratch / "model.gguf"
        if options.large:
            large_shape(default_file(scratch), weights)
        else:
            weights.write_bytes(default_file(scratch).read_bytes())
        with (
            imported("bench-question", weights) as name,
            peers.ollama(scratch, weights, _TEMPLATE) as ollama,
        ):

            def chat(question):
                return peers.first_output([EXECUTABLE, "chat", name, question])

            if not ollama:
                sys.exit(1)
            rows = [compare("Cold (target 0.6)", chat, ollama.first_token, options.rounds)]
            with serving():
                warm = ollama.warm_first_token
                rows.append(compare("Loaded (target 1.0)", chat, warm, options.rounds))
    table(rows, ("FIRST OUTPUT", "VEIZIK CHAT", "OLLAMA RUN", "RATIO"))


if __name__ == "__main__":
    main()
