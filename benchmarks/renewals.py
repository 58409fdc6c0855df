"""Lease renewals a second on one daemon, against a bare FastAPI route that writes one row.

    python benchmarks/renewals.py [--database sqlite|postgresql] [--requests N] [--rounds N]

The targets are at least a quarter of the bare rate, and under 20% slower at 100,000 devices than at
10,000. A renewal is all that a device sends: a new connection, the request that fetches a DPoP
nonce, and the one that gets the lease. The bare route gets a new connection and one request. Both
wait for the disk. The load is eight clients on this machine, with their proofs signed beforehand.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa
import uvicorn
import uvloop
from fastapi import FastAPI

from tests.support import postgres
from tests.support.daemon import daemon_process
from veizik.cli.console import table
from veizik_licensing.daemon.access import proofs
from veizik_licensing.daemon.seating import versions
from veizik_licensing.daemon.service import Service, initialise
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Database
from veizik_licensing.daemon.terms import licences
from veizik_licensing.device.client import make_proof
from veizik_manifests.keys import PrivateKey, PublicKey

SIZES = (10_000, 100_000)
DEVICES_PER_LICENCE = 10
CLIENTS = 8
VERSIONS = {"veizik": "1.0.0", "engine": "1.2.0", "models": {"acme-chat": "2.0.0"}}


def post(path, proof=None):
    body = json.dumps({"nonce": "n" * 22, "clock": int(time.time()), "versions": VERSIONS})
    lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", "Content-Type: application/json"]
    lines += [f"Content-Length: {len(body)}", *([f"DPoP: {proof}"] if proof else [])]
    return "\r\n".join([*lines, "", body]).encode()


async def load(port, visits):
    """Send each visit's requests on one connection. Return visits a second, and their times."""
    waiting, seconds = iter(visits), []

    async def client():
        for requests in waiting:
            start = time.perf_counter()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            for request in requests:
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            writer.close()
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(body)
            seconds.append(time.perf_counter() - start)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return len(seconds) / (time.perf_counter() - start), seconds


def serve_bare(listener, location):
    database, app = Database(location), FastAPI()
    rows = sa.Table("rows", sa.MetaData(), sa.Column("at", sa.Float))
    insert = sa.insert(rows)
    with database.writing() as db:
        rows.create(db)

    @app.post("/")
    def write():
        with database.writing() as db:
            db.execute(insert, {"at": time.time()})
        return {}

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


@contextmanager
def bare(location):
    """Run the bare route. Yield its port, and a function that makes visits."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=serve_bare, args=(listener, location)
        )
        process.start()
        try:
            yield listener.getsockname()[1], lambda count: [[post("/")]] * count
        finally:
            process.terminate()
            process.join()


def fill(service, size):
    """Add the devices in bulk, and return their keys."""
    keys, rng = [PrivateKey.generate() for _ in range(size)], random.Random(size)
    with service.writing("benchmark") as tx:
        terms = licences.Terms("Owner", seats=DEVICES_PER_LICENCE).as_row()
        terms |= {"password_hash": "", "status": "active", "created_at": tx.now}
        ids = [f"lic_{rng.getrandbits(48):012x}" for _ in range(size // DEVICES_PER_LICENCE)]
        tx.db.execute(
            sa.insert(schema.licences), [{"id": i, "key_digest": i, **terms} for i in ids]
        )
        seats = [(ids[n % len(ids)], f"{rng.getrandbits(64):016x}") for n in range(size)]
        device = {"name": "workstation", "system": "Linux", "enabled": True, "offline_until": 0}
        device["versions"] = versions.stored_form(VERSIONS)
        device |= dict.fromkeys(("created_at", "last_seen", "lease_until", "runs_until"), tx.now)
        tx.db.execute(
            sa.insert(schema.devices), [{"licence_id": a, "id": b, **device} for a, b in seats]
        )
        used = {"last_used": tx.now, "runs_until": tx.now}
        thumbprints = (proofs.thumbprint_of(PublicKey.of(key)) for key in keys)
        rows = [
            {"thumbprint": thumbprint, "licence_id": a, "device_id": b, **used}
            for thumbprint, (a, b) in zip(thumbprints, seats, strict=True)
        ]
        tx.db.execute(sa.insert(schema.device_keys), rows)
        tx.db.execute(sa.text("ANALYZE"))
    return keys


@contextmanager
def daemon(state, database, size):
    initialise(state, database)
    with Service(state) as service:
        keys = fill(service, size)

        def visits(count):
            url, nonce = "http://127.0.0.1/v1/lease", proofs.current_nonce(service)
            first = post("/v1/lease", make_proof(keys[0], "POST", url, ""))
            chosen = random.sample(keys, count)
            return [[first, post("/v1/lease", make_proof(k, "POST", url, nonce))] for k in chosen]

        with daemon_process(state) as process:
            yield int(process.url.rpartition(":")[2]), visits


def measure(kind, requests, rounds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(postgres.running(fsync=True)) if kind != "sqlite" else None
        location = server.new_database() if server else folder / "bare.sqlite"
        cases = {"bare route": stack.enter_context(bare(location))}
        for size in SIZES:
            running = daemon(folder / str(size), server and server.new_database(), size)
            cases[f"{size:,} devices"] = stack.enter_context(running)
        results = {name: [] for name in cases}
        # Taking turns spreads any drift evenly. The first round only warms up.
        for count in (200, *[requests] * rounds):
            for name, (port, visits) in cases.items():
                results[name].append(uvloop.run(load(port, visits(count))))
    rates = {name: statistics.median(r for r, _ in runs[1:]) for name, runs in results.items()}
    baseline, small, large = rates.values()
    for name, runs in results.items():
        p99 = statistics.quantiles([s for _, seconds in runs[1:] for s in seconds], n=100)[-1]
        change = f"{large / small - 1:+.0%}" if name == list(rates)[-1] else ""
        share = f"{rates[name] / baseline:.2f}"
        yield kind, name, f"{rates[name]:,.0f}", f"{p99 * 1000:.0f} ms", share, change


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database", choices=("sqlite", "postgresql"))
    parser.add_argument("--requests", type=int, default=1000, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    kinds = [options.database] if options.database else ["sqlite", "postgresql"]
    if "postgresql" in kinds and not postgres.programs():
        parser.error("PostgreSQL is not installed: install it, or give --database sqlite")
    rows = [row for kind in kinds for row in measure(kind, options.requests, options.rounds)]
    table(rows, ("Database", "Case", "A second", "99th percentile", "Of bare", "Against 10,000"))


if __name__ == "__main__":
    main()
