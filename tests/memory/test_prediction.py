"""The plan against the real engine. benchmarks/true_shapes.py does the same at full size."""

import pytest

from tests.support import tiny_qwen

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
