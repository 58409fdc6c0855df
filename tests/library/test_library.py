"""Listing, naming and removing models."""

import json
import mmap
import os
import shlex
from pathlib import Path

import pytest

from tests.support import tiny_qwen
from tests.support.gguf_files import rewrite
from tests.support.hub import FakeHub
from veizik.guard.engine import check_engine
from veizik.model.catalogue import BUNDLED_CATALOGUE, read_catalogue
from veizik.model.choice import downloads
from veizik.model.modes import MODES
from veizik.serve.pool.library import Library
from veizik_installer.weights.deletion import delete_from_cache

MODEL = "qwen35_0p8b"


@pytest.fixture
def owner(world, tmp_path):
    """A user whose caches are their own, with a download and a file quantised from it."""
    user, model = world.new_user(tmp_path / "home", pulled=False), tiny_qwen.dense()
    with FakeHub() as hub:
        hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        user.extra_env |= hub.env(tmp_path) | {"VEIZIK_CACHE": tmp_path / "cache"}
        user("pull", MODEL)
    return user


def files(user):
    return {f["type"]: Path(f["path"]) for f in user("show", MODEL, "--json").json()["files"]}


def test_size_context_and_abilities_are_known_before_a_pull(cli, tmp_path):
    cli.extra_env["HF_HUB_CACHE"] = tmp_path
    listed = {model["key"]: model for model in json.loads(BUNDLED_CATALOGUE.read_text())["models"]}
    plain = [f for f in listed["qwen36_35b_a3b"]["files"] if not f.get("mtp")]
    size = sum(f["size"] for f in plain if f["type"] == "q4_k_m" or f.get("role") == "projector")
    row = next(row for row in cli("list", "--json").json() if row["key"] == "qwen36_35b_a3b")
    assert (row["download_bytes"], row["context"]) == (size, 262_144)
    assert (row["kind"], row["version"], row["private"]) == ("chat", None, False)
    shown = cli("show", "Qwen3.6-35B-A3B").out
    for words in ("text, thinking, images, video", "262,144 tokens", "for low-memory"):
        assert words in shown


def test_every_qwen_model_has_pinned_low_memory_weights():
    mode, models = MODES["low-memory"], read_catalogue(BUNDLED_CATALOGUE).models
    chosen = [downloads(m, mode)[0] for m in models if "qwen" in m.key]
    assert [each.type in mode.types for each in chosen] == [True] * 5


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "bartowski/Llama-3.2-3B-Instruct-GGUF",
            "veizik pull bartowski/Llama-3.2-3B-Instruct-GGUF",
        ),
        ("https://hf.co/a/b/blob/main/c.gguf", "veizik pull https://hf.co/a/b/blob/main/c.gguf"),
        ("https://example.com/c.gguf", "Import any other download"),
        ("llama3.2:3b", "veizik import --from ollama"),
        ("llama3.2:3b", "veizik pull OWNER/REPO"),
        ("Why is the sky blue?", "name comes before the text"),
        ("qwen35_4", "Did you mean qwen35_4b?"),
    ],
)
def test_unknown_name_points_to_the_command_that_adds_it(reader, name, words):
    assert words in reader("run", name, "Hello", code=2).err


def test_running_a_file_gives_the_import_that_makes_it_run(user, tmp_path):
    (tmp_path / "my é.gguf").symlink_to(tiny_qwen.dense(any_token=True).gguf())
    refusal = user("run", "./my é.gguf", "Hello", code=2, cwd=tmp_path).err
    command = shlex.split(refusal[refusal.index("veizik import") :])
    user(*command[1:], cwd=tmp_path)
    user("run", command[2], "Hello", "--tokens", 1)
    assert "my é.gguf stays" in user("remove", command[2]).err


def test_models_names_the_aliases(user):
    (user.folder / "config.toml").write_text(f'[models.reviewer]\nmodel = "{MODEL}"\n')
    assert f"reviewer is config.toml's alias for {MODEL}" in user("models").err


def test_name_without_its_tag_is_not_taken_from_another_model(user):
    for name in ("qwen3.5-0.8b:latest", "mine:v2"):
        user("import", name, tiny_qwen.dense(any_token=True).gguf())
    (user.folder / "config.toml").write_text('[models."Qwen3.5-0.8B"]\nsystem = "Be brief."\n')
    offered = Library.read(user.home, check_engine(user.home))
    assert [offered.find(name).model.key for name in ("Qwen3.5-0.8B", "mine")] == [MODEL, "mine:v2"]
    assert offered.find("qwen3.5-0.8b:latest").settings.system == ""


