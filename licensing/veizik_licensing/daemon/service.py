"""A `Service` is a state folder with its database open. Every rule and route works on one."""

import hmac
import json
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from veizik_base.blobs import BlobStore
from veizik_base.errors import InputError, UsageError, VeizikError
from veizik_base.platform.locks import locked
from veizik_base.schema import JsonReader
from veizik_licensing.daemon import refusals
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.seating import ephemeral, seats
from veizik_licensing.daemon.seating.occupancy import SeatsFull
from veizik_licensing.daemon.state import (
    AUTHORITY,
    NEXT_AUTHORITY_KEY,
    SETTINGS,
    SIGNING_KEY,
    State,
)
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Database, Transaction, setting
from veizik_licensing.daemon.terms import licences
from veizik_licensing.lease import Signer
from veizik_licensing.protocol import checked_service_url
from veizik_manifests.product import Product

_LOG = logging.getLogger(__name__)
# This is more than a renewal writes, so the last free pages of a disk can't pass the check.
_HEALTH_CHECK_BYTES = 32 << 10


def initialise(folder: Path, database: str | None = None, public_url: str | None = None) -> State:
    """Create a service in `folder`. If one exists, change only its public address."""
    public_url = checked_service_url(public_url) if public_url else None
    with locked(folder):
        if (folder / SETTINGS).exists():
            state = State.load(folder)
            if database not in (None, state.database_url):
                raise UsageError(
                    f"{folder} already holds a licence service on another database.",
                    "To move it, use `veizik licensing backup`, then `restore --database`.",
                )
            state = replace(state, public_url=public_url or state.public_url)
        else:
            state = State.with_keys(folder, database, public_url)
            with closing(Database(state.database)) as opened:
                opened.migrate()
                with opened.writing() as db:
                    tx = Transaction(db, int(time.time()), "vendor")
                    tx.insert_new(schema.settings, name="authority", value=state.authority.hex)
                    tx.insert_new(schema.settings, name="secret", value=secrets.token_hex(32))
                    _require_authority(state, setting(db, "authority"), UsageError)
        state.save()
    return state


