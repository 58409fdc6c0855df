"""A vendor names its product, and changes the name, while its customers keep updating."""

import json

import pytest
from msgspec.structs import replace

from tests.installer.vendor import SERVICE, new_public_key, pack_id, running_version, stage
from tests.support.cli import Cli
from veizik_base.errors import UnavailableError, UsageError
from veizik_installer import install as installer
from veizik_installer.store import Store
from veizik_manifests.manifest import Requirements
from veizik_manifests.product import Product

SUPPORT = "https://help.example.com"


def pack_as(vendor, name, version):
    vendor.publisher.amend(product_name=name, support=SUPPORT)
    pack = replace(pack_id(version), product=vendor.publisher.product.pack_word)
    folder = stage(vendor.folder / "staged", version)
    return vendor.publisher.pack(folder, pack, "made up", Requirements())


def test_a_customer_updates_across_each_change_of_name(vendor, customer):
    for name, version in (("Acme Chat", "1.1.0"), ("", "1.2.0")):
        entry = pack_as(vendor, name, version)
        vendor.release()
        assert installer.update(customer).installed.pack == entry.pack
        assert customer.require().product == Product(name, SUPPORT)
    assert installer.rollback(customer).installed.pack.product == "acme-chat-engine"
    assert running_version(customer) == "1.1.0"


def test_a_version_is_one_pack_whatever_its_name(vendor):
    vendor.release("1.0.0")
    with pytest.raises(UsageError, match="has been released"):
        pack_as(vendor, "Acme", "1.0.0")
    pack_as(vendor, "Acme", "1.1.0")
    pack_as(vendor, "Better", "1.1.0")
    vendor.release()
    assert [it.pack.product for it in vendor.publisher.index.packs] == ["qwen", "better-engine"]


def test_a_first_install_that_fails_says_where_to_ask(vendor, tmp_path):
    pack_as(vendor, "Acme", "1.0.0")
    vendor.release()
    vendor.publisher.withdraw("1.0.0")
    with pytest.raises(UnavailableError) as failed:
        vendor.install(Store(tmp_path / "new"))
    assert failed.value.hint == f"Ask the publisher. Support: Acme ({SUPPORT})"


def test_the_commands_set_and_show_it(vendor, tmp_path):
    cli, key = Cli(tmp_path / "home"), tmp_path / "authority.json"
    key.write_text(json.dumps({"format": 1, "authority_key": new_public_key().hex}))
    init = ("publish", "init", "--state", tmp_path / "new", "--licence-service", SERVICE)
    made = cli(*init, "--licence-key", key, "--product", " Zoë ", "--json").json()
    assert (made["product"], made["support"]) == ("Zoë", None)

    vendor.release("1.0.0")
    cli("publish", "amend", "--state", vendor.state, "--product", "Acme", "--support", SUPPORT)
    vendor.install(Store(cli.home.data))
    assert SUPPORT in cli("status", code=70).out
    request = ("activate", "--offline-request", tmp_path / "request", "--key-store", "file")
    assert f"--offline-lease FILE`. Support: Acme ({SUPPORT})" in cli(*request).err

    timestamp = vendor.release_folder / "timestamp.json"
    timestamp.write_text(json.dumps({**json.loads(timestamp.read_text()), "signatures": []}))
    assert f"tell the publisher. Support: Acme ({SUPPORT})" in cli("update", code=4).err
    another = ("--source", vendor.release_folder, "--root-sha256", "b" * 64, "--replace-source")
    assert "Acme" not in cli("install", *another, code=4).err
