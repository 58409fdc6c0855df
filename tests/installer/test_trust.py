"""What a bad mirror, or a thief of the online keys, could serve."""

import json
import random
import re
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from msgspec import structs
from securesystemslib.signer import CryptoSigner
from tuf.api.metadata import Metadata

from tests.installer.vendor import Vendor, pack_id, refused, running_version
from tests.support.damage import flip_a_bit
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_installer import install as installer
from veizik_installer.verify import verify_pack


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def test_a_root_other_than_the_pinned_one_is_refused(vendor, store):
    vendor.release("1.0.0")
    with refused(store, IntegrityError, f"expected SHA-256 0+\n.*{vendor.root}"):
        installer.install(store, vendor.release_folder, "0" * 64)
    assert store.origin() is None


def test_another_publishers_release_at_the_same_source_is_refused(customer, vendor, tmp_path):
    other = Vendor(tmp_path / "other")
    other.release("2.0.0")
    shutil.copytree(other.release_folder, vendor.release_folder, dirs_exist_ok=True)
    with refused(customer, IntegrityError, "timestamp.json has too few signatures"):
        installer.update(customer)


def test_the_kept_copy_of_the_root_must_match_the_pin_too(customer, vendor, tmp_path):
    other = Vendor(tmp_path / "other")
    other.release("2.0.0")
    kept = only(customer.folder, "publishers/*/trust/root_history/1.root.json")
    shutil.copy(other.release_folder / "1.root.json", kept)
    with refused(customer, IntegrityError, "not the pinned one"):
        installer.install(customer, other.release_folder)


def test_a_wrong_digest_is_refused_and_both_are_shown(customer, vendor):
    entry = vendor.pack("1.1.0")
    vendor.release()
    flip_a_bit(vendor.released("1.1.0"))
    with refused(customer, IntegrityError, f"{entry.sha256}\n  received SHA-256 [0-9a-f]{{64}}"):
        installer.update(customer)


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + b"x"])
def test_a_pack_of_another_length_is_refused(customer, vendor, change):
    vendor.release("1.1.0")
    vendor.released("1.1.0").write_bytes(change(vendor.released("1.1.0").read_bytes()))
    with refused(customer, IntegrityError, "bytes, not the"):
        installer.update(customer)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text(re.sub(r"(?m)^[0-9a-f]{64}", "0" * 64, path.read_text())),
        lambda path: path.write_text(""),
        lambda path: path.write_bytes(b"\xff\0"),
        lambda path: path.unlink(),
    ],
)
def test_checksums_that_do_not_agree_with_the_index_are_refused(customer, vendor, change):
    vendor.release("1.1.0")
    change(vendor.release_folder / "SHA256SUMS")
    with refused(customer, IntegrityError, "SHA256SUMS"):
        installer.update(customer)


def test_a_pack_signed_by_another_key_is_refused(customer, vendor, tmp_path):
    other = Vendor(tmp_path / "other")
    theirs = other.pack("1.1.0")
    data = other.publisher.packs.path(theirs.pack).read_bytes()
    vendor.release_archive(
        vendor.pack("1.1.0"), data, manifest_sha256=theirs.accepted.manifest_sha256
    )
    with refused(customer, IntegrityError, "not signed by a trusted key"):
        installer.update(customer)


def test_an_old_pack_under_a_new_name_is_refused(customer, vendor):
    old = vendor.publisher.index.packs[0].accepted
    data = vendor.released("1.0.0").read_bytes()
    vendor.release_archive(vendor.pack("1.1.0"), data, manifest_sha256=old.manifest_sha256)
    with refused(customer, IntegrityError, "it holds veizik-qwen-cpu-1.0.0"):
        installer.update(customer)


def test_another_build_of_the_same_version_by_the_same_key_is_refused(customer, vendor):
    first = vendor.pack("1.1.0", glibc="2.0")
    data = vendor.publisher.packs.path(first.pack).read_bytes()
    vendor.release_archive(vendor.pack("1.1.0"), data)
    with refused(customer, IntegrityError, "not the one that the index names"):
        installer.update(customer)


def test_a_start_trusts_only_the_pack_key_that_was_recorded(customer):
    installed = customer.require()
    accepted = structs.replace(installed.accepted, signer=installed.licence_key)
    swapped = structs.replace(installed, accepted=accepted, licence_key=installed.accepted.signer)
    with pytest.raises(IntegrityError, match="not signed by the key that was accepted"):
        verify_pack(swapped)


def test_a_record_cannot_give_a_pack_another_version(customer):
    """Otherwise editing one number would start a withdrawn engine."""
    installed = customer.require()
    accepted = structs.replace(installed.accepted, pack=pack_id("1.1.0"))
    with pytest.raises(IntegrityError, match="made for another pack"):
        verify_pack(structs.replace(installed, accepted=accepted))


@pytest.fixture
def old_release(customer, vendor, tmp_path):
    """A copy of the first release, taken before 1.1.0 came out."""
    copy = shutil.copytree(vendor.release_folder, tmp_path / "old")
    vendor.release("1.1.0")
    return copy


def test_replayed_metadata_is_refused_even_after_an_uninstall(customer, old_release):
    installer.update(customer)
    with refused(customer, IntegrityError, "older than one seen before"):
        installer.install(customer, old_release)
    installer.uninstall(customer)
    with refused(customer, IntegrityError, "older than one seen before"):
        installer.install(customer, old_release)


