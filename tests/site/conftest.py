"""A vendor with three releases of the real engine, and machines on which to install them."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.installer.vendor import pack_id
from tests.support import machines, tiny_qwen
from tests.support.cli import SHARED_CACHE, Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.hub import FakeHub
from veizik.vendor.packs import stage_pack
from veizik_installer.publish import Publisher


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The folders `1.0.0`, `1.1.0` and `1.2.0` hold the source as it was at each release.

    Each has that version of the private model acme. The last also has engine 2.0.0, as a beta.
    """
    folder, model = tmp_path_factory.mktemp("site"), tiny_qwen.dense()
    vendor, weights, catalogue = Cli(folder / "vendor"), folder / "weights", folder / "models.json"
    licences, state = ("--state", folder / "service"), ("--state", folder / "publisher")
    entries = [model.catalogue_entry("qwen35_0p8b"), model.catalogue_entry("other", ("bf16",))]
    catalogue.write_text(json.dumps({"format": 1, "models": entries}))
    vendor("licensing", "init", *licences)
    with daemon_process(folder / "service", "--weights", weights) as service, FakeHub() as hub:
        hub.add(model.repo, model.hub_files(("q8_0", "bf16")), tiny_qwen.REVISION)
        vendor("publish", "init", *state, "--licence-service", service.url)
        publisher = Publisher(folder / "publisher")
        with stage_pack(SHARED_CACHE, pack_id("1.0.0"), catalogue=catalogue) as staged:
            for number, version in enumerate(("1.0.0", "1.1.0", "1.2.0")):
                publisher.pack(staged.folder, pack_id(version), staged.engine, staged.requires)
                (folder / "acme.gguf").write_bytes(
                    model.gguf().read_bytes() + bytes(32 * number + 32)
                )
                adding = ("acme", folder / "acme.gguf", "--version", version)
                vendor("publish", "model", "add", *adding, *state)
                publisher.release(folder / "out", weights_to=str(weights))
                shutil.copytree(folder / "out", folder / version)
            publisher.pack(staged.folder, pack_id("2.0.0"), staged.engine, staged.requires)
            publisher.release(folder / "out", channel="beta")
            shutil.copytree(folder / "out", folder / "1.2.0", dirs_exist_ok=True)
        terms = ("--owner", "Jo", "--seats", 50, "--models", "all,acme", "--password-stdin")
        key = vendor("licensing", "issue", *licences, *terms, "--json", stdin=PASSWORD).json()[
            "key"
        ]
        yield SimpleNamespace(
            folder=folder,
            root=publisher.root_sha256,
            key=key,
            model=model,
            hub=hub.env(folder),
            service=service.url,
        )


@pytest.fixture
def machine(site, tmp_path):
    """Nothing is installed on it."""
    with machines.running(tmp_path, site.folder) as made:
        yield made
