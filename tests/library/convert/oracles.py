"""A script that runs llama.cpp's converter, transformers and peft: `oracles.py LLAMA_CPP JOBS`.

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


def load(folder):
    import torch
    import transformers

    kind = json.loads(Path(folder, "config.json").read_bytes())["architectures"][0]
    if "vision_config" not in json.loads(Path(folder, "config.json").read_bytes()):
        kind = kind.replace("ConditionalGeneration", "CausalLM")
    model, loading = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    return model


def adapt(folder, output, tokens, config):
    """Save a random adapter, and the last token's log probabilities with and without it."""
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(load(folder), peft.LoraConfig(init_lora_weights=False, **config))
    model.eval().save_pretrained(output, save_embedding_layers=False)
    with torch.no_grad():
        adapted = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).tolist()
        with model.disable_adapter():
            plain = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).tolist()
    Path(output, "oracle.json").write_text(json.dumps({"adapted": adapted, "plain": plain}))


def generate(folder, output, prompt, count, save_to=None):
    import transformers

    model = load(folder)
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
        {"convert": convert, "generate": generate, "adapt": adapt}[job.pop("do")](**job)
