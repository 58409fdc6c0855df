"""Pulling a GGUF repository that is not in the catalogue."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir
from msgspec import structs

from tests.library.test_import import limit_plan
from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.gguf_files import rewrite
from tests.support.hub import FakeHub
from tests.support.starting import guard
from veizik.cli.shared.pulling import pull_model
from veizik.guard.engine import check_engine
from veizik.library import repository
from veizik.library.pull import Puller
from veizik.model.lookup import KnownModels
from veizik.model.store import WeightsStore
from veizik_base.errors import InputError, NotAllowedError, UnavailableError, UsageError
from veizik_base.report import SILENT
from veizik_installer import web

REPO, KEY, NAME = "Acme/Tiny-GGUF", "tiny:q8_0", "Tiny-Q8_0.gguf"
HELLO = ("Hello", "--tokens", 2, "--json")


@pytest.fixture
def model():
    return tiny_qwen.dense(any_token=True).gguf()


@pytest.fixture
def hub(model, monkeypatch, tmp_path):
    with FakeHub() as hub:
        hub.add(REPO, {NAME: model, "README.md": b"# Tiny"})
        hub.patch(monkeypatch, tmp_path)
        yield hub


@pytest.fixture
def user(world, hub, tmp_path):
    user = world.new_user(tmp_path / "home", pulled=False)
    user.extra_env["VEIZIK_CACHE"] = tmp_path / "cache"
    return user


def pull(user, name=REPO, **options):
    return Puller(user.home, SILENT).pull(name, **options)


def test_split_model_in_a_subfolder_is_pulled_run_and_removed(user, hub, parts, tmp_path):
    files = {f"Q8_0/{part.name}": part for part in parts}
    revision = hub.add(REPO, files | {"Tiny-Q4_K_M.gguf": b"other", "imatrix.gguf": b"other"})
    assert user("pull", f"hf.co/{REPO.lower()}:Q8_0", "--json").json()["key"] == KEY
    assert user("run", f"{REPO}:Q8_0", *HELLO).json()["generated_tokens"] == 2
    shown = user("show", "tiny", "--json").json()
    assert (shown["origin"], shown["revision"]) == (f"{REPO}:q8_0", revision)
    assert [f["sha256"] for f in shown["files"]] == [hub.file(REPO, n).sha256 for n in files]
    (cached,) = scan_cache_dir(tmp_path / "huggingface/hub").repos
    assert (cached.repo_id, cached.nb_files) == (REPO, 3)
    assert user("rm", KEY, "--json").json()["freed_bytes"] == shown["download_bytes"]
    assert list(tmp_path.glob("huggingface/hub/models--*")) == []


def test_first_pull_pins_the_revision_and_later_ones_only_restore_it(user, hub, model):
    path = pull(user)[1].path
    hub.add(REPO, {NAME: tiny_qwen.moe().gguf()})
    hub.requests.clear()
    assert pull(user)[0] == KEY
    assert hub.requests == []
    address = f"https://huggingface.co/{REPO}/resolve/main/Tiny%2DQ8_0.gguf?download=true"
    assert pull(user, address)[1].path == path
    flip_a_bit(path)
    assert f"veizik pull {REPO}:q8_0" in user("run", KEY, *HELLO, code=4).err
    pull(user, KEY)
    assert path.read_bytes() == model.read_bytes()
    shutil.rmtree(path.parents[1])
    assert user("verify", "--json").json()["ok"]
    for command in (("run", KEY, *HELLO), ("fit", KEY)):
        assert f"veizik pull {REPO}:q8_0" in user(*command, code=3).err
    assert pull(user, f"{REPO}:Q8_0")[1].path.read_bytes() == model.read_bytes()


def test_projector_comes_too_and_the_model_sees(user, hub, image):
    moe = tiny_qwen.moe(any_token=True)
    others = dict.fromkeys(("mmproj-BF16.gguf", "mmproj-F32.gguf"), b"other")
    hub.add(REPO, {NAME: moe.gguf(), "mmproj-F16.gguf": moe.projector(), **others})
    user("pull", REPO, "--as", "Seer")
    record = user("run", "seer", *HELLO, "--image", image).json()
    assert record["weights"]["projector_sha256"] == hub.file(REPO, "mmproj-F16.gguf").sha256


def test_wrong_bytes_are_refused_and_the_name_keeps_its_earlier_weights(user, hub, model):
    file = hub.file(REPO, NAME)
    file.served = file.data[:-1] + bytes([file.data[-1] ^ 1])
    user("import", "mine", model)
    assert file.sha256 in user("pull", REPO, "--as", "mine", code=4).err
    assert guard(user.home, "mine").weights.model.path == model.resolve()


def test_stopped_first_pull_keeps_its_revision_and_can_be_removed(user, hub, model, monkeypatch):
    monkeypatch.setattr(web.time, "sleep", lambda seconds: None)
    file, store = hub.file(REPO, NAME), WeightsStore(user.home)
    for ending in ("remove", "resume"):
        file.cuts = [2_500_000] * 2 + [0] * 50
        with pytest.raises(UnavailableError):
            pull(user)
        if ending == "remove":
            assert user("remove", REPO, "--json").json()["freed_bytes"] > 1_000_000
            assert store.recorded() == []
    file.cuts = []
    hub.add(REPO, {NAME: b"a newer revision"})
    assert pull(user)[1].sha256 == file.sha256
    assert hub.downloads(NAME)[-1].body_bytes < len(file.data) / 2


def test_pull_with_no_quantisation_does_not_resume_a_larger_one(user, hub, model, monkeypatch):
    monkeypatch.setattr(web.time, "sleep", lambda seconds: None)
    hub.add(REPO, {NAME: model, "Tiny-Q4_K_M.gguf": tiny_qwen.dense().gguf()})
    hub.file(REPO, NAME).cuts = [2_500_000] * 2 + [0] * 50
    with pytest.raises(UnavailableError):
        pull(user, f"{REPO}:Q8_0")
    assert pull(user)[0] == "tiny:q4_k_m"


def test_revision_that_the_hub_has_dropped_names_the_way_on(user, hub):
    pull(user)[1].path.unlink()
    hub.repos[REPO].clear()
    hub.add(REPO, {NAME: b"a newer revision"})
    assert f"veizik remove {KEY}" in user("pull", KEY, code=6).err


def test_damaged_projector_is_left_out(user, hub, model):
    hub.add(REPO, {NAME: model, "mmproj-F16.gguf": b"not one"})
    assert "will take no images" in user("pull", REPO).err
    assert guard(user.home, KEY, vision="if-present").weights.projector is None


def test_model_that_will_not_fit_is_said_so_before_its_download(
    user, hub, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("VEIZIK_HOME", str(user.folder))
    pull_model(REPO)
    assert "won't fit" not in capsys.readouterr().err
    monkeypatch.setattr("veizik_base.platform.hardware.available_memory", lambda: 1 << 20)
    hub.add("acme/huge", {NAME: model.read_bytes() + bytes(32)})
    pull_model("acme/huge")
    said = capsys.readouterr().err
    assert said.index("won't fit") < said.index("Fetching")


def test_two_owners_models_of_one_name_are_kept_apart(user, hub, model):
    hub.add("Other/Tiny-GGUF", {NAME: model})
    assert [pull(user, name)[0] for name in (REPO, "Other/Tiny-GGUF")] == [KEY, f"other-{KEY}"]


def test_rules_on_imports_and_plans_apply(user, hub):
    closed = structs.replace(check_engine(user.home).catalogue, allow_import=False)
    with pytest.raises(NotAllowedError):
        pulling = repository.RepositoryPull(KnownModels(closed, user.home), None, SILENT)
        pulling.pull(REPO, "", None, None, print)
    assert hub.requests == []
    hub.add("acme/copy", {"Copy-Q8_0.gguf": tiny_qwen.dense().gguf()})
    for name in (REPO, "acme/copy"):
        pull(user, name)
    limit_plan(user, "copy:q8_0")
    for name, lacking in ((KEY, KEY), ("copy", "qwen35_0p8b")):
        with pytest.raises(NotAllowedError, match=f"does not cover {lacking}"):
            guard(user.home, name)


def test_gated_repository_names_its_page_and_opens_with_a_token(user, hub, monkeypatch):
    hub.gated.add(REPO)
    assert f"Accept them at {hub.url}/{REPO}." in user("pull", REPO, code=6).err
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert pull(user)[0] == KEY


@pytest.mark.parametrize(
    ("files", "name", "error", "words"),
    [
        ({}, "acme/absent", UsageError, "no repository acme/absent"),
        ({"pytorch_model.bin": b"x"}, REPO, UsageError, "no whole GGUF model"),
        (
            {"../../x.gguf": b"x", "/x.gguf": b"x", "\x1b[2J.gguf": b"x"},
            REPO,
            UsageError,
            "no whole",
        ),
        ({NAME: b"x"}, f"{REPO}:Q9", UsageError, f"veizik pull {REPO}:q8_0"),
        ({NAME: b"<html>Sign in</html>"}, REPO, InputError, "not a GGUF file"),
        ({NAME: b"GGUF\3\0\0\0\1"}, REPO, InputError, "cut short"),
    ],
)
def test_what_can_not_run_is_refused_before_any_download(
    reader, hub, tmp_path, files, name, error, words
):
    hub.add(REPO, files)
    with pytest.raises(error) as refusal:
        pull(reader, name)
    assert words in f"{refusal.value.message} {refusal.value.hint}"
    assert not (tmp_path / "huggingface/hub").exists()


def test_mirror_that_lists_no_digests_must_give_them_with_the_files(user, hub, monkeypatch):
    hub.lists_names_only = True
    assert pull(user)[1].sha256 == hub.file(REPO, NAME).sha256
    hub.add("Acme/Other", {NAME: b"other"})
    monkeypatch.setattr(type(hub.file(REPO, NAME)), "large", False)  # Its ETag is then no SHA-256.
    with pytest.raises(UnavailableError, match="lists no digest"):
        pull(user, "Acme/Other")


def test_removing_one_name_keeps_the_files_of_another(user):
    paths = {Path(pull(user, save_as=name)[1].path) for name in ("one", "two")}
    assert user("remove", "one", "--json").json()["freed_bytes"] == 0
    assert {guard(user.home, "two").weights.model.path} == paths


def test_embedding_model_is_recorded_as_one(user, hub, model, tmp_path):
    (file,) = rewrite(model, tmp_path / NAME, values={"qwen35.pooling_type": 3})
    hub.add(REPO, {NAME: file, "Tiny-Q4_K_M.gguf": file})  # It is not given 4 bits by default.
    pull(user)
    assert user("show", KEY, "--json").json()["kind"] == "embedding"
