"""Keys, rotation, and states that are behind or incomplete."""

import json
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from tests.installer.vendor import (
    SERVICE,
    Vendor,
    new_public_key,
    pack_id,
    running_version,
    stage,
)
from tests.support.damage import flip_a_bit
from veizik_base.errors import InputError, IntegrityError, UsageError
from veizik_installer import install as installer
from veizik_installer.index import Index
from veizik_installer.publish import Publisher
from veizik_installer.publish.keys import ONLINE_ROLES, ROLES
from veizik_installer.publish.metadata import MetadataSet
from veizik_installer.sources import Folder
from veizik_installer.store import Store
from veizik_manifests.manifest import Requirements


def test_a_released_folder_is_flat_and_suits_the_usual_tools(vendor):
    vendor.release("1.0.0")
    vendor.release("1.1.0")
    folder = vendor.release_folder
    assert sorted(path.name.split(".", 1)[-1] for path in folder.glob("*.json")) == [
        *["index.json"] * 2,
        "json",
        "root.json",
        *["snapshot.json"] * 2,
        *["targets.json"] * 2,
    ]
    assert len(list(folder.iterdir())) == 11
    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=folder)
    assert checked.count(b"OK") == 2


def test_keys_are_private_and_never_replaced_by_a_second_init(vendor):
    keys = list(vendor.state.glob("keys/*/*"))
    assert [path.stat().st_mode & 0o777 for path in keys] == [0o600] * 5
    with pytest.raises(UsageError, match="already holds a publisher"):
        vendor.publisher.init(SERVICE, new_public_key())
    assert vendor.publisher.root_sha256 == vendor.root


@pytest.mark.parametrize("role", ROLES)
def test_clients_follow_a_rotation_and_their_packs_still_start(customer, vendor, tmp_path, role):
    (old_key,) = vendor.state.glob(f"keys/*/{role}-*")
    vendor.publisher.rotate(role)
    old_key.unlink()
    assert not installer.update(customer).changed
    assert running_version(customer) == "1.0.0"
    signer = customer.require().accepted.signer

    vendor.release("1.1.0")
    assert (installer.update(customer).installed.accepted.signer != signer) == (role == "pack")
    installer.rollback(customer)
    assert running_version(customer) == "1.0.0"
    assert vendor.install(Store(tmp_path / "newcomer"), version="1.0.0").changed


def test_a_replaced_online_key_signs_nothing_that_clients_take(customer, vendor, tmp_path):
    thief = vendor.online_copy()
    vendor.publisher.rotate("timestamp")
    installer.update(customer)
    with pytest.raises(InputError, match="needs 1 timestamp key"):
        thief.refresh()
    for _ in range(3):
        thief.refresh(tmp_path / "elsewhere")
    with pytest.raises(IntegrityError, match="too few signatures"):
        installer.install(customer, tmp_path / "elsewhere")


def test_a_pack_signed_before_its_key_was_replaced_is_not_released(vendor):
    vendor.pack("1.0.0")
    vendor.publisher.rotate("pack")
    with pytest.raises(UsageError, match="not signed by the present pack key"):
        vendor.release()
    vendor.release("1.0.0")


def test_the_online_keys_refresh_and_do_nothing_else(customer, vendor):
    job = vendor.online_copy()
    job.refresh()
    assert not installer.update(customer).changed
    before = job.status()
    for action in (lambda: job.withdraw("1.0.0"), lambda: job.rotate("timestamp")):
        with pytest.raises(InputError, match="--offline-keys"):
            action()
    assert job.status() == before


def test_a_refresh_without_offline_keys_warns_before_they_are_needed(tmp_path):
    vendor = Vendor(tmp_path, age=366)
    vendor.release("1.0.0")
    job = vendor.online_copy()
    vendor.age = 60
    job.refresh()
    assert [warning.split()[1] for warning in vendor.heard.warnings] == ["root", "targets"]
    vendor.age = 0
    with pytest.raises(InputError, match="root metadata expired on"):
        job.refresh()


