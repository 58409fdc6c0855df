"""Follows the manual's steps after a key or the state is lost or stolen, with the real commands."""

import re
import shlex
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.installer.vendor import SERVICE, pack_id, running_version, stage
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, Daemon
from veizik.device.licensee import Licensee
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_installer import install as installer
from veizik_installer.publish.keys import Keys, no_passphrase
from veizik_installer.publish.metadata import MetadataSet, Signer
from veizik_installer.sources import Folder
from veizik_installer.store import Store
from veizik_manifests.manifest import Requirements

MANUAL = Path(__file__).parents[2] / "docs/vendor/recovery.md"


@pytest.fixture
def follow(vendor, tmp_path):
    """Run the commands in one section of the manual."""

    def run(heading, *options, **blanks):
        section = MANUAL.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
        lines = "".join(re.findall(r"(?s)```sh\n(.*?)```", section)).splitlines()
        assert lines
        blanks["vendor"] = vendor.state
        for line in lines:
            words = [blanks.get(word, word) for word in shlex.split(line)[1:]]
            Cli(tmp_path / "publisher's home")(*words, *options, cwd=vendor.folder)

    return run


def steal(vendor):
    return vendor.open(shutil.copytree(vendor.state, vendor.folder / "stolen"))


def forge(thief, version, to=None):
    thief.pack(stage(thief.folder / "staged", version), pack_id(version), "", Requirements())
    thief.release(to)


def assert_recovered(vendor, customer):
    """A new release reaches both an old customer and a new one, from the same pinned root."""
    vendor.release("2.0.0")
    assert installer.update(customer).installed.pack.version == "2.0.0"
    assert vendor.install(Store(vendor.folder / "newcomer")).installed.pack.version == "2.0.0"


def test_lost_online_keys(customer, vendor, follow):
    shutil.rmtree(vendor.state / "keys/online")
    follow("The online keys are lost")
    assert_recovered(vendor, customer)


def test_stolen_online_keys(customer, vendor, follow, tmp_path):
    thief = vendor.online_copy()
    # The thief's version numbers run ahead of the publisher's, on a mirror that the customer uses.
    mirror = shutil.copytree(vendor.release_folder, tmp_path / "mirror")
    for _ in range(8):
        thief.refresh(mirror)
    installer.install(customer, mirror)
    follow("The online keys are stolen")
    vendor.install(customer)
    assert_recovered(vendor, customer)
    with pytest.raises(IntegrityError, match="too few signatures"):
        installer.install(customer, mirror)


def test_stolen_online_keys_that_used_up_the_version_numbers(customer, vendor, follow):
    old = MetadataSet.read(Folder(vendor.release_folder))
    thief = Signer(Keys(vendor.state, [], no_passphrase), datetime.now(UTC))
    thief.complete(old.roots, old.targets, old.index, 1 << 53).write(vendor.release_folder)
    installer.update(customer)
    with pytest.raises(IntegrityError, match="--overwrite"):
        vendor.publisher.rotate("timestamp")
    follow("The online keys are stolen", "--overwrite")
    assert_recovered(vendor, customer)


def test_a_thiefs_release_on_a_private_github_is_passed_over(vendor, store, github):
    source, github.private = "github:acme/engine", True
    vendor.release("1.0.0", to=source)
    old = MetadataSet.read(Folder(vendor.state / "metadata"))
    thief = Signer(Keys(vendor.state, [], no_passphrase), datetime.now(UTC))
    forged = github.add_release("metadata-thief")
    for name, data in thief.complete(old.roots, old.targets, old.index, 1 << 53).files().items():
        github.add_asset(forged, name, data)
    for role in ("timestamp", "snapshot"):
        vendor.open(vendor.state, overwrite=True).rotate(role)
    assert vendor.install(store, source).changed

    with pytest.raises(IntegrityError, match="far ahead"):
        vendor.publisher.refresh()
    github.releases.remove(forged)
    vendor.publisher.refresh()


@pytest.mark.parametrize("roles", [["pack"], ["targets"], ["targets", "pack"]], ids=" and ".join)
def test_lost_release_keys(customer, vendor, follow, roles):
    for role in roles:
        next(vendor.state.glob(f"keys/offline/{role}-*")).unlink()
    for role in roles:
        follow("The pack key or the targets key is lost", ROLE=role)
    assert_recovered(vendor, customer)


