"""Stores one publisher's lease on a device. Reading it needs no network, keyring or lock."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from veizik_base.errors import MachineError, NotActivatedError, VeizikError
from veizik_base.files import write_atomically
from veizik_base.records import RecordFormat
from veizik_base.schema import Natural, Schema
from veizik_base.times import HOUR, MINUTE
from veizik_licensing.lease import (
    Lease,
    OtherAuthorityError,
    Refusal,
    RevokedKeyError,
    open_statement,
)
from veizik_licensing.standing import NOT_ACTIVATED, Standing, judge
from veizik_manifests.keys import PublicKey

_LOG = logging.getLogger(__name__)
_LATEST_SEEN, _LAST_RENEWAL = "clock.json", "renewal.json"


class _Time(Schema, frozen=True, omit_defaults=True):
    time: Natural
    nonce: str = ""  # of the only lease for which the time counts


_TIME = RecordFormat(_Time)


def retry_seconds(lease: Lease) -> int:
    """Return the pause between attempts: an hour, or a tenth of a lease if that is less."""
    length = lease.expires_at - lease.issued_at
    if lease.subscription:  # The paid date may cut its lease to seconds, before days of grace.
        length = max(length, min(HOUR, lease.grace_ends_at - lease.issued_at))
    return max(1, min(HOUR, length // 10))


@dataclass(frozen=True)
class Records:
    folder: Path
    device_id: str
    authority: PublicKey
    clock: Callable[[], float] = time.time
    revoked_keys: tuple[str, ...] = ()  # fingerprints of signing keys
    shared: bool = False  # true if every account on the machine reads this lease
    # For an account that may only read the lease: the file in which it records the time.
    own_clock: Path | None = None

    @property
    def lease_file(self) -> Path:
        """The file of the latest lease or refusal. They share it, so each replaces the other."""
        return self.folder / "lease.json"

    def lock(self) -> AbstractContextManager[None]:
        from veizik_base.platform.locks import locked

        # Whoever can open a lock file can hold it, so a shared lease has its lock out of reach.
        return locked(self.folder / "private" if self.shared else self.folder)

    def statement(self) -> Lease | Refusal | None:
        try:
            data = self.lease_file.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as cause:
            raise NotActivatedError(
                f"Could not read the lease {self.lease_file}: {cause.strerror}.",
                "Check its owner and permissions.",
            ) from cause
        return open_statement(data, self.authority, self.revoked_keys)

    def standing(self, *, remember: bool = True) -> Standing:
        """Judge the stored lease. With `remember`, also record the time if that is possible."""
        try:
            statement = self.statement()
        except (RevokedKeyError, OtherAuthorityError) as error:
            return Standing("expired", "key_revoked", error.message, error.hint)
        except NotActivatedError as error:
            return Standing("inactive", "damaged", error.message, error.hint)
        if statement is None:
            return NOT_ACTIVATED
        latest_seen = _read_time(self.folder / _LATEST_SEEN)
        if self.own_clock:
            # An account's time counts for one lease only, since a fresh one can't reset it.
            latest_seen = max(latest_seen, _read_time(self.own_clock, statement.nonce))
        standing = judge(statement, self.device_id, int(self.clock()), latest_seen)
        if remember and standing.now - latest_seen > (MINUTE if standing.usable else 0):
            with suppress(MachineError):
                seen = _Time(standing.now, statement.nonce if self.own_clock else "")
                _TIME.write(self.own_clock or self.folder / _LATEST_SEEN, seen)
        return standing

    def save(self, data: bytes, statement: Lease | Refusal, *, fresh: bool) -> None:
        """Store a statement.

        A `fresh` lease answers this device's nonce, so its time replaces the latest time seen.
        """
        write_atomically(self.lease_file, data, 0o644 if self.shared else 0o600)
        if fresh and isinstance(statement, Lease):
            _TIME.write(self.folder / _LATEST_SEEN, _Time(statement.issued_at))

    def claim_renewal(self, standing: Standing) -> bool:
        """Return whether a renewal may be tried now, and if so record the attempt."""
        if self.own_clock:
            return False
        now, pause = int(self.clock()), retry_seconds(standing.lease) if standing.lease else MINUTE
        if 0 <= now - _read_time(self.folder / _LAST_RENEWAL) < pause:
            _LOG.debug("Renewal is skipped, since it was tried in the last %d seconds.", pause)
            return False
        try:
            _TIME.write(self.folder / _LAST_RENEWAL, _Time(now))
        except MachineError as error:
            _LOG.debug("Renewal is skipped, since it can't be recorded: %s", error.message)
            return False
        return True


def _read_time(path: Path, nonce: str = "") -> int:
    try:
        record = _TIME.read(path)
    except VeizikError as error:
        _LOG.debug("A stored time is ignored: %s", error.message)
        return 0
    return record.time if record and record.nonce == nonce else 0
