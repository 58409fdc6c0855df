"""Releasing to GitHub and installing from it, against a local stand-in with immutable releases."""

import hashlib
import itertools
from functools import partial

import pytest

from tests.installer.vendor import Vendor, pack_id, refused, running_version
from tests.support.github import Reply, secondary_rate_limit
from veizik_base.errors import IntegrityError, MachineError, UnavailableError, UsageError
from veizik_installer import github as github_module
from veizik_installer import install as installer
from veizik_installer.addresses import normalise
from veizik_installer.publish import github_releases
from veizik_installer.store import Store


def tags(github):
    return [release.tag + " (draft)" * release.draft for release in github.releases]


def is_upload(request):
    return request.method == "POST" and "name" in request.query


def test_installing_after_two_refreshes_needs_no_api_and_no_token(
    vendor, store, github, monkeypatch
):
    vendor.release("1.0.0", to=github.source)
    job = vendor.online_copy()
    job.refresh()
    job.refresh()
    assert tags(github) == ["v1.0.0", "metadata-3", "metadata-4"]
    monkeypatch.delenv("GITHUB_TOKEN")
    github.api.requests.clear()
    vendor.install(store, github.source)
    assert running_version(store) == "1.0.0"
    assert not github.api.requests
    paths = [request.path for request in github.site.requests]
    assert "/acme/engine/releases/download/v1.0.0/SHA256SUMS" in paths


def test_each_pack_stays_under_its_own_tag(vendor, store, github):
    vendor.release("1.0.0", "1.1.0", to=github.source)
    vendor.pack("1.0.0", "cuda")
    github.add_release("v1.2.0")  # Someone's unrelated release, which is now the latest.
    vendor.release("1.2.0", to=github.source)
    assert sorted(tags(github)) == ["v1.0.0", "v1.0.0-2", "v1.1.0", "v1.2.0", "v1.2.0-2"]
    for entry in vendor.publisher.index.packs:
        pack = entry.pack
        outcome = vendor.install(store, github.source, version=pack.version, backend=pack.backend)
        assert outcome.installed.pack == pack


def test_a_private_repository_works_with_a_token_that_goes_only_to_the_api(
    vendor, store, github, monkeypatch
):
    github.private = True
    vendor.release("1.0.0", to=github.source)
    vendor.publisher.rotate("root")
    vendor.install(store, github.source)
    assert running_version(store) == "1.0.0"
    others = github.site.requests + github.files.requests
    assert not any("Authorization" in request.headers for request in others)

    monkeypatch.setenv("GITHUB_TOKEN", "stale-token")
    with refused(store, UnavailableError, "HTTP 401: Bad credentials") as caught:
        installer.update(store)
    assert "stale-token" not in str(caught.value)
    monkeypatch.delenv("GITHUB_TOKEN")
    with refused(store, UnavailableError, "private repository needs GITHUB_TOKEN"):
        installer.update(store)


def test_a_stale_token_does_not_spoil_a_public_install(vendor, store, github, monkeypatch):
    vendor.release("1.0.0", to=github.source)
    monkeypatch.setenv("GITHUB_TOKEN", "stale-token")
    assert vendor.install(store, github.source).changed


def test_an_expired_signed_address_is_asked_for_again_and_never_shown(vendor, store, github):
    vendor.release("1.0.0", to=github.source)
    expiries = iter(range(2))

    def expire(request, answer):
        reply = answer(request)
        if request.path.endswith(".vzpack") and next(expiries, None) is not None:
            github.signature += "0"
        return reply

    github.intercept = expire
    vendor.install(store, github.source)
    assert sum(request.path.endswith(".vzpack") for request in github.site.requests) == 3

    github.files.close()
    with refused(store, UnavailableError, "Could not reach") as caught:
        installer.update(store)
    assert github.signature not in str(caught.value)
    assert caught.value.__cause__ is None


