"""The plan against the real engine. benchmarks/true_shapes.py does the same at full size."""

import re

import pytest

from tests.support import synthetic, tiny_qwen

CONTEXT = 2048


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (tiny_qwen.dense, "balanced"),
        (tiny_qwen.dense, "fast"),
        (tiny_qwen.moe, "quality"),
        (tiny_qwen.moe, "low-memory"),
    ],
)
def test_predicted_peak_is_within_a_tenth_of_the_measured(user, make, mode):
    name, options = f"measured-{mode}", ("--mode", mode, "--context", CONTEXT)
    user("import", name, make(mtp=True).gguf())
    # Each digit is a token, and only a full context touches all that the engine allocates.
    prompt = "7" * (CONTEXT - 16)
    memory = user("run", name, prompt, "--tokens", 8, "--threads", 1, *options, "--json").json()[
        "memory"
    ]
    assert memory["predicted_bytes"] == pytest.approx(memory["peak_bytes"], rel=0.1)
    fit = user("fit", name, "--gpu", "cpu", *options, "--json").json()
    assert fit["required"] == memory["predicted_bytes"]


def test_what_cannot_fit_is_refused_with_a_context_that_can(user, tmp_path):
    # A cache of 8 TB, from a model of a few megabytes.
    shape = tiny_qwen.dense().shape | {"max_position_embeddings": 1 << 30}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    user("import", "endless", synthetic.write_checkpoint(tmp_path / "endless", "qwen35", shape))
    options = ("--mode", "quality", "--context", 1 << 30, "--out", tmp_path / "out")
    error = user("run", "endless", "Hello", *options, code=1).err
    assert re.search(r"does not fit: it needs \d+.\d TB of memory, and .* is free", error)
    assert re.search(r"It would fit with --context \d+", error)
