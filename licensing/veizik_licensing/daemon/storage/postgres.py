"""Connects to PostgreSQL, and stops waiting for a server that does not answer."""

import time
from typing import Any

import psycopg
from psycopg.abc import RV, PQGen


class Connection(psycopg.Connection[Any]):
    """A frozen server enforces none of its own timeouts, and its kernel keeps TCP alive."""

    answer_seconds: float = 20  # This is longer than a statement may wait for a lock.

    def wait(self, gen: PQGen[RV], *args: Any, **options: Any) -> RV:
        return super().wait(self._until_deadline(gen), *args, **options)

    def _until_deadline(self, steps: PQGen[RV]) -> PQGen[RV]:
        """psycopg resumes this several times a second, even while the socket is silent."""
        deadline = time.monotonic() + self.answer_seconds
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = steps.send(ready)
        except StopIteration as done:
            result: RV = done.value
            return result
        self.close()
        raise psycopg.OperationalError(f"it did not answer in {self.answer_seconds:g} seconds")
