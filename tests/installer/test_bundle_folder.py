"""What a bundle's folder holds, with made-up packs and weights. A journey runs a real one."""

import hashlib
import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.installer.vendor import Mirror, RecordingReporter, Vendor, pack_id, stage
from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.hub import FakeHub
from veizik.library.packages import Packages
from veizik.tools.bundle.folder import Request, write_bundle
from veizik_base import disk
from veizik_base.errors import IntegrityError, NotActivatedError, UnavailableError, UsageError
from veizik_base.report import SILENT
from veizik_installer import install as installer
from veizik_installer import updates
from veizik_installer.publish import models
from veizik_installer.store import Store
from veizik_manifests.manifest import Requirements


def sell_engine(vendor, version, backend="cpu", listed=()):
    folder = stage(vendor.folder / "staged", version)
    (folder / "catalogue.json").write_text(json.dumps({"format": 1, "models": listed}))
    vendor.publisher.pack(folder, pack_id(version, backend), "made up", Requirements())
    vendor.release()


@pytest.fixture
def vendor(tmp_path, cli):
    """A publisher with an engine, which `cli` has installed, and two public models."""
    vendor = Vendor(tmp_path / "vendor")
    sell_engine(vendor, "1.0.0")
    for key in ("acme", "bolt"):
        vendor.add_model("1.0.0", key)
    vendor.release()
    vendor.install(Store(cli.home.data))
    return vendor


@pytest.fixture
def drive(tmp_path):
    return tmp_path / "drive"


@pytest.fixture
def bundle(vendor, cli, drive):
    def write(*names, folder=drive, reporter=SILENT, **options):
        return write_bundle(cli.home, folder, Request(models=names, **options), reporter)

    return write


def packs_in(folder):
    return sorted(path.name.split("-")[2:4] for path in folder.glob("*.vzpack"))


def test_next_run_adds_resumes_repairs_and_keeps_other_files(bundle, drive):
    drive.mkdir()
    (drive / "notes.txt").write_text("mine")
    bundle("acme")
    assert [model.key for model in bundle("BOLT").record.models] == ["acme", "bolt"]
    whole = {path: path.read_bytes() for path in drive.iterdir()}
    cut, damaged = drive.glob("*.gguf")
    Path(f"{cut}.partial").write_bytes(whole[cut][:1000])
    cut.unlink()
    flip_a_bit(damaged)
    assert bundle().added_bytes == len(whole[cut]) + len(whole[damaged])
    assert {path: path.read_bytes() for path in drive.iterdir()} == whole


def test_refresh_fetches_only_metadata_and_carries_every_root(vendor, bundle, cli, drive, tmp_path):
    vendor.publisher.rotate("root")
    with closing(Mirror(vendor.release_folder)) as mirror:
        vendor.install(Store(cli.home.data), mirror.url)
        first = bundle("acme")
        vendor.age = -0.5
        vendor.publisher.refresh()
        mirror.requests.clear()
        assert bundle().expires_at >= first.expires_at + 12 * 3600
    assert {Path(request.path).suffix for request in mirror.requests} == {".json"}
    assert len(list(drive.glob("*.snapshot.json"))) == 1
    assert vendor.install(Store(tmp_path / "lab"), drive).changed


def test_it_follows_the_publisher_and_not_what_is_installed(
    vendor, bundle, drive, tmp_path, monkeypatch
):
    bundle("acme", "bolt")
    tiny, heard = tiny_qwen.dense(), RecordingReporter()
    for backend in ("cpu", "vulkan"):
        sell_engine(vendor, "1.1.0", backend, [tiny.catalogue_entry("new")])
    vendor.publisher.withdraw_model("bolt", "1.0.0")
    with FakeHub() as hub:
        hub.add(tiny.repo, tiny.hub_files(), tiny_qwen.REVISION)
        hub.patch(monkeypatch, tmp_path)
        made = bundle("new", reporter=heard)
    assert [model.key for model in made.record.models] == ["acme", "new"]
    assert "bolt is no longer on offer" in heard.warnings[0]
    assert packs_in(drive) == [["cpu", "1.1.0"], ["vulkan", "1.1.0"]]
    assert len(list(drive.glob("*.gguf"))) == 2
    bundle(backends=["cpu"])
    bundle()
    assert packs_in(drive) == [["cpu", "1.1.0"]]


def test_update_finds_a_public_model_in_its_parts(vendor, bundle, cli, drive, monkeypatch):
    Packages(cli.home, SILENT).pull("acme", None)
    monkeypatch.setattr(models, "PART_BYTES", 2000)
    weights = vendor.add_model("2.0.0")
    vendor.release()
    bundle("acme")
    vendor.install(Store(cli.home.data), drive)
    assert Packages(cli.home, SILENT).update()[1] == []
    assert weights in [path.read_bytes() for path in cli.folder.rglob("acme.gguf")]
    assert len(list(drive.glob("*.gguf.00?"))) == 3


