"""The service's metrics of seats and leases."""

import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from tests.support.enrolment import enrolled, new_token
from veizik_base.times import DAY, HOUR
from veizik_licensing.daemon import vendor


def scrape(daemon, http):
    text = http.get(f"{daemon.url}/metrics", timeout=60).text
    return {
        (sample.name.removeprefix("veizik_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if family.name.startswith(("veizik_seats", "veizik_licences", "veizik_device"))
    }


def test_metrics_count_the_seats_and_leases_of_active_licences(daemon, http):
    empty = scrape(daemon, http)
    daemon.clock.now += HOUR
    key, suspended = daemon.issue(seats=4), daemon.issue(seats=50)
    daemon.issue(seats=10)
    daemon.add_device(suspended, "stopped")
    daemon.do(vendor.set_status, suspended, "suspended")
    daemon.add_device(key, "ends in two hours", ago=7 * DAY - 2 * HOUR)
    daemon.add_device(key, "in grace", ago=8 * DAY)
    daemon.add_device(key, "lab", offline_seconds=365 * DAY)
    enrolled(daemon, new_token(daemon, key, ephemeral=True))
    figures = scrape(daemon, http)
    assert figures.keys() == empty.keys()
    assert {name: value for name, value in figures.items() if value} == {
        ("seats",): 14,
        ("seats_used",): 4,
        ("licences_full",): 1,
        ("device_leases", "ordinary", "active"): 1,
        ("device_leases", "ordinary", "grace"): 1,
        ("device_leases", "ephemeral", "active"): 1,
        ("device_leases", "air_gap", "active"): 1,
        ("device_leases_expiring", "ordinary", "1d"): 1,
        ("device_leases_expiring", "ordinary", "30d"): 1,
        **{("device_leases_expiring", "ephemeral", it): 1 for it in ("1h", "1d", "30d")},
    }


def test_other_metrics_outlast_a_broken_database(simple, http):
    simple.do(lambda tx: tx.db.execute(sa.text("ALTER TABLE devices RENAME TO lost")))
    text = http.get(f"{simple.url}/metrics", timeout=60).text
    assert "veizik_http_requests" in text
    assert "veizik_seats" not in text
