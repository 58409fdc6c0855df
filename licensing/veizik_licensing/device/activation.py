"""Gets, renews and gives up a lease. A lease is stored only after its signature is verified."""

import json
import logging
import platform
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from veizik_base.errors import IntegrityError, NotActivatedError, UnavailableError
from veizik_base.files import read_text, write_output
from veizik_base.hints import Hint, LicenceCommand, run
from veizik_base.records import RecordFormat
from veizik_base.schema import Schema
from veizik_licensing import protocol
from veizik_licensing.device.client import (
    UPDATE_OR_TELL_VENDOR,
    Client,
    OAuthError,
    UnknownDeviceError,
    UnreachableError,
)
from veizik_licensing.device.keystore import KeyringUnavailableError, KeyStore, Place
from veizik_licensing.device.records import Records
from veizik_licensing.lease import ACTIVATE, REQUEST_OFFLINE, Lease, RevokedKeyError, open_statement
from veizik_licensing.licence_key import parse_key
from veizik_licensing.standing import NOT_ACTIVATED, Standing
from veizik_licensing.versions import Versions
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.product import UNPRINTABLE

_LOG = logging.getLogger(__name__)
_MAX_FAILED_POLLS = 5
_NEW_REQUEST = Hint("Make a request with ", REQUEST_OFFLINE, ".")


class _Offer(Schema, frozen=True):
    device_code: str
    user_code: str
    verification_uri_complete: str
    interval: Annotated[int, Meta(ge=1)] = 5


class _PendingRequest(Schema, frozen=True):
    nonce: str


_PENDING = RecordFormat(_PendingRequest, error=NotActivatedError)
_SEQUENCE = RecordFormat(protocol.Sequence, error=NotActivatedError)


