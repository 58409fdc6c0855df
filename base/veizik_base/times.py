"""Reads and writes durations and dates. In code, a time is whole seconds since 1970, in UTC."""

import re
import time

from veizik_base.errors import UsageError
from veizik_base.report import plural

MINUTE, HOUR, DAY = 60, 3600, 86400
LAST_TIME = 253402300799  # the end of the year 9999

_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_DURATION = re.compile(r"([0-9]{1,9}) ?([dhms])")


def parse_duration(text: str, name: str = "") -> int:
    """Return the seconds. An error starts with `name`, such as that of the flag."""
    written = text.strip().lower()
    if written == "0":
        return 0
    match = _DURATION.fullmatch(written)
    if not match:
        given = f"{name} {text[:40]!r}".lstrip()
        raise UsageError(f"{given} is not a duration.", "Write it as 30s, 10m, 12h or 7d.")
    return int(match[1]) * _UNITS[match[2]]


def format_duration(seconds: int) -> str:
    """Write `seconds` in the form that `parse_duration` reads."""
    unit = next(unit for unit, size in _UNITS.items() if seconds % size == 0)
    return f"{seconds // _UNITS[unit]}{unit}"


def parse_expiry(text: str, now: int) -> int | None:
    """Read a date (good through that day, UTC), a time, a duration from now, or "never"."""
    from datetime import UTC, datetime

    written = text.strip().upper()
    if written == "NEVER":
        return None
    if _DURATION.fullmatch(written.lower()):
        return min(now + parse_duration(written), LAST_TIME)
    try:
        moment = datetime.fromisoformat(written)
    except ValueError as cause:
        raise UsageError(
            f"{text[:40]!r} is not a date.",
            "Write it as 2031-12-31, 2031-12-31T17:00Z, 365d or never.",
        ) from cause
    seconds = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    if len(written) <= len("2031-12-31"):
        seconds += DAY - 1
    return max(0, min(seconds, LAST_TIME))


def iso_time(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def show_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def show_span(seconds: int) -> str:
    """Return a rounded length of time, such as "3 days"."""
    for unit, size in (("day", DAY), ("hour", HOUR), ("minute", MINUTE)):
        if seconds >= 2 * size:
            return plural(round(seconds / size), unit)
    return plural(seconds, "second")


def show_relative(moment: int, now: int) -> str:
    if moment > now:
        return f"in {show_span(moment - now)}"
    return "just now" if now - moment < 2 * MINUTE else f"{show_span(now - moment)} ago"


class Stopwatch:
    """Times the steps of a start, for run.json."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._start = self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        """Add the time since the last lap to `name`."""
        now = time.perf_counter()
        self.laps[name] = round(self.laps.get(name, 0) + now - self._last, 4)
        self._last = now

    @property
    def elapsed(self) -> float:
        return round(time.perf_counter() - self._start, 4)
