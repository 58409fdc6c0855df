"""Pulling a repository that another program has put in the Hugging Face cache."""

import pytest
from huggingface_hub import constants

from tests.library import test_repository
from tests.library.test_repository import KEY, NAME, REPO, pull
from tests.support.damage import flip_a_bit
from veizik_base.errors import UnavailableError
from veizik_installer import web

hub, model, user = test_repository.hub, test_repository.model, test_repository.user


@pytest.fixture
def cached(hub, tmp_path, monkeypatch):
    """The file's path in a cache that is laid out as huggingface_hub does it, used offline."""
    folder, file = tmp_path / "huggingface/hub/models--Acme--Tiny-GGUF", hub.file(REPO, NAME)
    (revision,) = hub.repos[REPO]
    path = folder / "snapshots" / revision / NAME
    for each in (path.parent, folder / "blobs", folder / "refs"):
        each.mkdir(parents=True)
    (folder / "refs/main").write_text(revision)
    (folder / "blobs" / file.sha256).write_bytes(file.data)
    path.symlink_to(f"../../blobs/{file.sha256}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return path


@pytest.mark.parametrize("links", [True, False])
def test_offline_pull_uses_the_cached_snapshot(user, hub, cached, links):
    if not links:
        cached.resolve().replace(cached)
    pulled = user("pull", f"hf.co/{REPO.lower()}:Q8_0", "--json").json()
    assert (pulled["key"], pulled["sha256"]) == (KEY, hub.file(REPO, NAME).sha256)
    assert pull(user, f"{REPO}:{NAME}")[1].path.samefile(cached)
    assert hub.requests == []


def test_what_the_cache_lacks_is_unavailable_and_not_misnamed(user, cached):
    with pytest.raises(UnavailableError, match=r"HF_HUB_OFFLINE.*cache has q8_0"):
        pull(user, f"{REPO}:Q4_K_M")
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        pull(user, "Acme/Other")


def test_a_damaged_cached_file_is_not_pinned_as_it_is(user, cached):
    flip_a_bit(cached.resolve())
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        pull(user)


def test_the_cache_serves_when_the_hub_is_down(user, hub, cached, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(web.time, "sleep", lambda seconds: None)
    hub.refusals[REPO] = 503
    assert pull(user)[0] == KEY
