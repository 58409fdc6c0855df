"""installed.json in format 1, which keeps the engine's versions apart from the models'."""

import json

import pytest

from veizik_base.errors import UnavailableError
from veizik_installer.store import Origin

ROOT = "a" * 64


def pack(version, digit):
    name = {"product": "qwen", "backend": "cpu", "version": version, "platform": "linux-x86_64"}
    return {"pack": name, "sha256": ROOT, "manifest_sha256": digit * 64, "signer": ROOT}


def model(version, digit):
    values = {"key": "acme", "version": version, "size": 9, "sha256": digit * 64, "signer": ROOT}
    return {**values, "min_engine": "1.0.0", "private": True, "blobs": []}


def write(store, **values):
    store.set_origin(Origin("https://example.com", ROOT))
    folder = store.publisher(ROOT)
    folder.path.mkdir(parents=True)
    record = {"format": 1, "licence_service": "https://licence.example.com", "licence_key": ROOT}
    record |= {"current": pack("1.1.0", "1"), "previous": pack("1.0.0", "2"), **values}
    (folder.path / "installed.json").write_text(json.dumps(record))
    return folder


def test_it_opens_whole_and_is_the_same_once_written_again(store):
    versions = {"offered": model("3.0.0", "3"), "current": model("2.0.0", "4")}
    slot = {"key": "acme", **versions, "previous": model("1.0.0", "5")}
    models = {"slots": [slot], "withdrawn": ["acme 3.0.0"], "delisted": ["4" * 64]}
    folder = write(store, models=models, withdrawn=["0.9.0"], channel="beta", held=True)
    installed = store.require()
    assert [it.pack.version for it in installed.engine.kept] == ["1.1.0", "1.0.0"]
    assert [it.version for it in installed.slot("acme").kept] == ["2.0.0", "3.0.0", "1.0.0"]
    assert (installed.channel, installed.held, installed.root_sha256) == ("beta", True, ROOT)
    installed.require_model("acme", "1.0.0")
    for version, reason in (("2.0.0", "no longer lists"), ("3.0.0", "has withdrawn")):
        with pytest.raises(UnavailableError, match=reason):
            installed.require_model("acme", version)
    folder.write(folder.read())
    assert store.require() == installed


@pytest.mark.parametrize("values", [{"withdrawn": ["1.1.0"]}, {"delisted": pack("1.1.0", "1")}])
def test_its_withdrawn_engine_does_not_start(store, values):
    write(store, **values)
    with pytest.raises(UnavailableError, match=r"engine 1\.1\.0"):
        store.require()


def test_its_withdrawn_previous_engine_is_not_kept_for_a_rollback(store):
    write(store, withdrawn=["1.0.0"])
    assert store.require().engine.previous is None
