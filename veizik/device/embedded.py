"""Runs the embedded publisher's licence service, and issues its one licence."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veizik.site.client import running_client
from veizik_base.errors import InputError, UnavailableError
from veizik_base.hints import InstallCommand, run
from veizik_base.platform.accounts import account_name
from veizik_base.records import RecordFormat
from veizik_base.schema import Schema
from veizik_licensing.licence_key import new_key, parse_key
from veizik_manifests.keys import PublicKey

_TERMS = {"plan": "local", "seats": 5, "lease": "30d", "grace": "30d"}
_ALLOWED = {"allow_air_gap": True, "allow_ephemeral": True}  # Its owner is also its vendor.


class _Credentials(Schema, frozen=True):
    key: str
    password: str


_CREDENTIALS = RecordFormat(_Credentials, error=InputError, hint="Delete it and try again.")


def prepare(folder: Path) -> PublicKey:
    """Make the service's state if there is none, and return its authority key."""
    from veizik_licensing.daemon.state import SETTINGS

    if (folder / SETTINGS).exists():
        return authority(folder)
    from veizik_licensing.daemon.service import initialise

    return initialise(folder).authority


def authority(folder: Path) -> PublicKey:
    _require_state(folder)
    from veizik_licensing.daemon.state import State

    return State.load(folder).authority


def issue(folder: Path, credentials: Path) -> tuple[str, str]:
    """Issue the licence if need be, and return its key and password.

    They are saved before the licence is issued, so that a kill loses no licence.
    """
    from veizik_base.platform.locks import locked
    from veizik_licensing.daemon.access import owners
    from veizik_licensing.daemon.service import Service
    from veizik_licensing.daemon.terms import licences

    _require_state(folder)
    with locked(folder), Service(folder) as service, service.writing("quickstart") as tx:
        if record := _CREDENTIALS.read(credentials):
            key, password = parse_key(record.key), record.password
        else:
            key, password = new_key(), secrets.token_urlsafe(12)
            _CREDENTIALS.write(credentials, _Credentials(key, password), 0o600)
        licence = licences.with_key(tx, key)
        if licence is None:
            terms = licences.Terms().changed(
                tx.now, {"owner": account_name() or "local user", **_TERMS, **_ALLOWED}
            )
            licences.issue(tx, terms, key, owners.hash_password(password))
        elif not owners.matches(licence.password_hash, password):
            owners.set_password(tx, licence, owners.hash_password(password))
    return key, password


@contextmanager
def running_daemon(folder: Path) -> Iterator[str]:
    _require_state(folder)
    from veizik_licensing.daemon.server import serving
    from veizik_licensing.daemon.service import Service

    with Service(folder) as service, serving(service) as url:
        yield url


def _require_state(folder: Path) -> None:
    if running_client():
        raise UnavailableError(
            "This engine is self-signed, and this veizik can't issue its leases.",
            run(InstallCommand("install --replace-source"), " to change to your vendor's engine."),
        )
    from veizik_licensing.daemon.state import SETTINGS

    if not (folder / SETTINGS).exists():
        raise UnavailableError(
            f"This engine is self-signed, and its licence service is missing from {folder}.",
            "Run `veizik quickstart`. If another machine or account signed this engine, ask that "
            "one for a lease with `veizik activate --offline-request FILE`.",
        )