def test_offline_keys_can_be_encrypted_and_spread_over_several_places(tmp_path, store):
    first, second, state = tmp_path / "first key", tmp_path / "second", tmp_path / "state"

    def holding(*folders, secret=b"long enough"):
        return Publisher(state, offline_keys=folders, passphrase=lambda path, new: secret)

    holding(first).init(SERVICE, new_public_key(), root_keys=3, root_threshold=2, encrypt=True)
    assert not (state / "keys/offline").exists()
    second.mkdir()
    moved, lost, _ = first.glob("root-*")
    shutil.move(moved, second)
    lost.unlink()

    name = pack_id("1.0.0")
    with pytest.raises(InputError, match="passphrase is wrong"):
        holding(first, secret=b"guess").prepare(name)
    with pytest.raises(InputError, match="VEIZIK_KEY_PASSPHRASE"):
        Publisher(state, offline_keys=[first]).prepare(name)
    holding(first).pack(stage(tmp_path / "staged", "1.0.0"), name, "", Requirements())
    holding(first).release(tmp_path / "release")
    with pytest.raises(InputError, match="needs 2 root keys and found 1"):
        holding(first).rotate("root")
    holding(first, second).rotate("root", root_keys=2)
    assert all(b"ENCRYPTED" in path.read_bytes() for path in first.iterdir())
    Publisher(state).refresh()
    assert installer.install(store, tmp_path / "release", Publisher(state).root_sha256).changed


def test_two_states_that_both_release_lose_nothing(customer, vendor, tmp_path):
    other = vendor.open(shutil.copytree(vendor.state, tmp_path / "other"))
    other.withdraw("1.0.0", tmp_path / "elsewhere")
    vendor.release("1.1.0")
    installer.update(customer)
    other.refresh(vendor.release_folder)
    assert other.index.withdrawn == ("1.0.0",)
    assert [entry.pack.version for entry in other.index.offered] == ["1.1.0"]
    assert not installer.update(customer).changed


def test_a_state_that_is_ahead_undoes_nothing_done_from_another(customer, vendor, tmp_path):
    other = vendor.open(shutil.copytree(vendor.state, tmp_path / "other"))
    for _ in range(3):
        other.rotate("pack", tmp_path / "drive")
    pack_key = other.index.pack_key
    vendor.release("1.1.0")
    vendor.publisher.withdraw("1.0.0")
    other.refresh(vendor.release_folder)
    assert [entry.pack.version for entry in other.index.offered] == ["1.1.0"]
    assert other.index.pack_key == pack_key
    assert installer.update(customer).installed.pack.version == "1.1.0"


@pytest.mark.parametrize("version", ["1.1.0", "6.6.6"])
def test_update_leaves_a_pack_that_the_publisher_no_longer_lists(
    customer, vendor, tmp_path, version
):
    thief = vendor.open(shutil.copytree(vendor.state, tmp_path / "stolen"))
    thief.pack(stage(tmp_path / "staged", "6.6.6"), pack_id(version), "", Requirements())
    thief.release()
    forged = installer.update(customer).installed
    vendor.open(vendor.state, overwrite=True).rotate("targets")
    vendor.release("1.1.0")

    assert installer.update(customer, vendor.heard).changed
    assert "no longer lists" in vendor.heard.warnings[-1]
    assert running_version(customer) == "1.1.0"
    assert not forged.path.exists()
    assert installer.rollback(customer).installed.pack.version == "1.0.0"


@pytest.mark.parametrize("role", ONLINE_ROLES)
def test_losing_both_online_keys_is_mended_by_one_rotation(customer, vendor, role):
    shutil.rmtree(vendor.state / "keys/online")
    vendor.publisher.rotate(role)
    assert "is missing too" in vendor.heard.warnings[0]
    vendor.release("1.1.0")
    assert installer.update(customer).changed


