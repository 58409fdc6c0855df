"""Checks the addresses of sources, and writes them in one form. It uses no network."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from veizik_base.addresses import is_loopback
from veizik_base.errors import UsageError

GITHUB_PREFIX = "github:"
_REPOSITORY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,38}/(?!\.\.?$)[A-Za-z0-9._-]{1,100}")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def normalise(source: str) -> str:
    """Return the source in its stored form: `github:OWNER/REPO`, a URL or an absolute path."""
    if not source.strip():
        raise UsageError(
            "The source is empty.", "Give github:OWNER/REPO, an https:// address or a folder."
        )
    if source.lower().startswith(GITHUB_PREFIX):
        return GITHUB_PREFIX + repository_of(source.strip())
    if source.startswith("file://"):
        from urllib.request import url2pathname

        source = url2pathname(urlsplit(source).path)
    if not _URL.match(source.strip()):
        return os.path.normpath(Path(os.path.expanduser(source)).absolute())  # noqa: PTH111
    url = base_url(source, "a source")
    # People often copy a repository's address from the browser.
    if page := re.fullmatch(r"https://github\.com/([^/]+/[^/]+)(/releases(/latest)?)?", url):
        return normalise(GITHUB_PREFIX + page[1])
    return url


def is_folder(source: str) -> bool:
    """Return whether a source in its stored form is a path."""
    return Path(source).is_absolute()


def repository_of(source: str) -> str:
    name = source[len(GITHUB_PREFIX) :].rstrip("/").removesuffix(".git")
    if not _REPOSITORY.fullmatch(name):
        raise UsageError(f"{source[:200]!r} names no repository.", "Write github:OWNER/REPO.")
    return name


def is_safe_url(url: str) -> bool:
    """Return True for HTTPS, and for HTTP that never leaves this machine."""
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname or "", parts.port
        if not host or parts.username is not None or "\\" in parts.netloc:
            return False
        if parts.scheme == "http":
            return is_loopback(host)
    except ValueError:
        return False
    return parts.scheme == "https"


def base_url(url: str, what: str) -> str:
    """Return a user's address without its final slash. Raises UsageError if it is unsafe."""
    url = url.strip()
    if "@" in url.partition("//")[2].partition("/")[0]:
        raise UsageError(
            f"The address of {what} holds a user name or password.",
            "Leave them out. A mirror's go in ~/.netrc.",
        )
    if not is_safe_url(url) or not url.isprintable() or any(mark in url for mark in " ?#"):
        raise UsageError(
            f"{url[:200].partition('?')[0]!r} can't be the address of {what}.",
            "Give an https:// address with no query. Plain http:// works for this machine only.",
        )
    return url.rstrip("/")
