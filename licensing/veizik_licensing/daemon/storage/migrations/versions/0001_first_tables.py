"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _table(name: str, key: str, *parts: Any) -> None:
    op.create_table(name, sa.Column(key, sa.Text, primary_key=True), *parts)


def _of_a_licence() -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["licence_id"], ["licences.id"])


def upgrade() -> None:
    _table("settings", "name", *_required(sa.Text, "value"))
    _table(
        "licences",
        "id",
        *_required(sa.Text, "key_digest", "password_hash", "status", "owner", "plan", "models"),
        *_required(sa.Integer, "seats", "lease_seconds", "grace_seconds"),
        *_required(sa.Boolean, "reclaim"),
        *_required(sa.BigInteger, "created_at"),
        sa.Column("expires_at", sa.BigInteger),
        sa.UniqueConstraint("key_digest"),
    )
    op.create_table(
        "devices",
        *_required(sa.Text, "licence_id", "id", "name", "system"),
        *_required(sa.Boolean, "enabled"),
        *_required(sa.BigInteger, "created_at", "last_seen"),
        *_required(sa.BigInteger, "lease_until", "runs_until", "offline_until"),
        sa.PrimaryKeyConstraint("licence_id", "id"),
        _of_a_licence(),
    )
    _table(
        "device_keys",
        "thumbprint",
        *_required(sa.Text, "licence_id", "device_id"),
        *_required(sa.BigInteger, "last_used", "runs_until"),
        sa.ForeignKeyConstraint(
            ["licence_id", "device_id"], ["devices.licence_id", "devices.id"], ondelete="CASCADE"
        ),
    )
    op.create_index("device_keys_by_device", "device_keys", ["licence_id", "device_id"])
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *_required(sa.BigInteger, "at"),
        sa.Column("licence_id", sa.Text),
        *_required(sa.Text, "actor", "action", "detail"),
    )
    op.create_index("audit_by_licence", "audit", ["licence_id", "id"])
    _table(
        "admin_tokens",
        "name",
        *_required(sa.Text, "digest"),
        *_required(sa.BigInteger, "created_at"),
        sa.UniqueConstraint("digest"),
    )
    _table(
        "approvals",
        "device_code_digest",
        *_required(sa.Text, "user_code", "client_id", "status"),
        *_required(sa.Text, "device_id", "name", "system", "address"),
        sa.Column("thumbprint", sa.Text),
        sa.Column("licence_id", sa.Text),
        *_required(sa.Integer, "poll_seconds"),
        *_required(sa.BigInteger, "created_at", "polled_at", "keep_until"),
        sa.UniqueConstraint("user_code"),
        _of_a_licence(),
    )
    _table(
        "sessions",
        "digest",
        *_required(sa.Text, "licence_id"),
        *_required(sa.BigInteger, "keep_until"),
        _of_a_licence(),
    )
    _table(
        "counters", "name", *_required(sa.Integer, "count"), *_required(sa.BigInteger, "keep_until")
    )
    op.create_table(
        "spent_proofs",
        sa.Column("keep_until", sa.BigInteger, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sqlite_with_rowid=False,
    )
    _table(
        "replies",
        "digest",
        *_required(sa.Text, "request_digest", "sealed"),
        *_required(sa.BigInteger, "keep_until"),
    )
