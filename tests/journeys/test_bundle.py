"""A bundle carries veizik, an engine and weights to a machine with no network."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from importlib import metadata
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.damage import flip_a_bit
from tests.support.needs import unavailable
from veizik.vendor.models import NewModel, add_model
from veizik_base.report import SILENT
from veizik_installer import updates
from veizik_installer.publish import Publisher
from veizik_installer.store import Store
from veizik_licensing.daemon.service import initialise

NO_NETWORK = ["unshare", "--map-root-user", "--net"]
MODELS = ("qwen36_35b_a3b", "paid")


def stand_in_wheels(folder):
    """Make an empty wheel for each dependency, at two versions, in place of a package index."""
    folder.mkdir()
    for needed in map(Requirement, metadata.requires("veizik")):
        here = metadata.version(needed.name)
        for version in (here, f"{here}.1"):
            stem = f"{needed.name.replace('-', '_')}-{version}"
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                about = f"Metadata-Version: 2.1\nName: {needed.name}\nVersion: {version}\n"
                wheel.writestr(f"{stem}.dist-info/METADATA", about)
                wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder, "PIP_CONFIG_FILE": os.devnull}


@pytest.fixture
def shop(user, tmp_path):
    """Turn the user's own publisher into a vendor that has a real service and a private model."""
    publisher, state = Publisher(user.home.embedded / "publisher"), tmp_path / "service"
    authority, weights = initialise(state).authority, tmp_path / "paid.gguf"
    weights.write_bytes(tiny_qwen.dense().gguf().read_bytes()[:-4] + b"paid")
    release = user.home.embedded / "release"  # The publisher remembers the shared original.
    with daemon_process(state, "--weights", tmp_path / "paid") as daemon:
        publisher.amend(daemon.url, authority, release)
        add_model(
            publisher, user.home, NewModel(key="paid", version="1.0.0", paths=[weights]), SILENT
        )
        publisher.release(release, weights_to=str(tmp_path / "paid"))
        updates.check(Store(user.home.data))
        terms = ("--owner", "Jo", "--models", "all,paid", "--password-stdin", "--json")
        key = user("licensing", "issue", "--state", state, *terms, stdin=PASSWORD).json()["key"]
        user("activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=PASSWORD)
        yield SimpleNamespace(admin=user, licence=("--state", state, "--key", key))


def test_machine_with_no_network_installs_and_runs_from_it(shop, tmp_path):
    if subprocess.run([*NO_NETWORK, "true"], capture_output=True, timeout=60).returncode:
        unavailable("This account may not make a network namespace")
    drive, env = tmp_path / "clé USB", tmp_path / "env"
    index = stand_in_wheels(tmp_path / "index")
    made = shop.admin("bundle", *MODELS, "--output", drive, "--json", env=index).json()
    listing = (drive / "wheels" / "requirements.txt").read_text()
    assert f"\nnumpy=={metadata.version('numpy')} --hash=" in listing

    # The new environment has the bundle's veizik, and borrows this one's real dependencies.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True, timeout=60)
    (packages,) = env.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", env / "bin" / "python", "install", "--no-index"]
    (wheel,) = drive.glob("wheels/veizik-*.whl")
    subprocess.run([*pip, "--no-deps", "--no-compile", wheel], check=True, timeout=120)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    home = tmp_path / "lab"
    isolated = Cli(home, {"VEIZIK_CACHE": home / "cache", "HF_HOME": home / "hf"}, NO_NETWORK[0])

    def lab(*arguments, **options):
        return isolated(*NO_NETWORK[1:], env / "bin" / "veizik", *arguments, cwd=drive, **options)

    installed = lab("install", "--source", ".", "--root-sha256", made["root_sha256"])
    assert "warning" not in installed.err
    lab("activate", "--offline-request", tmp_path / "request.json", "--key-store", "file")
    files = (tmp_path / "request.json", "--output", tmp_path / "lease.json")
    shop.admin("licensing", "offline", *shop.licence, *files)
    lab("activate", "--offline-lease", tmp_path / "lease.json")
    for model in MODELS:
        lab("pull", model, "--from", ".")
    ran = lab("run", "paid", "Hello", "--tokens", 2, "--threads", 1, "--json").json()
    assert ran["model"] == "paid"

    # An installed wheel packs into the same wheel again, unless a file of it has been changed.
    again = ("bundle", "--output", tmp_path / "second")
    lab(*again, env=index)
    assert (tmp_path / "second" / "wheels" / wheel.name).read_bytes() == wheel.read_bytes()
    with (packages / "veizik" / "guard.py").open("a") as file:
        file.write("# changed\n")
    assert "guard.py has changed" in lab(*again, code=4).err

    # A refresh needs neither the index nor the models' names.
    shutil.rmtree(tmp_path / "index")
    report = shop.admin("bundle", "--output", drive, env=index)
    assert "veizik pull paid --from ." in report.out and "Adding" not in report.err
    flip_a_bit(next(drive.glob("wheels/numpy-*.whl")))
    assert "--no-wheels" in shop.admin("bundle", "--output", drive, env=index, code=6).err