@pytest.mark.parametrize("pattern", ["*.snapshot.json", "*.targets.json", "*.index.json"])
def test_metadata_mixed_from_two_releases_is_refused(customer, vendor, old_release, pattern):
    (vendor.release_folder / only(old_release, pattern).name).unlink()
    path = only(vendor.release_folder, pattern)
    shutil.copy(only(old_release, pattern), path)
    with refused(customer, IntegrityError, f"{path.name} .*from another release"):
        installer.update(customer)
    path.rename(path.with_name(only(old_release, pattern).name))
    with refused(customer, IntegrityError, "mixed from two releases"):
        installer.update(customer)


@pytest.mark.parametrize("data", [b"", b"<html>Log in</html>", b"[" * 9000, b"0" * 20_000])
def test_a_timestamp_that_is_not_one_is_refused(customer, vendor, data):
    (vendor.release_folder / "timestamp.json").write_bytes(data)
    with refused(customer, IntegrityError, "timestamp.json is (damaged|longer)"):
        installer.update(customer)


def places_in(value):
    """Every (container, key) pair in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize("name", ["2.root.json", "timestamp.json"])
def test_no_value_in_the_metadata_can_be_changed(vendor, store, name):
    """These two are the files that no other names by digest."""
    vendor.release("1.0.0")
    vendor.publisher.rotate("root")
    path, chance = vendor.release_folder / name, random.Random(1)
    document = json.loads(path.read_bytes())
    for container, key in list(places_in(document)):
        sound = container[key]
        container[key] = chance.choice([None, -1, 1.5, "", "é", [[]], {"x": {}}, 10**30])
        path.write_text(json.dumps(document))
        with pytest.raises(IntegrityError, match=name):
            vendor.install(store)
        container[key] = sound


def test_the_online_keys_alone_cannot_sign_an_index(customer, vendor):
    stolen = vendor.keys("timestamp") + vendor.keys("snapshot")

    def forge(pattern, name, change):
        document = Metadata.from_bytes(only(vendor.release_folder, pattern).read_bytes())
        document.signed.version = 9
        change(document.signed)
        document.signatures.clear()
        for key in stolen:
            document.sign(CryptoSigner(key), append=True)
        (vendor.release_folder / name).write_bytes(document.to_bytes())

    def point(meta):
        meta.version, meta.length, meta.hashes = 9, None, None

    forge("*.targets.json", "9.targets.json", lambda targets: None)
    forge("*.snapshot.json", "9.snapshot.json", lambda it: point(it.meta["targets.json"]))
    forge("timestamp.json", "timestamp.json", lambda it: point(it.snapshot_meta))
    with refused(customer, IntegrityError, "9.targets.json has too few signatures"):
        installer.update(customer)

    # The publisher recovers, though clients have now seen higher versions than its own.
    vendor.open(vendor.state, overwrite=True).rotate("timestamp")
    vendor.publisher.rotate("snapshot")
    vendor.release("1.1.0")
    installer.update(customer)
    assert running_version(customer) == "1.1.0"


@pytest.mark.parametrize("signers", ["old", "new"])
def test_a_root_with_too_few_signatures_is_refused(tmp_path, store, signers):
    vendor = Vendor(tmp_path / "vendor", root_keys=3, root_threshold=2)
    vendor.release("1.0.0")
    vendor.install(store)
    vendor.publisher.rotate("root")
    path = vendor.release_folder / "2.root.json"
    root = json.loads(path.read_bytes())
    new = root["signed"]["roles"]["root"]["keyids"]
    root["signatures"].remove(
        next(it for it in root["signatures"] if (it["keyid"] in new) == (signers == "new"))
    )
    path.write_text(json.dumps(root))
    with refused(store, IntegrityError, r"2.root.json has too few signatures.*1/2"):
        installer.update(store)


@pytest.mark.parametrize(("age", "role", "life"), [(31, "timestamp", 30), (366, "root", 365)])
def test_expired_metadata_shows_both_times_and_the_engine_still_starts(
    tmp_path, store, age, role, life
):
    vendor = Vendor(tmp_path / "vendor", age=age)
    vendor.release("1.0.0")
    expires = next(it.expires for it in vendor.publisher.status() if it.role == role)
    assert abs(datetime.now(UTC) - timedelta(days=age - life) - expires) < timedelta(hours=1)
    message = (
        rf"{role} metadata .* expired on {expires:%Y-%m-%d %H:%M} UTC. This machine's time is 2"
    )
    with refused(store, UnavailableError, message):
        vendor.install(store)

    vendor.age = 0
    assert vendor.publisher.near_expiry()
    vendor.publisher.refresh()
    assert not vendor.publisher.near_expiry()
    vendor.install(store)

    vendor.age = 31
    vendor.open(vendor.state, overwrite=True).refresh()
    with refused(store, UnavailableError, "expired on"):
        installer.update(store)
    assert running_version(store) == "1.0.0"


def test_a_release_that_lands_during_a_refresh_is_not_taken_for_an_attack(customer, vendor, github):
    vendor.release(to=github.source)
    landed = []

    def intercept(request, answer):
        if request.path.endswith("snapshot.json") and not landed:
            landed.append(True)
            vendor.release("1.1.0", to=github.source)
        return answer(request)

    github.intercept = intercept
    installer.install(customer, github.source)
    assert running_version(customer) == "1.1.0"
