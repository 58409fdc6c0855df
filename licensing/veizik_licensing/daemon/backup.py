"""A backup is one SQLite file: a snapshot of either kind of database, with the service's keys."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from veizik_base.disk import remove
from veizik_base.errors import InputError, UsageError, explaining, reading
from veizik_base.files import producing, write_atomically
from veizik_base.platform.locks import locked
from veizik_base.schema import JsonReader, canonical_json
from veizik_licensing.daemon import state
from veizik_licensing.daemon.audit import events
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.state import Settings, State
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Database, DatabaseError, Transaction, setting
from veizik_licensing.daemon.vendor import audit_log
from veizik_licensing.protocol import read_authority_key

_FORMAT = 1
_HEADER = "backup.json"
_KEY_FILES = {state.AUTHORITY: 0o644, state.SIGNING_KEY: 0o600, state.AUTHORITY_KEY: 0o600}
_FILES = sa.Table(
    "backup_files",
    sa.MetaData(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
)
# Parents come before the tables that refer to them. Sign-ins and codes are not backed up.
_TABLES = (
    schema.settings,
    schema.licences,
    schema.search_keys,
    schema.refusals,
    schema.plans,
    schema.trial_devices,
    schema.password_links,
    schema.devices,
    schema.device_keys,
    schema.copies,
    schema.counters,
    schema.enrolment_tokens,
    schema.audit,
    schema.admin_tokens,
    schema.replies,
)
_BATCH_ROWS = 5000


def back_up(service: Service, output: Path) -> dict[str, int]:
    """Write a backup, even while the service runs. Return the number of rows in each table."""
    folder = service.state.folder
    service.state.check_output(output)
    service.signer()
    authority = service.state.authority
    files = {name: (folder / name).read_bytes() for name in _KEY_FILES if (folder / name).exists()}
    files[_HEADER] = canonical_json({"format": _FORMAT, "public_url": service.state.public_url})
    with producing(output, 0o600) as partial, closing(Database(partial)) as copy:
        copy.migrate()
        with service.database.reading() as source, copy.writing() as target:
            if setting(source, "authority") != authority:
                raise UsageError("The authority key has just been replaced.", "Back up again.")
            _FILES.create(target)
            rows = [{"name": name, "content": content} for name, content in files.items()]
            target.execute(sa.insert(_FILES), rows)
            _copy_tables(source, target)
            return _count_rows(target)


def restore(backup: Path, folder: Path, database: str | None, now: int) -> dict[str, int]:
    """Make a new state folder from a backup, and return the number of rows in each table.

    It can be repeated after a kill. Raises `UsageError` if the folder or the database is in use.
    """
    in_use = UsageError(f"{folder} already holds a licence service.", "Name a new folder.")
    with locked(folder):
        if (folder / state.SETTINGS).exists():
            raise in_use
        # The backup may need migrating, which must not touch the original.
        with _scratch_copy(backup, folder) as (copy, sha256), closing(Database(copy)) as saved:
            header, files = _read_files(saved, backup)
            kept = folder / state.AUTHORITY_KEY
            if kept.exists() and kept.read_bytes() != files.get(state.AUTHORITY_KEY):
                raise in_use
            saved.migrate()
            with closing(Database(database or folder / state.SQLITE)) as fresh:
                counts = _fill(fresh, saved, sha256, now)
        (folder / state.SIGNING_KEY).parent.mkdir(mode=0o700, exist_ok=True)
        for name, mode in _KEY_FILES.items():
            if name in files:
                write_atomically(folder / name, files[name], mode)
        authority = read_authority_key(folder / state.AUTHORITY)
        State(folder, authority, database, header.public_url).save()
    return counts


def _fill(fresh: Database, saved: Database, sha256: str, now: int) -> dict[str, int]:
    """Copy a backup's rows, unless an earlier attempt did so and nothing has changed since."""
    fresh.migrate()
    with saved.reading() as source, fresh.writing(bulk=True) as target:
        tx = Transaction(target, now, "vendor")
        if not target.execute(sa.select(schema.settings)).first():
            _copy_tables(source, target)
            if not fresh.is_sqlite:
                last = sa.func.coalesce(sa.func.max(schema.audit.c.id), 1)
                target.execute(sa.select(sa.func.setval("audit_id_seq", last)))
            # Devices have renewed since the backup, and must not be taken for their own copies.
            target.execute(sa.update(schema.device_keys).values(series=""))
            events.skip_ahead(tx)
            tx.audit("service.restored", None, backup_sha256=sha256)
        elif [it["detail"] for it in audit_log(tx, None, 1)] != [{"backup_sha256": sha256}]:
            hint = "Name an empty one, or for SQLite, a new folder."
            raise UsageError("That database is in use.", hint)
        return _count_rows(source)


@contextmanager
def _scratch_copy(backup: Path, folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield a private copy and its digest. Any copy that a killed restore left is removed."""
    scratch = folder / ".restoring"
    copy = scratch / "backup.sqlite"
    with reading(f"the backup {backup}"):
        original = backup.open("rb")
    try:
        with original, explaining(f"copy {backup} to {scratch}"):
            remove(scratch)
            scratch.mkdir(0o700)
            with copy.open("w+b") as file:
                shutil.copyfileobj(original, file)
                file.seek(0)
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        yield copy, sha256
    finally:
        remove(scratch)


def _read_files(saved: Database, backup: Path) -> tuple[Settings, dict[str, bytes]]:
    hint = "Use a file that `veizik licensing backup` wrote."
    damaged = InputError(f"{backup} is damaged, or is not a backup.", hint)
    try:
        with saved.reading() as db:
            intact = db.exec_driver_sql("PRAGMA quick_check").scalar() == "ok"
            files = {row.name: row.content for row in db.execute(sa.select(_FILES))}
    except DatabaseError as cause:
        raise damaged from cause
    if not intact or not {_HEADER, state.AUTHORITY, state.SIGNING_KEY} <= files.keys():
        raise damaged
    reader = JsonReader(str(backup), InputError, hint)
    return reader.parse(files[_HEADER], Settings, newest=_FORMAT), files


def _copy_tables(source: sa.Connection, target: sa.Connection) -> None:
    for table in _TABLES:
        rows = source.execute(sa.select(table).execution_options(yield_per=_BATCH_ROWS))
        for batch in rows.mappings().partitions():
            target.execute(sa.insert(table), [dict(row) for row in batch])


def _count_rows(db: sa.Connection) -> dict[str, int]:
    count = sa.select(sa.func.count())
    return {table.name: db.execute(count.select_from(table)).scalar_one() for table in _TABLES}
