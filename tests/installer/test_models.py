"""A publisher's own models, with made-up weights: releasing them, and what a machine records."""

import hashlib
import shutil

import pytest

from tests.installer.vendor import refused, running_version
from tests.support.damage import flip_a_bit
from veizik_base.errors import IntegrityError, UnavailableError, UsageError
from veizik_installer import install as installer
from veizik_installer import updates
from veizik_installer.download import download
from veizik_installer.partial import partial_path
from veizik_installer.parts import released_weights
from veizik_installer.publish import github_releases, models
from veizik_installer.sources import open_source
from veizik_installer.updates import ModelUpdate
from veizik_installer.verify import verify_model


def slot(store):
    return store.installed().slot("acme")


def catalogue(store):
    return store.publisher(store.origin().root_sha256).catalogue(slot(store).in_use)


@pytest.fixture
def owner(vendor, customer):
    """A store that uses acme 1.0.0."""
    vendor.add_model("1.0.0")
    vendor.release()
    installer.update(customer)
    updates.use_model(customer, slot(customer).offered)
    return customer


def test_a_check_reports_updates_and_changes_no_version(vendor, owner):
    assert not updates.check(owner).waiting
    vendor.add_model("1.1.0")
    vendor.release("1.0.1")
    found = updates.check(owner)
    assert found.engine == "1.0.1"
    assert found.models == (
        ModelUpdate(key="acme", installed="1.0.0", offered="1.1.0", withdrawn=False),
    )
    assert running_version(owner) == "1.0.0"
    assert owner.installed().model_versions == {"acme": "1.0.0"}


def test_a_check_records_withdrawals(vendor, owner):
    owner.installed().require_model("acme", "1.0.0")
    vendor.publisher.withdraw_model("acme", "1.0.0")
    vendor.publisher.withdraw("1.0.0")
    found = updates.check(owner)
    assert (found.installed.withdrawn, found.models[0].withdrawn, found.waiting) == (
        True,
        True,
        False,
    )
    with pytest.raises(UnavailableError, match=r"withdrawn acme 1\.0\.0") as refusal:
        owner.installed().require_model("acme", "1.0.0")
    assert "rollback" not in refusal.value.hint
    with pytest.raises(UnavailableError, match="withdrawn engine") as refusal:
        owner.require()
    assert "rollback" not in refusal.value.hint
    with pytest.raises(UsageError, match="released or withdrawn"):
        vendor.add_model("1.0.0")
    with pytest.raises(UsageError, match="There is no acne"):
        vendor.publisher.withdraw_model("acne", "1.0.0")


def test_a_model_that_the_index_stops_listing_is_refused(vendor, customer, tmp_path):
    honest = vendor.open(shutil.copytree(vendor.state, tmp_path / "honest"), overwrite=True)
    vendor.add_model("6.6.6")
    vendor.release()
    installer.update(customer)
    updates.use_model(customer, slot(customer).offered)
    honest.refresh()
    installer.update(customer)
    with pytest.raises(UnavailableError, match=r"no longer lists this copy of acme 6\.6\.6"):
        customer.installed().require_model("acme", "6.6.6")


def test_the_newest_version_that_the_engine_runs_is_offered(vendor, owner):
    vendor.add_model("2.0.0", min_engine="1.1.0")
    vendor.release()
    assert "needs engine 1.1.0" in vendor.heard.warnings[0]
    installer.update(owner)
    assert slot(owner).offered.version == "1.0.0"
    vendor.release("1.1.0")
    installer.update(owner)
    assert slot(owner).offered.version == "2.0.0"


def test_a_changed_catalogue_is_refused_at_the_source_and_repaired_here(vendor, owner):
    flip_a_bit(catalogue(owner))
    with pytest.raises(IntegrityError, match="not what its publisher signed"):
        verify_model(catalogue(owner), slot(owner).current)
    assert installer.repair(owner).changed
    vendor.publisher.rotate("pack")
    installer.update(owner)
    assert verify_model(catalogue(owner), slot(owner).current).version == "1.0.0"

    vendor.add_model("1.1.0")
    vendor.release("1.0.1")
    flip_a_bit(vendor.release_folder / "veizik-model-acme-1.1.0.catalogue.json")
    with refused(owner, IntegrityError, "does not have the digest"):
        installer.update(owner)


def test_private_weights_are_stored_first_and_never_beside_the_release(vendor, customer, tmp_path):
    data = vendor.add_model("1.0.0", private=True)
    with pytest.raises(UsageError, match="need a place of their own"):
        vendor.release()
    with pytest.raises(UsageError, match="would be served"):
        vendor.publisher.release(weights_to=str(vendor.release_folder / "weights"))
    assert not vendor.publisher.index.models

    weights = tmp_path / "paid" / "weights"
    vendor.publisher.release(weights_to=str(weights))
    second = vendor.add_model("1.1.0", private=True)
    vendor.release()
    stored = {path.name: path.read_bytes() for path in (weights / "acme").iterdir()}
    assert stored == {hashlib.sha256(it).hexdigest(): it for it in (data, second)}
    assert not list(vendor.release_folder.glob("*gguf*"))
    with pytest.raises(UsageError, match="would be served"):
        vendor.publisher.release(weights.parent)


@pytest.mark.parametrize("on_github", [False, True])
def test_a_large_public_file_goes_in_parts_and_resumes(
    vendor, store, github, monkeypatch, tmp_path, on_github
):
    source = github.source if on_github else str(vendor.release_folder)
    vendor.release("1.0.0", to=source)
    monkeypatch.setattr(models, "PART_BYTES", 2000)
    monkeypatch.setattr(github_releases, "MAX_ASSET_BYTES", 2000)
    data = vendor.add_model("1.0.0")
    vendor.release(to=source)
    vendor.online_copy().refresh()
    vendor.install(store, source)

    model, path = slot(store).offered, tmp_path / "whole.gguf"
    (blob,) = model.blobs
    assert [part.size for part in blob.parts] == [2000, 2000, 1000]
    if not on_github:  # A resumed download does not ask for the parts that it has.
        (vendor.release_folder / f"{blob.sha256}.gguf.001").unlink()
    partial_path(path).write_bytes(data[:2500])
    with open_source(source) as release:
        download(released_weights(release, model, blob.sha256), path, blob.size, blob.sha256)
    assert path.read_bytes() == data
    assert not vendor.heard.warnings


def test_a_stale_copy_of_the_state_does_not_turn_imports_back_on(vendor, customer, tmp_path):
    stale = vendor.open(shutil.copytree(vendor.state, tmp_path / "stale"))
    vendor.publisher.amend(allow_import=False)
    stale.rotate("pack")
    assert not installer.update(customer).installed.allow_import
    stale.amend(allow_import=True)
    assert installer.update(customer).installed.allow_import
