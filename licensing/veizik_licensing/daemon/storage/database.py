"""One interface covers SQLite and PostgreSQL. A commit is on the disk when it returns."""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from veizik_base.errors import MachineError, UnavailableError, UsageError
from veizik_base.times import MINUTE
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.turns import Turns

# Replicas' clocks may differ by this much. A stored time further ahead came from a wrong clock.
CLOCK_SPREAD = 10 * MINUTE

_LOG = logging.getLogger(__name__)
# PostgreSQL ends a transaction that is silent for this long, which frees a frozen replica's locks.
_IDLE_SECONDS = 5
_BULK_IDLE_SECONDS = 5 * MINUTE
_SQLITE_WAIT_SECONDS = 30
_SET_LIMITS = (
    "SET LOCAL idle_in_transaction_session_timeout = '{0}s'; SET LOCAL lock_timeout = '{1}s'"
)
_MIGRATION_LOCK = 0x7665697A696B
_DISK_FAULTS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")


class DatabaseError(UnavailableError):
    """The database failed. The message never holds a statement's values."""


@dataclass(frozen=True)
class Transaction:
    """An open transaction, with the time at which it began and the actor for the audit log."""

    db: sa.Connection
    now: int
    actor: str
    # The licence's id, and the id and name of a device that asks to join it. If the transaction
    # then ends in a refusal, that is recorded after the rollback.
    applicant: list[str] = field(default_factory=list)

    def audit(self, action: str, licence_id: str | None, **detail: object) -> None:
        entry = {"at": self.now, "licence_id": licence_id, "actor": self.actor, "action": action}
        self.db.execute(sa.insert(schema.audit), {**entry, "detail": json.dumps(detail)})

    def take_turn(self, licence_id: str) -> None:
        """Call this before writing a licence's rows. Raises `Problem` if others have stalled."""
        if take := self.db.get_execution_options().get("take_turn"):
            take(licence_id)

    def upsert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        return _upsert(self.db.dialect.name, table)

    def put(self, table: sa.Table, **values: object) -> None:
        """Insert a row, or update the row that has its primary key."""
        insert = self.upsert(table).values(values)
        self.db.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=values))

    def insert_new(self, table: sa.Table, **values: object) -> bool:
        """Insert a row, or return False if its key is taken.

        If another transaction is adding the same key, this waits for that transaction to end.
        """
        added = self.db.execute(_insert_new(self.db.dialect.name, table), values)
        return added.first() is not None


