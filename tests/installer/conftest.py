import os
from contextlib import closing

import pytest

from tests.installer.vendor import Mirror, Vendor
from tests.support.github import GitHub
from veizik_installer import web
from veizik_installer.store import Store


@pytest.fixture(autouse=True)
def _no_pauses_and_no_outside_settings(monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0,) * len(web.PAUSES))
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("GITHUB_TOKEN", "VEIZIK_GITHUB")):
            monkeypatch.delenv(name)


@pytest.fixture
def vendor(tmp_path):
    return Vendor(tmp_path / "vendor")


@pytest.fixture
def store(cli):
    return Store(cli.home.data)


@pytest.fixture
def customer(vendor, store):
    """A store with 1.0.0 installed from the vendor's folder."""
    vendor.release("1.0.0")
    vendor.install(store)
    return store


@pytest.fixture
def github(monkeypatch):
    """With the token set, as for a publisher."""
    with closing(GitHub()) as hub:
        for name, value in {**hub.env, "GITHUB_TOKEN": hub.token}.items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture
def mirror(vendor):
    with closing(Mirror(vendor.release_folder)) as server:
        yield server
