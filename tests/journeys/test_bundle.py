"""A bundle carries veizik, an engine and weights to a machine with no network."""

import subprocess
from types import SimpleNamespace

import pytest

from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.clients import sign_client
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.needs import unavailable
from veizik.vendor.models import NewModel, add_model
from veizik_base.report import SILENT
from veizik_installer import updates
from veizik_installer.publish import Publisher
from veizik_installer.store import Store
from veizik_licensing.daemon.service import initialise

NO_NETWORK = ["unshare", "--map-root-user", "--net"]
MODELS = ("qwen36_35b_a3b", "paid")


@pytest.fixture
def shop(user, tmp_path):
    """Turn the user's own publisher into a vendor with a service, a client and a private model."""
    publisher, state = Publisher(user.home.embedded / "publisher"), tmp_path / "service"
    authority, weights = initialise(state).authority, tmp_path / "paid.gguf"
    weights.write_bytes(tiny_qwen.dense().gguf().read_bytes()[:-4] + b"paid")
    release = user.home.embedded / "release"  # The publisher remembers the shared original.
    with daemon_process(state, "--weights", tmp_path / "paid") as daemon:
        publisher.amend(daemon.url, authority, release)
        add_model(
            publisher, user.home, NewModel(key="paid", version="1.0.0", paths=[weights]), SILENT
        )
        sign_client(publisher)
        publisher.release(release, weights_to=str(tmp_path / "paid"))
        updates.check(Store(user.home.data))
        terms = ("--owner", "Jo", "--models", "all,paid", "--password-stdin", "--json")
        key = user("licensing", "issue", "--state", state, *terms, stdin=PASSWORD).json()["key"]
        user("activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=PASSWORD)
        yield SimpleNamespace(admin=user, licence=("--state", state, "--key", key))


def test_machine_with_no_network_installs_and_runs_from_it(shop, tmp_path):
    if subprocess.run([*NO_NETWORK, "true"], capture_output=True, timeout=60).returncode:
        unavailable("This account may not make a network namespace")
    drive, home = tmp_path / "clé USB", tmp_path / "lab"
    printed = shop.admin("bundle", *MODELS, "--output", drive).out
    first, second = printed.partition("run:\n")[2].splitlines()[:2]
    env = {"HOME": home, "VEIZIK_CACHE": home / "cache", "HF_HOME": home / "hf"}
    isolated = Cli(home / "veizik", env, NO_NETWORK[0])

    def lab(*arguments, program=home / ".local/bin/veizik", **options):
        return isolated(*NO_NETWORK[1:], program, *arguments, cwd=drive, **options)

    script = (drive / "install.sh").read_text()
    (drive / "install.sh").write_text(script + "# changed\n")
    assert "FAILED" in lab("-c", first, program="sh", code=1).out
    (drive / "install.sh").write_text(script)
    lab("-c", first, program="sh")
    assert "warning" not in lab(*second.split()[1:]).err
    lab("activate", "--offline-request", tmp_path / "request.json", "--key-store", "file")
    files = (tmp_path / "request.json", "--output", tmp_path / "lease.json")
    shop.admin("licensing", "offline", *shop.licence, *files)
    lab("activate", "--offline-lease", tmp_path / "lease.json")
    for model in MODELS:
        lab("pull", model, "--from", ".")
    ran = lab("run", "paid", "Hello", "--tokens", 2, "--threads", 1, "--json").json()
    assert ran["model"] == "paid"

    # A client makes the same script again.
    assert lab("bundle", "--output", tmp_path / "second", "--json").json()["client_version"]
    assert (tmp_path / "second" / "install.sh").read_text() == script

    # A refresh needs no model's name, and the script can be run again.
    report = shop.admin("bundle", "--output", drive)
    assert "veizik pull paid --from ." in report.out and "Adding" not in report.err
    lab("-c", first, program="sh")
