"""The HTTPS client that the installer and licensing share.

Every failure is a RequestError, whose text holds no address and no password. The module is slow
to import, so only code that uses the network imports it.
"""

import http.client
import logging
import re
import ssl
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import requests
import truststore
from requests.adapters import HTTPAdapter
from requests.utils import get_netrc_auth, select_proxy
from urllib3.exceptions import DecodeError, HTTPError

from veizik_base.addresses import is_loopback
from veizik_base.pace import MAX_CONNECTIONS, TooSlowError, paced

CHECK_NETWORK = (
    "Check the network and the proxy settings (HTTPS_PROXY, ALL_PROXY, NO_PROXY), then try again."
)
BODY_TIMEOUT_SECONDS = 120  # for a body that is read into memory
_CHUNK_BYTES = 256 << 10
_COMPRESSIONS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd", "compress"})
_TELL_OPERATOR = "Tell whoever runs that server or proxy."

Login = tuple[str, str]


def _hide_queries(record: logging.LogRecord) -> bool:
    """Keep signed addresses out of urllib3's log, which a program that imports veizik may show."""
    record.msg, record.args = re.sub(r"\?\S+", "?...", record.getMessage()), ()
    return True


for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(_hide_queries)


class RequestError(Exception):
    """A request failed. `reason` is a clause, and `transient` says whether another try may work."""

    route = ""  # as `Session.route` gives it

    def __init__(self, reason: str, hint: str = CHECK_NETWORK, *, transient: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.transient = reason, hint, transient

    def describe(self, what: str) -> str:
        return f"{what}{self.route}: {self.reason}."


class Session(requests.Session):
    """A session that uses the system's trust store and proxy settings."""

    def __init__(self) -> None:
        super().__init__()
        self.mount("https://", _Adapter())
        self.mount("http://", _Adapter())
        # Lengths and ranges must count the bytes of the file itself, not of a compressed copy.
        self.headers.update({"User-Agent": "veizik", "Accept-Encoding": "identity"})

    def send_once(
        self, request: requests.Request, timeout: tuple[float, float]
    ) -> requests.Response:
        """Send one request, following no redirect. The caller reads the response and closes it.

        `timeout` is the seconds allowed to connect, and between bytes. The request carries only
        the credentials in its `auth`.
        """
        request.auth = request.auth or (lambda prepared: prepared)  # This keeps ~/.netrc out.
        route = ""
        try:
            prepared = self.prepare_request(request)
            url = prepared.url or ""
            route = self.route(url)
            # Session.send would read the whole body of a redirect, however long.
            return self.get_adapter(url).send(prepared, timeout=timeout, **self._settings(url))
        except (HTTPError, OSError, ValueError) as cause:
            error = _explain(cause)
            error.route = route
            raise error from None  # The cause quotes the address.

    def route(self, url: str) -> str:
        """Return " through the proxy HOST:PORT" if a proxy is used for `url`, and otherwise ""."""
        proxy = select_proxy(url, self._settings(url)["proxies"])
        return f" through the proxy {re.split('@|://', proxy)[-1].rstrip('/')}" if proxy else ""

    def _settings(self, url: str) -> Any:
        settings = self.merge_environment_settings(url, {}, True, None, None)
        parts = urlsplit(url)
        if parts.scheme == "http" and is_loopback(parts.hostname or ""):
            # A proxy would look on its own machine, and would see the request's secrets.
            settings["proxies"] = {}
        return settings


def netrc_login(url: str, *, allow_default: bool = False) -> Login | None:
    """Return the login that ~/.netrc gives for the host of `url`."""
    try:
        login = get_netrc_auth(url)
        return login if allow_default or login != get_netrc_auth("//default") else None
    except UnicodeError:  # requests also ignores a file that it can't parse.
        return None


def is_compressed(response: requests.Response) -> bool:
    return bool(_compressions(response))


def chunks(response: requests.Response) -> Iterator[bytes]:
    """Yield the body as it arrives, decompressed if the server compressed it unasked."""
    if unknown := _compressions(response) - set(response.raw.CONTENT_DECODERS):
        raise RequestError(f"it came compressed with {min(unknown)}, unasked", _TELL_OPERATOR)
    try:
        while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
            yield chunk
    except (HTTPError, OSError) as cause:
        raise _explain(cause) from None


def read_body(response: requests.Response, limit: int) -> bytes:
    """Read the body, stopping as soon as it is longer than `limit`."""
    data, deadline = bytearray(), time.monotonic() + BODY_TIMEOUT_SECONDS
    for chunk in chunks(response):
        data += chunk
        if len(data) > limit:
            break
        if time.monotonic() > deadline:
            raise _explain(TooSlowError())
    return bytes(data)


def _compressions(response: requests.Response) -> frozenset[str]:
    named = response.headers.get("Content-Encoding", "").lower().split(",")
    return _COMPRESSIONS.intersection(name.strip() for name in named)


def _explain(error: BaseException) -> RequestError:
    causes = _causes(error)
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return RequestError(
                f"its certificate is not trusted ({cause.verify_message})",
                "Check this machine's clock. If a proxy re-signs TLS, add its certificate to the "
                "system's trust store, or name it in SSL_CERT_FILE.",
            )
        if isinstance(cause, DecodeError):
            return RequestError("its Content-Encoding header does not fit its body", _TELL_OPERATOR)
        if refusal := _proxy_refusal(cause):
            return refusal
    if any(isinstance(cause, TimeoutError) for cause in causes):
        # A server that is silent may recover. One that drips would only waste the time again.
        dripping = any(isinstance(cause, TooSlowError) for cause in causes)
        return RequestError("it did not answer in time", transient=not dripping)
    if "CA certificate bundle" in str(error):
        return RequestError(
            "REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE names a file that does not exist",
            "Correct that variable, or unset it.",
        )
    if isinstance(error, ValueError):
        return RequestError("an address or a header is malformed")
    reasons = [c.strerror for c in causes if isinstance(c, OSError) and isinstance(c.strerror, str)]
    return RequestError(reasons[-1] if reasons else "the connection failed", transient=True)


def _proxy_refusal(cause: BaseException) -> RequestError | None:
    """Explain an HTTP or a SOCKS proxy's refusal, which the libraries report only as text."""
    log_in = "Put the proxy's user name and password in its address: SCHEME://USER:PASSWORD@HOST."
    allow = "Ask the proxy's administrator to allow that host, or exempt it in NO_PROXY."
    if found := re.match(r"Tunnel connection failed: ([0-9]{3})", str(cause)):
        status = int(found[1])
        hint = log_in if status == 407 else allow
        return RequestError(f"the proxy answered HTTP {status}", hint, transient=status >= 500)
    if type(cause).__name__ == "SOCKS5AuthError":
        return RequestError("the proxy did not accept the login", log_in)
    if type(cause).__name__ in ("SOCKS5Error", "SOCKS4Error"):
        return RequestError(f"the proxy answered {cause}", allow, transient=True)
    return None


def _causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the chain of errors that led to it, with the original cause last."""
    cause = error.__cause__ or error.__context__
    return [error, *(_causes(cause) if cause else ())]


class _PacedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = paced(self.fp, sock.gettimeout())


class _Adapter(HTTPAdapter):
    """Uses the system's trust store, and gives up on a server that drips its answer."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=MAX_CONNECTIONS)
        # Connections are pooled by context, so sharing one context lets them be reused.
        self._context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, {**pool, "ssl_context": self._context}

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        # Direct, TLS and SOCKS connections each have a class of their own.
        usual = pool.ConnectionCls
        if usual.response_class is not _PacedResponse:
            pool.ConnectionCls = type(usual.__name__, (usual,), {"response_class": _PacedResponse})
        return pool