def test_replacing_the_targets_key_does_not_adopt_what_the_old_one_signed(
    customer, vendor, tmp_path
):
    thief = vendor.open(shutil.copytree(vendor.state, tmp_path / "stolen"))
    thief.pack(stage(tmp_path / "staged", "6.6.6"), pack_id("6.6.6"), "", Requirements())
    thief.release()
    with pytest.raises(UsageError, match="--overwrite"):
        vendor.publisher.rotate("targets")
    vendor.open(vendor.state, overwrite=True).rotate("targets")
    assert not installer.update(customer).changed


@pytest.mark.parametrize("forgery", ["another publisher's", "repeated", "too few signatures"])
def test_a_root_that_clients_would_refuse_is_not_adopted(tmp_path, forgery):
    vendor = Vendor(tmp_path / "vendor", root_keys=2, root_threshold=2)
    vendor.release("1.0.0")
    if forgery == "another publisher's":
        other = Vendor(tmp_path / "other").publisher
    else:
        other = vendor.open(shutil.copytree(vendor.state, tmp_path / "copy"))
    other.rotate("timestamp", tmp_path / "forged")
    name = "1.root.json" if forgery == "repeated" else "2.root.json"
    root = json.loads((tmp_path / "forged" / name).read_bytes())
    if forgery == "too few signatures":
        root["signatures"].pop()
    (vendor.release_folder / "2.root.json").write_text(json.dumps(root))
    with pytest.raises(IntegrityError, match="does not follow from this state's roots"):
        vendor.publisher.refresh()


@pytest.fixture
def plant_index(vendor, tmp_path):
    """Puts an index that another key signed, at version 2, in the vendor's release folder."""
    other = Vendor(tmp_path / "other")
    other.release("6.6.6")
    (other.release_folder / "1.root.json").unlink()
    return lambda: shutil.copytree(other.release_folder, vendor.release_folder, dirs_exist_ok=True)


def test_a_forged_index_at_the_destination_stops_a_refresh(vendor, plant_index):
    vendor.release("1.0.0")
    plant_index()
    with pytest.raises(IntegrityError, match="not signed by the targets key"):
        vendor.publisher.refresh()


def test_a_forged_index_with_an_older_version_adds_no_pack(vendor, plant_index):
    vendor.release("1.0.0")
    vendor.release("1.1.0")
    plant_index()
    vendor.publisher.refresh()
    assert [entry.pack.version for entry in vendor.publisher.index.packs] == ["1.0.0", "1.1.0"]


def test_a_withdrawn_version_gains_no_other_back_end(vendor):
    vendor.release("1.0.0")
    vendor.pack("1.0.0", "cuda")
    vendor.publisher.withdraw("1.0.0")
    with pytest.raises(UsageError, match="is withdrawn"):
        vendor.release()
    with pytest.raises(UsageError, match="has been released"):
        vendor.pack("1.0.0", "cuda")


def test_a_released_version_is_never_replaced(vendor):
    vendor.release("1.0.0")
    with pytest.raises(UsageError, match="has been released"):
        vendor.pack("1.0.0")


def test_a_version_released_from_elsewhere_can_be_withdrawn(vendor):
    vendor.release("1.0.0")
    vendor.publisher.withdraw("1.0.1")
    assert vendor.publisher.index.withdrawn == ("1.0.1",)
    assert "Released so far: 1.0.0" in vendor.heard.warnings[0]


def test_only_an_engine_is_installed_as_the_engine(customer, vendor, tmp_path):
    model = replace(pack_id("9.0.0"), product="model")
    vendor.publisher.pack(stage(tmp_path / "staged", "9.0.0"), model, "", Requirements())
    vendor.release()
    assert not installer.update(customer).changed
    assert vendor.install(Store(tmp_path / "newcomer")).installed.pack == pack_id("1.0.0")
    with pytest.raises(UsageError, match="offers no engine"):
        vendor.install(customer, version="9.0.0")


def test_a_pack_that_changed_after_signing_is_not_released(vendor):
    flip_a_bit(vendor.publisher.packs.path(vendor.pack("1.0.0").pack))
    with pytest.raises(IntegrityError, match="changed since it was signed"):
        vendor.release()


