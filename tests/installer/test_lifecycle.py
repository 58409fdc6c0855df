"""Install, update, roll back, repair and uninstall, when nothing is hostile."""

import os
import shutil
import subprocess
from collections import namedtuple

import pytest

from tests.installer.vendor import (
    SERVICE,
    RecordingReporter,
    Vendor,
    contents,
    refused,
    running_version,
)
from tests.support.damage import flip_a_bit
from veizik.guard.engine import check_engine
from veizik.tools.doctor.examine import examine
from veizik_base.errors import IntegrityError, MachineError, UnavailableError, UsageError
from veizik_installer import install as installer
from veizik_installer import machine, verify
from veizik_installer.store import Origin, Store, hold
from veizik_installer.verify import verify_pack
from veizik_manifests.manifest import MANIFEST_NAME


def publisher_folder(store):
    return store.publisher(store.origin().root_sha256)


def test_an_installed_engine_runs_and_is_read_only(customer, vendor):
    installed = customer.require()
    assert subprocess.check_output([installed.path / "bin/engine"]) == b"1.0.0\n"
    assert (installed.licence_service, installed.root_sha256) == (SERVICE, vendor.root)
    files = [path for path in installed.path.rglob("*") if path.is_file()]
    assert len(files) == 4
    assert not any(path.stat().st_mode & 0o222 for path in files)


def test_installing_again_needs_no_source_and_downloads_nothing(customer, vendor):
    vendor.released("1.0.0").unlink()
    assert not installer.install(customer).changed


def test_an_update_leaves_no_old_library_beside_the_new(customer, vendor):
    vendor.release("1.9.0", "1.10.0")
    outcome = installer.update(customer)
    assert (outcome.changed, outcome.before.version) == (True, "1.0.0")
    assert [path.name for path in outcome.installed.path.glob("bin/*.so")] == ["lib-1.10.0.so"]
    assert not installer.update(customer).changed


def test_two_versions_are_kept_and_one_more_while_an_engine_runs(customer, vendor):
    first = customer.require()
    held = hold(first)
    for version in ("1.1.0", "1.2.0", "1.3.0"):
        vendor.release(version)
        installer.update(customer)
    verify_pack(first)
    assert len(contents(customer)) == 5
    os.close(held)
    installer.update(customer)
    assert not first.path.exists()
    assert len(contents(customer)) == 4


def test_rollback_needs_no_source_and_can_be_undone(customer, vendor):
    with refused(customer, UnavailableError, "no earlier version"):
        installer.rollback(customer)
    vendor.release("1.1.0")
    installer.update(customer)
    shutil.rmtree(vendor.release_folder)
    for version in ("1.0.0", "1.1.0"):
        installer.rollback(customer)
        assert running_version(customer) == version


def test_rollback_never_switches_to_damaged_files(customer, vendor):
    old, archive = customer.require(), next(publisher_folder(customer).archives.iterdir())
    vendor.release("1.1.0")
    installer.update(customer)
    flip_a_bit(old.path / "notes.txt")
    installer.rollback(customer)
    assert running_version(customer) == "1.0.0"

    installer.rollback(customer)
    flip_a_bit(old.path / "notes.txt")
    flip_a_bit(archive)
    with refused(customer, IntegrityError, "kept copy"):
        installer.rollback(customer)


def test_a_withdrawn_version_is_not_installed_or_rolled_back_to(customer, vendor):
    vendor.release("1.1.0")
    vendor.publisher.withdraw("1.0.0")
    installer.update(customer)
    with refused(customer, UnavailableError, "withdrawn version is never kept"):
        installer.rollback(customer)
    with refused(customer, UnavailableError, "withdrawn engine 1.0.0"):
        installer.install(customer, version="1.0.0")


def test_update_steps_back_from_a_withdrawn_version(customer, vendor):
    vendor.release("1.1.0")
    installer.update(customer)
    vendor.publisher.withdraw("1.1.0")
    installer.update(customer)
    assert running_version(customer) == "1.0.0"


def test_a_rollback_skips_a_withdrawn_version(customer, vendor):
    vendor.release("1.1.0")
    installer.update(customer)
    vendor.release("1.2.0")
    vendor.publisher.withdraw("1.1.0")
    installer.update(customer)
    assert installer.rollback(customer).installed.pack.version == "1.0.0"


