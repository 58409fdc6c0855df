"""A plan is a template of terms, which a licence copies when it is issued or moved to the plan.

On a service that has no plans, a plan's name is only a label.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_base.report import plural
from veizik_base.times import DAY, format_duration, parse_duration
from veizik_licensing.daemon.problems import Conflict, NotFound
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import licences, plans
from veizik_licensing.daemon.terms.licences import Terms, joined, split
from veizik_licensing.protocol import checked_name

MAX_DURATION = 18300 * DAY
_MAX_PLANS_NAMED = 20
_DEFAULTS = Terms()
# A plan always sets these terms, so that none is left over from a licence's last plan.
_COPIED = ["lease_seconds", "grace_seconds", "reclaim", "models", "devices_need_password"]
_COPIED += ["allow_air_gap", "allow_ephemeral", "channels"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    seats: int | None = None  # None leaves the number to each licence.
    duration_seconds: int | None = None
    trial: bool = False
    lease_seconds: int = _DEFAULTS.lease_seconds
    grace_seconds: int = _DEFAULTS.grace_seconds
    reclaim: bool = _DEFAULTS.reclaim
    models: tuple[str, ...] = _DEFAULTS.models
    devices_need_password: bool = _DEFAULTS.devices_need_password
    allow_air_gap: bool = _DEFAULTS.allow_air_gap
    allow_ephemeral: bool = _DEFAULTS.allow_ephemeral
    channels: tuple[str, ...] = _DEFAULTS.channels

    @classmethod
    def from_row(cls, row: sa.Row[Any]) -> Plan:
        return cls(**split(row._asdict()))

    def changed(self, changes: Mapping[str, Any]) -> Plan:
        """Return this plan with changes applied, as `Terms.changed` does."""
        given = {name: value for name, value in changes.items() if value is not None}
        seconds, trial = self.duration_seconds, given.pop("trial", self.trial)
        if (duration := given.pop("duration", None)) is not None:
            seconds = None if duration.strip().lower() == "never" else parse_length(duration)
        if trial and seconds is None:
            raise UsageError("A trial plan needs a duration.", "Give one, such as 14d.")
        checked = self.copied_to(Terms(owner="anyone")).changed(0, given)
        return Plan(
            name=checked.plan,
            seats=given.get("seats", self.seats),
            duration_seconds=seconds,
            trial=trial,
            **{name: getattr(checked, name) for name in _COPIED},
        )

    def start(self, terms: Terms, now: int) -> Terms:
        """Return `terms` on this plan, with the end that a new licence would have."""
        length = self.duration_seconds or 0
        return replace(
            self.copied_to(terms),
            expires_at=now + length if length and not self.trial else None,
            trial_seconds=length if self.trial else 0,
            trial_pending=self.trial,
        )

    def move(self, terms: Terms, now: int) -> Terms:
        """Return an existing licence's `terms` on this plan. An end is never brought forward.

        A licence that has no end, or leaves its trial, gets the plan's duration from now. Raises
        `UsageError` if that would turn a full licence into a trial.
        """
        if self.trial and not terms.trial_seconds:
            raise UsageError(
                f"{self.name!r} is a trial plan, and this licence is not a trial.",
                "Issue a new licence for the trial.",
            )
        ends_trial = terms.trial_seconds and not self.trial
        first_end = terms.expires_at is None and terms.plan != self.name
        if not (terms.trial_pending or ends_trial or first_end):
            return self.copied_to(terms)
        moved = self.start(terms, now)
        if moved.expires_at and terms.expires_at:
            return replace(moved, expires_at=max(moved.expires_at, terms.expires_at))
        return moved

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "seats": self.seats,
            "duration": self.duration_seconds and format_duration(self.duration_seconds),
            "trial": self.trial,
            "lease": format_duration(self.lease_seconds),
            "grace": format_duration(self.grace_seconds),
            "reclaim": self.reclaim,
            "models": list(self.models),
            "devices_need_password": self.devices_need_password,
            "allow_air_gap": self.allow_air_gap,
            "allow_ephemeral": self.allow_ephemeral,
            "channels": list(self.channels),
        }

    def copied_to(self, terms: Terms) -> Terms:
        kept = {it for it in terms.kept_terms if getattr(self, it) == getattr(_DEFAULTS, it)}
        copied = {name: getattr(self, name) for name in _COPIED if name not in kept}
        return replace(terms, plan=self.name, seats=self.seats or terms.seats, **copied)


def parse_length(text: str) -> int:
    """Return the seconds in a plan's or a renewal's duration."""
    seconds = parse_duration(text)
    if not 1 <= seconds <= MAX_DURATION:
        limit = format_duration(MAX_DURATION)
        raise UsageError(f"A duration is from 1s to {limit}.", "Choose another length.")
    return seconds


def get(tx: Transaction, name: str) -> Plan | None:
    wanted = plans.c.name == checked_name(name, "The plan's name")
    row = tx.db.execute(sa.select(plans).where(wanted)).first()
    return Plan.from_row(row) if row else None


def list_plans(tx: Transaction) -> list[Plan]:
    return sorted(map(Plan.from_row, tx.db.execute(sa.select(plans))), key=lambda plan: plan.name)


def save(tx: Transaction, plan: Plan) -> dict[str, Any]:
    """Add or replace a plan. The licences that are already on it keep their terms."""
    if plan != get(tx, plan.name):
        tx.put(plans, **joined(vars(plan)))
        tx.audit("plan.set", None, **plan.as_json())
    return plan.as_json()


def delete(tx: Transaction, name: str) -> dict[str, Any]:
    """Delete a plan and return it. Raises `Conflict` if a licence that is not revoked is on it."""
    if (plan := get(tx, name)) is None:
        raise NotFound(f"There is no plan {name!r}.", "`veizik licensing plan list` lists them.")
    on_it = (licences.c.plan == plan.name) & (licences.c.status != "revoked")
    if count := tx.db.scalar(sa.select(sa.func.count()).where(on_it)):
        message = f"The plan {plan.name!r} has {plural(count, 'licence')}."
        raise Conflict("plan_in_use", message, "Move each to another plan, or revoke it.")
    tx.db.execute(sa.delete(plans).where(plans.c.name == plan.name))
    tx.audit("plan.deleted", None, name=plan.name)
    return plan.as_json()


def new_terms(tx: Transaction, given: Mapping[str, Any]) -> Terms:
    """Return a new licence's terms: those given, and for the rest its plan's or the defaults."""
    name = given.get("plan")
    plan = get(tx, _DEFAULTS.plan) if name is None else _require_if_any(tx, name)
    return (plan.start(_DEFAULTS, tx.now) if plan else _DEFAULTS).changed(tx.now, given)


def amended_terms(tx: Transaction, terms: Terms, given: Mapping[str, Any]) -> Terms:
    """Return `terms` with the named plan applied, and then the explicit changes in `given`."""
    if (name := given.get("plan")) is not None and (plan := named(tx, name, terms)):
        terms = plan.move(terms, tx.now)
    return terms.changed(tx.now, given)


def named(tx: Transaction, name: str, terms: Terms) -> Plan | None:
    """Return the plan that a licence is to be on. Its present plan may be only a label."""
    return get(tx, name) if name == terms.plan else _require_if_any(tx, name)


def _require_if_any(tx: Transaction, name: str) -> Plan | None:
    """Return the plan, or None if the service has none. A misspelling must not grant everything."""
    plan = get(tx, name)
    if plan is None and (known := list_plans(tx)):
        names = ", ".join(it.name for it in known[:_MAX_PLANS_NAMED])
        raise UsageError(
            f"There is no plan {name!r}.",
            f"Choose one of {names}, or add it with `veizik licensing plan set`.",
        )
    return plan
