"""Fetches the index, and verifies it from the pinned root by The Update Framework's rules."""

from __future__ import annotations

import hashlib
import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tuf.api import exceptions as tuf_errors
from tuf.api.metadata import Metadata
from tuf.ngclient import FetcherInterface, Updater, UpdaterConfig  # type: ignore[attr-defined]

from veizik_base.errors import IntegrityError, UnavailableError, VeizikError
from veizik_base.hints import NotInClient, ask_vendor
from veizik_base.times import show_time
from veizik_installer import web
from veizik_installer.download import MissingError, StatusError, read
from veizik_installer.index import INDEX_NAME, MAX_INDEX_BYTES, Index, index_file
from veizik_installer.remote import TELL_PUBLISHER
from veizik_installer.sources import Source
from veizik_installer.store import Origin

_LOG = logging.getLogger(__name__)
FIRST_ROOT = "1.root.json"
_ROLES = ("root", "timestamp", "snapshot", "targets")
_CONFIG = UpdaterConfig(max_delegations=0)


def fetch_index(source: Source, origin: Origin, folder: Path) -> Index:
    """Return the verified index. `folder` keeps the newest metadata seen, to detect a replay.

    Raises IntegrityError if the metadata can't be trusted, and UnavailableError if it is missing or
    has expired.
    """
    root = _pinned_root(source, origin, folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return _refresh(source, origin, root, folder)
    except IntegrityError as error:
        # A release that is published during a refresh looks like mixed metadata.
        _LOG.debug("Fetching the metadata once more. %s", error.message)
        time.sleep(web.PAUSES[0])
        return _refresh(source, origin, root, folder)
    finally:
        _open_like_folder(folder)


def _open_like_folder(folder: Path) -> None:
    """Let whoever may read the folder read its files, which TUF writes for their owner alone."""
    with suppress(OSError):
        mode = folder.stat().st_mode & 0o666
        for path in folder.rglob("*.json"):
            if not path.is_symlink():
                path.chmod(mode)


def _pinned_root(source: Source, origin: Origin, folder: Path) -> bytes:
    with suppress(OSError):
        kept = (folder / "root_history" / FIRST_ROOT).read_bytes()
        if hashlib.sha256(kept).hexdigest() == origin.root_sha256:
            return kept
    try:
        root = read(source.file(FIRST_ROOT), _CONFIG.root_max_length)
    except MissingError as cause:
        raise _no_release(origin, cause) from cause
    found = hashlib.sha256(root).hexdigest()
    if found != origin.root_sha256:
        raise IntegrityError(
            f"The root of trust at {origin.source} is not the pinned one.\n"
            f"  expected SHA-256 {origin.root_sha256}\n  received SHA-256 {found}",
            ask_vendor(
                "Nothing was installed. Check the source and the digest with the publisher."
            ),
        )
    return root


def _refresh(source: Source, origin: Origin, root: bytes, folder: Path) -> Index:
    fetcher = _Fetcher(source, origin)
    try:
        updater = Updater(str(folder), "", fetcher=fetcher, config=_CONFIG, bootstrap=root)
        target = updater.get_targetinfo(INDEX_NAME)
        sha256 = target.hashes.get("sha256", "") if target else ""
        if not target or target.length > MAX_INDEX_BYTES or not sha256.isalnum():
            raise _refused(origin, "it names no usable index")
        data = fetcher.download_bytes(index_file(sha256), target.length)
        target.verify_length_and_hashes(data)
    except tuf_errors.ExpiredMetadataError as cause:
        raise _expired(origin, str(cause), fetcher, folder) from cause
    except tuf_errors.RepositoryError as cause:
        raise _refused(origin, _explain(cause, fetcher.latest)) from cause
    return Index.parse(data)


def _explain(error: tuf_errors.RepositoryError, name: str) -> str:
    if isinstance(error, tuf_errors.UnsignedMetadataError):
        return f"{name} has too few signatures by trusted keys ({error})"
    if isinstance(error, tuf_errors.BadVersionNumberError):
        return f"{name} is older than one seen before, or from another release ({error})"
    if isinstance(error, tuf_errors.LengthOrHashMismatchError):
        return f"{name} was changed, or is from another release"
    return f"{name} is damaged ({str(error)[:200]})"


def _refused(origin: Origin, reason: str) -> IntegrityError:
    return IntegrityError(f"The metadata at {origin.source} is refused: {reason}.", TELL_PUBLISHER)


def _expired(origin: Origin, message: str, fetcher: _Fetcher, folder: Path) -> UnavailableError:
    role = next((role for role in _ROLES if role in message), "timestamp")
    data = fetcher.by_role.get(role) or (folder / f"{role}.json").read_bytes()
    return UnavailableError(
        f"The {role} metadata at {origin.source} expired on "
        f"{show_time(Metadata.from_bytes(data).signed.expires.timestamp())}. "
        f"This machine's time is {show_time(time.time())}.",
        ask_vendor(
            "If that time is wrong, set the clock. If not, the publisher must sign it again",
            NotInClient(" with `veizik publish refresh`"),
            ", or the mirror is stale. An installed engine still starts.",
        ),
    )


def _no_release(origin: Origin, cause: VeizikError) -> UnavailableError:
    return UnavailableError(
        f"There is no veizik release at {origin.source}: {cause.message}", "Check the source."
    )


class _Fetcher(FetcherInterface):
    """Fetches TUF's files from a source, keeping the errors that the base class would merge."""

    def __init__(self, source: Source, origin: Origin) -> None:
        self._source, self._origin = source, origin
        self.latest = FIRST_ROOT
        self.by_role: dict[str, bytes] = {}

    def download_bytes(self, url: str, max_length: int) -> bytes:
        name = url.lstrip("/")
        role = re.sub(r"^[0-9a-f]+\.|\.json$", "", name)
        try:
            data = read(self._source.file(name), max_length)
        except MissingError as cause:
            if role == "root":
                raise tuf_errors.DownloadHTTPError(name, 404) from cause
            if role == "timestamp":
                raise _no_release(self._origin, cause) from cause
            if isinstance(cause, StatusError) and cause.status == 403:
                raise  # Access may have been refused, which says nothing of the files.
            reason = f"{name} is missing, so it is incomplete or mixed from two releases"
            raise _refused(self._origin, reason) from cause
        self.latest, self.by_role[role] = name, data
        return data

    def _fetch(self, url: str) -> Iterator[bytes]:
        yield self.download_bytes(url, MAX_INDEX_BYTES)
