"""The tests of two promises: programs written for a release keep working, and its data opens."""

from functools import cache

import pytest

from tests.promises import tour
from tests.promises.site import Site
from tests.support import tiny_qwen
from tests.support.hub import FakeHub
from tests.support.released import export


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """`exported(commit)` is that release, unpacked once."""
    return cache(lambda commit: export(commit, tmp_path_factory.mktemp(commit[:7])))


@pytest.fixture(scope="session")
def tiny_hub():
    with FakeHub() as hub:
        model = tiny_qwen.dense()
        hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        hub.add(tour.REPOSITORY, {"Tuned-Q8_0.gguf": model.gguf()})
        yield hub


@pytest.fixture(scope="session")
def site_of(tiny_hub, tmp_path_factory):
    """`site_of(version)` is a new copy of what that version stored in its tour's first half."""
    tried = set()

    @cache
    def built(version):
        assert version not in tried, "This version's tour failed in an earlier test."
        tried.add(version)
        return tour.build_up(Site(tmp_path_factory.mktemp("tour") / "site", version, tiny_hub))

    return lambda version: built(version).restore()
