"""A script that runs llama.cpp's converter and transformers: `oracles.py LLAMA_CPP JOBS`.

They need a process of their own, because the converter brings its own copy of `gguf`. One process
does all the jobs, because their imports take longer than the work.
"""

import json
import sys
from pathlib import Path


def convert(folder, output, type, flags=(), splitter=None):
    import convert_hf_to_gguf
    from conversion import base, qwen

    recognise = base.TextModel.get_vocab_base_pre
    if splitter:  # It knows tokenizers by a fingerprint, which a made-up one can't have.
        base.TextModel.get_vocab_base_pre = lambda self, tokenizer: splitter
    sys.argv = ["convert", folder, "--outfile", output, "--outtype", type, *flags]
    convert_hf_to_gguf.main()
    base.TextModel.get_vocab_base_pre = recognise
    qwen.Qwen3_5TextModel.no_mtp = qwen.Qwen3_5MoeTextModel.no_mtp = False


def generate(folder, output, prompt, count, save_to=None):
    import torch
    import transformers

    kind = json.loads(Path(folder, "config.json").read_bytes())["architectures"][0]
    if "vision_config" not in json.loads(Path(folder, "config.json").read_bytes()):
        kind = kind.replace("ConditionalGeneration", "CausalLM")
    model, loading = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**given, max_new_tokens=count, do_sample=False)[0, -count:]
    Path(output).write_text(json.dumps(tokens.tolist()))
    if save_to:
        model.save_pretrained(save_to, max_shard_size="12MB")
        tokenizer.save_pretrained(save_to)


if __name__ == "__main__":
    source, jobs = sys.argv[1:]
    sys.path[:1] = [source, f"{source}/gguf-py"]
    for job in json.loads(jobs):
        {"convert": convert, "generate": generate}[job.pop("do")](**job)
