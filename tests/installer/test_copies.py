"""Several copies of a publisher's state, commands that overlap, slow mirrors and wrong clocks."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.installer.vendor import SERVICE, Vendor, new_public_key, pack_id, stage
from veizik_base.errors import MachineError, UsageError
from veizik_installer import install as installer
from veizik_installer.publish import metadata
from veizik_installer.store import Store
from veizik_manifests.manifest import Requirements

MOVED = "https://licence.example.org"


@pytest.fixture
def copy(customer, vendor, tmp_path):
    return vendor.open(shutil.copytree(vendor.state, tmp_path / "copy"))


def change(publisher, what, to):
    """Change a setting of the index, and return how messages show its old and new values."""
    old = publisher.index
    if what == "pack key":
        publisher.rotate("pack", to)
        return old.pack_key.fingerprint, publisher.index.pack_key.fingerprint
    if what == "licence service":
        publisher.amend(MOVED, to=to)
        return SERVICE, MOVED
    publisher.amend(licence_key=new_public_key(), to=to)
    return old.licence_key.fingerprint, publisher.index.licence_key.fingerprint


@pytest.mark.parametrize("what", ["pack key", "licence service", "authority key"])
@pytest.mark.parametrize("releases", [1, 2])
def test_a_refresh_never_undoes_what_another_copy_changed(vendor, copy, tmp_path, what, releases):
    drive = tmp_path / "drive"
    old, new = change(copy, what, drive)
    chosen = copy.index
    for number in range(releases):
        vendor.release(f"1.1.{number}")
    attempts = [(copy, vendor.release_folder), (vendor.publisher, drive)]
    # With one release each, the version numbers tie, and the vendor's copy can take the change.
    for publisher, destination in attempts[:releases]:
        before = publisher.status(), (destination / "timestamp.json").read_bytes()
        with pytest.raises(UsageError, match=what) as caught:
            publisher.refresh(destination)
        assert old in caught.value.message and new in caught.value.message
        assert (publisher.status(), (destination / "timestamp.json").read_bytes()) == before

    # The advice: overwrite from the copy that is right, then refresh from the other.
    vendor.open(copy.folder, overwrite=True).refresh(vendor.release_folder)
    vendor.publisher.refresh()
    copy.refresh()
    for index in (copy.index, vendor.publisher.index):
        assert len(index.offered) == 1 + releases
        assert index.pack_key == chosen.pack_key
        assert index.licence_service == chosen.licence_service
        assert index.licence_key == chosen.licence_key


def test_the_advice_keeps_what_a_job_released_from_a_state_that_it_did_not_keep(
    customer, vendor, copy, tmp_path
):
    job = vendor.open(shutil.copytree(copy.folder, tmp_path / "job"))
    job.pack(stage(tmp_path / "staged", "1.1.0"), pack_id("1.1.0"), "", Requirements())
    job.release()
    vendor.publisher.amend(MOVED, to=tmp_path / "drive")
    with pytest.raises(UsageError) as caught:
        vendor.publisher.refresh()
    assert caught.value.hint.startswith(
        "First refresh the copy of the state whose values are wrong"
    )

    copy.refresh()
    vendor.open(vendor.state, overwrite=True).refresh()
    copy.refresh()
    installed = installer.update(customer).installed
    assert (installed.pack.version, installed.licence_service) == ("1.1.0", MOVED)


def test_a_copy_that_is_only_behind_takes_every_change(customer, vendor, tmp_path):
    job, drive = vendor.online_copy(), tmp_path / "drive"
    vendor.release(to=drive)
    for what in ("pack key", "licence service", "authority key"):
        change(vendor.publisher, what, vendor.release_folder)
    job.refresh(vendor.release_folder)
    job.refresh(drive)
    assert job.index == vendor.publisher.index
    assert installer.install(customer, drive).installed.licence_service == MOVED


def test_going_back_to_an_earlier_address_is_not_undone(vendor, tmp_path):
    vendor.release("1.0.0")
    vendor.publisher.amend(MOVED)
    copy = vendor.open(shutil.copytree(vendor.state, tmp_path / "copy"))
    copy.amend(SERVICE, to=tmp_path / "drive")
    vendor.release("1.1.0")
    vendor.release("1.2.0")
    with pytest.raises(UsageError, match="licence service"):
        vendor.publisher.refresh(tmp_path / "drive")


@pytest.mark.parametrize("setting", ["product_name", "support"])
def test_a_refresh_never_undoes_a_new_product_name_or_support_address(vendor, tmp_path, setting):
    vendor.release("1.0.0")
    vendor.publisher.amend(**{setting: "first"})
    copy = vendor.open(shutil.copytree(vendor.state, tmp_path / "copy"))
    copy.amend(to=tmp_path / "drive", **{setting: "second"})
    vendor.release("1.1.0")
    vendor.release("1.2.0")
    with pytest.raises(UsageError, match="'first' here, and 'second' there"):
        vendor.publisher.refresh(tmp_path / "drive")


def test_a_change_signed_by_a_former_targets_key_is_not_undone(vendor, copy, tmp_path):
    copy.amend(MOVED, to=tmp_path / "drive")
    vendor.publisher.rotate("targets")
    vendor.release("1.1.0")
    with pytest.raises(UsageError, match=MOVED):
        vendor.publisher.refresh(tmp_path / "drive")


def test_overlapping_refreshes_all_succeed(customer, vendor, copy):
    def refresh(number):
        publisher = vendor.open((vendor.state, copy.folder)[number % 2])
        publisher.refresh()
        return publisher.status()

    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(refresh, range(24)))
    assert max(roles[-1].version for roles in seen) == 2 + 24
    assert not installer.update(customer).changed


def test_status_reads_again_if_a_refresh_replaces_the_metadata(customer, vendor, monkeypatch):
    read = metadata.read

    def read_then_refresh(*arguments):
        data = read(*arguments)
        monkeypatch.setattr(metadata, "read", read)
        vendor.open(vendor.state).refresh()
        return data

    monkeypatch.setattr(metadata, "read", read_then_refresh)
    assert vendor.publisher.status()[-1].version == 3


def test_superseded_files_stay_until_their_timestamp_expires(tmp_path):
    vendor = Vendor(tmp_path / "vendor", age=31)
    vendor.release("1.0.0")
    folder = vendor.release_folder
    oldest = {path.name for path in folder.glob("*.json")} - {"1.root.json", "timestamp.json"}
    vendor.age = 20
    vendor.release("1.1.0")
    cached = (folder / "timestamp.json").read_bytes()
    assert oldest <= {path.name for path in folder.iterdir()}

    vendor.age = 0
    vendor.release("1.2.0")
    vendor.publisher.refresh()
    assert not oldest & {path.name for path in folder.iterdir()}
    (folder / "timestamp.json").write_bytes(cached)
    assert vendor.install(Store(tmp_path / "customer")).installed.pack.version == "1.1.0"


@pytest.mark.parametrize("evidence", ["its state", "the destination"])
def test_a_slow_clock_publishes_nothing(tmp_path, store, evidence):
    vendor = Vendor(tmp_path / "vendor", age=45)
    vendor.release("1.0.0")
    job = vendor.online_copy()
    vendor.age = 0
    vendor.publisher.refresh()
    vendor.age = 40
    with pytest.raises(MachineError, match="This machine's time is"):
        job.refresh() if evidence == "the destination" else vendor.release(to=tmp_path / "new")
    assert vendor.install(store).changed


def test_metadata_signed_by_a_fast_clock_can_be_overwritten(customer, vendor):
    vendor.age = -40
    vendor.publisher.refresh()
    vendor.age = 0
    with pytest.raises(MachineError, match="--overwrite"):
        vendor.publisher.refresh()
    vendor.open(vendor.state, overwrite=True).refresh()
    vendor.publisher.refresh()
    assert not installer.update(customer).changed
