"""Stores the versions that devices report, and counts those in use."""

import json
import logging
from collections import Counter
from typing import Any

import msgspec
import sqlalchemy as sa

from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import devices
from veizik_licensing.daemon.terms import licences
from veizik_licensing.versions import Versions

_LOG = logging.getLogger(__name__)
_KINDS = ("veizik", "engine", "model")


def stored_form(report: object) -> str:
    """Return a report as text that is equal for equal reports, or "" if there is no valid one.

    A bad report must not cost a device its lease, so it counts as none.
    """
    if report is None:
        return ""
    try:
        return msgspec.json.encode(msgspec.convert(report, Versions), order="sorted").decode()
    except (msgspec.ValidationError, UnicodeError):
        _LOG.debug("A device's report of its versions is not valid, so it is ignored.")
        return ""


def in_use(tx: Transaction, seen_within: int, reference: str | None = None) -> dict[str, Any]:
    """Count each version among the devices that are on and were seen in that many seconds."""
    query = sa.select(devices.c.versions, sa.func.count()).group_by(devices.c.versions)
    query = query.where(devices.c.enabled, devices.c.last_seen >= tx.now - seen_within)
    if reference:
        query = query.where(devices.c.licence_id == licences.find(tx, reference).id)
    reports: dict[str, int] = {row[0]: row[1] for row in tx.db.execute(query)}
    counts: Counter[tuple[str, str, str]] = Counter()
    for text, number in reports.items():
        report = json.loads(text or "{}")
        for kind in report.keys() & {"veizik", "engine"}:
            counts[kind, kind, report[kind]] += number
        for key, version in report.get("models", {}).items():
            counts["model", key, version] += number
    ordered = sorted(counts, key=lambda it: (_KINDS.index(it[0]), it[1], -counts[it], it[2]))
    return {
        "devices": sum(reports.values()),
        "unreported": reports.get("", 0),
        "versions": [
            {"kind": kind, "name": name, "version": version, "devices": counts[kind, name, version]}
            for kind, name, version in ordered
        ],
    }
