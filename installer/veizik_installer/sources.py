"""Reads releases from a folder, a mirror or GitHub. Nothing that a source serves is trusted."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

from veizik_base.errors import UnavailableError
from veizik_base.hints import ask_vendor
from veizik_installer import github, web
from veizik_installer.addresses import GITHUB_PREFIX, base_url, is_folder, repository_of
from veizik_installer.download import LocalFile, MissingError, WebFile
from veizik_installer.remote import Remote

_LOG = logging.getLogger(__name__)


class Source(Protocol):
    def file(self, name: str, tag: str = "") -> Remote:
        """Return a file of the release with that tag, or of the latest one if `tag` is empty."""


@contextmanager
def open_source(source: str) -> Iterator[Source]:
    """Open a source that `normalise` returned."""
    if is_folder(source):
        if not Path(source).is_dir():
            raise UnavailableError(
                f"There is no folder {source}.",
                "Check the path. A source may also be github:OWNER/REPO or an https:// address.",
            )
        yield Folder(Path(source))
        return
    with closing(web.Client()) as client:
        if source.startswith(GITHUB_PREFIX):
            yield _open_github(client, repository_of(source))
        else:
            yield _Mirror(client, base_url(source, "a source"))


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def file(self, name: str, tag: str = "") -> Remote:
        return LocalFile(self._path / name)


class _Mirror:
    def __init__(self, client: web.Client, url: str) -> None:
        self._client, self._url = client, url

    def file(self, name: str, tag: str = "") -> Remote:
        return WebFile(self._client, f"{self._url}/{name}")


class _PublicGitHub:
    """Reads a public repository through download addresses, to avoid the API's rate limit."""

    def __init__(self, client: web.Client, repository: str, metadata_tag: str = "") -> None:
        self._client, self._url = client, f"{github.site_url()}/{repository}/releases"
        self._metadata_tag = metadata_tag

    def file(self, name: str, tag: str = "") -> Remote:
        tag = tag or self._metadata_tag
        release = f"download/{quote(tag, safe='')}" if tag else "latest/download"
        return WebFile(self._client, f"{self._url}/{release}/{name}")


def _open_github(client: web.Client, repository: str) -> Source:
    """Use the API only if the repository is private, or if its latest release is not veizik's.

    So neither the API's rate limit nor a stale token can stop an ordinary public install.
    """
    public = _PublicGitHub(client, repository)

    def probe() -> None:
        with public.file("timestamp.json").open(0):
            pass

    with suppress(MissingError):
        web.retrying(probe)
        return public
    _LOG.debug("%s has no public metadata in its latest release, so the API is asked.", repository)
    api = github.Api(client, repository)
    missing = f"There is no veizik release at github:{repository}"
    try:
        release = web.retrying(lambda: github.newest_metadata(api.releases()))
    except MissingError as cause:
        raise UnavailableError(f"{missing}: {cause.message}", cause.hint) from cause
    if release is None:
        raise UnavailableError(f"{missing}.", ask_vendor("Check the source with the publisher."))
    if github.token():
        return github.ApiSource(api, release)
    return _PublicGitHub(client, repository, release.tag)
