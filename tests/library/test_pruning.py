import shutil
from pathlib import Path

from tests.support import tiny_qwen
from tests.support.hub import FakeHub
from tests.support.world import stand_ins
from veizik.guard.engine import known_models
from veizik.library.deletion import pulling
from veizik.library.pruning import disk_use
from veizik.library.pull import Puller
from veizik.model.store import WeightsStore
from veizik_base.report import SILENT, format_size

HELLO = ("Hello", "--tokens", 2)


def test_prune_frees_leftovers_and_every_model_still_runs(world, tmp_path, monkeypatch):
    user = world.new_user(tmp_path / "home", pulled=False)
    user.extra_env["VEIZIK_CACHE"] = tmp_path / "cache"
    store, listed = WeightsStore(user.home), stand_ins()["qwen35_0p8b"]
    with FakeHub() as hub:
        hub.add(listed.repo, listed.hub_files(), tiny_qwen.REVISION)
        hub.patch(monkeypatch, tmp_path)
        pulled = Puller(user.home, SILENT).pull("qwen35_0p8b")[1]
    # This import hides the download, which is still the catalogue's.
    model = tiny_qwen.dense(any_token=True)
    user("import", "qwen35_0p8b", model.gguf(), "--copy")
    checkpoint = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    for name in ("kept", "changed"):
        user("import", name, checkpoint)
    user("run", "kept", *HELLO, "--mode", "quality")
    user("run", "changed", *HELLO)
    (replaced,) = (each.path for each in store.converted("changed"))
    user("import", "changed", model.gguf())
    download = store.pulled("qwen35_0p8b")[0]
    planted = [
        download.paths[0].parents[2] / "blobs" / f"{download.files[0].sha256}.partial",
        store.converted_folder / ".making-x/half.gguf",
        user.home.saved_prompts / "kept/state.bin",
        store.copies_folder / "0" / "stray.gguf",
    ]
    others = store.converted_folder / "of-another-home.gguf"
    for path in (*planted, others):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x" * 1000)
    assert f"Total: {format_size(disk_use(known_models(user.home)))}" in user("models").out

    plan = user("prune", "--dry-run", "--json").json()
    assert {Path(each["path"]) for each in plan["files"]} == {*planted, replaced}
    assert plan["freed_bytes"] == 4000 + replaced.stat().st_size
    with pulling(user.home, "acme/other"):
        assert "Another command is pulling" in user("prune", code=None).err
    assert user("prune", "--json").json() == plan | {"dry_run": False}
    assert not any(path.exists() for path in (*planted, replaced))
    assert others.exists() and pulled.present and store.converted("kept")
    user("run", "qwen35_0p8b", *HELLO)
    assert "nothing to prune" in user("prune").out


def test_a_file_that_two_models_share_counts_once(user):
    model, before = tiny_qwen.dense(any_token=True).gguf(), disk_use(known_models(user.home))
    for name in ("one", "two"):
        user("import", name, model)
    assert disk_use(known_models(user.home)) == before + model.stat().st_size
