"""Stops a publisher whose clock is wrong, because metadata expires by the clock that signs it."""

from datetime import datetime, timedelta

from veizik_base.errors import MachineError
from veizik_base.times import show_time

_TOLERANCE = timedelta(days=1)


def check_not_before(now: datetime, signed_at: datetime, where: str) -> None:
    """Raise MachineError if `now` is well before the time at which some metadata was signed."""
    if signed_at - now > _TOLERANCE:
        raise MachineError(
            f"{_says(now)}, but the metadata {where} was signed on "
            f"{show_time(signed_at.timestamp())}. Signed now, it would expire too soon.",
            "Set the clock. If it is right, and was wrong then, run "
            "`veizik publish refresh --overwrite` from an up-to-date copy of the state.",
        )


def check_agrees(now: datetime, other: datetime, name: str) -> None:
    """Raise MachineError if `now` is far from the time by the destination's own clock."""
    if abs(other - now) > _TOLERANCE:
        raise MachineError(
            f"{_says(now)}, but {name} says that it is {show_time(other.timestamp())}.",
            "Set the clock, then try again.",
        )


def _says(now: datetime) -> str:
    return f"This machine's time is {show_time(now.timestamp())}"
