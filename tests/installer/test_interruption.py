"""A kill or a full disk at any moment, and two commands at once."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.installer.interrupt import told
from tests.installer.vendor import RecordingReporter, contents, running_version
from tests.support.damage import flip_a_bit
from veizik_base import disk
from veizik_installer import install as installer
from veizik_installer.store import Store


@pytest.fixture
def interrupted(vendor, store, tmp_path):
    """Returns one store for each point at which the command was stopped, and one that finished."""

    def run(fault, command):
        store.folder.mkdir(parents=True, exist_ok=True)
        places = [store.folder.parent, tmp_path / "tries", vendor.release_folder, vendor.root]
        subprocess.run(
            [sys.executable, "-m", "tests.installer.interrupt", fault, command, *places],
            cwd=Path(__file__).parents[2],
            check=True,
        )
        return [Store(home / "data") for home in (tmp_path / "tries").iterdir()]

    return run


def started(store):
    """The version that the engine itself prints, once it has been checked."""
    version = running_version(store)
    assert (
        subprocess.check_output([store.require().path / "bin/engine"], text=True) == f"{version}\n"
    )
    return version


def assert_tidy(store, versions):
    assert len(contents(store)) == 2 * versions
    assert not [*store.folder.rglob("*.partial"), *store.folder.rglob("tmp*")]


@pytest.fixture
def two_behind(customer, vendor):
    """At 1.1.0 with 1.0.0 kept, so that the update to 1.2.0 also has something to remove."""
    vendor.release("1.1.0")
    installer.update(customer)
    vendor.publisher.rotate("root")
    vendor.release("1.2.0")


@pytest.mark.usefixtures("two_behind")
def test_a_killed_update_leaves_a_working_engine_and_the_next_one_tidies_up(interrupted):
    stores = interrupted("kill", "update")
    assert len(stores) > 30
    assert {started(store) for store in stores} == {"1.1.0", "1.2.0"}
    for store in stores:
        installer.update(store)
        assert running_version(store) == "1.2.0"
        assert_tidy(store, 2)


def test_a_killed_first_install_leaves_a_whole_engine_or_none(vendor, interrupted):
    vendor.release("1.0.0")
    stores = interrupted("kill", "install")
    assert len(stores) > 30
    assert {store.installed() and started(store) for store in stores} == {None, "1.0.0"}
    for store in stores:
        vendor.install(store)
        assert running_version(store) == "1.0.0"
        assert_tidy(store, 1)


def test_a_killed_repair_can_be_finished_without_the_source(customer, vendor, interrupted):
    flip_a_bit(customer.require().path / "notes.txt")
    shutil.rmtree(vendor.release_folder)
    for store in interrupted("kill", "repair"):
        installer.repair(store)
        assert running_version(store) == "1.0.0"
        assert_tidy(store, 1)


def test_repeating_a_killed_rollback_does_not_go_forward(customer, vendor, interrupted):
    vendor.release("1.1.0")
    installer.update(customer)
    stores = [store for store in interrupted("kill", "rollback") if not told(store).exists()]
    assert {running_version(store) for store in stores} == {"1.0.0", "1.1.0"}
    for store in stores:
        for version in ("1.0.0", "1.1.0"):
            installer.rollback(store)
            assert running_version(store) == version


def test_repair_replaces_a_pack_that_cannot_be_renamed(customer, monkeypatch):
    pack, rename = customer.require().path, Path.rename

    def as_in_a_lower_layer(path, target):
        if path == pack:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, target)

    flip_a_bit(pack / "notes.txt")
    monkeypatch.setattr(Path, "rename", as_in_a_lower_layer)
    assert installer.repair(customer).changed
    assert started(customer) == "1.0.0"
    assert_tidy(customer, 1)


@pytest.mark.usefixtures("two_behind")
def test_a_full_disk_is_explained_and_leaves_nothing_behind(interrupted):
    messages = []
    for store in interrupted("full", "update"):
        assert started(store) in ("1.1.0", "1.2.0")
        assert_tidy(store, 2)
        if (error := store.folder.parent / "error.txt").exists():
            messages.append(error.read_text())
            assert str(store.folder) in messages[-1]
            assert "space" in messages[-1]
    assert sum("This needs 10" in message for message in messages) > 5


def test_of_two_installs_at_once_one_waits_and_both_end_well(vendor, store, cli):
    vendor.release("1.0.0")
    arguments = ("install", "--source", vendor.release_folder, "--root-sha256", vendor.root)
    with disk.changing(store.folder, RecordingReporter()):
        processes = [cli.start(*arguments) for _ in range(2)]
        waiting = [process.stderr.readline() for process in processes]
    said = sorted(process.communicate()[0].split()[0] for process in processes)
    assert all(b"Waiting for another veizik command" in line for line in waiting)
    assert [process.returncode for process in processes] == [0, 0]
    assert said == [b"Engine", b"Installed"]
    assert running_version(store) == "1.0.0"
