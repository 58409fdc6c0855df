"""Releases to GitHub: makes a draft, uploads to it, compares digests, and publishes it.

A published release may be immutable, so none is ever re-signed. Each file stays under the tag that
the index names, and every set of metadata goes out whole in a new latest release.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from veizik_base.errors import IntegrityError, UnavailableError, UsageError
from veizik_base.report import Reporter, format_size
from veizik_installer import github, web
from veizik_installer.addresses import (
    base_url,
)
from veizik_installer.download import sha256_of
from veizik_installer.github import Api, Asset, Release
from veizik_installer.index import SUMS_NAME, write_sums
from veizik_installer.publish.metadata import MetadataSet
from veizik_installer.publish.shipment import ReleaseFile, Shipment
from veizik_installer.remote import Remote
from veizik_installer.sources import Source

MAX_ASSET_BYTES = (2 << 30) - 1
_METADATA_TAG = "metadata-"
_RUN_AGAIN = "The new metadata is not published. Run the command again."


@dataclass(frozen=True)
class _Upload:
    content: bytes | Remote
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> _Upload:
        return cls(data, len(data), hashlib.sha256(data).hexdigest())


@dataclass(frozen=True)
class _FileBody:
    """A request body that reports progress. It has a length, so that the upload isn't chunked."""

    file: Remote
    size: int
    progress: Callable[[int], None]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        done = 0
        with self.file.open(0) as body:
            for chunk in body.chunks:
                yield chunk
                self.progress(done := done + len(chunk))