class Device:
    """This machine's key and lease for one publisher, and the actions that change them.

    Each change holds the folder's lock, so that an older answer never replaces a newer one. What
    `versions` returns is sent with each request for a lease, and `renewed` gets each renewed lease.
    """

    def __init__(
        self,
        records: Records,
        versions: Callable[[], Versions | None] = lambda: None,
        renewed: Callable[[Lease], None] = lambda lease: None,
    ) -> None:
        self.records, self._versions, self._renewed = records, versions, renewed
        self.keys = KeyStore(records.folder)
        self._pending_request = records.folder / "request.json"
        self._sequence = records.folder / "sequence.json"

    def activate(
        self, client: Client, licence_key: str, password: str, place: Place | None = None
    ) -> Standing:
        body = {"key": parse_key(licence_key), "password": password}
        with self.records.lock():
            return self._request_seat(client, "/v1/activate", body, place)

    def enrol(
        self, client: Client, token: str, place: Place | None = None, *, unless_active: bool = False
    ) -> Standing:
        """Take a seat with an enrolment token.

        With `unless_active`, a lease that another process has just stored will do.
        """
        with self.records.lock():
            if unless_active and (standing := self.records.standing()).usable:
                return standing
            return self._request_seat(client, "/v1/enrol", {"token": token}, place)

    def activate_by_approval(
        self,
        client: Client,
        show: Callable[[str, str], None],
        place: Place | None = None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> Standing:
        """Activate by OAuth's device flow (RFC 8628). `show` is given the address and the code."""
        with self.keys.undoing_replacement():
            with self.records.lock():
                key, device = self.keys.obtain(place), self.describe()
            form = {f"device_{name}": value for name, value in device.to_json().items()}
            form["client_id"] = protocol.CLIENT_ID
            offer = client.ask(_Offer, "POST", "/oauth/device_authorization", key, data=form)
            show(offer.verification_uri_complete, offer.user_code)
            _await_approval(client, key, offer, sleep)
        with self.records.lock():
            return self._request_lease(client, "/v1/lease", key, {})

    def move_key(self, place: Place) -> bool:
        """Move the key to `place`. Return False if there is no key, or it can't be read."""
        with self.records.lock():
            try:
                key = self.keys.load()
            except KeyringUnavailableError:
                if place == "keyring":
                    raise
                return False
            return key is not None and self.keys.obtain(place) is not None

    def refresh_if_online(self, client: Client) -> bool:
        """Renew now, so that being switched on or off takes effect.

        Return False if renewing fails, or if the lease is an air-gap one, which is left alone.
        """
        lease = self.records.standing().lease
        if lease and lease.offline:
            return False
        try:
            self.renew(client)
        except (NotActivatedError, UnavailableError) as error:
            _LOG.debug("The lease was not refreshed: %s", error.message)
            return False
        return True

    def renew(self, client: Client, *, unless_newer_than: Standing | None = None) -> Standing:
        """Ask for a new lease, unless another process has replaced `unless_newer_than`.

        A signed refusal is stored and returned as a standing. Other failures are raised.
        """
        with self.records.lock():
            standing = self.records.standing()
            if unless_newer_than and standing.usable and standing.lease != unless_newer_than.lease:
                _LOG.debug("Another process has already renewed the lease.")
                return standing
            return self._request_lease(client, "/v1/lease", self.require_key(), {})

    def deactivate(self, client: Client | None) -> bool:
        """Give the seat back, then delete the lease and the key. With no client, only delete.

        Return whether the service says that the lease is one too many, and so takes up a seat.
        """
        answer = {}
        with self.records.lock():
            if client:
                with suppress(UnknownDeviceError):
                    answer = client.call("POST", "/v1/deactivate", self.require_key())
            self.records.lease_file.unlink(missing_ok=True)
            self._pending_request.unlink(missing_ok=True)
            self._sequence.unlink(missing_ok=True)
            self.keys.delete()
        return bool(answer.get("lease_takes_seat"))

    def write_request(self, path: Path, place: Place | None = None) -> None:
        """Write a request for an air-gap lease.

        Asking twice gives the same nonce, so the answer to either request counts as fresh.
        """
        with self.records.lock():
            key = self.keys.obtain(place)
            nonce = self._pending_nonce() or secrets.token_urlsafe(16)
            _PENDING.write(self._pending_request, _PendingRequest(nonce))
        publisher = self.records.authority.fingerprint
        request = protocol.OfflineRequest(publisher, self.describe(), nonce, PublicKey.of(key))
        write_output(path, request.sign(key))

    def import_lease(self, path: Path) -> Standing:
        """Store the air-gap lease in a file.

        Raises NotActivatedError for any other lease, and for one older than the stored one.
        """
        data = read_text(path, "lease file", protocol.MAX_FILE_BYTES).encode()
        try:
            lease = open_statement(data, self.records.authority, self.records.revoked_keys)
        except NotActivatedError as cause:
            raise NotActivatedError(
                f"{path} is not a lease from this engine's publisher. {cause.message}",
                "Use the file that the vendor made from your request, unchanged.",
            ) from cause
        if lease.device_id != self.records.device_id:
            raise NotActivatedError(
                f"{path} is for device {lease.device_id}, and this is {self.records.device_id}.",
                _NEW_REQUEST,
            )
        if not isinstance(lease, Lease) or not lease.offline:
            raise NotActivatedError(f"{path} is not an air-gap lease.", _NEW_REQUEST)
        with self.records.lock():
            fresh = lease.nonce == self._pending_nonce()
            if not fresh and self._holds_newer_than(lease):
                raise NotActivatedError(
                    f"{path} is older than what this device already holds.", _NEW_REQUEST
                )
            self.records.save(data, lease, fresh=fresh)
            if fresh:
                self._pending_request.unlink()
        return self.records.standing()

    def require_key(self) -> PrivateKey:
        if key := self.keys.load():
            return key
        if self.records.lease_file.exists():
            raise NotActivatedError("This device's key is missing.", ACTIVATE)
        raise NotActivatedError(NOT_ACTIVATED.message, ACTIVATE)

    def describe(self) -> protocol.Description:
        system = platform.system()
        with suppress(OSError, ValueError):
            system = platform.freedesktop_os_release()["PRETTY_NAME"]
        name, system = (
            UNPRINTABLE.sub("", text).strip()[: protocol.MAX_NAME] or "unknown"
            for text in (platform.node(), f"{system}, {platform.machine()}")
        )
        return protocol.Description(self.records.device_id, name, system)

    def _request_seat(
        self, client: Client, path: str, body: dict[str, Any], place: Place | None
    ) -> Standing:
        with self.keys.undoing_replacement():
            body = {**body, "device": self.describe().to_json()}
            return self._request_lease(client, path, self.keys.obtain(place), body)

    def _request_lease(
        self, client: Client, path: str, key: PrivateKey, body: dict[str, Any]
    ) -> Standing:
        nonce = secrets.token_urlsafe(16)
        clock = max(0, int(self.records.clock()))
        if versions := self._versions():
            body = {**body, "versions": versions.to_json()}
        sequence = self._count_attempt()
        body = {**body, "sequence": sequence.to_json()}
        answer = client.call("POST", path, key, json={**body, "nonce": nonce, "clock": clock})
        if not (envelope := answer.get("lease") or answer.get("refusal")):
            client.reader.fail("it holds no lease")
        data = json.dumps(envelope, indent=1).encode()
        what, hint = f"The answer from {client.url}", UPDATE_OR_TELL_VENDOR
        try:
            statement = open_statement(data, self.records.authority, self.records.revoked_keys)
        except RevokedKeyError as cause:
            message = f"{what} is signed by a key that the publisher has revoked."
            raise IntegrityError(message, hint) from cause
        except NotActivatedError as cause:
            message = f"{what} is not signed by this engine's publisher."
            raise IntegrityError(message, hint) from cause
        if statement.nonce != nonce:
            raise IntegrityError(f"{what} is to another request.", hint)
        if statement.device_id != self.records.device_id:
            raise NotActivatedError("This device's key was activated on another.", ACTIVATE)
        # Activating again puts the next renewal off, so it counts as one.
        renewal = self.records.lease_file.exists()
        self.records.save(data, statement, fresh=True)
        if isinstance(statement, Lease):
            _SEQUENCE.write(self._sequence, protocol.Sequence(previous=sequence.series))
        standing = self.records.standing()
        if renewal and standing.lease:
            self._renewed(standing.lease)
        return standing

    def _count_attempt(self) -> protocol.Sequence:
        """Record a request before it is sent, since the service may grant it unheard."""
        last = None
        with suppress(NotActivatedError):
            last = _SEQUENCE.read(self._sequence)
        sequence = (last or protocol.Sequence()).next_attempt()
        _SEQUENCE.write(self._sequence, sequence)
        return sequence

    def _pending_nonce(self) -> str | None:
        with suppress(NotActivatedError):
            if record := _PENDING.read(self._pending_request):
                return record.nonce
        return None

    def _holds_newer_than(self, lease: Lease) -> bool:
        try:
            held = self.records.statement()
        except NotActivatedError:
            return False
        if held is None or held.device_id != lease.device_id:
            return False
        return held.issued_at >= lease.issued_at and held != lease


def _await_approval(
    client: Client, key: PrivateKey, offer: _Offer, sleep: Callable[[float], None]
) -> None:
    """Poll until the owner approves. Raises UnavailableError if the code is denied or expires."""
    form = {
        "grant_type": protocol.DEVICE_GRANT,
        "device_code": offer.device_code,
        "client_id": protocol.CLIENT_ID,
    }
    interval, failures = offer.interval, 0
    while True:
        sleep(interval * 2**failures)
        try:
            client.call("POST", "/oauth/token", key, data=form)
            return
        except UnreachableError as error:
            _LOG.debug("A poll for approval failed: %s", error.message)
            failures += 1
            if failures == _MAX_FAILED_POLLS:
                raise
        except OAuthError as answer:
            failures = 0
            if answer.code == "slow_down":
                interval += 5
            elif answer.code != "authorization_pending":
                hint = run(LicenceCommand("activate"), " again.")
                raise UnavailableError(answer.message, hint) from answer
