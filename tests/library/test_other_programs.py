"""Importing from folders that are laid out as Ollama and LM Studio write them."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.gguf_files import rewrite
from tests.support.starting import guard
from veizik.guard.engine import known_models
from veizik.library import other_programs
from veizik_base.report import SILENT

HELLO = ("Hello", "--tokens", 2, "--json")
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
LIBRARY = "manifests/registry.ollama.ai/library"


class Ollama:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def blob(self, data, kind):
        digest = hashlib.sha256(data).hexdigest()
        (self.folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    def path(self, blob):
        return self.folder / "blobs" / blob["digest"].replace(":", "-")

    def manifest(self, **files):
        contents = {kind: path.read_bytes() for kind, path in files.items()}
        contents["template"] = b"{{ .Prompt }}"
        layers = [self.blob(d, f"application/vnd.ollama.image.{k}") for k, d in contents.items()]
        config = self.blob(b"{}", "application/vnd.docker.container.image.v1+json")
        return {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}

    def add(self, name, manifest):
        path, data = self.folder / name, json.dumps(manifest).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.startswith("manifests-v2"):
            path.symlink_to(self.path(self.blob(data, MANIFEST)))
        else:
            path.write_bytes(data)
        return manifest


@pytest.fixture
def ollama(tmp_path):
    return Ollama(tmp_path / "mon compte é/.ollama/models")


@pytest.fixture
def model():
    return tiny_qwen.dense(any_token=True).gguf()


def test_ollamas_models_run_in_place_under_their_own_names(user, ollama, model, image):
    moe = tiny_qwen.moe(any_token=True)
    plain, seeing = (
        ollama.manifest(model=model),
        ollama.manifest(model=moe.gguf(), projector=moe.projector()),
    )
    ollama.add(f"{LIBRARY}/tiny/latest", plain)
    ollama.add(f"{LIBRARY}/tiny/0.8b", plain)
    ollama.add("manifests/registry.ollama.ai/acme/tiny/latest", plain)
    ollama.add("manifests/hf.co/Acme/Tuned-GGUF/Q8_0", plain)
    ollama.add(f"{LIBRARY}/seer/4b", plain)
    children = [
        {"digest": f"sha256:{'0' * 64}", "runner": "mlx", "format": "safetensors"},
        ollama.blob(json.dumps(seeing).encode(), MANIFEST)
        | {"runner": "llamacpp", "format": "gguf"},
    ]
    listing = {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children}
    ollama.add("manifests-v2/ollama.com/library/seer/4b", listing)
    home = {"HOME": ollama.folder.parents[1], "OLLAMA_MODELS": ""}
    keys = ["seer:4b", "tiny:0.8b", "tiny:latest", "acme-tiny:latest", "tuned:q8_0"]
    for _ in range(2):
        rows = user("import", "--from", "ollama", "--json", env=home).json()
        assert [row["key"] for row in rows] == keys
    assert user("run", "seer:4b", *HELLO, "--image", image).json()["weights"]["projector_sha256"]
    blob = ollama.path(plain["layers"][0])
    for name, key in (("tiny", "tiny:latest"), ("hf.co/Acme/Tuned-GGUF:Q8_0", "tuned:q8_0")):
        verified = guard(user.home, name)
        assert (verified.model.key, verified.weights.model.path) == (key, blob)
    removed = user("rm", "seer", "--json").json()
    assert (removed["key"], removed["freed_bytes"], removed["deleted_from"]) == ("seer:4b", 0, [])
    assert ollama.path(seeing["layers"][0]).exists()


def test_ollama_models_that_can_not_run_are_left_out(user, ollama, model, tmp_path):
    tower = {"v.blk.0.attn_q.weight": np.zeros((8, 8), np.float32)}
    (joined,) = rewrite(model, tmp_path / "joined.gguf", tensors=tower)
    good = ollama.manifest(model=model)
    outside = {"layers": [good["layers"][0] | {"digest": f"sha256:../../../{model}"}]}
    changed = ollama.manifest(model=tiny_qwen.moe().gguf())
    flip_a_bit(ollama.path(changed["layers"][0]))
    cases = {
        "joined": (ollama.manifest(model=joined), "only Ollama loads"),
        "cloud": ({"layers": None}, "no GGUF file"),
        "lora": (ollama.manifest(model=model, adapter=joined), "not a LoRA adapter"),
        "outside": (outside, "not a SHA-256"),
        "changed": (changed, "does not have the digest"),
        "broken": ([], "broken/latest"),
    }
    for name, (manifest, _) in cases.items():
        ollama.add(f"{LIBRARY}/{name}/latest", manifest)
    ollama.add(f"{LIBRARY}/$(odd) \x1b[2J/v 1", good)
    result = user("import", "--from", "ollama", ollama.folder.parent, "--json")
    assert [row["key"] for row in result.json()] == ["odd-2j:v-1"]
    for name, (_, words) in cases.items():
        assert words in next(line for line in result.err.splitlines() if f"{name}:latest" in line)
    assert "\x1b" not in user("show", "odd-2j").out


def test_lm_studios_models_are_found_through_its_settings(user, model, parts, tmp_path):
    moe, models = tiny_qwen.moe(any_token=True), tmp_path / "mes modèles"
    files = {f"acme/Split-GGUF/{part.name}": part for part in parts} | {
        "acme/Split-GGUF/downloading_Tiny-Q4_K_M.gguf.part": model,
        "lmstudio-community/Seer-GGUF/Seer-Q8_0.gguf": moe.gguf(),
        "lmstudio-community/Seer-GGUF/mmproj-model-f16.gguf": moe.projector(),
        "mlx-community/Other-4bit/model.safetensors": model,
    }
    for name, source in files.items():
        (models / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, models / name)
    (tmp_path / "studio").mkdir()
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\r\n")
    settings = json.dumps({"downloadsFolder": str(models)})
    (tmp_path / "studio/settings.json").write_text(settings, encoding="utf-8-sig")
    rows = user("import", "--from", "lmstudio", "--json", env={"HOME": tmp_path}).json()
    assert {row["key"]: row["vision"] for row in rows} == {"split:q8_0": False, "seer:q8_0": True}
    user("import", "--from", "ollama", tmp_path, code=3)  # This drops no model of LM Studio's.
    shutil.rmtree(models / "lmstudio-community")
    assert "Dropped seer:q8_0" in user("import", "--from", "lmstudio", models).err
    assert guard(user.home, "split").weights.model.path.is_relative_to(models)


def test_folder_without_models_and_wrong_arguments_are_explained(reader, tmp_path):
    assert "--from ollama FOLDER" in reader("import", "--from", "ollama", tmp_path, code=3).err
    assert "one folder at most" in reader("import", "--from", "ollama", "a", "b", code=2).err
    assert "veizik import NAME PATH" in reader("import", "mine", code=2).err


def test_models_of_the_user_and_of_ollamas_service_are_both_found(
    user, ollama, model, tmp_path, monkeypatch
):
    service = Ollama(tmp_path / "service")
    for store, name in ((ollama, "both"), (service, "both"), (service, "other")):
        store.add(f"{LIBRARY}/{name}/latest", store.manifest(model=model))
    monkeypatch.setenv("HOME", str(ollama.folder.parents[1]))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(other_programs, "_OLLAMA_SERVICE_FOLDER", service.folder)
    models = other_programs.import_from(known_models(user.home), "ollama", None, SILENT)
    places = {model.key: model.variants[0].path.parents[1] for model in models}
    assert places == {"both:latest": ollama.folder, "other:latest": service.folder}
