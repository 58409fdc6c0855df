"""Asks the Hugging Face Hub for files and listings, with the user's token where that helps.

huggingface_hub supplies the address, the token and the offline setting. The requests are our own,
so that proxies, certificates and time limits work as they do for every other download.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from huggingface_hub import constants, get_token, hf_hub_url

from veizik_base.errors import UnavailableError
from veizik_base.report import SILENT, Reporter
from veizik_installer import web
from veizik_installer.download import StatusError, WebFile
from veizik_installer.remote import Body, Remote

_SIGN_IN = "Set HF_TOKEN to a valid token, or run `hf auth login`."


class OfflineError(UnavailableError):
    """HF_HUB_OFFLINE forbids asking the Hub."""


class GatedError(UnavailableError):
    """The repository serves its files only to accounts that have accepted its terms."""

    def __init__(self, repo: str) -> None:
        self.page = f"{constants.ENDPOINT}/{repo}"
        super().__init__(
            f"{repo} is open only to accounts that have accepted its terms.",
            f"Accept them at {self.page}. Then set HF_TOKEN to a token of that account, or run "
            "`hf auth login`.",
        )


class HubClient:
    """A connection to the Hub, which threads may share."""

    def __init__(self, reporter: Reporter = SILENT, timeout: float | None = None) -> None:
        self._client, self._reporter = web.Client(timeout), reporter
        self._token: str | None = None
        self._files: dict[str, WebFile] = {}  # Each keeps the address that it was redirected to.
        self._lock, self._warned = threading.RLock(), False

    def close(self) -> None:
        self._client.close()

    def file(self, repo: str, revision: str, name: str) -> Remote:
        return _HubFile(self, repo, hf_hub_url(repo, name, revision=revision))

    def listing(self, repo: str, revision: str) -> Remote:
        """Return the JSON description of a revision, which has its files' sizes and digests."""
        address = f"{constants.ENDPOINT}/api/models/{repo}/revision/{revision}?blobs=true"
        return _HubFile(self, repo, address)

    @contextmanager
    def open(self, repo: str, address: str, offset: int, end: int | None) -> Iterator[Body]:
        """Open an address in `repo`. If the token is refused, go on without it."""
        if constants.HF_HUB_OFFLINE:
            raise OfflineError(f"HF_HUB_OFFLINE forbids fetching {address}.")
        token = self._read_token()
        file = self._files.setdefault(address, WebFile(self._client, address, token))
        with ExitStack() as stack:
            try:
                body = stack.enter_context(file.open(offset, end))
            except StatusError as refusal:
                if refusal.headers.get("X-Error-Code") == "GatedRepo":
                    raise GatedError(repo) from refusal
                if not token or refusal.status not in (401, 403):
                    raise
                try:
                    file = WebFile(self._client, address)
                    body = stack.enter_context(file.open(offset, end))
                except StatusError as anonymous:
                    if anonymous.headers.get("X-Error-Code") == "GatedRepo":
                        raise GatedError(repo) from anonymous
                    refusal.hint = f"Your Hugging Face token may have expired. {_SIGN_IN}"
                    raise refusal from None
                self._files[address] = file
                self._warn_of_token("was refused")
            yield body

    def _read_token(self) -> str:
        with self._lock:
            if self._token is None:
                self._token = "" if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else self._find_token()
            return self._token

    def _find_token(self) -> str:
        try:
            token = (get_token() or "").removeprefix("\ufeff")
        except OSError as cause:
            self._warn_of_token(f"in {constants.HF_TOKEN_PATH} can't be read ({cause.strerror})")
            return ""
        except Exception as cause:  # It may decode a file, or sign in. Its text could be secret.
            self._warn_of_token(f"can't be read ({type(cause).__name__})")
            return ""
        if not re.fullmatch(r"[!-~]*", token):
            self._warn_of_token("holds spaces or other stray characters")
            return ""
        return token

    def _warn_of_token(self, problem: str) -> None:
        with self._lock:
            if not self._warned:
                self._reporter.warn(
                    f"Your Hugging Face token {problem}, so veizik goes on without it. {_SIGN_IN}"
                )
            self._warned = True


@dataclass(frozen=True)
class _HubFile:
    hub: HubClient
    repo: str
    address: str

    @contextmanager
    def open(self, offset: int, end: int | None = None) -> Iterator[Body]:
        with self.hub.open(self.repo, self.address, offset, end) as body:
            yield body
