"""Pulling a repository that holds a checkpoint, and no GGUF file."""

import json

import pytest

from tests.library.test_repository import HELLO, hub, model, pull, user  # noqa: F401
from tests.support import lora, tiny_qwen
from tests.support.damage import flip_a_bit
from veizik_base.errors import InputError, UsageError

REPO = "Acme/Tuned"


def files_of(folder):
    return {path.name: path for path in folder.iterdir()} | {"training_args.bin": b"pickle"}


def test_checkpoint_is_pulled_converted_repaired_and_removed(user, hub, tmp_path):  # noqa: F811
    revision = hub.add(REPO, files_of(tiny_qwen.moe().checkpoint))
    assert f"veizik pull {REPO}" in user("chat", REPO, "Hi", code=2).err
    assert user("pull", REPO, "--json").json()["key"] == "tuned:safetensors"
    assert not hub.downloads("training_args.bin")
    assert user("run", REPO, *HELLO).json()["weights"]["type"] == "q4_k_m"
    user("fit", "tuned")

    for path in (next(tmp_path.rglob("*.safetensors")), next(tmp_path.rglob("*q4_k_m*.gguf"))):
        flip_a_bit(path.resolve())
    user("verify", code=4)
    pull(user, "tuned")
    user("verify")
    (refs := next(tmp_path.rglob("snapshots")).with_name("refs")).mkdir()
    (refs / "main").write_text(revision)  # as huggingface_hub leaves it
    user("pull", REPO, "--as", "offline", env={"HF_HUB_OFFLINE": 1})
    for name in ("offline", "tuned"):
        user("remove", name)
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.gguf")]


def test_what_cannot_be_converted_is_refused_before_it_is_kept(user, hub, tmp_path):  # noqa: F811
    files = files_of(tiny_qwen.dense().checkpoint)

    def changed(name, **values):
        return files | {name: json.dumps(json.loads(files[name].read_bytes()) | values).encode()}

    cases = {
        "unknown architecture": changed("config.json", architectures=["GPT2LMHeadModel"]),
        "tokenizer": changed("tokenizer.json", pre_tokenizer={"type": "Metaspace"}),
        "not a safetensors file": files | {"model.safetensors": b"\xff" * 100},
        "beside a model": files | files_of(lora.peft_folder(tmp_path / "peft")),
    }
    for cause, held in cases.items():
        hub.add(REPO, held)
        with pytest.raises(InputError, match=f"{REPO} can't be converted.*{cause}"):
            pull(user, REPO)
    with pytest.raises(UsageError, match="no whole GGUF model"):
        pull(user, f"{REPO}:Q4_K_M")
    assert not list(tmp_path.glob("huggingface/**/blobs/*"))