def test_a_changed_asset_is_refused(vendor, store, github):
    vendor.release("1.0.0", to=github.source)
    asset = github.latest.assets[pack_id("1.0.0").file_name]
    asset.data = asset.data[::-1]
    with refused(store, IntegrityError, hashlib.sha256(asset.data).hexdigest()):
        vendor.install(store, github.source)


def test_an_upload_that_fails_and_leaves_an_empty_asset_is_replaced(vendor, store, github):
    failed = set()

    def fail_once(request, answer):
        if is_upload(request) and request.query["name"].endswith(".vzpack") and not failed:
            failed.add(request.query["name"])
            github.add_asset(github.releases[-1], request.query["name"], b"", "starter")
            return Reply(502)
        return answer(request)

    github.intercept = fail_once
    vendor.release("1.0.0", to=github.source)
    assert failed
    assert vendor.install(store, github.source).changed


@pytest.mark.parametrize("digests", [True, False])
def test_a_release_whose_upload_was_corrupted_stays_a_draft(vendor, store, github, digests):
    github.digests = digests

    def corrupt(request, answer):
        if is_upload(request):
            request.body = request.body[::-1]
        return answer(request)

    github.intercept = corrupt
    with pytest.raises(IntegrityError, match="GitHub holds other bytes"):
        vendor.release("1.0.0", to=github.source)
    assert tags(github) == ["v1.0.0 (draft)"]
    github.intercept = lambda request, answer: answer(request)
    vendor.release(to=github.source)
    assert tags(github) == ["v1.0.0"]
    assert vendor.install(store, github.source).changed


@pytest.mark.parametrize("takes_effect", [False, True])
def test_a_release_can_be_repeated_after_failing_at_any_write(
    vendor, github, tmp_path, takes_effect
):
    vendor.release("1.0.0", to=github.source)
    github.page_size = 100
    store = Store(tmp_path / "customer")
    vendor.install(store, github.source)
    for point in itertools.count():
        writes, version = itertools.count(), f"1.{point + 1}.0"

        def fail(request, answer, writes=writes, point=point):
            if request.method == "GET" or next(writes) != point:
                return answer(request)
            if takes_effect:
                answer(request)
            return Reply(401)

        github.intercept = fail
        try:
            vendor.release(version, to=github.source)
        except UnavailableError:
            installer.update(store)  # What is published meanwhile is whole.
        else:
            break
        vendor.release(to=github.source)
        installer.update(store)
        assert running_version(store) == version
        assert not any(release.draft for release in github.releases)
        assert sum(name.endswith("snapshot.json") for name in github.latest.assets) == 1
    assert point >= 9


def test_a_stale_scheduled_job_keeps_what_was_released_since(vendor, store, github):
    vendor.release("1.0.0", to=github.source)
    job = vendor.online_copy()
    vendor.publisher.rotate("targets")
    vendor.release("1.1.0", to=github.source)
    vendor.install(store, github.source)
    github.add_release("website")
    job.refresh()
    assert not installer.update(store).changed
    vendor.release("1.2.0", to=github.source)
    installer.update(store)
    assert running_version(store) == "1.2.0"
    assert not vendor.heard.warnings


@pytest.mark.parametrize("slow", ["release", "withdrawal"])
def test_a_scheduled_job_that_overtakes_an_upload_loses_nothing(vendor, store, github, slow):
    vendor.release("1.0.0", "1.1.0", to=github.source)
    job = vendor.online_copy()

    def overtake(request, answer):
        if request.method == "POST":
            github.intercept = lambda request, answer: answer(request)
            job.refresh()
        return answer(request)

    def overtake_the_listing(request, answer):
        github.intercept = lambda request, answer: answer(request)
        reply = answer(request)
        job.refresh()
        return reply

    if slow == "release":
        vendor.pack("1.2.0")
        github.intercept, command, expected = overtake, vendor.publisher.release, "1.2.0"
    else:
        github.intercept, expected = overtake_the_listing, "1.0.0"
        command = partial(vendor.publisher.withdraw, "1.1.0")
    with pytest.raises(UnavailableError, match="Another command has published"):
        command()
    command()
    job.refresh()
    vendor.install(store, github.source)
    assert running_version(store) == expected