class Service:
    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self.state = State.load(folder)
        self.clock = clock
        self.weights: BlobStore | None = None  # where private models are, if any are served
        location = self.state.database
        if isinstance(location, Path) and not location.exists():
            raise InputError(
                f"{location} is missing.",
                "Restore a backup into a new folder with `veizik licensing restore`.",
            )
        self.database = Database(location)
        try:
            self.database.migrate()
            self.check_keys(UsageError)
            with self.database.reading() as db:
                self._secret = bytes.fromhex(setting(db, "secret"))
                self.product = _read_product(db)
        except BaseException:
            self.database.close()
            raise
        self._written_at = 0
        self._product_read_at = 0
        self._signer: tuple[object, Signer] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.database.close()

    @contextmanager
    def writing(self, actor: str) -> Iterator[Transaction]:
        if self._keys_checked_at != int(self.clock()):
            self.check_keys()
        tx = None
        try:
            with self.database.writing() as db:
                tx = self._transaction(db, actor)
                yield tx
        except Problem as why:
            # The rollback has undone any record of it.
            if isinstance(why, SeatsFull) or (tx and tx.applicant):
                with self.database.writing() as db:
                    after = self._transaction(db, actor)
                    if isinstance(why, SeatsFull):
                        seats.record_shortage(after, why)
                    if tx and tx.applicant:
                        refusals.record(after, why, *tx.applicant)
            raise

    @contextmanager
    def reading(self) -> Iterator[Transaction]:
        with self.database.reading() as db:
            yield self._transaction(db, "")

    def _transaction(self, db: sa.Connection, actor: str) -> Transaction:
        """Begin work, and once a second read the product, which another process may change."""
        now = int(self.clock())
        if now != self._product_read_at:
            self.product, self._product_read_at = _read_product(db), now
        return Transaction(db, now, actor)

    def name_product(self, name: str | None, support: str | None) -> Product:
        """Change the product as `Product.changed` does, and return it."""
        with self.writing("vendor") as tx:
            before = _read_product(tx.db)
            product = before.changed(name, support)
            if product != before:
                tx.put(schema.settings, name="product", value=json.dumps(product.to_json()))
                tx.audit("product.changed", None, **product.to_json())
        self.product = product
        return product

    def signer(self) -> Signer:
        """Return the lease signer, reloading it if it or the authority key has been rotated."""
        folder, version = self.state.folder, []
        for name in (AUTHORITY, SIGNING_KEY):
            with suppress(OSError):
                status = (folder / name).stat()
                version.append((status.st_ino, status.st_mtime_ns))
        if self._signer is None or self._signer[0] != version:
            _LOG.debug("Loading the signing key from %s.", folder / SIGNING_KEY)
            self.state = State.load(folder)
            self._signer = version, self.state.load_signer()
        return self._signer[1]

    def check_keys(self, error: type[VeizikError] = InputError) -> None:
        """Follow a rotation of the authority key. Raises `error` if the folder lacks that key."""
        known = self.state.authority
        with self.database.reading() as db:
            current = setting(db, "authority")
        if (self.state.folder / NEXT_AUTHORITY_KEY).exists():
            with self.changing_keys():
                _LOG.debug("A rotation of the authority key was under way, and is over.")
        if current != known:
            self.state = State.load(self.state.folder)
            _require_authority(self.state, current, error)
        self._keys_checked_at = int(self.clock())

    @contextmanager
    def changing_keys(self) -> Iterator[None]:
        """Lock the keys, and make their files follow the database before and after the block.

        A new authority key is first saved as the next one, and takes effect when the database names
        it. So whoever takes this lock after a kill can finish that rotation, or undo it.
        """
        with locked((self.state.folder / SIGNING_KEY).parent):
            self._finish_rotation()
            yield
            self._finish_rotation()

    def _finish_rotation(self) -> None:
        if (self.state.folder / NEXT_AUTHORITY_KEY).exists():
            # The row's lock waits for a commit that a killed process has already sent.
            with self.database.writing() as db:
                current = setting(db, "authority", lock=True)
            self.state.finish_rotation(current)
        self.state = State.load(self.state.folder)

    def check_health(self) -> None:
        """Raise the error that would stop a renewal. Anyone may ask, so it writes once a second."""
        now = int(self.clock())
        self.check_keys()
        self.signer()
        if now != self._written_at:
            with self.writing("service") as tx:
                tx.take_turn("health check")
                filler = secrets.token_hex(_HEALTH_CHECK_BYTES // 2)
                tx.put(schema.settings, name="health check", value=filler)
            self._written_at = now

    def mac(self, purpose: str, text: str) -> str:
        """Return a MAC for `text` that only this service and its replicas can make."""
        message = f"{purpose}\0{text}".encode(errors="replace")
        return hmac.digest(self._secret, message, "sha256")[:16].hex()

    def verify_mac(self, purpose: str, text: str, tag: str) -> bool:
        return hmac.compare_digest(self.mac(purpose, text).encode(), tag.encode(errors="replace"))

    def sweep(self) -> None:
        """Delete expired rows, and the devices whose seats were reclaimed long enough ago."""
        for table in schema.EXPIRING:
            with self.writing("service") as tx:
                tx.db.execute(sa.delete(table).where(table.c.keep_until < tx.now))
        with self.reading() as tx:
            licence_ids = ephemeral.licences_to_sweep(tx)
        for licence_id in licence_ids:
            with self.writing("service") as tx:
                ephemeral.forget_stopped(tx, licences.find(tx, licence_id, lock=True))
        with self.writing("service") as tx:
            ephemeral.forget_reclaimed(tx)


def _read_product(db: sa.Connection) -> Product:
    return JsonReader("The product's name").parse(setting(db, "product") or "{}", Product)


def _require_authority(state: State, authority: str, error: type[VeizikError]) -> None:
    if authority != state.authority:
        raise error(
            f"The database does not belong to the authority key in {state.folder}.",
            f"After `rotate-key --authority`, copy {AUTHORITY} and {SIGNING_KEY} to each replica. "
            "Otherwise give each service its own database, and a replica the first state folder.",
        )
