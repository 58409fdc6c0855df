"""Channels and holds: a beta reaches only those who ask for it."""

import json
import shutil

import pytest

from tests.installer.vendor import RecordingReporter, running_version
from veizik.guard.engine import require_new_enough
from veizik.model.model import Model, Release
from veizik_base.errors import UnavailableError, UsageError
from veizik_installer import install as installer
from veizik_installer import updates
from veizik_installer.index import Index
from veizik_installer.publish.metadata import MetadataSet
from veizik_installer.sources import Folder
from veizik_installer.store import Store


def offered(store):
    return {key: slot.offered.version for key, slot in store.installed().models.items()}


def release_beta(vendor, to=None):
    vendor.pack("1.1.0")
    vendor.add_model("2.0.0")
    vendor.publisher.release(to, channel="beta")


def test_a_beta_in_a_second_folder_stays_out_of_stable_until_promoted(vendor, customer, tmp_path):
    beta_folder, tester = tmp_path / "beta", Store(tmp_path / "tester")
    job = vendor.online_copy()
    release_beta(vendor, beta_folder)
    vendor.publisher.refresh()
    job.refresh()
    vendor.publisher.rotate("timestamp")
    vendor.release("1.0.1")

    held = "".join(path.name for path in vendor.release_folder.iterdir())
    assert "1.1.0" not in held + (vendor.release_folder / "SHA256SUMS").read_text()
    assert "acme" not in held
    assert "gguf" not in held
    installer.update(customer)
    assert (running_version(customer), offered(customer)) == ("1.0.1", {})
    with pytest.raises(UsageError, match=r"no engine 1\.1\.0"):
        vendor.install(customer, version="1.1.0")
    vendor.install(tester, beta_folder, channel="beta")
    assert (running_version(tester), offered(tester)) == ("1.1.0", {"acme": "2.0.0"})

    vendor.publisher.promote(None, "1.1.0")
    installer.update(customer)
    assert (running_version(customer), offered(customer)) == ("1.1.0", {})
    vendor.publisher.promote("acme", "2.0.0")
    assert not installer.update(customer).changed
    assert offered(customer) == {"acme": "2.0.0"}
    assert not vendor.heard.warnings


def test_a_channel_is_remembered_includes_stable_and_can_be_left(vendor, customer):
    release_beta(vendor)
    vendor.install(customer, channel="beta")
    vendor.pack("1.2.0")
    vendor.publisher.release(channel="beta")
    assert installer.update(customer).installed.pack.version == "1.2.0"
    vendor.install(customer, channel="stable")
    assert (running_version(customer), offered(customer)) == ("1.0.0", {})

    vendor.release("1.3.0")
    heard = RecordingReporter()
    vendor.install(customer, channel="bta", reporter=heard)
    assert running_version(customer) == "1.3.0"
    assert "Its channels are: beta, stable" in heard.warnings[0]


def test_an_index_that_lists_packs_under_three_keys_keeps_each_once(vendor, store, monkeypatch):
    write = Index.to_bytes

    def write_apart(index, *earlier):
        values = json.loads(write(index, *earlier))
        first, later, beta = values["packs"]
        lists = {"packs": [first], "later_packs": [later | {"notes": "Faster."}]}
        return json.dumps(values | lists | {"channel_packs": [beta]}).encode()

    def served():
        return json.loads(MetadataSet.read(Folder(vendor.release_folder)).index)

    vendor.release("1.0.0", "1.0.1")
    release_beta(vendor)
    with monkeypatch.context() as patch:
        patch.setattr(Index, "to_bytes", write_apart)
        vendor.publisher.withdraw("0.0.1")
    vendor.online_copy().refresh()  # Reading that layout is no change that needs an offline key.
    assert "later_packs" in served()
    assert vendor.install(store).installed.pack.version == "1.0.1"

    vendor.publisher.withdraw("0.0.2")
    assert not {"later_packs", "channel_packs"} & set(served())
    assert [(it["pack"]["version"], it["channels"], "notes" in it) for it in served()["packs"]] == [
        ("1.0.0", ["stable"], False),
        ("1.0.1", ["stable"], True),
        ("1.1.0", ["beta"], False),
    ]


def test_a_model_that_is_withdrawn_before_its_release_never_appears(vendor, customer):
    vendor.add_model("1.0.0")
    vendor.publisher.withdraw_model("acme", "1.0.0")
    vendor.release()
    assert vendor.publisher.model_states() == []


def test_another_back_end_of_a_beta_is_not_released_as_stable(vendor, customer):
    release_beta(vendor)
    vendor.pack("1.1.0", "cuda")
    with pytest.raises(UsageError, match="not yet stable"):
        vendor.publisher.release()
    with pytest.raises(UsageError, match="has not been released"):
        vendor.publisher.promote("acme", "9.0.0")


def test_copies_of_the_state_merge_promotions_models_and_withdrawals(vendor, customer, tmp_path):
    vendor.add_model("1.0.0")
    vendor.release()
    release_beta(vendor)
    other = vendor.open(shutil.copytree(vendor.state, tmp_path / "copy"))
    vendor.publisher.promote(None, "1.1.0")
    vendor.publisher.withdraw_model("acme", "1.0.0")
    vendor.add_model("1.0.0", "other", publisher=other)
    for patch in range(3):  # This copy runs ahead elsewhere, so its index is the newer.
        other.withdraw(f"0.0.{patch}", tmp_path / "elsewhere")
    other.release(vendor.release_folder)
    installer.update(customer)
    assert (running_version(customer), offered(customer)) == ("1.1.0", {"other": "1.0.0"})


def test_a_held_beta_stays_when_its_channel_is_left(vendor, customer):
    release_beta(vendor)
    vendor.install(customer, channel="beta", version="1.1.0", hold=True)
    assert vendor.install(customer, channel="stable").installed.channel == "stable"
    assert running_version(customer) == "1.1.0"


def test_a_held_version_stays_until_it_is_let_go(vendor, customer):
    vendor.release("1.1.0")
    vendor.install(customer, version="1.0.0", hold=True)
    vendor.add_model("1.0.0")
    vendor.release()
    assert not installer.update(customer).changed
    assert not vendor.install(customer).changed
    found = updates.check(customer)
    assert (found.engine, found.held, found.waiting) == ("1.1.0", True, False)
    assert offered(customer) == {"acme": "1.0.0"}
    with pytest.raises(UnavailableError) as too_old:
        require_new_enough(
            customer.require(), Model("new", "New", source=Release("1.0.0", "1.1.0"))
        )
    assert "--no-hold" in too_old.value.hint

    vendor.publisher.withdraw("1.0.0")
    with pytest.raises(UnavailableError, match="held, but no longer on offer"):
        installer.update(customer)
    vendor.install(customer, hold=False)
    assert (running_version(customer), customer.installed().held) == ("1.1.0", False)
