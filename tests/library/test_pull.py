import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.hub import FakeHub
from tests.support.starting import guard
from veizik.library.deletion import remove_all
from veizik.library.pull import Puller
from veizik_base.errors import MachineError, UnavailableError
from veizik_base.report import SILENT
from veizik_installer import web
from veizik_installer.weights import digest_cache

MODEL = "qwen35_0p8b"
RUN = ("run", MODEL, "Hello", "--tokens", 2)
NAME = "tiny_qwen-q8_0.gguf"


@pytest.fixture
def hub():
    with FakeHub() as hub:
        for model in (tiny_qwen.dense(), tiny_qwen.moe()):
            hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        yield hub


@pytest.fixture
def file(hub):
    return hub.file(tiny_qwen.dense().repo, NAME)


@pytest.fixture
def user(world, hub, tmp_path):
    """With no weights, and caches of its own."""
    user = world.new_user(tmp_path / "home", pulled=False)
    user.extra_env |= hub.env(tmp_path) | {"VEIZIK_CACHE": tmp_path / "cache"}
    return user


def pull(user, *options, code=0):
    return user("pull", MODEL, "--mode", "quality", *options, code=code)


def weights(user, key=MODEL):
    return next(row["weights"] for row in user("models", "--json").json() if row["key"] == key)


def test_run_never_downloads_and_names_the_pull(user, hub):
    assert f"veizik pull {MODEL} --mode quality" in user(*RUN, "--mode", "quality", code=3).err
    assert hub.requests == []


def test_config_toml_caps_the_rate(user, file):
    (user.folder / "config.toml").write_text(f"download_rate = {len(file.data) / 3e6}\n")
    began = time.monotonic()
    pull(user)
    assert time.monotonic() - began > 2


def test_an_alias_is_not_a_name_to_remove(user):
    pull(user)
    (user.folder / "config.toml").write_text(f'[models.short]\nmodel = "{MODEL}"\n')
    assert "only an alias" in user("rm", "short", code=2).err and weights(user)


def test_pull_fills_the_hub_cache_once_and_prepares_the_mode(user, hub):
    pulled = user("pull", "Qwen/Qwen3.5-0.8B", "--json").json()
    assert (pulled["key"], pulled["type"]) == (MODEL, "q4_k_m")
    cache, repo = user.extra_env["HF_HUB_CACHE"], tiny_qwen.dense().repo
    cached = try_to_load_from_cache(repo, NAME, cache, tiny_qwen.REVISION)
    assert weights(user) == [pulled["path"], cached]
    assert scan_cache_dir(cache).warnings == []
    hub.requests.clear()
    pull(user)
    assert user(*RUN, "--json").json()["weights"]["path"] == pulled["path"]
    assert hub.requests == []


def test_file_that_another_program_fetched_is_used(user, hub, file):
    repo = Path(user.extra_env["HF_HUB_CACHE"], "models--tests--tiny_qwen")
    (repo / "blobs").mkdir(parents=True)
    (repo / "blobs" / file.sha256).write_bytes(file.data)
    user(*RUN, "--mode", "quality")
    pull(user)
    assert hub.requests == []


def test_cut_download_goes_on_where_it_stopped(user, hub, file):
    file.cuts = [1_500_000, 1_500_000]
    pull(user)
    assert len(hub.downloads(NAME)) == 3
    assert hub.downloads(NAME)[-1].body_bytes < len(file.data) / 2


def test_download_that_gave_up_is_resumed_by_the_next_pull(user, hub, file, monkeypatch, tmp_path):
    file.cuts = [2_500_000] + [0] * 500
    hub.patch(monkeypatch, tmp_path)
    for name, value in user.extra_env.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(web.time, "sleep", lambda seconds: None)
    with pytest.raises(UnavailableError, match="same pull goes on"):
        Puller(user.home, SILENT).pull(MODEL)
    assert weights(user) == []
    file.cuts = []
    pull(user)
    assert hub.downloads(NAME)[-1].body_bytes < len(file.data) / 2


def test_wrong_bytes_are_refused_and_block_nothing(user, file):
    file.served = bytes(len(file.data))
    assert file.sha256 in pull(user, code=4).err
    assert weights(user) == []
    file.served = None
    pull(user)


def test_zeroed_file_is_caught_and_a_second_pull_repairs_it(user, file):
    path = Path(pull(user, "--json").json()["path"])
    path.write_bytes(bytes(len(file.data)))
    assert "veizik pull" in user(*RUN, "--mode", "quality", code=4).err
    pull(user)
    assert path.read_bytes() == file.data


def test_changed_conversion_is_caught_and_made_again(user):
    path = Path(user("pull", MODEL, "--json").json()["path"])
    good = path.read_bytes()
    flip_a_bit(path)
    assert str(path) in user(*RUN, code=4).err
    user("pull", MODEL)
    assert path.read_bytes() == good


def test_pull_reads_each_file_that_is_already_here_once(user, monkeypatch):
    user("pull", MODEL)
    for name, value in user.extra_env.items():
        monkeypatch.setenv(name, str(value))
    checked = []
    for name in ("blake3_file", "digest_file"):

        def counting(descriptor, *rest, read=getattr(digest_cache, name)):  # noqa: B008
            checked.append(Path(f"/proc/self/fd/{descriptor}").resolve())
            return read(descriptor, *rest)

        monkeypatch.setattr(digest_cache, name, counting)
    Puller(user.home, SILENT).pull(MODEL)
    assert checked == [Path(each).resolve() for each in weights(user)]