def test_update_never_steps_back_from_a_version_that_is_on_offer(customer, vendor, monkeypatch):
    monkeypatch.setattr(machine, "cpu_features", lambda: {"avx2"})
    vendor.pack("1.1.0", cpu_features=("avx2",))
    vendor.release()
    installer.update(customer)
    monkeypatch.setattr(machine, "cpu_features", set)  # Now 1.0.0 is the best that suits.
    assert not installer.update(customer).changed
    assert running_version(customer) == "1.1.0"


def test_a_withdrawal_stops_starts_even_when_nothing_replaces_it(customer, vendor):
    vendor.publisher.withdraw("1.0.0")
    with pytest.raises(UnavailableError, match="offers no engine"):
        installer.update(customer)
    with pytest.raises(UnavailableError, match="withdrawn"):
        customer.require()


def swap_for_link(folder):
    (folder / "notes.txt").rename(folder.parent.parent / "notes.txt")
    (folder / "notes.txt").symlink_to(folder.parent.parent / "notes.txt")


DAMAGE = {
    "changed: bin/engine": lambda folder: flip_a_bit(folder / "bin/engine"),
    "added: bin/extra.so": lambda folder: (folder / "bin/extra.so").touch(),
    "missing: notes.txt": lambda folder: (folder / "notes.txt").unlink(),
    "replaced by a link: notes.txt": swap_for_link,
    f"changed: {MANIFEST_NAME}": lambda folder: flip_a_bit(folder / MANIFEST_NAME),
    f"missing: {MANIFEST_NAME}": shutil.rmtree,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_damage_is_named_and_repaired_without_the_source(customer, vendor, problem):
    installed = customer.require()
    shutil.rmtree(vendor.release_folder)
    assert not installer.repair(customer).changed
    DAMAGE[problem](installed.path)
    for sha256 in (False, True):
        with pytest.raises(IntegrityError, match=f"{problem}\n.*veizik repair"):
            verify_pack(installed, sha256=sha256)
    assert installer.repair(customer).changed
    verify_pack(installed)
    assert len(contents(customer)) == 2


def test_another_version_signed_by_the_same_key_does_not_pass_for_this_one(customer, vendor):
    old = customer.require()
    vendor.release("1.1.0")
    new = installer.update(customer).installed
    shutil.rmtree(new.path)
    shutil.copytree(old.path, new.path)
    with pytest.raises(IntegrityError, match=f"changed: {MANIFEST_NAME}"):
        verify_pack(new)


def test_repair_fetches_the_same_version_when_the_archive_is_damaged_too(customer, vendor):
    vendor.release("1.1.0")
    flip_a_bit(customer.require().path / "notes.txt")
    flip_a_bit(next(publisher_folder(customer).archives.iterdir()))
    installer.repair(customer)
    assert running_version(customer) == "1.0.0"


def test_damaged_records_say_how_to_recover(customer, vendor):
    (publisher_folder(customer).path / "installed.json").write_bytes(b"{")
    with pytest.raises(IntegrityError, match="veizik repair"):
        customer.require()
    installer.repair(customer)
    assert running_version(customer) == "1.0.0"

    (customer.folder / "source.json").write_bytes(b"")
    with pytest.raises(IntegrityError, match="--source"):
        installer.repair(customer)
    vendor.install(customer)
    assert running_version(customer) == "1.0.0"


def test_uninstall_removes_the_packs_and_remembers_the_source(customer):
    assert [pack.version for pack in installer.uninstall(customer)] == ["1.0.0"]
    assert (customer.installed(), contents(customer)) == (None, [])
    assert installer.uninstall(customer) == []
    for command in (installer.update, installer.repair, installer.rollback):
        with refused(customer, UnavailableError, "No engine is installed"):
            command(customer)
    installer.install(customer)
    assert running_version(customer) == "1.0.0"


def test_uninstall_leaves_a_running_engine_its_files(customer):
    installed, heard = customer.require(), RecordingReporter()
    held = hold(installed)
    installer.uninstall(customer, heard)
    verify_pack(installed)
    os.close(held)
    assert "still in use" in heard.warnings[0]


def test_changing_publisher_must_be_asked_for_and_loses_nothing(customer, vendor, tmp_path):
    other = Vendor(tmp_path / "other")
    other.release("7.0.0")
    with refused(customer, UsageError, "--replace-source"):
        other.install(customer)
    other.install(customer, replace_source=True)
    assert running_version(customer) == "7.0.0"
    vendor.released("1.0.0").unlink()
    assert vendor.install(customer, replace_source=True).changed
    assert running_version(customer) == "1.0.0"


def test_a_mirror_of_the_same_root_needs_no_digest(customer, mirror):
    installer.install(customer, f"{mirror.url}/")
    assert customer.require().source == mirror.url


def test_a_default_source_serves_only_until_another_is_chosen(vendor, store, mirror):
    vendor.release("1.0.0")
    default = Origin(str(vendor.release_folder), vendor.root)
    assert installer.install(store, default=default).installed.source == default.source
    installer.install(store, mirror.url, default=default)
    assert installer.install(store, default=default).installed.source == mirror.url


def test_a_copied_home_starts_and_updates_from_its_own_embedded_source(tmp_path):
    vendor = Vendor(tmp_path / "first é" / "state")
    vendor.release("1.0.0", "1.1.0")
    vendor.install(Store(tmp_path / "first é" / "data"), version="1.0.0")
    shutil.copytree(tmp_path / "first é", tmp_path / "second")
    shutil.rmtree(tmp_path / "first é")
    copy = Store(tmp_path / "second" / "data")
    assert running_version(copy) == "1.0.0"
    assert installer.update(copy).installed.source == str(tmp_path / "second/state/release")


@pytest.mark.parametrize(
    ("source", "digest", "message"),
    [
        ("http://mirror.example.com/engine", "0" * 64, "https://"),
        ("ftp://mirror.example.com/engine", "0" * 64, "https://"),
        ("https://mirror.example.com:port/", "0" * 64, "https://"),
        ("https://me:hunter2@mirror.example.com", "0" * 64, "netrc"),
        ("github:acme", "0" * 64, "OWNER/REPO"),
        ("github:acme/..", "0" * 64, "OWNER/REPO"),
        ("", "0" * 64, "empty"),
        ("folder", "abc", "64 hexadecimal"),
        ("folder", None, "needs --root-sha256"),
    ],
)
def test_a_mistyped_origin_is_refused_before_anything_is_made(store, source, digest, message):
    with refused(store, UsageError, message) as caught:
        installer.install(store, source, digest)
    assert "hunter2" not in str(caught.value)
    assert not store.folder.exists()


def test_a_pasted_digest_may_have_capitals_and_spaces(vendor, store):
    vendor.release("1.0.0")
    installer.install(store, vendor.release_folder.as_uri(), f" {vendor.root.upper()}\r\n")
    assert running_version(store) == "1.0.0"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_checksums_saved_on_windows_still_serve(vendor, store, encoding):
    vendor.release("1.0.0")
    sums = vendor.release_folder / "SHA256SUMS"
    digest, name = sums.read_text().split()
    sums.write_bytes(f"{digest.upper()} *{name}\r\n".encode(encoding))
    vendor.install(store)
    assert running_version(store) == "1.0.0"


def test_too_little_space_is_found_before_the_download(customer, vendor, mirror, monkeypatch):
    vendor.release("1.1.0")
    usage = namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage(150_000))
    with refused(customer, MachineError, rf"needs 20\d.\d kB in {customer.folder}, .* 150.0 kB"):
        vendor.install(customer, mirror.url)
    assert mirror.ranges == []


def test_a_noexec_folder_is_named_with_the_way_to_move_it(vendor, store, monkeypatch):
    vendor.release("1.0.0")
    mounted = namedtuple("mounted", "f_flag")
    monkeypatch.setattr(os, "statvfs", lambda folder: mounted(os.ST_NOEXEC))
    with refused(store, MachineError, "noexec.*\n.*VEIZIK_HOME"):
        vendor.install(store)


def test_a_check_that_overlaps_an_uninstall_finds_no_engine(cli, customer, vendor, monkeypatch):
    installed, compare = customer.require(), verify.compare_tree

    def uninstall_then_compare(*arguments, **options):
        installer.uninstall(customer)
        return compare(*arguments, **options)

    monkeypatch.setattr(verify, "compare_tree", uninstall_then_compare)
    with pytest.raises(UnavailableError, match="No engine is installed"):
        check_engine(cli.home)
    with pytest.raises(UnavailableError, match="replaced just now"):
        hold(installed)

    monkeypatch.setattr(verify, "compare_tree", compare)
    vendor.install(customer)
    monkeypatch.setattr(verify, "compare_tree", uninstall_then_compare)
    engine = next(check for check in examine(cli.home) if check.name == "engine")
    assert "No engine is installed" in engine.detail
