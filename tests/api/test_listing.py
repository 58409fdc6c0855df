"""What a vendor's customer sees in the list of models, from the command and from `Device`."""

import pytest

import veizik
from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD
from tests.support.hub import FakeHub
from tests.support.starting import guard
from veizik.guard.engine import check_engine, known_models
from veizik.guard.permission import licensed_as
from veizik.serve.pool.library import Library

STOCK = "qwen35_0p8b"


@pytest.fixture
def customer(vendor, tmp_path, monkeypatch):
    """The command and the device of one home, whose Hub has the tiny stock model."""
    with FakeHub() as hub:
        hub.add(tiny_qwen.dense().repo, tiny_qwen.dense().hub_files(), tiny_qwen.REVISION)
        hub.patch(monkeypatch, tmp_path)
        cli = Cli(tmp_path / "home", {**hub.env(tmp_path), "VEIZIK_CACHE": tmp_path / "cache"})
        monkeypatch.setenv("VEIZIK_CACHE", str(cli.home.cache))
        device = veizik.Device(cli.folder)
        device.install(vendor.release, vendor.root)
        yield cli, device


def line_of(table, key):
    return next(line for line in table.splitlines() if line.startswith(f"{key} "))


def test_vendors_models_come_first_and_the_uncovered_are_marked(vendor, customer):
    cli, device = customer
    assert {model.covered for model in device.models()} == {None}
    device.activate(vendor.daemon.issue(models=["acme"]), PASSWORD)
    first, *stock = device.models()
    assert (first.key, first.covered, {it.covered for it in stock}) == ("acme", True, {False})
    table = cli("models").out
    assert "not in licence" in line_of(table, STOCK)
    assert "not in licence" not in line_of(table, "acme")

    said = cli("pull", STOCK).err
    assert said.index(f"licence does not cover {STOCK}") < said.index("Fetching")
    assert "does not cover" not in cli("pull", "acme").err
    assert list(Library.read(cli.home, check_engine(cli.home)).offers) == ["acme", STOCK]


def test_a_withdrawn_version_is_marked(vendor, customer):
    cli, device = customer
    vendor.sell("gone", "1.0.0", private=False)
    assert not device.pull("gone").withdrawn
    vendor.publisher.withdraw_model("gone", "1.0.0", vendor.release)
    refused = cli("pull", "gone", code=6).err
    assert "Fetching" not in refused
    assert [model.key for model in device.models() if model.withdrawn] == ["gone"]
    assert "withdrawn" in line_of(cli("models").out, "gone")
    vendor.sell("gone", "1.0.1", private=False)
    said = cli("pull", "gone").err
    assert said.index("withdrawn gone 1.0.0") < said.index("Fetching gone")


def test_stock_models_are_left_out_but_a_pulled_one_stays(vendor, customer):
    cli, device = customer
    device.activate(vendor.daemon.issue(), PASSWORD)
    device.pull(STOCK)
    vendor.publisher.amend(to=vendor.release, stock_models=False)
    try:
        device.update()
    finally:
        vendor.publisher.amend(to=vendor.release, stock_models=True)
    assert [model.key for model in device.models() if not model.version] == [STOCK]
    assert guard(cli.home, STOCK).model.key == STOCK
    assert "There is no model" in cli("show", "qwen35_9b", code=2).err

    cli("remove", STOCK)
    assert [model.key for model in device.models() if not model.version] == []
    cli("import", "mine", tiny_qwen.dense().gguf())
    known = known_models(cli.home)
    assert licensed_as(known.find("mine"), known.catalogue) == ("mine", STOCK)
