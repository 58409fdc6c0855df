"""Clients are signed, released, promoted and withdrawn as engines are."""

import gzip
import hashlib
import shutil
import tarfile

import pytest

from tests.installer.vendor import pack_id
from veizik_base.errors import IntegrityError, UsageError
from veizik_installer.archive import unpack


def versions(entries):
    return [entry.pack.version for entry in entries]


def test_client_is_a_gzip_archive_that_tar_and_veizik_both_unpack(vendor, tmp_path):
    entry = vendor.pack("1.0.0", "client")
    archive = vendor.publisher.packs.path(entry.pack)
    assert archive.name.endswith(f"-client-1.0.0-{entry.pack.platform}.tar.gz")
    with tarfile.open(archive, "r:gz") as tar:
        assert tar.getnames()[:2] == ["manifest.dsse.json", "bin/engine"]
    unpack(archive, entry.accepted, tmp_path / "out")
    assert (tmp_path / "out/notes.txt").read_text() == "made up\n"
    assert vendor.pack("1.0.0", "client") == entry


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: b"not gzip",
        lambda data: data[:12] + bytes(50) + data[62:],
        lambda data: data + gzip.compress(b"more"),
    ],
)
def test_damaged_client_is_refused(vendor, tmp_path, damage):
    entry = vendor.pack("1.0.0", "client")
    archive = vendor.publisher.packs.path(entry.pack)
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(IntegrityError, match="is refused"):
        unpack(archive, entry.accepted, tmp_path / "out")


def test_client_and_engine_of_one_version_are_withdrawn_separately(vendor):
    vendor.pack("1.0.0", "client")
    vendor.pack("1.1.0", "client")
    vendor.release("1.0.0", "1.1.0")
    assert (vendor.release_folder / pack_id("1.0.0", "client").file_name).is_file()
    vendor.publisher.withdraw_client("1.0.0")
    vendor.publisher.withdraw("1.1.0")
    index = vendor.publisher.index
    assert (versions(index.offered), versions(index.offered_clients)) == (["1.0.0"], ["1.1.0"])
    with pytest.raises(UsageError, match="released or withdrawn"):
        vendor.pack("1.0.0", "client")


def test_beta_client_is_stable_only_once_promoted(vendor):
    vendor.release("1.0.0")
    vendor.pack("1.0.0", "client")
    vendor.publisher.release(channel="beta")
    assert not vendor.publisher.index.in_channel("stable").clients
    vendor.publisher.promote_client("1.0.0")
    assert versions(vendor.publisher.index.in_channel("stable").clients) == ["1.0.0"]


def test_two_copies_of_a_state_keep_each_others_clients(vendor):
    vendor.pack_client("1.0.0")
    vendor.release("1.0.0")
    other = vendor.open(shutil.copytree(vendor.state, vendor.folder / "copy"))
    vendor.pack_client("1.1.0")
    vendor.publisher.release(channel="beta")
    vendor.publisher.withdraw_client("1.0.0")
    vendor.pack_client("1.2.0", publisher=other)
    other.release()
    other.promote_client("1.1.0")
    vendor.publisher.refresh()
    for publisher in (vendor.publisher, other):
        assert versions(publisher.index.in_channel("stable").offered_clients) == ["1.1.0", "1.2.0"]


def test_commands_promote_withdraw_and_list_a_client(vendor, cli):
    def publish(*arguments, **options):
        return cli("publish", *arguments, "--state", vendor.state, **options)

    vendor.release("1.0.0")
    entry = vendor.pack_client("2.0.0")
    vendor.publisher.release(channel="beta")
    assert "Engine 2.0.0 has not been released" in publish("promote", "2.0.0", code=2).err
    done = publish("promote", "--client", "2.0.0")
    script = vendor.release_folder / "install.sh"
    assert f"Customers run: sh {script}\n" in done.out
    assert hashlib.sha256(script.read_bytes()).hexdigest() in done.out
    assert "Publish that digest somewhere else" in done.err
    done = publish("amend", "--mirror", "https://example.com/acme/", "--no-stock-models")
    assert "curl -fsSL https://example.com/acme/install.sh | sh" in done.out
    assert entry.pack.file_name in publish("status").out
    status = publish("withdraw", "--client", "2.0.0", "--json").json()
    assert [(it["version"], it["state"]) for it in status["clients"]] == [("2.0.0", "withdrawn")]
    assert [it["state"] for it in status["packs"]] == ["released"]
    assert (status["install_scripts"], status["stock_models"]) == ([], False)
