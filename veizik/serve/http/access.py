"""Access control: the host names that the server answers to, and who may call it."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from veizik.serve.errors import ApiError, quoted
from veizik_base.errors import InputError, UsageError
from veizik_base.files import read_text, user_path
from veizik_base.platform.accounts import Account, account_id

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_AUTHORITY = re.compile(r"([a-z0-9_.-]+?|\[[0-9a-f:.]+\])\.?(:[0-9]{1,5})?")
_SCHEME = re.compile(r"^[a-z][a-z0-9+.-]*://")
# Printable ASCII. Quotes and list separators are left out: they would be a mistake in the file.
_KEY = re.compile(r"""(?:(?![\"',;`])[!-~])+""")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.+-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_MAX_KEY_FILE = 1 << 20
_ROOT = 0


def account_caller(account: Account | None) -> str:
    """Return the name under which an account's prompts are cached."""
    return f"account {account}"


class Access:
    def __init__(
        self,
        hosts: Iterable[str] = (),
        keys: Iterable[str] = (),
        origins: Iterable[str] = (),
        address: str = _LOOPBACK[0],
        *,
        allow_accounts: bool = False,
    ) -> None:
        self._allow_accounts = allow_accounts
        self.address = _address(address)
        self.origins = {_allowed_origin(origin) for origin in origins}
        self._hosts = {*_LOOPBACK, *map(_allowed_name, hosts)}
        if self.address.is_loopback:
            self._hosts.add(str(self.address))
        # Comparing digests keeps a key from leaking through the time that a check takes.
        self._keys = {_digest(key) for key in keys}
        if not self.address.is_loopback and not self._keys:
            raise UsageError(
                f"--host {self.address} would let other machines in, so it needs --require-auth.",
                "Add --require-auth --keyfile FILE. `openssl rand -hex 32` makes a key.",
            )

    @property
    def needs_key(self) -> bool:
        return bool(self._keys)

    @property
    def many_callers(self) -> bool:
        return len(self._keys) > 1 if self._keys else self._allow_accounts

    def check_source(self, hosts: list[str], origins: list[str], *, probe: bool = False) -> None:
        """Raise a 403 unless every Host and Origin header gives an allowed name.

        Any web page can send requests to 127.0.0.1, but its browser then gives the page's own name.
        Beyond loopback a client may know this machine by any name, and the key keeps pages out.
        A health `probe` may give any IP address, since it names a pod by its address.
        """
        for host in hosts if self.address.is_loopback else ():
            name = _host_name(host)
            if name not in self._hosts and not (probe and _is_address(name)):
                raise _not_allowed("Host", host)
        for origin in origins:
            own = _host_name(_SCHEME.sub("", origin)) in self._hosts
            if not own and origin not in self.origins:
                raise _not_allowed("Origin", origin)

    def caller(self, headers: Mapping[str, str], account: Account | None) -> str:
        """Return who sent a request: its key, or with no keys its account. Raise a 401 or 403."""
        if self._keys:
            return self._key(headers.get("authorization", ""), headers.get("x-api-key", ""))
        if self._allow_accounts or account in (account_id(), _ROOT):
            return account_caller(account)
        who = "an account that it can't identify" if account is None else "another account"
        raise ApiError(
            403,
            "account_not_allowed",
            f"This server answers only the account that runs it, and the request came from {who}. "
            "Its owner can start `veizik serve` with --keyfile FILE, or with --allow-accounts.",
        )

    def _key(self, authorization: str, api_key: str) -> str:
        scheme, _, key = authorization.partition(" ")
        given = (key if scheme.lower() == "bearer" else "", api_key)
        for digest in (_digest(each.strip()) for each in given):
            if digest in self._keys:
                return f"key {digest.hex()}"
        raise ApiError(
            401,
            "invalid_api_key",
            f"The API key is {'wrong' if authorization or api_key else 'missing'}. Send a key "
            "from the server's key file, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
            headers={"WWW-Authenticate": "Bearer"},
        )


def keys_for(keyfile: Path | None, *, required: bool) -> list[str]:
    """A key file alone turns the check on too: nobody names one and wants an open server."""
    if required and keyfile is None:
        raise UsageError("--require-auth needs --keyfile.", "Name a file with one key a line.")
    return read_keys(user_path(keyfile)) if keyfile else []


def read_keys(path: Path) -> list[str]:
    """Read one key from each line. An error gives a line's number, and never its text."""
    keys = []
    for number, line in enumerate(read_text(path, "key file", _MAX_KEY_FILE).split("\n"), 1):
        # Files joined with `cat` keep their byte-order marks, and DOS ended files with Ctrl-Z.
        key = line.strip("\ufeff\x1a").strip()
        if not key or key.startswith("#"):
            continue
        if not _KEY.fullmatch(key):
            raise InputError(
                f"Line {number} of the key file {path} is not a key.",
                "Put one key on each line, in ASCII, with no spaces, quotes, commas or semicolons.",
            )
        keys.append(key)
    if not keys:
        raise InputError(
            f"The key file {path} holds no key.",
            "Put one in it, such as the output of `openssl rand -hex 32`.",
        )
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _host_name(authority: str) -> str | None:
    found = _AUTHORITY.fullmatch(authority.lower())
    return found[1] if found else None


def _is_address(name: str | None) -> bool:
    try:
        ipaddress.ip_address((name or "").strip("[]"))
    except ValueError:
        return False
    return True


def _allowed_name(given: str) -> str:
    name = _host_name(_SCHEME.sub("", given.strip().lower()).rstrip("/"))
    if name is None:
        raise UsageError(
            f"--allow-host {quoted(given)} is not a host name.",
            "Give one name in ASCII, such as llm.example.com, and repeat the option for more.",
        )
    return name


def _allowed_origin(given: str) -> str:
    """Return an origin as a browser sends it."""
    origin = _DEFAULT_PORT.sub(r"\1\2", given.strip().lower().removesuffix("/"))
    if not _ORIGIN.fullmatch(origin):
        raise UsageError(
            f"--allow-origin {quoted(given)} is not an origin.",
            "Give one with no path or wildcard, such as app://obsidian.md or "
            "http://localhost:5173, and repeat the option for more.",
        )
    return origin


def _address(given: str) -> Address:
    text = given.strip().lower().removeprefix("[").removesuffix("]")
    try:
        return ipaddress.ip_address(_LOOPBACK[0] if text == "localhost" else text)
    except ValueError:
        raise UsageError(
            f"--host {quoted(given)} is not an IP address.",
            "Give one of this machine's addresses with no port, or 0.0.0.0 for all of them.",
        ) from None


def _not_allowed(header: str, value: str) -> ApiError:
    page = ", or to admit a web page, with --allow-origin ORIGIN" if header == "Origin" else ""
    return ApiError(
        403,
        f"{header.lower()}_not_allowed",
        f"This server does not answer to the {header} {quoted(value)}. "
        f"To admit a local proxy's name, start `veizik serve` with --allow-host NAME{page}.",
    )
