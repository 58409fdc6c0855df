"""Calls the part of GitHub's REST API that private installs and publishing share."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from msgspec import field

from veizik_base import https
from veizik_base.errors import UnavailableError, UsageError
from veizik_base.hints import ask_vendor
from veizik_base.schema import JsonReader, Natural, Schema
from veizik_installer import web
from veizik_installer.addresses import (
    base_url,
)
from veizik_installer.download import MissingError, WebFile

_MAX_REPLY_BYTES = 64 << 20
_MAX_PAGES = 100
_MAX_PROBLEMS = 5
_RATE_LIMIT_SECONDS = 60  # GitHub asks for at least this long when it names no time
_READER = JsonReader("GitHub's reply", UnavailableError, web.CHECK_NETWORK)
_Reply = TypeVar("_Reply", bound=Schema)


def site_url() -> str:
    return base_url(os.environ.get("VEIZIK_GITHUB_URL") or "https://github.com", "GitHub")


def api_url() -> str:
    """Return the API's address. It follows the site's, so an Enterprise token stays there."""
    site = site_url()
    usual = "https://api.github.com" if site == "https://github.com" else f"{site}/api/v3"
    return base_url(os.environ.get("VEIZIK_GITHUB_API_URL") or usual, "GitHub's API")


def token() -> str:
    value = os.environ.get("GITHUB_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]*", value):
        raise UsageError("GITHUB_TOKEN holds spaces or other stray characters.", "Set it again.")
    return value


class Asset(Schema, frozen=True):
    id: Natural
    name: str
    size: Natural
    digest: str = ""
    state: str = "uploaded"

    @property
    def sha256(self) -> str:
        """The digest, or "" where GitHub gives none."""
        return self.digest.removeprefix("sha256:") if self.digest.startswith("sha256:") else ""

    @property
    def uploaded(self) -> bool:
        return self.state == "uploaded"


class Release(Schema, frozen=True):
    id: Natural
    tag: str = field(name="tag_name")
    draft: bool = False
    immutable: bool = False
    upload_url: str = ""  # a template, which ends in {?name,label}
    listed: tuple[Asset, ...] = field(default=(), name="assets")

    @property
    def assets(self) -> dict[str, Asset]:
        return {asset.name: asset for asset in self.listed}


def newest_metadata(releases: Iterable[Release]) -> Release | None:
    """Return the release with the newest snapshot, since the latest one may not be veizik's."""
    snapshots = {
        int(found[1]): release
        for release in releases
        for name in release.assets
        if not release.draft and (found := re.fullmatch(r"([0-9]{1,20})\.snapshot\.json", name))
    }
    return snapshots[max(snapshots)] if snapshots else None


class Api:
    """Reads and changes one repository's releases. It never retries: callers know what is safe."""

    def __init__(self, client: web.Client, repository: str) -> None:
        self._client, self._repository, self._token = client, repository, token()
        self.url = f"{api_url()}/repos/{repository}/releases"
        self.time: datetime | None = None  # by GitHub's clock, at its last reply

    def call(self, method: str, url: str, body: Any = None) -> None:
        self._send(method, url, body)

    def ask(self, kind: type[_Reply], method: str, url: str, body: Any = None) -> _Reply:
        """Send a request and return the reply. `body` is a JSON object or a file's content."""
        return _READER.convert(self._send(method, url, body)[0], kind)

    def releases(self) -> Iterator[Release]:
        """Yield every release, including drafts if the token may write."""
        url = f"{self.url}?per_page=100"
        for _ in range(_MAX_PAGES):
            page, url = self._send("GET", url, None)
            yield from _READER.convert(page or [], list[Release])
            if not url or not web.same_origin(url, self.url):
                return

    def file(self, release: Release, name: str) -> WebFile:
        if name not in release.assets:
            raise MissingError(
                f"Release {release.tag} of {self._repository} has no {name}.",
                ask_vendor("Tell the publisher."),
            )
        return self.asset(release.assets[name])

    def asset(self, asset: Asset) -> WebFile:
        url = f"{self.url}/assets/{asset.id}"
        return WebFile(self._client, url, self._token, {"Accept": "application/octet-stream"})

    def _send(self, method: str, url: str, body: Any) -> tuple[object, str]:
        """Return the reply, and the address of its next page."""
        headers = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
        if isinstance(body, dict):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        elif body is not None:
            headers["Content-Type"] = "application/octet-stream"
        try:
            reply = self._client.send(method, url, token=self._token, headers=headers, body=body)
        except web.TransientError as error:
            if error.status == 429 and error.wait <= 0:
                raise _rate_limited(error.status) from error
            raise
        with reply:
            try:
                data = https.read_body(reply, _MAX_REPLY_BYTES)
            except https.RequestError as error:
                raise web.network_error(error, f"The reply from {url} was cut") from error
        with suppress(ValueError):
            self.time = parsedate_to_datetime(reply.headers.get("Date", "")).astimezone()
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            value = None
        if not reply.ok:
            raise self._status_error(reply.status_code, value)
        return value, reply.links.get("next", {}).get("url", "")

    def _status_error(self, status: int, reply: object) -> UnavailableError:
        detail = _detail(reply)
        if status == 403 and "rate limit" in detail.lower():
            return _rate_limited(status, detail)
        if status not in (401, 403, 404):
            hint = "Deal with what GitHub reports, then run the command again."
        elif self._token:
            hint = (
                "Check the repository's name, and that GITHUB_TOKEN is valid and may read its "
                "contents (to publish: write them)."
            )
        else:
            hint = "Check the repository's name. A private repository needs GITHUB_TOKEN."
        return (MissingError if status == 404 else UnavailableError)(
            f"GitHub refused a request about {self._repository} (HTTP {status}{detail}).", hint
        )


@dataclass(frozen=True)
class ApiSource:
    """Reads files through the API. Those that have no tag come from the release `metadata`."""

    api: Api
    metadata: Release

    def file(self, name: str, tag: str = "") -> WebFile:
        if not tag:
            return self.api.file(self.metadata, name)
        url = f"{self.api.url}/tags/{tag}"
        return self.api.file(web.retrying(lambda: self.api.ask(Release, "GET", url)), name)


def _rate_limited(status: int, detail: str = "") -> web.TransientError:
    error = web.TransientError(
        f"GitHub is limiting requests (HTTP {status}{detail}).",
        f"Wait at least {_RATE_LIMIT_SECONDS} seconds, then try again.",
    )
    error.wait = _RATE_LIMIT_SECONDS
    return error


def _detail(reply: object) -> str:
    """Return an error's message, and the problems that a 422 lists as objects or as text."""
    if not isinstance(reply, dict):
        return ""
    parts = [reply.get("message")]
    problems = reply.get("errors")
    for problem in problems[:_MAX_PROBLEMS] if isinstance(problems, list) else ():
        if isinstance(problem, dict):
            words = (str(problem[key]) for key in ("resource", "field", "code") if key in problem)
            parts.append(problem.get("message") or " ".join(words))
        else:
            parts.append(problem)
    text = "; ".join(str(part)[:200].rstrip(".") for part in parts if part)
    return text and f": {text}"
