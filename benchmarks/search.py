"""The time to find one licence among 50, and among 50,000, through the admin API.

    python benchmarks/search.py [--database sqlite|postgresql] [--licences N] [--rounds N]

The target is under 1.5 times as long among 50,000. Each licence has two devices. The databases have
no statistics, as after a restore.
"""

import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from harness import argument_parser, in_turns, ratio

from tests.support import postgres
from tests.support.daemon import Daemon
from tests.support.shop import Shop
from veizik.cli.console import table
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.terms import licences

FEW = 50
QUERIES = {
    "device id": "search={0:015x}0",
    "owner": "search=customer {0:06} ltd",
    "e-mail": "email=it{0}@example.com",
    "reference": "search=order-{0:06}",
    "owner of two licences": "search=group {1:06}",
}


def fill(tx, size):
    device = {"name": "workstation", "system": "Linux", "enabled": True, "offline_until": 0}
    device |= dict.fromkeys(("created_at", "last_seen", "lease_until", "runs_until"), tx.now)
    for n in range(size):
        owner, email = f"Customer {n:06} Ltd, Group {n // 2:06}", f"it{n}@example.com"
        terms = licences.Terms(owner, seats=2, email=email, reference=f"order-{n:06}")
        device["licence_id"] = licences.issue(tx, terms, str(n), "").id
        tx.db.execute(sa.insert(schema.devices), [{**device, "id": f"{n:015x}{i}"} for i in (0, 1)])


def find(shop, query, size):
    n, start = random.randrange(size), time.perf_counter()
    found = shop("GET", f"/licences?{query.format(n, n // 2)}")["licences"]
    seconds = time.perf_counter() - start
    assert f"order-{n:06}" in [licence["reference"] for licence in found]
    return seconds


def measure(kind, many, rounds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(postgres.running()) if kind != "sqlite" else None
        shops = {}
        for size in (FEW, many):
            daemon = stack.enter_context(
                Daemon(folder / str(size), server and server.new_database())
            )
            daemon.do(fill, size)
            shops[size] = Shop(daemon)
        for name, query in QUERIES.items():
            finds = {size: partial(find, shop, query, size) for size, shop in shops.items()}
            small, large = in_turns(finds, rounds).values()
            medians = (f"{statistics.median(it) * 1000:.1f} ms" for it in (small, large))
            yield kind, name, *medians, f"{ratio(large, small):.2f}"


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--database", choices=("sqlite", "postgresql"))
    parser.add_argument("--licences", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    kinds = [options.database] if options.database else ["sqlite", "postgresql"]
    rows = [row for kind in kinds for row in measure(kind, options.licences, options.rounds)]
    table(rows, ("Database", "By", f"Among {FEW}", f"Among {options.licences:,}", "Ratio"))


if __name__ == "__main__":
    main()
