"""Sends the installer's HTTP requests, with safe redirects, retries and clear errors.

A token or a login goes only to the origin that it was given for. An address that a redirect names
may itself be a credential, so no message ever shows one.
"""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests

from veizik_base import https
from veizik_base.errors import UnavailableError
from veizik_base.report import Reporter
from veizik_installer.addresses import is_safe_url

_LOG = logging.getLogger(__name__)
_T = TypeVar("_T")

PAUSES: Sequence[float] = (0.25, 0.5, 1, 2, 4)
# A download that has begun outlasts a router's restart or a change of network.
_OUTAGE_SECONDS, _OUTAGE_TRIES = 90, 27
_CONNECT_TIMEOUT_SECONDS = 10
_TIMEOUT_SECONDS = 30
_MAX_SILENT_WAIT_SECONDS = 30
_MAX_WAIT_SECONDS = 300  # The Hub counts requests over five minutes.
_MAX_REDIRECTS = 10
# Cloudflare answers 520 to 524 for a server that is down, and GitHub 618 for an expired address.
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504, *range(520, 525), 618})
CHECK_NETWORK = https.CHECK_NETWORK


class TransientError(UnavailableError):
    """Another try may work. `wait` is how many seconds the server asked for."""

    wait = 0.0
    status: int | None = None  # if the server answered


def same_origin(first: str, second: str) -> bool:
    return urlsplit(first)[:2] == urlsplit(second)[:2]


def retrying(
    attempt: Callable[[], _T],
    *,
    tries: int = 4,
    progress: Callable[[], int] = lambda: 0,
    reporter: Reporter | None = None,
) -> _T:
    """Call `attempt`, and repeat it with growing pauses while it raises TransientError.

    The count of tries starts again each time the value of `progress` rises, and the tries then go
    on through an outage. A long wait that the server asks for is kept only if there is a
    `reporter` to tell.
    """
    longest = _MAX_WAIT_SECONDS if reporter else _MAX_SILENT_WAIT_SECONDS
    failures, best, deadline = 0, progress(), 0.0
    while True:
        try:
            return attempt()
        except TransientError as error:
            if progress() > best:
                failures, best, deadline = 0, progress(), time.monotonic() + _OUTAGE_SECONDS
            patient = failures < _OUTAGE_TRIES and time.monotonic() < deadline
            if (failures + 1 >= tries and not patient) or error.wait > longest:
                raise
            _LOG.debug("%s Trying again.", error.message)
            if reporter and error.wait > PAUSES[-1]:
                reporter.note(f"{error.message} Waiting {error.wait:.0f} seconds, as it asks.")
            elif reporter and patient and failures == 1:
                reporter.note(f"{error.message} Trying again for up to {_OUTAGE_SECONDS} seconds.")
            time.sleep(max(PAUSES[min(failures, len(PAUSES) - 1)], error.wait))
            failures += 1


class Client:
    def __init__(self, timeout: float | None = None) -> None:
        self._session = https.Session()
        seconds = timeout or _TIMEOUT_SECONDS
        self._timeout = (min(seconds, _CONNECT_TIMEOUT_SECONDS), seconds)

    def close(self) -> None:
        self._session.close()

    def route(self, url: str) -> str:
        """Return the words that name the proxy for `url` in a message, if one is used."""
        return self._session.route(url)

    def send(
        self,
        method: str,
        url: str,
        *,
        token: str = "",
        headers: Mapping[str, str] | None = None,
        body: Any = None,
        secret_query: str = "",
        redirected_to: str = "",
    ) -> requests.Response:
        """Send a request once, following redirects. The caller reads the response and closes it.

        `redirected_to` is where an earlier request for `url` ended, and saves going there again.
        """
        address = redirected_to or (f"{url}?{secret_query}" if secret_query else url)
        for _ in range(_MAX_REDIRECTS):
            # A signed address needs no default login, and an object store refuses one.
            auth = _credentials(address, url, token, allow_default=not secret_query)
            request = requests.Request(method, address, headers, data=body, auth=auth)
            try:
                response = self._session.send_once(request, self._timeout)
            except https.RequestError as error:
                raise network_error(error, f"Could not reach {url}") from None
            if not response.is_redirect:
                _raise_if_transient(response, url)
                return response
            response.close()
            target = _resolve(address, response.headers["Location"])
            downgraded = address.startswith("https:") and not target.startswith("https:")
            if downgraded or not (is_safe_url(target) or same_origin(target, url)):
                raise UnavailableError(
                    f"{url} redirects to an address that is not HTTPS.", "Tell whoever runs it."
                )
            if method != "GET":
                raise UnavailableError(f"{url} has moved.", "Use its new name.")
            address = target
        raise UnavailableError(f"{url} redirects without end.", CHECK_NETWORK)


def network_error(error: https.RequestError, what: str) -> UnavailableError:
    kind = TransientError if error.transient else UnavailableError
    return kind(error.describe(what), error.hint)


def _resolve(address: str, location: str) -> str:
    try:
        return urljoin(address, location)
    except ValueError:
        return ""


def _credentials(address: str, first: str, token: str, *, allow_default: bool) -> Any:
    """Return the `auth` for `address`, to which a request for `first` has led."""

    def bearer(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    if same_origin(address, first):
        return bearer if token else https.netrc_login(first, allow_default=allow_default)
    # Another origin gets only a login that ~/.netrc has for that host alone.
    own = https.netrc_login(address)
    return own if own != https.netrc_login(first) else None


def _raise_if_transient(response: requests.Response, url: str) -> None:
    status, headers = response.status_code, response.headers
    after, reset = headers.get("Retry-After", ""), headers.get("X-RateLimit-Reset", "")
    exhausted = headers.get("X-RateLimit-Remaining") == "0"
    limited = status == 429 or (status == 403 and (exhausted or bool(after)))
    if not limited and status not in _TRANSIENT_STATUSES:
        return
    response.close()
    wait = float(after) if after.isdecimal() else 0.0
    if exhausted and not wait and reset.isdecimal():
        wait = float(reset) - time.time()
    if limited and not wait:
        wait = _seconds_to_reset(headers.get("RateLimit", ""))
    problem = "is limiting requests" if limited else "is not working"
    error = TransientError(
        f"{url} {problem} (HTTP {status}).",
        f"Try again in {wait:.0f} seconds." if wait > 0 else "Try again later.",
    )
    error.wait, error.status = wait, status
    raise error


def _seconds_to_reset(limits: str) -> float:
    """Read a header such as `"resolvers";r=0;t=20`, where r requests remain for t seconds."""
    used_up = [limit for limit in limits.split(",") if re.search(r";\s*r=0\b", limit)]
    return max(map(float, re.findall(r";\s*t=([0-9]{1,9})", ",".join(used_up))), default=0.0)
