"""Adds what a shop and a fleet need."""

import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # The defaults let replicas that have not been upgraded yet go on adding rows.
    _add_shop()
    _add_fleets()


def _add_shop() -> None:
    columns: tuple[sa.Column[Any], ...] = (
        sa.Column("reference", sa.Text),
        sa.Column("trial_seconds", sa.Integer, nullable=False, server_default="0"),
        _flag("trial_pending"),
        sa.Column("announced_soon", sa.BigInteger),
        sa.Column("announced_expired", sa.BigInteger),
    )
    for column in columns:
        op.add_column("licences", column)
    op.create_index("licences_by_reference", "licences", ["reference"], unique=True)
    # Otherwise a shop would write to every past customer that their licence has just expired.
    past = sa.text("UPDATE licences SET announced_expired = expires_at WHERE expires_at <= :now")
    op.execute(past.bindparams(now=int(time.time())))
    op.add_column("audit", sa.Column("event_id", sa.BigInteger))
    op.create_index("audit_by_event", "audit", ["event_id", "id"])
    op.create_table(
        "plans",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("seats", sa.Integer),
        sa.Column("duration_seconds", sa.Integer),
        sa.Column("trial", sa.Boolean, nullable=False),
        sa.Column("lease_seconds", sa.Integer, nullable=False),
        sa.Column("grace_seconds", sa.Integer, nullable=False),
        sa.Column("reclaim", sa.Boolean, nullable=False),
        sa.Column("models", sa.Text, nullable=False),
        sa.Column("devices_need_password", sa.Boolean, nullable=False),
    )
    op.create_table(
        "trial_devices",
        sa.Column("device_id", sa.Text, primary_key=True),
        sa.Column("licence_id", sa.Text, sa.ForeignKey("licences.id"), nullable=False),
    )
    op.create_table(
        "password_links",
        sa.Column("licence_id", sa.Text, sa.ForeignKey("licences.id"), primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("used_by", sa.Text),
        sa.Column("keep_until", sa.BigInteger, nullable=False),
    )


def _add_fleets() -> None:
    op.add_column("licences", _flag("devices_need_password"))
    op.add_column("devices", _flag("ephemeral"))
    op.add_column("devices", _flag("switched_off"))
    op.add_column(
        "devices", sa.Column("returned_until", sa.BigInteger, nullable=False, server_default="0")
    )
    op.add_column("device_keys", sa.Column("enrolled_with", sa.Text))
    op.create_table(
        "enrolment_tokens",
        sa.Column("licence_id", sa.Text, sa.ForeignKey("licences.id"), primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("revoked_at", sa.BigInteger),
        sa.Column("max_uses", sa.Integer),
        sa.Column("uses", sa.BigInteger, nullable=False),
        sa.Column("ephemeral", sa.Boolean, nullable=False),
    )


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
