"""What the commands print, and how they exit."""

import json

import pytest

from tests.installer.vendor import SERVICE, Vendor, new_public_key, running_version
from tests.support.damage import flip_a_bit
from veizik.cli.engine import install as commands
from veizik.device import installing
from veizik_installer.store import Store


def test_a_customers_commands(cli, vendor, store):
    bare = cli("install", code=6).err
    assert "--source" in bare and "quickstart" in bare
    vendor.release("1.0.0", "1.1.0")
    origin = ("--source", "release", "--root-sha256", vendor.root)
    first = cli("install", "qwen", *origin, "--version", "v1.0.0", "--json", cwd=vendor.folder)
    assert "Chose 1.0.0 (cpu)" in first.err
    assert first.json() == {
        "engine_version": "1.0.0",
        "backend": "cpu",
        "engine_path": str(store.require().path),
        "source": str(vendor.release_folder),
        "root_sha256": vendor.root,
        "changed": True,
        "version_before": None,
        "channel": "stable",
        "held": False,
        "models": [],
        "client": None,
    }

    sound = vendor.released("1.1.0").read_bytes()
    flip_a_bit(vendor.released("1.1.0"))
    assert "received SHA-256" in cli("update", code=4).err
    vendor.released("1.1.0").write_bytes(sound)
    assert cli("update").out.startswith("Updated to engine 1.1.0 (cpu)")
    assert cli("rollback").out.startswith("Rolled back to engine 1.0.0")
    flip_a_bit(store.require().path / "notes.txt")
    assert cli("repair").out.startswith("Repaired engine 1.0.0")
    assert running_version(store) == "1.0.0"
    assert "not a version" in cli("install", "--version", "latest", code=2).err
    assert "Kept: weights and activation" in cli("uninstall").err
    assert store.installed() is None


def test_a_damaged_embedded_publisher_does_not_stop_an_update(cli, vendor, customer):
    for name in ("publisher/metadata", "release"):
        (cli.home.embedded / name).mkdir(parents=True)
    vendor.release("1.1.0")
    assert "is damaged" in cli("update").err
    assert running_version(customer) == "1.1.0"


def test_expired_metadata_exits_6(cli, tmp_path):
    vendor = Vendor(tmp_path / "vendor", age=31)
    vendor.release("1.0.0")
    origin = ("--source", vendor.release_folder, "--root-sha256", vendor.root)
    assert "This machine's time is" in cli("install", *origin, code=6).err
    state = ("--state", vendor.state)
    assert "snapshot, timestamp" in cli("publish", "status", *state).err
    report = cli("publish", "refresh", *state, "--json").json()
    assert report["published_to"] == [str(vendor.release_folder)]
    assert [pack["state"] for pack in report["packs"]] == ["released"]
    assert not any(role["due"] for role in report["roles"])
    assert all(role["expires_at"].endswith("Z") for role in report["roles"])


def test_publish_init_refuses_before_it_makes_any_key(cli, tmp_path):
    authority, state = tmp_path / "authority.json", tmp_path / "state"
    authority.write_text(json.dumps({"format": 1, "authority_key": new_public_key().hex}))
    init = ("publish", "init", "--state", state, "--licence-key", authority, "--licence-service")
    assert "https://" in cli(*init, "http://licence.example.com", code=2).err
    assert "--root-threshold" in cli(*init, SERVICE, "--root-threshold", 2, code=2).err
    assert "VEIZIK_KEY_PASSPHRASE" in cli(*init, SERVICE, "--encrypt", code=3).err
    assert not list(state.rglob("*.pem"))
    assert len(cli(*init, SERVICE, "--json").json()["root_sha256"]) == 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_distributors_default_source_is_used(cli, vendor, tmp_path, monkeypatch, encoding):
    assert not installing._DEFAULT_SOURCE.exists()
    vendor.release("1.0.0")
    baked = {"format": 1, "source": str(vendor.release_folder), "root_sha256": vendor.root}
    (tmp_path / "default.json").write_text(json.dumps(baked), encoding)
    monkeypatch.setattr(installing, "_DEFAULT_SOURCE", tmp_path / "default.json")
    monkeypatch.setenv("VEIZIK_HOME", str(cli.folder))
    commands.install()
    assert running_version(Store(cli.home.data)) == "1.0.0"


def test_uninstall_keeps_weights_and_activation_unless_asked(world, tmp_path):
    user = world.new_user(tmp_path / "user", pulled=False)
    weights = user.home.state / "weights"
    weights.mkdir()
    user("uninstall")
    assert weights.exists()
    user("install")
    user("status")
    user("uninstall", "--weights", "--activation")
    assert not weights.exists()
    user("install")
    user("status", code=70)


@pytest.mark.parametrize(("age", "code"), [(0, 0), (21, 1), (31, 1)])
def test_status_with_check_fails_when_metadata_is_due(cli, tmp_path, age, code):
    command = ("publish", "status", "--state", Vendor(tmp_path / "vendor", age=age).state)
    assert ("publish refresh" in cli(*command).err) == bool(code)
    assert "timestamp" in cli(*command, "--check", code=code).out
    assert cli(*command, "--check", "--json", code=code).json()["roles"][-1]["due"] == bool(code)
