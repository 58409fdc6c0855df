"""The five modes on the real SmolLM2: speed, peak memory, and divergence from 32-bit weights.

    python benchmarks/modes.py

Divergence is the mean Kullback-Leibler divergence of the next token's distribution, with each
mode's weights and cache, over text that the 32-bit model wrote itself.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from harness import COPY_AND_EDIT, PROSE, imported, in_turns, run, smollm2, spread

import veizik
from veizik.cli.console import table
from veizik.engine.modes import MODES

_ROUNDS = 5
_MODEL = "smollm2_135m"
_OPENINGS = (PROSE, "Photosynthesis is", "def parse_date(text):", "To bake bread at home, first")


def log_probabilities(model, texts):
    parts = []
    for tokens in texts:
        model.reset()
        model.eval(tokens)
        logits = model.scores[: len(tokens)].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        parts.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
    return np.concatenate(parts)


def divergences(scratch):
    options = {"logits_all": True, "n_ctx": 512}
    with imported("bench-modes", smollm2(scratch, "f32")) as name:
        exact = veizik.load(name, **options)
    written = (
        text + exact(text, max_tokens=256, temperature=0.8, seed=1)["choices"][0]["text"]
        for text in _OPENINGS
    )
    texts = [exact.tokenize(text.encode()) for text in written]
    truth, found = log_probabilities(exact, texts), {}
    for mode in MODES:
        guess = log_probabilities(veizik.load(_MODEL, mode=mode, **options), texts)
        same = (guess.argmax(axis=1) == truth.argmax(axis=1)).mean()
        found[mode] = f"{(np.exp(truth) * (truth - guess)).sum(axis=1).mean():.4f}", f"{same:.0%}"
    print(f"Divergence is over {len(truth)} tokens.")
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        quality = divergences(scratch)
        options = ("--tokens", 128, "--ignore-eos", "--context", 4096)
        measures = {
            (mode, prompt): partial(run, scratch, _MODEL, prompt, "--mode", mode, *options)
            for prompt in (PROSE, COPY_AND_EDIT)
            for mode in MODES
        }
        records = in_turns(measures, _ROUNDS)
    rows = []
    for mode in MODES:
        prose, copying = records[mode, PROSE], records[mode, COPY_AND_EDIT]
        rates = [spread([r["tokens_per_second"] for r in each], 0) for each in (prose, copying)]
        peak = median(record["memory"]["peak_bytes"] for record in copying)
        rows.append(
            (mode, prose[0]["weights"]["type"], *rates, f"{peak / 1e6:.0f}", *quality[mode])
        )
    table(rows, ("MODE", "WEIGHTS", "PROSE /S", "COPYING /S", "PEAK MB", "DIVERGENCE", "SAME TOP"))


if __name__ == "__main__":
    main()