def test_import_that_can_not_be_looked_at_stops_no_other_command(user, tmp_path):
    (link := tmp_path / "mine.gguf").symlink_to(tiny_qwen.dense(any_token=True).gguf())
    user("import", "mine", link)
    link.unlink()
    link.symlink_to("x" * 300)  # Root may enter any folder, but this fails in the same way.
    assert user("list", "--json").json()[-1]["weights"] == []
    assert "mine" not in Library.read(user.home, check_engine(user.home)).offers
    assert "may not read them" in user("run", "mine", "Hello", code=3).err
    assert "Removed mine" in user("remove", "mine").out


def test_import_under_a_new_name_sees_with_its_best_projector(user, tmp_path, image):
    moe = tiny_qwen.moe(any_token=True)
    (tmp_path / "Seer-Q8_0.gguf").symlink_to(moe.gguf())
    (tmp_path / "mmproj-F16.gguf").symlink_to(moe.projector())
    (tmp_path / "mmproj-BF16.gguf").write_bytes(moe.projector().read_bytes() + bytes(32))
    (tmp_path / "imatrix.gguf").write_text("not a model")
    shown = user("import", "seer", tmp_path, "--json").json()
    assert (shown["vision"], Path(shown["weights"][1]).name) == (True, "mmproj-F16.gguf")
    record = user("run", "seer", "Hello", "--tokens", 1, "--image", image, "--json").json()
    assert (
        record["weights"]["projector_sha256"]
        == user("show", "seer", "--json").json()["files"][1]["sha256"]
    )


def test_removing_a_mode_keeps_the_others_and_warns_of_a_program_that_uses_it(owner):
    here = files(owner)
    assert "no weights" in owner("remove", MODEL, "--mode", "low-memory").out
    with here["q8_0"].open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as held:
        removed = owner("remove", MODEL, "--mode", "quality", "--json")
        assert removed.json()["freed_bytes"] == len(held)
    assert f"in use by process {os.getpid()}" in removed.err
    assert files(owner) == {"q4_k_m": here["q4_k_m"]}
    owner("run", MODEL, "Hello", "--tokens", 1)
    assert "in use" not in owner("remove", MODEL, "--mode", "balanced").err
    assert files(owner) == {}


def test_removing_a_mode_of_an_embedding_model_takes_the_file_that_it_runs_on(user, tmp_path):
    source, values = tiny_qwen.dense(any_token=True).gguf(), {"qwen35.pooling_type": 3}
    user("import", "vectors", *rewrite(source, tmp_path / "a.gguf", values=values))  # Q8_0
    assert "no weights" in user("remove", "vectors", "--mode", "quality").out
    assert "a.gguf stays" in user("remove", "vectors", "--mode", "low-memory").err


@pytest.mark.parametrize("shared_with_another", [False, True])
def test_file_in_the_shared_blob_store_goes_with_its_last_repository(owner, shared_with_another):
    from huggingface_hub.utils import _shared_blobs as store

    cache, here = Path(owner.extra_env["HF_HUB_CACHE"]), files(owner)
    blobs, sizes = [here["q8_0"].resolve()], [here[t].stat().st_size for t in ("q4_k_m", "q8_0")]
    if shared_with_another:
        blobs.append(cache / "models--other--copy/blobs" / blobs[0].name)
        blobs[1].parent.mkdir(parents=True)
        blobs[1].write_bytes(blobs[0].read_bytes())
    for blob in blobs:
        store.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="ab" * 32, cache_dir=cache, expected_size=sizes[1]
        )
    shared = here["q8_0"].resolve()
    assert shared.is_relative_to(cache / "blobs")
    freed = owner("remove", MODEL, "--json").json()["freed_bytes"]
    assert (shared.exists(), freed) == (
        shared_with_another,
        sizes[0] if shared_with_another else sum(sizes),
    )


@pytest.mark.parametrize(
    ("sweep", "freed"),
    [(lambda other, arguments: 0, 0), (lambda blob, cache_dir: blob.unlink(), 4)],
    ids=["other arguments", "other result"],
)
def test_change_to_the_librarys_private_function_stops_no_removal(
    tmp_path, monkeypatch, sweep, freed
):
    monkeypatch.setattr("huggingface_hub.utils._shared_blobs.sweep_shared_blob", sweep)
    shared, link = tmp_path / "blobs/ab/abab", tmp_path / "models--a--b/blobs/cdcd"
    for path in (shared, link):
        path.parent.mkdir(parents=True)
    shared.write_bytes(b"GGUF")
    link.symlink_to(shared)
    assert (delete_from_cache(link), link.is_symlink()) == (freed, False)