class GitHubReleases:
    def __init__(self, client: web.Client, repository: str, reporter: Reporter) -> None:
        if not github.token():
            raise UnavailableError(
                f"Releasing to {repository} needs a token.",
                "Set GITHUB_TOKEN to one that may write that repository's contents.",
            )
        self._api, self._reporter = Api(client, repository), reporter
        self._releases = web.retrying(lambda: list(self._api.releases()))
        self._published = {it.tag: it for it in self._releases if not it.draft}
        self._newest = github.newest_metadata(self._releases)

    def current(self) -> Source | None:
        return github.ApiSource(self._api, self._newest) if self._newest else None

    def time(self) -> datetime | None:
        return self._api.time

    def tags(self) -> set[str]:
        return set(self._published)

    def check(self, name: str, size: int) -> None:
        if size > MAX_ASSET_BYTES:
            raise UsageError(
                f"{name} is {format_size(size)}, and GitHub takes files under 2 GiB.",
                "Release to a folder or a mirror, or pack for fewer GPUs with --cuda-arch.",
            )

    def send(self, metadata: MetadataSet, shipment: Shipment) -> None:
        by_tag: dict[str, list[ReleaseFile]] = {}
        for file in shipment.files:
            by_tag.setdefault(file.tag, []).append(file)
        uploads = {
            tag: files
            for tag, held in by_tag.items()
            if (files := self._missing_files(tag, held, shipment))
        }
        new = [tag for tag in uploads if tag not in self._published]
        latest = new[-1] if new else f"{_METADATA_TAG}{metadata.signed['timestamp'].version}"
        signed = {name: _Upload.of(data) for name, data in metadata.files().items()}
        uploads[latest] = uploads.pop(latest, {}) | signed
        uploads[latest] |= {name: _Upload.of(data) for name, data in shipment.scripts.items()}
        for tag, files in uploads.items():
            web.retrying(partial(self._publish, tag, files, latest=tag == latest))
        for release in self._releases:
            if release.draft and release.tag.startswith(_METADATA_TAG) and release.tag != latest:
                web.retrying(partial(self._api.call, "DELETE", f"{self._api.url}/{release.id}"))

    def _missing_files(
        self, tag: str, wanted: list[ReleaseFile], shipment: Shipment
    ) -> dict[str, _Upload]:
        assets = self._published[tag].assets if tag in self._published else {}
        files = {}
        for file in wanted:
            asset = assets.get(file.name)
            there = asset and asset.uploaded and asset.size == file.size
            if asset and there and asset.sha256 in ("", file.sha256):
                continue
            self.check(file.name, file.size)
            if kept := shipment.kept_copy(file):
                files[file.name] = _Upload(kept, file.size, file.sha256)
        packs = [entry for entry in shipment.packs if entry.tag == tag]
        if packs and (files or (assets and SUMS_NAME not in assets)):
            files[SUMS_NAME] = _Upload.of(write_sums(packs))
        return files

    def _publish(self, tag: str, files: Mapping[str, _Upload], *, latest: bool) -> None:
        """Upload `files` to the release `tag`, and publish it.

        It first asks what GitHub holds, because a request that failed may have taken effect.
        """
        releases = list(self._api.releases())
        same_tag = [release for release in releases if release.tag == tag]
        release = min(same_tag, key=lambda it: it.draft) if same_tag else self._create_draft(tag)
        intact = {
            name
            for name, asset in release.assets.items()
            if name in files and asset.uploaded and self._digest(asset) == files[name].sha256
        }
        if latest and intact != set(files):
            self._refuse_if_overtaken(releases)
        if release.immutable and intact != set(files):
            raise UsageError(
                f"Release {tag} is immutable, and lacks {min(set(files) - intact)}.",
                "Withdraw that version, then pack and release a new one.",
            )
        for name, asset in release.assets.items():
            if name not in intact and (name in files or (release.draft and _is_ours(name))):
                self._api.call("DELETE", f"{self._api.url}/assets/{asset.id}")
        for name, file in files.items():
            if name not in intact:
                self._upload(release, name, file)
        if release.draft:
            if latest:
                self._refuse_if_overtaken(self._api.releases())
            change = {"draft": False, "make_latest": "true" if latest else "false"}
            self._api.call("PATCH", f"{self._api.url}/{release.id}", change)

    def _refuse_if_overtaken(self, releases: Iterable[Release]) -> None:
        """Stop if another copy of the state has published since this command read the metadata.

        GitHub has no lock. Both sets would have one version, and a later refresh would lose one.
        """
        newest = github.newest_metadata(releases)
        if newest and newest.id != (self._newest and self._newest.id):
            raise UnavailableError(
                f"Another command has published {newest.tag} while this one was running.",
                _RUN_AGAIN,
            )

    def _create_draft(self, tag: str) -> Release:
        about = "Signed metadata" if tag.startswith(_METADATA_TAG) else "Signed files"
        values = {"tag_name": tag, "name": tag, "draft": True}
        values["body"] = f"{about} for `veizik install` and `veizik update`."
        return self._api.ask(Release, "POST", self._api.url, values)

    def _upload(self, release: Release, name: str, file: _Upload) -> None:
        address = base_url(release.upload_url.partition("{")[0], "uploads to GitHub")
        url = f"{address}?name={name}"
        if isinstance(file.content, bytes):
            asset = self._api.ask(Asset, "POST", url, file.content)
        else:
            with self._reporter.task(f"Uploading {name}", file.size) as progress:
                asset = self._api.ask(
                    Asset, "POST", url, _FileBody(file.content, file.size, progress)
                )
        found = self._digest(asset)
        if found != file.sha256:
            raise IntegrityError(
                f"GitHub holds other bytes for {name} than were sent.\n"
                f"  sent SHA-256 {file.sha256}\n  held SHA-256 {found}",
                _RUN_AGAIN,
            )

    def _digest(self, asset: Asset) -> str:
        """Return the SHA-256 that GitHub reports, or else compute it by downloading the asset."""
        return asset.sha256 or sha256_of(self._api.asset(asset))


def _is_ours(name: str) -> bool:
    """Return True for a file that veizik uploads, as opposed to one that a person attached."""
    return bool(
        re.search(r"\.(vzpack|(root|targets|snapshot|index|catalogue)\.json)$", name)
        or re.search(r"-client-\d+\.\d+\.\d+-\w+-\w+\.(tar\.gz|zip)$", name)
        or re.fullmatch(r"timestamp\.json|install\.(sh|ps1)|[0-9a-f]{64}\.gguf(\.[0-9]+)?", name)
    )
