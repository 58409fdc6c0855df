"""Adds the terms that are off by default, the count of stale copies, and subscriptions."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from veizik_licensing.daemon.terms import search

revision = "0004"
down_revision = "0003"

_AUDITED = "id IN (SELECT licence_id FROM audit WHERE {})"
_AIR_GAP = (
    "action = 'device.activated' AND actor LIKE 'owner%' AND detail LIKE '%\"offline\": true%'"
)
_LOCAL = _AUDITED.format("actor = 'quickstart'")
_EPHEMERAL = "id IN (SELECT licence_id FROM enrolment_tokens WHERE ephemeral)"
# Each term that a licence may keep, its value, and how to tell that the licence uses it.
_KEPT = [
    ("allow_air_gap", "true", f"{_AUDITED.format(_AIR_GAP)} OR {_LOCAL}"),
    ("allow_ephemeral", "true", f"{_EPHEMERAL} OR {_LOCAL}"),
    # Only the weights store knows a file's channels, so the next download settles these.
    ("channels", "''", _AUDITED.format("action = 'model.fetched'")),
]


def upgrade() -> None:
    _add_terms()
    _add_stale_copies()
    _add_subscriptions_and_support()


def _add_terms() -> None:
    for table in ("licences", "plans"):
        op.add_column(table, _flag("allow_air_gap"))
        op.add_column(table, _flag("allow_ephemeral"))
        op.add_column(table, _required("channels", sa.Text, "stable"))
    op.add_column("licences", _required("kept_terms", sa.Text, ""))
    for term, value, in_use in _KEPT:
        changes = f"{term} = {value}, kept_terms = kept_terms || ',{term}'"
        op.execute(f"UPDATE licences SET {changes} WHERE {in_use}")


def _add_stale_copies() -> None:
    op.add_column("licences", _required("abandoned_containers", sa.BigInteger, "0"))
    op.add_column("device_keys", _required("host", sa.Text, ""))
    op.add_column("device_keys", _required("series", sa.Text, ""))
    op.add_column("device_keys", _required("attempt", sa.Integer, "0"))
    op.create_table(
        "copies",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("licence_id", sa.Text, nullable=False),
        sa.Column("device_id", sa.Text, nullable=False),
        sa.Column("series", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("last_used", sa.BigInteger, nullable=False),
        sa.Column("keep_until", sa.BigInteger, nullable=False),
        sa.ForeignKeyConstraint(
            ["licence_id", "device_id"], ["devices.licence_id", "devices.id"], ondelete="CASCADE"
        ),
        sa.Index("copies_by_device", "licence_id", "device_id"),
    )


def _add_subscriptions_and_support() -> None:
    op.add_column("licences", sa.Column("email", sa.Text))
    op.add_column("licences", _flag("subscription"))
    op.add_column("licences", sa.Column("statement", sa.Text))
    op.create_index("devices_by_id", "devices", ["id"])
    op.create_table(
        "refusals",
        sa.Column("licence_id", sa.Text, sa.ForeignKey("licences.id"), primary_key=True),
        sa.Column("device_id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("keep_until", sa.BigInteger, nullable=False),
        sa.Index("refusals_by_device", "device_id"),
    )
    op.create_table(
        "search_keys",
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sa.Column("licence_id", sa.Text, sa.ForeignKey("licences.id"), primary_key=True),
        sa.Index("search_keys_by_licence", "licence_id"),
    )
    db = op.get_bind()
    search.add(db, db.execute(sa.text("SELECT id, owner, reference FROM licences")).mappings())


def _required(name: str, kind: type[sa.types.TypeEngine[Any]], default: str) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