def test_a_withdrawal_of_every_engine_reaches_the_folder(vendor, bundle, cli, drive, tmp_path):
    bundle()
    vendor.install(lab := Store(tmp_path / "lab"), drive)
    vendor.publisher.withdraw("1.0.0")
    updates.check(Store(cli.home.data))
    with pytest.raises(UnavailableError, match="offers no engine"):
        bundle()
    assert updates.check(lab).installed.withdrawn


def test_it_carries_the_newest_client_and_a_script_from_the_signed_index(vendor, bundle, drive):
    old = vendor.pack_client("1.0.0")
    vendor.pack_client("1.0.0", "linux-other")
    vendor.release()
    bundle()
    assert [path.name for path in drive.glob("*.tar.gz")] == [old.pack.file_name]
    new = vendor.pack_client("1.1.0")
    vendor.release()
    (vendor.release_folder / "install.sh").write_text("echo changed at the source")
    made, script = bundle(), drive / "install.sh"
    assert [path.name for path in drive.glob("*.tar.gz")] == [new.pack.file_name]
    assert made.script_sha256 == hashlib.sha256(script.read_bytes()).hexdigest()
    printed = subprocess.check_output(["sh", script], text=True).splitlines()
    assert (printed[0], printed[-1]) == ("1.1.0", str(drive))
    for version in ("1.0.0", "1.1.0"):
        vendor.publisher.withdraw_client(version)
    assert bundle().script_sha256 is None
    assert not [*drive.glob("*.tar.gz"), *drive.glob("*.sh")]


def test_on_a_beta_channel_it_carries_the_client_of_the_script_too(vendor, bundle, cli, drive):
    vendor.pack_client("1.0.0")
    vendor.release()
    vendor.pack_client("1.1.0")
    vendor.publisher.release(channel="beta")
    vendor.install(Store(cli.home.data), channel="beta")
    assert [entry.pack.version for entry in bundle().clients] == ["1.1.0", "1.0.0"]
    assert subprocess.check_output(["sh", drive / "install.sh"]).startswith(b"1.0.0")


def test_folder_with_wheels_is_refreshed_and_a_missing_client_is_reported(vendor, cli, drive):
    (drive / "wheels").mkdir(parents=True)
    record = {"root_sha256": vendor.root, "models": [{"key": "acme"}], "python": "3.11"}
    (drive / "bundle.json").write_text(json.dumps({"format": 1, **record}))
    done = cli("bundle", "--output", drive, "--python", "3.12")
    assert "veizik pull acme --from ." in done.out and "--root-sha256" in done.out
    for words in ("--python has no effect", "no stable client", "not kept up to date"):
        assert words in done.err
    assert (drive / "wheels").is_dir()


def test_stock_model_that_the_publisher_leaves_out_is_not_bundled(vendor, bundle):
    sell_engine(vendor, "1.1.0", listed=[tiny_qwen.dense().catalogue_entry("stock")])
    vendor.publisher.amend(stock_models=False)
    with pytest.raises(UsageError, match="no model 'stock'"):
        bundle("stock")


def test_replayed_metadata_is_refused(vendor, bundle, cli, tmp_path):
    old = shutil.copy(vendor.release_folder / "timestamp.json", tmp_path)
    vendor.publisher.refresh()
    installer.update(Store(cli.home.data))
    shutil.copy(old, vendor.release_folder)
    with pytest.raises(IntegrityError, match="older than one seen before"):
        bundle()


def test_full_disk_is_refused_before_the_engine_is_copied(vendor, bundle, drive, monkeypatch):
    room = vendor.released("1.0.0").stat().st_size + 1
    monkeypatch.setattr(disk, "free_space", lambda folder: room)
    with pytest.raises(disk.FullError):
        bundle("acme")
    assert not [*drive.glob("*.vzpack*"), *drive.glob("*.gguf*")]


def test_private_model_needs_an_activation(vendor, bundle, drive, tmp_path):
    vendor.add_model("1.0.0", "paid", private=True)
    vendor.publisher.release(weights_to=str(tmp_path / "paid"))
    with pytest.raises(NotActivatedError):
        bundle("paid")
    assert packs_in(drive) == []


def test_wrong_folders_and_names_are_refused(vendor, bundle, tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "SHA256SUMS").touch()
    (other := tmp_path / "other").mkdir()
    (other / "bundle.json").write_text(json.dumps({"format": 1, "root_sha256": "0" * 64}))
    for names, options, words in (
        ((), {"folder": vendor.release_folder}, "is the source"),
        ((), {"folder": tmp_path / "used"}, "not a bundle's"),
        ((), {"folder": other}, "another publisher"),
        ((), {"folder": other / "bundle.json"}, "not a folder"),
        (("acne",), {}, "no model 'acne'"),
        ((), {"backends": ["cpu", "cuda"]}, "no engine cuda"),
        ((), {"version": "9.0.0"}, "no engine 9.0.0"),
    ):
        with pytest.raises(UsageError, match=words):
            bundle(*names, **options)