def test_full_cache_is_refused_with_the_way_to_move_it(user, monkeypatch):
    pull(user)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(MachineError, match=r"only 1\.0 kB is free") as refusal:
        guard(user.home, MODEL, mode="low-memory")
    assert "VEIZIK_CACHE" in refusal.value.hint


def test_token_goes_to_the_hub_and_not_to_its_storage(user, hub):
    hub.token = "hf_secret"
    assert "HF_TOKEN" in pull(user, code=6).err
    user.extra_env["HF_TOKEN"] = hub.token
    assert "secret" not in pull(user).err
    assert [request.headers.get("authorization") for request in hub.downloads(NAME)] == [None]


def test_offline_setting_is_respected(user, hub):
    user.extra_env["HF_HUB_OFFLINE"] = "1"
    assert "HF_HUB_OFFLINE" in pull(user, code=6).err
    assert hub.requests == []


def test_model_with_vision_gets_its_projector(user):
    user("pull", "qwen36_35b_a3b", "--mode", "quality")
    assert any("mmproj" in path for path in weights(user, "qwen36_35b_a3b"))


def test_remove_frees_downloads_and_conversions(user, tmp_path):
    user("pull", MODEL)
    size = sum(Path(path).stat().st_size for path in weights(user))
    assert user("remove", MODEL, "--json").json()["freed_bytes"] == size
    assert weights(user) == []
    assert list(tmp_path.rglob("*.gguf")) == []
    assert "no weights" in user("remove", MODEL).out


def test_removing_spares_a_download_or_a_conversion_that_was_imported(user):
    user("pull", MODEL)
    paths = weights(user)
    for name, path in zip(("a-conversion", "a-download"), paths, strict=True):
        user("import", name, path)
    assert remove_all(user.home).freed == 0
    assert [Path(path).is_file() for path in paths] == [True, True]


def test_damaged_record_does_not_hide_other_problems_from_verify(user, tmp_path):
    own = Path(shutil.copy(tiny_qwen.moe().gguf(), tmp_path))
    for name in ("first", "second"):
        user("import", name, own)
    (user.home.state / "weights" / "models" / "first" / "import.json").write_text("{")
    flip_a_bit(own)
    result = user("verify", "--json", code=4)
    assert [each["model"] for each in result.json()["weights"]] == ["first", "second"]
    assert "veizik remove first" in result.err


def test_verify_lists_every_problem_at_once(user, tmp_path):
    user("pull", MODEL)
    own = Path(shutil.copy(tiny_qwen.moe().gguf(), tmp_path))
    user("import", "own", own)
    assert user("verify", "--json").json()["ok"]
    engine = Path(user("version", "--json").json()["engine_path"], "bin", "libggml.so")
    paths = [*map(Path, weights(user)), own]
    for path in (engine, *paths):
        flip_a_bit(path)
    errors = user("verify", code=4).err
    assert [path for path in ("bin/libggml.so", *paths) if str(path) not in errors] == []


def test_models_lists_the_catalogue_with_nothing_installed(cli, tmp_path):
    rows = cli("models", "--json", env={"HF_HUB_CACHE": tmp_path}).json()
    assert [row["key"] for row in rows] == [
        *("qwen35_0p8b", "qwen35_2b", "qwen35_4b", "qwen35_9b", "qwen36_35b_a3b", "smollm2_135m"),
        *("minilm_l6", "minilm_rerank"),
    ]
    assert all(row["weights"] == [] for row in rows)
    assert "veizik install" in cli("pull", MODEL, code=6).err


def test_a_gated_model_says_where_to_agree_and_a_bad_token_stops_no_public_one(user, hub, tmp_path):
    hub.interruptions = [(403, {"X-Error-Code": "GatedRepo"})]
    assert f"{hub.url}/{tiny_qwen.dense().repo}." in pull(user, code=6).err
    hub.interruptions = [(404, {})]
    user.extra_env["HF_TOKEN_PATH"] = tmp_path  # Not even root can read a folder as a file.
    assert "goes on without it" in pull(user, code=6).err
    hub.refuses_other_tokens, user.extra_env["HF_TOKEN"] = True, "hf_expired"
    assert "was refused" in pull(user).err


CLUSTER = """
import errno, fcntl, os, pwd
def no_flock(*arguments): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, pwd.getpwuid = no_flock, {}.__getitem__
os.statvfs = lambda path: os.statvfs_result([4096, 4096] + [0] * 7 + [255])
os.environ.pop("HOME", None)
"""


def test_a_cluster_with_no_flock_no_home_and_no_disk_size_works(user, hub, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CLUSTER)
    unset = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "VEIZIK_OUT")
    user.extra_env |= dict.fromkeys(unset, "") | {"PYTHONPATH": tmp_path}
    pulled = pull(user, "--json")
    assert Path(pulled.json()["path"]).is_relative_to(user.folder)
    assert "flock" not in pulled.err
    for command in (["models"], ["verify"], ["update"], ["activate", "--refresh"], RUN):
        user(*command)
    assert "does not report its size" in user("doctor", code=None).out
    homeless = {"VEIZIK_HOME": "", "XDG_DATA_HOME": ""}
    assert "no home folder" in user("models", env=homeless, code=2).err
