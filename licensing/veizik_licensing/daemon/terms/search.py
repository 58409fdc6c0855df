"""An index of licences' owners, addresses and references, so that no search reads every licence.

Its keys are bytes, which sort alike on both databases. A search is then one range of keys.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from veizik_licensing.daemon.folding import searchable
from veizik_licensing.daemon.storage.schema import devices, refusals, search_keys

_INDEXED = ("owner", "email", "reference")
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_MAX_KEY_BYTES = 400  # PostgreSQL limits a key's length, and some characters fold to many.


def add(db: sa.Connection, licences: Iterable[Mapping[Any, Any]]) -> None:
    """Index rows of `licences`."""
    if rows := [{"key": key, "licence_id": it["id"]} for it in licences for key in _keys(it)]:
        db.execute(sa.insert(search_keys), rows)


def update(db: sa.Connection, licence_id: str, terms: Mapping[str, Any]) -> None:
    db.execute(sa.delete(search_keys).where(search_keys.c.licence_id == licence_id))
    add(db, [{**terms, "id": licence_id}])


def find(db: sa.Connection, filters: Mapping[str, str | None]) -> set[str] | None:
    """Return the ids of the licences that pass all the filters, or None if none is given.

    `owner`, `email` and `device` must match whole, in any letter case. `search` is any of those,
    a licence's id, or text that starts at a word of an owner, an address or a reference.
    """
    found = [_passing(db, name, text) for name, text in filters.items() if text is not None]
    return set.intersection(*found) if found else None


def with_device(db: sa.Connection, text: str) -> dict[str, int]:
    """Return the ids of the licences that have or have refused a device, and when it last asked."""
    wanted = text.strip().lower()
    if not wanted.isalnum():
        return {}
    seen = sa.select(devices.c.licence_id, devices.c.last_seen).where(devices.c.id == wanted)
    refused = sa.select(*refusals.c["licence_id", "at"]).where(refusals.c.device_id == wanted)
    return dict(sorted(map(tuple, db.execute(sa.union_all(seen, refused)))))


def _passing(db: sa.Connection, name: str, text: str) -> set[str]:
    key, ids = search_keys.c.key, sa.select(search_keys.c.licence_id)
    if name == "device":
        return set(with_device(db, text))
    if name != "search":
        return set(db.scalars(ids.where(key == _whole(name, text))))
    start = b" ".join(_words(text))[:_MAX_KEY_BYTES]
    found = db.scalars(ids.where(key.between(start, start + b"\xff"))).all() if start else ()
    return {*found, *with_device(db, text), *_passing(db, "id", text)}


def _keys(licence: Mapping[str, Any]) -> set[bytes]:
    """Return each term whole, and from each of its words to its end."""
    keys = {_whole("id", licence["id"])}
    for name in filter(licence.get, _INDEXED):
        words = _words(licence[name])
        keys.add(_whole(name, licence[name]))
        keys.update(b" ".join(words[start:])[:_MAX_KEY_BYTES] for start in range(len(words)))
    return keys


def _whole(name: str, text: str) -> bytes:
    plain = unicodedata.normalize("NFC", text.strip().casefold())
    return f"={name} {plain}".encode(errors="replace")


def _words(text: str) -> list[bytes]:
    return [word.encode() for word in _WORD.findall(searchable(text))]
