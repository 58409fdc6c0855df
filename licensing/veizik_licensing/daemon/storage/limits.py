"""Rate limits slow down guessing. They are counted in the database, so replicas share them.

No limit applies to a device's key, so guessing never stops a lease from renewing.
"""

import ipaddress

import sqlalchemy as sa

from veizik_base.times import MINUTE, show_span
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.storage.database import CLOCK_SPREAD, Transaction, digest
from veizik_licensing.daemon.storage.schema import counters


class Limit:
    """A counter that allows `maximum` attempts in the `seconds` after the first one."""

    def __init__(self, *subject: str, maximum: int, seconds: int = 15 * MINUTE) -> None:
        self.name, self.maximum, self.seconds = digest(*subject), maximum, seconds

    def seconds_left(self, tx: Transaction) -> int:
        """Return the seconds until the limit lifts, or 0 if it has not been reached."""
        reached = (counters.c.name == self.name) & (counters.c["count"] >= self.maximum)
        query = sa.select(counters.c.keep_until).where(reached, ~self._expired(tx))
        until: int = tx.db.scalar(query) or tx.now
        return until - tx.now

    def check(self, tx: Transaction) -> None:
        """Raise `Problem` if the limit has been reached."""
        if seconds := self.seconds_left(tx):
            message = "There have been too many attempts."
            hint = f"Try again in {show_span(seconds)}."
            raise Problem(429, "too_many_attempts", message, hint, {"Retry-After": str(seconds)})

    def is_first(self, tx: Transaction) -> bool:
        """Count an attempt, and return whether it is the first in its period, on any replica."""
        return not self.seconds_left(tx) and self.count(tx) == 1

    def count(self, tx: Transaction) -> int:
        """Count an attempt, and return how many there have been in this period."""
        expired, until = self._expired(tx), tx.now + self.seconds
        insert = tx.upsert(counters).values(name=self.name, count=1, keep_until=until)
        counted = {
            "count": sa.case((expired, 1), else_=counters.c["count"] + 1),
            "keep_until": sa.case((expired, until), else_=counters.c.keep_until),
        }
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=counted)
        return int(tx.db.execute(upsert.returning(counters.c["count"])).scalar_one())

    def _expired(self, tx: Transaction) -> sa.ColumnElement[bool]:
        """Select a count whose time is over, or that began while the clock was ahead."""
        return ~counters.c.keep_until.between(tx.now + 1, tx.now + self.seconds + CLOCK_SPREAD)

    def clear(self, tx: Transaction) -> None:
        tx.db.execute(sa.delete(counters).where(counters.c.name == self.name))


def network_of(address: str) -> str:
    """Return what an address is counted as. For IPv6 that is its /64, which is one subscriber."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))
