"""Keeps the device's private key in the system keyring, or in a file if no keyring answers."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from veizik_base.errors import InputError, NotActivatedError, UnavailableError
from veizik_base.hints import Hint, LicenceCommand
from veizik_base.records import RecordFormat
from veizik_base.schema import Schema
from veizik_base.timeouts import within
from veizik_manifests.keys import PrivateKey, PublicKey, load_private_key, save_private_key

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

Place = Literal["keyring", "file"]

_LOG = logging.getLogger(__name__)
_T = TypeVar("_T")
_SERVICE = "veizik"
_USE_FILE = LicenceCommand("activate --key-store file")
_THREAD = threading.local()


class KeyringUnavailableError(UnavailableError):
    """The keyring is locked, absent or slow. The key may well still be in it."""


class _UnusableError(Exception):
    """The keyring can't be used. The message completes a sentence that starts "the keyring"."""


class _Entry(Schema, frozen=True):
    """Where the private key is kept, and its public half."""

    store: Place
    public_key: PublicKey


_ENTRY = RecordFormat(_Entry, error=NotActivatedError)


@dataclass
class KeyStore:
    folder: Path
    timeout_seconds: float = 3.0

    def place(self) -> Place | None:
        entry = self._entry()
        return entry.store if entry else None

    def load(self) -> PrivateKey | None:
        """Return the key, or None if it is known to be gone.

        Raises KeyringUnavailableError if it is in a keyring that does not answer.
        """
        entry = self._entry()
        if entry is None:
            return None
        try:
            if entry.store == "file":
                return load_private_key(self._pem)
            secret = self._call_keyring(
                lambda ring: ring.get_password(_SERVICE, entry.public_key.fingerprint)
            )
            return PrivateKey.from_private_bytes(bytes.fromhex(secret or ""))
        except (InputError, ValueError):
            _LOG.debug("The device key in the %s is missing or damaged.", entry.store)
            return None

    def obtain(self, wanted: Place | None) -> PrivateKey:
        """Return the key once it is stored. Make it, or move it to `wanted`, if necessary."""
        try:
            key = self.load()
        except KeyringUnavailableError:
            if wanted != "file":
                raise
            key = None  # A seat holds several keys, so a new one takes no second seat.
        if key is None:
            key = PrivateKey.generate()
            self._save(key, wanted)
        elif wanted not in (None, self.place()):
            self._save(key, wanted)
            self._erase(_Entry("keyring" if wanted == "file" else "file", PublicKey.of(key)))
        return key

    @contextmanager
    def undoing_replacement(self) -> Iterator[None]:
        """If the block fails after replacing a locked keyring's key, go back to the old key."""
        old = self._entry()
        try:
            yield
        except BaseException:
            new = self._entry()
            moved = old and new and (old.store, new.store) == ("keyring", "file")
            if old and new and moved and old.public_key != new.public_key:
                _ENTRY.write(self._record, old)
                self._erase(new)
            raise

    def delete(self) -> None:
        if entry := self._entry():
            self._erase(entry)
        self._record.unlink(missing_ok=True)

    @property
    def _record(self) -> Path:
        return self.folder / "key.json"

    @property
    def _pem(self) -> Path:
        return self.folder / "key.pem"

    def _entry(self) -> _Entry | None:
        with suppress(NotActivatedError):
            return _ENTRY.read(self._record)
        return None

    def _save(self, key: PrivateKey, wanted: Place | None) -> None:
        public, secret = PublicKey.of(key), key.private_bytes_raw().hex()

        def store_and_read_back(ring: KeyringBackend) -> None:
            ring.set_password(_SERVICE, public.fingerprint, secret)
            if ring.get_password(_SERVICE, public.fingerprint) != secret:
                raise LookupError

        place = wanted or "keyring"
        if place == "keyring":
            try:
                self._call_keyring(store_and_read_back)
            except KeyringUnavailableError:
                if wanted:
                    raise
                place = "file"
        if place == "file":
            save_private_key(self._pem, key)
        _LOG.debug("The device key is stored in the %s.", place)
        _ENTRY.write(self._record, _Entry(place, public))

    def _erase(self, entry: _Entry) -> None:
        if entry.store == "file":
            self._pem.unlink(missing_ok=True)
            return
        name = entry.public_key.fingerprint
        with suppress(KeyringUnavailableError):
            self._call_keyring(lambda ring: ring.delete_password(_SERVICE, name))

    def _call_keyring(self, call: Callable[[KeyringBackend], _T]) -> _T:
        import keyring
        from keyring.backends import null

        def work() -> _T:
            _forbid_prompts_in_this_thread()
            ring = keyring.get_keyring()
            if isinstance(ring, null.Keyring):  # It would answer that it has no such key.
                raise _UnusableError("is disabled")
            return call(ring)

        try:
            return within(self.timeout_seconds, work)
        except Exception as cause:  # Each keyring backend has errors of its own.
            # Only the class is logged, since a backend's message could quote the key.
            _LOG.debug("The system keyring failed with %s.", type(cause).__name__)
            fault = "did not answer" if isinstance(cause, TimeoutError) else "is locked or absent"
            raise KeyringUnavailableError(
                f"The system keyring {cause if isinstance(cause, _UnusableError) else fault}.",
                Hint("Unlock or enable it, or keep this device's key in a file: ", _USE_FILE, "."),
            ) from cause


def _forbid_prompts_in_this_thread() -> None:
    """Make `getpass` fail here, as it does where there is no terminal.

    Nobody can answer within the time limit. The abandoned prompt would leave the terminal's echo
    off, and take the next line that is typed.
    """
    _THREAD.forbids_prompts = True
    _wrap_getpass()


@cache
def _wrap_getpass() -> None:
    import getpass

    usual = getpass.getpass

    def ask(*arguments: Any, **options: Any) -> str:
        if getattr(_THREAD, "forbids_prompts", False):
            raise _UnusableError("asks for a password at the terminal")
        return usual(*arguments, **options)

    getpass.getpass = ask
