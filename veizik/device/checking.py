"""Fetches the publisher's index after a renewal, to learn of withdrawals and updates."""

import json
import logging
import shutil
import time

from veizik.device.news import Due, Latest, News, Update, Withdrawals
from veizik.site.home import Home
from veizik_base.errors import MachineError, VeizikError
from veizik_base.locks import locked
from veizik_base.timeouts import within
from veizik_installer import updates
from veizik_installer.store import Origin, Store

_LOG = logging.getLogger(__name__)


def check_source(home: Home, root_sha256: str, seconds: float) -> None:
    """Check within `seconds`. After a failure, which is only logged, the check stays due."""
    try:
        within(seconds, lambda: _check(home, root_sha256))
    except (VeizikError, OSError, ValueError) as error:
        _LOG.debug("The source was not checked, and will be tried again: %s", error)


def _check(home: Home, root_sha256: str) -> None:
    news, store = News(home, root_sha256), Store(home.data)
    origin = store.origin()
    if origin is None or origin.root_sha256 != root_sha256:
        _LOG.debug("This machine now installs from another publisher.")
        return
    # Every account reads the news of a system install, but must not be able to hold its lock.
    with locked(news.folder / "private" if home.system else news.folder):
        due, unrecorded = news.due or Due(), Withdrawals()
        found = None
        # Root could write to the system install from here, but with a umask that shuts others out.
        if not home.read_only:
            try:
                found = updates.check(store)
            except MachineError as error:
                _LOG.debug("The check is made on a copy of the records. %s", error.message)
        if found is None:
            store = _copy_records(store, origin, Store(news.folder / "store"))
            found = updates.check(store)
            unrecorded = _withdrawals(store, origin)
        waiting = [Update(it.key, it.installed, it.offered) for it in found.models if it.offered]
        if found.engine and (installed := store.installed()):
            waiting.insert(0, Update("", installed.pack.version, found.engine.version))
        version = _index_version(store, origin)
        news.record(Latest(version, int(time.time()), tuple(waiting), unrecorded), due)


def _copy_records(store: Store, origin: Origin, copy: Store) -> Store:
    """Copy what a check needs from a store that this account may not change.

    The copy keeps its own TUF metadata while that is the newer, so that it still detects a replay.
    """
    theirs, ours = store.publisher(origin.root_sha256), copy.publisher(origin.root_sha256)
    if _index_version(store, origin) > _index_version(copy, origin):
        shutil.rmtree(ours.trust, ignore_errors=True)
        for path in filter(lambda it: not it.is_symlink(), theirs.trust.rglob("*.json")):
            target = ours.trust / path.relative_to(theirs.trust)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes())
    if record := theirs.read():
        ours.write(record)
    copy.set_origin(origin)
    return copy


def _withdrawals(store: Store, origin: Origin) -> Withdrawals:
    record = store.publisher(origin.root_sha256).read()
    return Withdrawals.of(record) if record else Withdrawals()


def _index_version(store: Store, origin: Origin) -> int:
    """Return the version of the targets metadata that TUF last accepted, or 0 if none is here."""
    try:
        targets = (store.publisher(origin.root_sha256).trust / "targets.json").read_bytes()
        return int(json.loads(targets)["signed"]["version"])
    except (OSError, ValueError, LookupError, TypeError):
        return 0