def test_releasing_again_mends_a_damaged_folder(vendor, store):
    vendor.release("1.0.0")
    flip_a_bit(vendor.released("1.0.0"))
    next(vendor.release_folder.glob("*.targets.json")).unlink()
    vendor.release()
    assert vendor.install(store).changed

    (vendor.release_folder / "timestamp.json").write_text("damaged")
    with pytest.raises(IntegrityError, match="--overwrite"):
        vendor.publisher.refresh()
    vendor.open(vendor.state, overwrite=True).refresh()
    assert not installer.update(store).changed


def test_unsuitable_destinations_are_refused(vendor, tmp_path):
    other = Vendor(tmp_path / "other")
    other.release("1.0.0")
    vendor.pack("1.0.0")
    for place, message in {
        other.release_folder: "another publisher",
        vendor.folder: "must never be served",
        vendor.state / "keys": "must never be served",
        other.released("1.0.0"): "not a folder",
        "https://mirror.example.com": "can't upload",
        None: "nowhere to publish",
    }.items():
        with pytest.raises(UsageError, match=message):
            vendor.publisher.release(place)
    assert not vendor.publisher.index.packs


def test_a_withdrawal_reaches_every_destination_that_is_there(customer, vendor, tmp_path):
    vendor.release("1.1.0", to=tmp_path / "drive")
    vendor.release(to=tmp_path / "trial")
    shutil.rmtree(tmp_path / "trial")
    assert len(vendor.publisher.withdraw("1.0.0")) == 2
    assert "trial is not there" in vendor.heard.warnings[0]
    assert installer.update(customer).installed.pack.version == "1.1.0"


def test_clients_learn_that_the_licence_service_has_moved(customer, vendor):
    vendor.publisher.amend("https://licence.example.org", vendor.publisher.index.licence_key)
    assert installer.update(customer).installed.licence_service == "https://licence.example.org"


def test_only_another_authority_key_warns_that_devices_must_activate_again(vendor):
    vendor.publisher.amend(SERVICE, vendor.publisher.index.licence_key)
    assert not vendor.heard.warnings
    vendor.publisher.amend(SERVICE, new_public_key())
    assert "activate again" in vendor.heard.warnings[0]


def test_a_missing_or_damaged_state_is_named(vendor, tmp_path):
    with pytest.raises(InputError, match="publish init"):
        Publisher(tmp_path / "typo").refresh(tmp_path / "release")
    assert not (tmp_path / "typo").exists()
    flip_a_bit(next(vendor.state.glob("metadata/*.index.json")))
    with pytest.raises(InputError, match="backup"):
        vendor.publisher.status()


@pytest.mark.parametrize("ahead", [False, True])
def test_signing_again_keeps_what_a_newer_veizik_wrote(vendor, tmp_path, monkeypatch, ahead):
    vendor.release("1.0.0")
    newer = vendor.open(shutil.copytree(vendor.state, tmp_path / "newer"))
    write = Index.to_bytes

    def write_more(index, *earlier):
        values = json.loads(write(index, *earlier)) | {"channels": {"beta": ["2.0.0"]}}
        values["packs"][0]["notes"] = "Faster."
        values["packs"][0]["requires"]["kernel"] = "6.1"
        return json.dumps(values).encode()

    with monkeypatch.context() as patch:
        patch.setattr(Index, "to_bytes", write_more)
        newer.withdraw("1.0.0")
    for version in ["1.0.1", "1.0.2"] * ahead:
        vendor.release(version, to=tmp_path / "drive")
    vendor.release("1.1.0")
    vendor.online_copy().refresh()
    values = json.loads(MetadataSet.read(Folder(vendor.release_folder)).index)
    assert values["channels"] == {"beta": ["2.0.0"]}
    assert values["packs"][0]["notes"] == "Faster."
    assert values["packs"][0]["requires"]["kernel"] == "6.1"
    assert values["packs"][-1]["pack"]["version"] == "1.1.0"
