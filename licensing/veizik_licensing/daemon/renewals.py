"""Renewals, which are nearly all of the load. None is answered before it is committed."""

from __future__ import annotations

import asyncio

from anyio import to_thread

from veizik_licensing.daemon import leases
from veizik_licensing.daemon.database import Work
from veizik_licensing.daemon.leases import Ask
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.proofs import Proof
from veizik_licensing.daemon.service import Service
from veizik_licensing.lease import Lease, Refusal

Outcome = Lease | Refusal | Exception

_LARGEST_BATCH = 100


class Renewals:
    """SQLite has one writer, so the renewals that are waiting share a transaction and a flush.

    On PostgreSQL each has its own, since batches from two replicas could deadlock.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: list[tuple[Proof, Ask, asyncio.Future[Outcome]]] = []
        self._writer: asyncio.Task[None] | None = None

    async def renew(self, proof: Proof, ask: Ask) -> Lease | Refusal:
        if not self._service.database.is_sqlite:
            return await to_thread.run_sync(self._alone, proof, ask)
        future: asyncio.Future[Outcome] = asyncio.Future()
        self._waiting.append((proof, ask, future))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain())
        outcome = await future
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _alone(self, proof: Proof, ask: Ask) -> Lease | Refusal:
        with self._service.writing("device") as work:
            if lease := _in_place(work, proof, ask):
                return lease
        # A new transaction, because the licence must be locked before the device.
        with self._service.writing("device") as work:
            return leases.renew(work, ask)

    async def _drain(self) -> None:
        while batch := self._waiting[:_LARGEST_BATCH]:
            del self._waiting[:_LARGEST_BATCH]
            try:
                outcomes = await to_thread.run_sync(self._together, [item[:2] for item in batch])
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, _, future), outcome in zip(batch, outcomes, strict=True):
                if not future.cancelled():
                    future.set_result(outcome)

    def _together(self, batch: list[tuple[Proof, Ask]]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with self._service.writing("device") as work:
            for proof, ask in batch:
                try:
                    outcomes.append(_in_place(work, proof, ask) or leases.renew(work, ask))
                except Problem as problem:  # Raised before anything is written.
                    outcomes.append(problem)
        return outcomes


def _in_place(work: Work, proof: Proof, ask: Ask) -> Lease | None:
    holder = leases.require_holder(work, proof.thumbprint)
    proof.spend(work)
    return leases.renew_in_place(work, holder, ask)