def _upsert(dialect: str, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


@cache
def _insert_new(dialect: str, table: sa.Table) -> sa.Executable:
    return _upsert(dialect, table).on_conflict_do_nothing().returning(table.columns[0])


def setting(db: sa.Connection, name: str, *, lock: bool = False) -> str:
    query = sa.select(schema.settings.c.value).where(schema.settings.c.name == name)
    return db.scalar(query.with_for_update() if lock else query) or ""


def digest(*parts: str) -> str:
    """Hash a random secret for storage. It is too long to guess, so a fast hash is enough."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Database:
    def __init__(self, location: Path | str) -> None:
        """Use the SQLite file or the PostgreSQL address at `location`."""
        self.is_sqlite = isinstance(location, Path)
        self._engine = _sqlite(location) if isinstance(location, Path) else _postgres(location)
        # SQLite waits for its lock by sleeping and retrying. This lock is quicker and fairer.
        self._writer = threading.Lock()
        self._turns = Turns(longest_wait=_IDLE_SECONDS - 1)

    def writing(self, *, bulk: bool = False) -> AbstractContextManager[sa.Connection]:
        """Begin a transaction. A `bulk` one, such as a migration, may wait for minutes."""
        return self._writing_sqlite() if self.is_sqlite else self._writing_postgres(bulk)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Yield a snapshot, which blocks no writer."""
        with self._connection() as db:
            if self.is_sqlite:
                db.exec_driver_sql("BEGIN")
            else:
                db.execution_options(isolation_level="REPEATABLE READ")
            yield db

    def migrate(self) -> None:
        with self.reading() as db:
            found = None
            if sa.inspect(db).has_table("alembic_version"):
                found = db.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if found == schema.REVISION:
            return
        if found and found > schema.REVISION:
            raise UnavailableError(
                f"The database is at revision {found}; this veizik reads up to {schema.REVISION}.",
                "Upgrade veizik.",
            )
        from alembic import command, config

        _LOG.debug("Migrating the database from revision %s to %s.", found, schema.REVISION)
        folder = str(Path(__file__).with_name("migrations"))
        settings = config.Config()
        settings.set_main_option("script_location", folder.replace("%", "%%"))
        with self.writing(bulk=True) as db:
            if not self.is_sqlite:
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            settings.attributes["connection"] = db
            command.upgrade(settings, "head")

    @contextmanager
    def _writing_sqlite(self) -> Iterator[sa.Connection]:
        if not self._writer.acquire(timeout=_SQLITE_WAIT_SECONDS):
            message = f"The database {self._engine.url.database} is busy."
            raise DatabaseError(message, "Look for a stopped process that has it open.")
        try:
            with self._connection() as db:
                db.exec_driver_sql("BEGIN IMMEDIATE")
                yield db
                db.commit()
        finally:
            self._writer.release()

    @contextmanager
    def _writing_postgres(self, bulk: bool) -> Iterator[sa.Connection]:
        idle = _BULK_IDLE_SECONDS if bulk else _IDLE_SECONDS
        with self._turns.for_transaction() as take_turn, self._connection() as db:
            if bulk:
                driver: Any = db.connection.driver_connection
                driver.answer_seconds = 4 * idle
                db.detach()  # The pool must not hand out so patient a connection.
            db.exec_driver_sql(_SET_LIMITS.format(idle, 2 * idle))
            yield db.execution_options(take_turn=take_turn)
            db.commit()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as db:
                yield db
        except sa.exc.SQLAlchemyError as cause:
            original = getattr(cause, "orig", None) or cause
            reason = str(original).strip().partition("\n")[0]
            url = self._engine.url
            name = url.database if self.is_sqlite else f"{url.database} on {url.host or 'a socket'}"
            message = f"The database {name} failed: {reason}."
            if getattr(original, "sqlite_errorname", "").startswith(_DISK_FAULTS):
                hint = "Check its folder's free space, owner and permissions, then try again."
                raise MachineError(message, hint) from cause
            hint = "Check that it is running, can be written and has free space."
            raise DatabaseError(message, hint) from cause


def _sqlite(path: Path) -> sa.Engine:
    # Closing any descriptor of an open database would drop this process's locks on it.
    if not path.exists():
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path.absolute())),
        connect_args={"timeout": _SQLITE_WAIT_SECONDS, "isolation_level": None},
        max_overflow=-1,
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres(address: str) -> sa.Engine:
    example = "Give postgresql://USER@HOST/NAME, or leave --database out to use SQLite."
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError) as cause:
        raise UsageError("That is not a database address.", example) from cause
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise UsageError("That is not a PostgreSQL address.", example)
    try:
        from veizik_licensing.daemon.storage.postgres import Connection

        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={} if "connect_timeout" in url.query else {"connect_timeout": 10},
            pool_size=10,
            max_overflow=5,
            pool_timeout=10,
            pool_pre_ping=True,  # A restart of the server ends every connection.
            pool_recycle=600,  # Firewalls drop idle connections silently.
            hide_parameters=True,
        )
    except ImportError as cause:
        raise UsageError(
            "PostgreSQL needs the psycopg driver.", "Run `pip install 'veizik[postgres]'`."
        ) from cause

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: object, record: object, arguments: Any, options: Any) -> Connection:
        return Connection.connect(*arguments, **options)

    return engine