@pytest.mark.parametrize("where", ["the destination", "a mirror"])
def test_stolen_release_keys(customer, vendor, follow, tmp_path, where):
    thief, source = steal(vendor), vendor.release_folder
    if where == "a mirror":
        source = shutil.copytree(source, tmp_path / "mirror")
    for patch in range(2, 7):
        forge(thief, f"6.6.{patch}", source)
    thief.amend("https://thief.example.com", to=source)
    assert installer.install(customer, source).installed.pack.version == "6.6.6"

    follow("The pack key or the targets key is stolen")
    assert vendor.publisher.index.withdrawn == ("6.6.6",)
    recovered = vendor.install(customer).installed
    assert recovered.pack.version == "1.0.0"
    assert recovered.licence_service == SERVICE
    assert vendor.publisher.index.pack_key != thief.index.pack_key
    assert_recovered(vendor, customer)


@pytest.mark.parametrize("replacement", ["none on offer", "can't be fetched"])
def test_a_disowned_pack_stops_even_if_nothing_replaces_it(vendor, store, replacement):
    vendor.release("1.0.0")
    forge(steal(vendor), "6.6.6")
    vendor.install(store)
    vendor.open(vendor.state, overwrite=True).rotate("targets")
    if replacement == "none on offer":
        vendor.publisher.withdraw("1.0.0")
    else:
        vendor.released("1.0.0").unlink()
    with pytest.raises(UnavailableError):
        installer.update(store)
    with pytest.raises(UnavailableError, match=r"no longer lists this copy of engine 6\.6\.6"):
        running_version(store)
    vendor.release("6.6.6")
    installer.update(store)
    assert running_version(store) == "6.6.6"


@pytest.mark.parametrize("fate", ["lost", "stolen"])
def test_one_of_three_root_keys_is_lost_or_stolen(customer, vendor, follow, fate):
    offline = vendor.state / "keys/offline"
    (first,) = offline.glob("root-*")
    vendor.publisher.rotate("root", root_keys=3, root_threshold=2)
    first.unlink()
    old = sorted(offline.glob("root-*"))
    if fate == "lost":
        old[0].unlink()
    follow("A root key is lost or stolen")
    for path in old:
        path.unlink(missing_ok=True)
    vendor.publisher = vendor.open(vendor.state)
    vendor.publisher.rotate("timestamp")
    assert_recovered(vendor, customer)


def test_a_new_root_of_trust_keeps_the_licences(customer, vendor, follow, cli):
    def activate():
        licensee = Licensee.current(cli.home)
        with licensee.connect() as client:
            return licensee.device().activate(client, key, PASSWORD, "file")

    with Daemon(vendor.folder) as daemon:
        key = daemon.issue(seats=1)
        vendor.publisher.amend(daemon.url, daemon.authority)
        installer.update(customer)
        assert activate().usable

        follow("Too many root keys are lost or stolen", **{SERVICE: daemon.url})
        vendor.publisher = vendor.open(vendor.folder / "new-vendor")
        source = vendor.folder / "new-release"
        vendor.release("1.0.0", to=source)
        pin = ("--source", source, "--root-sha256", vendor.publisher.root_sha256)
        cli("install", *pin, "--replace-source")
        assert customer.require().root_sha256 != vendor.root
        assert activate().usable


@pytest.mark.parametrize("kept", ["an old backup", "only the keys"])
def test_a_lost_state(customer, vendor, follow, tmp_path, kept):
    backup = shutil.copytree(vendor.state, tmp_path / "backup")
    vendor.release("1.1.0")
    vendor.publisher.rotate("root")
    vendor.publisher.withdraw("1.0.0")
    installer.update(customer)
    shutil.copytree(vendor.state / "keys", backup / "keys", dirs_exist_ok=True)
    shutil.rmtree(vendor.state)
    if kept == "an old backup":
        backup.rename(vendor.state)
    else:
        shutil.copytree(backup / "keys", vendor.state / "keys")
        shutil.copytree(
            vendor.release_folder,
            vendor.state / "metadata",
            ignore=shutil.ignore_patterns("*.vzpack", "SHA256SUMS"),
        )
    follow("The state folder is lost")
    assert [entry.pack.version for entry in vendor.publisher.index.offered] == ["1.1.0"]
    assert_recovered(vendor, customer)
