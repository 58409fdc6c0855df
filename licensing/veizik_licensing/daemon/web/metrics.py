"""Collects the figures that /metrics reports. None of them names a licence or a device."""

import logging
import threading
from collections.abc import Iterator

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from veizik_base.errors import VeizikError
from veizik_base.times import DAY, HOUR
from veizik_licensing.daemon.seating import holding
from veizik_licensing.daemon.seating.occupancy import Usage
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import devices, licences

_LOG = logging.getLogger(__name__)
_CACHE_SECONDS = 15
_WITHIN = {"1h": HOUR, "1d": DAY, "30d": 30 * DAY}


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_StoredFigures(service))
        self.requests = Counter(
            "veizik_http_requests", "Requests", ["method", "route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "veizik_http_request_seconds", "Time to answer", ["route"], registry=registry
        )
        self.leases = Counter(
            "veizik_leases", "Signed leases and refusals", ["outcome"], registry=registry
        )


class _StoredFigures(Collector):
    """Counts seats and leases. That reads every device, so the result is kept for a while."""

    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, threading.Lock()
        self._read_at = 0.0
        self._gauges: list[GaugeMetricFamily] = []

    def collect(self) -> list[GaugeMetricFamily]:
        with self._lock:
            if not 0 <= self._service.clock() - self._read_at < _CACHE_SECONDS:
                self._gauges = self._read()
                self._read_at = self._service.clock()
            return self._gauges

    def _read(self) -> list[GaugeMetricFamily]:
        try:
            with self._service.reading() as tx:
                return [*_seat_gauges(tx), *_lease_gauges(tx)]
        except VeizikError as error:  # The other metrics matter most when the database is down.
            _LOG.error(error.message)
            return []


def _seat_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    query = sa.select(licences.c.seats, *holding.counts(tx, licences.c.id, licences.c.reclaim))
    query = query.outerjoin_from(licences, devices).where(_active(tx)).group_by(licences.c.id)
    usages = [Usage(*row) for row in tx.db.execute(query)]
    seats, used = sum(it.seats for it in usages), sum(it.used for it in usages)
    full = sum(it.used >= it.seats for it in usages)
    yield GaugeMetricFamily("veizik_seats", "Seats of active licences", seats)
    yield GaugeMetricFamily("veizik_seats_used", "Seats in use", used)
    yield GaugeMetricFamily("veizik_licences_full", "Active licences with no free seat", full)


def _lease_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    leases = GaugeMetricFamily(
        "veizik_device_leases", "Leases of devices that are on", labels=["kind", "state"]
    )
    expiring = GaugeMetricFamily(
        "veizik_device_leases_expiring", "Active leases that end soon", labels=["kind", "within"]
    )
    air_gapped = (devices.c.offline_until > 0) & (devices.c.offline_until >= devices.c.lease_until)
    kinds = {
        "ordinary": ~devices.c.ephemeral & ~air_gapped,
        "ephemeral": devices.c.ephemeral,
        "air_gap": air_gapped,
    }
    active = holding.lasts(tx, devices.c.lease_until)
    states = {"active": active, "grace": ~active & holding.lasts(tx, devices.c.runs_until)}
    soon = {name: active & (devices.c.lease_until <= tx.now + it) for name, it in _WITHIN.items()}
    samples = [
        (gauge, [kind, label], sa.func.count().filter(of_kind & condition))
        for gauge, conditions in ((leases, states), (expiring, soon))
        for kind, of_kind in kinds.items()
        for label, condition in conditions.items()
    ]
    query = sa.select(*(count for _, _, count in samples)).join_from(devices, licences)
    values = tx.db.execute(query.where(_active(tx), devices.c.enabled)).one()
    for (gauge, labels, _), value in zip(samples, values, strict=True):
        gauge.add_metric(labels, value)
    yield from (leases, expiring)


def _active(tx: Transaction) -> holding.Condition:
    unexpired = licences.c.expires_at.is_(None) | (licences.c.expires_at > tx.now)
    return (licences.c.status == "active") & unexpired