def test_a_pack_too_large_for_github_does_not_use_up_its_version(vendor, github, monkeypatch):
    monkeypatch.setattr(github_releases, "MAX_ASSET_BYTES", 1000)
    with pytest.raises(UsageError, match="under 2 GiB"):
        vendor.release("1.0.0", to=github.source)
    assert not vendor.publisher.index.packs
    assert not github.releases


def test_releasing_without_a_token_says_so(vendor, github, monkeypatch):
    monkeypatch.delenv("GITHUB_TOKEN")
    with pytest.raises(UnavailableError, match="Set GITHUB_TOKEN"):
        vendor.release("1.0.0", to=github.source)


def test_an_enterprise_server_has_its_own_api(monkeypatch):
    monkeypatch.setenv("VEIZIK_GITHUB_URL", "https://git.example.com/")
    assert github_module.api_url() == "https://git.example.com/api/v3"


def test_an_address_copied_from_the_browser_names_the_repository():
    assert normalise("https://github.com/acme/engine/releases/") == "github:acme/engine"


@pytest.mark.parametrize("access", ["anonymous", "token", "private"])
def test_another_release_that_became_the_latest_stops_no_install(
    vendor, store, github, monkeypatch, access
):
    github.private = access == "private"
    vendor.release("1.0.0", to=github.source)
    vendor.release("1.1.0", to=github.source)
    for name in ("docs", "website"):
        github.add_release(name)
    if access == "anonymous":
        monkeypatch.delenv("GITHUB_TOKEN")
    vendor.install(store, github.source)
    assert running_version(store) == "1.1.0"


def test_a_public_repository_with_no_engine_does_not_ask_for_a_token(
    vendor, store, github, monkeypatch
):
    github.add_release("website")
    monkeypatch.delenv("GITHUB_TOKEN")
    with refused(store, UnavailableError, "no veizik release") as caught:
        vendor.install(store, github.source)
    assert "GITHUB_TOKEN" not in str(caught.value)


def test_a_refused_request_is_explained_in_githubs_own_words(vendor, github):
    def take_the_tag_first(request, answer):
        if request.method == "POST":
            github.add_release("v1.0.0")
        return answer(request)

    github.intercept = take_the_tag_first
    with pytest.raises(UnavailableError, match="Release tag_name already_exists") as caught:
        vendor.release("1.0.0", to=github.source)
    assert "GITHUB_TOKEN" not in str(caught.value)


@pytest.mark.parametrize("status", [403, 429])
def test_a_secondary_rate_limit_asks_for_a_pause_and_is_not_retried_at_once(vendor, github, status):
    github.intercept = lambda request, answer: secondary_rate_limit(status)
    with pytest.raises(UnavailableError, match="limiting requests") as caught:
        vendor.release("1.0.0", to=github.source)
    assert "GITHUB_TOKEN" not in str(caught.value)
    assert len(github.api.requests) == 1


@pytest.mark.parametrize("age", [40, -40])
def test_a_clock_that_disagrees_with_githubs_publishes_nothing(tmp_path, github, age):
    with pytest.raises(MachineError, match="This machine's time is"):
        Vendor(tmp_path, age=age).release("1.0.0", to=github.source)
    assert not github.releases


@pytest.mark.parametrize(("status", "error"), [(403, UnavailableError), (404, IntegrityError)])
def test_refused_access_to_metadata_is_not_called_tampering(vendor, store, github, status, error):
    vendor.release("1.0.0", to=github.source)
    github.intercept = lambda request, answer: (
        Reply(status) if request.path.endswith(".snapshot.json") else answer(request)
    )
    with refused(store, error, "snapshot.json"):
        vendor.install(store, github.source)
