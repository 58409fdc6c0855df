"""Decides whether a device may run, from a signed statement, the device's id and the time alone."""

from functools import partial
from typing import Literal

from msgspec import Struct

from veizik_base.errors import NotActivatedError, NotAllowedError
from veizik_base.hints import Hint, ask_vendor
from veizik_base.times import DAY, LAST_TIME, MINUTE, show_relative, show_span, show_time
from veizik_licensing.lease import ACTIVATE, REFRESH, REQUEST_OFFLINE, Lease, Refusal, marked_hint

State = Literal["active", "grace", "expired", "refused", "inactive"]

CLOCK_TOLERANCE = 10 * MINUTE
EXPIRY_NOTICE = 14 * DAY


def notice_seconds(trial_seconds: int) -> int:
    """Return how long before a licence's end to warn of it. For a trial, it is the last quarter."""
    return min(EXPIRY_NOTICE, trial_seconds // 4) if trial_seconds else EXPIRY_NOTICE


def _is_unpaid(lease: Lease) -> bool:
    """Return whether the service knew of no payment a day after one was due."""
    return lease.subscription and lease.issued_at - DAY >= (lease.licence_expires_at or LAST_TIME)


class Standing(Struct, frozen=True):
    """Whether a device may run now, and what to tell the user about it."""

    state: State
    reason: str = ""  # a word for scripts, when the state is not active
    message: str = ""
    hint: str = ""
    lease: Lease | None = None
    plan: str | None = None
    licence_id: str | None = None
    now: int = 0  # the time by which it was judged

    @property
    def usable(self) -> bool:
        return self.state in ("active", "grace")

    @property
    def wants_renewal(self) -> bool:
        """Whether to ask for a new lease, which is from half way through the current one.

        An air-gap lease is not renewed early, because an ordinary one would be shorter.
        """
        if self.state != "active" or self.lease is None:
            return self.state != "inactive"
        halfway = (self.lease.issued_at + self.lease.expires_at) / 2
        return (self.now >= halfway or _is_unpaid(self.lease)) and not self.lease.offline

    @property
    def expiry_notice(self) -> str:
        if self.lease is None or (ends := self.lease.licence_expires_at) is None:
            return ""
        if self.usable and _is_unpaid(self.lease):
            return ask_vendor(
                f"The subscription was paid until {show_time(ends)}, and is in its grace period. "
                "Ask its vendor to renew it."
            )
        notice = 0 if self.lease.subscription else notice_seconds(self.lease.trial_seconds)
        if not 0 < ends - self.now <= notice:
            return ""
        when = f"{show_relative(ends, self.now)}, on {show_time(ends)}"
        if self.lease.trial_seconds:
            return ask_vendor(f"The trial ends {when}. Ask its vendor for a full licence.")
        return ask_vendor(f"The licence ends {when}. Ask its vendor to renew it.")

    def require(self) -> Lease:
        """Return the lease if it is usable. Raises NotAllowedError or NotActivatedError if not."""
        if self.usable and self.lease:
            return self.lease
        error = NotAllowedError if self.state == "refused" else NotActivatedError
        raise error(self.message, self.hint)


NOT_ACTIVATED = Standing("inactive", "not_activated", "This device is not activated.", ACTIVATE)


def judge(statement: Lease | Refusal, device_id: str, clock: int, latest_seen: int) -> Standing:
    """Return the standing that `statement` gives this device.

    `clock` is this machine's time. `latest_seen` is the latest time that an earlier call judged
    by, so that setting the clock back gains nothing.
    """
    if statement.device_id != device_id:
        message = f"The lease is for device {statement.device_id}, and this is {device_id}."
        return Standing("inactive", "other_device", message, ACTIVATE)
    named = partial(Standing, plan=statement.plan, licence_id=statement.licence_id or None)
    if isinstance(statement, Refusal):
        hint = marked_hint(statement.reason, statement.hint)
        return named("refused", statement.reason, statement.message, hint)

    lease = statement
    corrected = clock + lease.clock_offset
    now = max(corrected, latest_seen, lease.issued_at)
    refresh = (
        Hint("get a fresh lease with ", REQUEST_OFFLINE, ".")
        if lease.offline
        else Hint("run ", REFRESH, " where the licence service can be reached.")
    )
    standing = partial(named, lease=lease, now=now)
    if now - corrected > CLOCK_TOLERANCE:
        return standing(
            "expired",
            "clock_set_back",
            f"The clock was set back: it says {show_time(clock)}, which is "
            f"{show_span(now - corrected)} before a time that this device has already seen.",
            Hint("Correct the clock. If it is right, ", refresh),
        )
    # A subscription may have been paid for since, so only its lease's times count.
    if not lease.subscription and (ends := lease.licence_expires_at) is not None and now >= ends:
        message = f"The licence expired on {show_time(ends)}."
        hint = ask_vendor("Ask its vendor to renew it, then ", refresh)
        return standing("refused", "licence_expired", message, hint)
    if now >= lease.grace_ends_at:
        message = f"The lease ran out on {show_time(lease.grace_ends_at)}."
        return standing("expired", "lease_ended", message, Hint("To go on, ", refresh))
    if now >= lease.expires_at:
        message = (
            "The lease is in its grace period, which ends "
            f"{show_relative(lease.grace_ends_at, now)}, on {show_time(lease.grace_ends_at)}."
        )
        return standing("grace", "grace", message, Hint("Before then, ", refresh))
    return standing("active")
