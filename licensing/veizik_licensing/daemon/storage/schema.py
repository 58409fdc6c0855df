"""A change to these tables needs a migration. A test checks that the two agree."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
)

REVISION = "0004"

metadata = MetaData()

settings = Table(
    "settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

licences = Table(
    "licences",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_digest", Text, nullable=False, unique=True),
    Column("password_hash", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("owner", Text, nullable=False),
    Column("plan", Text, nullable=False),
    Column("seats", Integer, nullable=False),
    Column("expires_at", BigInteger),
    Column("lease_seconds", Integer, nullable=False),
    Column("grace_seconds", Integer, nullable=False),
    Column("reclaim", Boolean, nullable=False),
    Column("models", Text, nullable=False),  # separated by commas; empty for all
    Column("devices_need_password", Boolean, nullable=False, server_default=false()),
    Column("allow_air_gap", Boolean, nullable=False, server_default=false()),
    Column("allow_ephemeral", Boolean, nullable=False, server_default=false()),
    Column("channels", Text, nullable=False, server_default="stable"),  # separated by commas
    Column("kept_terms", Text, nullable=False, server_default=""),  # likewise
    # How many ephemeral devices were forgotten without having returned their seats.
    Column("abandoned_containers", BigInteger, nullable=False, server_default="0"),
    Column("reference", Text),
    Column("trial_seconds", Integer, nullable=False, server_default="0"),
    Column("trial_pending", Boolean, nullable=False, server_default=false()),
    # Each holds the `expires_at` for which its event was last recorded.
    Column("announced_soon", BigInteger),
    Column("announced_expired", BigInteger),
    Column("email", Text),
    Column("subscription", Boolean, nullable=False, server_default=false()),
    Column("statement", Text),  # JSON: the newest that a subscription's shop has made
    Index("licences_by_reference", "reference", unique=True),
)

search_keys = Table(
    "search_keys",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("licence_id", Text, ForeignKey("licences.id"), primary_key=True),
    Index("search_keys_by_licence", "licence_id"),
)

plans = Table(
    "plans",
    metadata,
    Column("name", Text, primary_key=True),
    Column("seats", Integer),
    Column("duration_seconds", Integer),
    Column("trial", Boolean, nullable=False),
    Column("lease_seconds", Integer, nullable=False),
    Column("grace_seconds", Integer, nullable=False),
    Column("reclaim", Boolean, nullable=False),
    Column("models", Text, nullable=False),
    Column("devices_need_password", Boolean, nullable=False),
    Column("allow_air_gap", Boolean, nullable=False, server_default=false()),
    Column("allow_ephemeral", Boolean, nullable=False, server_default=false()),
    Column("channels", Text, nullable=False, server_default="stable"),  # separated by commas
)

# These rows outlive those in `devices`, so removing a device does not earn it another trial.
trial_devices = Table(
    "trial_devices",
    metadata,
    Column("device_id", Text, primary_key=True),
    Column("licence_id", Text, ForeignKey("licences.id"), nullable=False),
)

devices = Table(
    "devices",
    metadata,
    Column("licence_id", Text, ForeignKey("licences.id"), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("system", Text, nullable=False),
    Column("enabled", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("last_seen", BigInteger, nullable=False),
    Column("lease_until", BigInteger, nullable=False),
    Column("runs_until", BigInteger, nullable=False),  # includes grace; 0 once leases are returned
    Column("offline_until", BigInteger, nullable=False),
    Column("versions", Text, nullable=False, server_default=""),  # JSON; empty if not reported
    Column("ephemeral", Boolean, nullable=False, server_default=false()),
    # It was switched off on purpose, so an enrolment token can't switch it on.
    Column("switched_off", Boolean, nullable=False, server_default=false()),
    # The end of an air-gap lease whose seat the owner took back.
    Column("returned_until", BigInteger, nullable=False, server_default="0"),
    Index("devices_by_id", "id"),
)

device_keys = Table(
    "device_keys",
    metadata,
    Column("thumbprint", Text, primary_key=True),
    Column("licence_id", Text, nullable=False),
    Column("device_id", Text, nullable=False),
    Column("last_used", BigInteger, nullable=False),
    Column("runs_until", BigInteger, nullable=False),
    Column("enrolled_with", Text),  # the name of an enrolment token; NULL if the owner approved it
    Column("host", Text, nullable=False, server_default=""),  # the name that the device sent
    # These identify the request that got the key's last lease, as `protocol.Sequence` does.
    Column("series", Text, nullable=False, server_default=""),
    Column("attempt", Integer, nullable=False, server_default="0"),
    ForeignKeyConstraint(
        ["licence_id", "device_id"], ["devices.licence_id", "devices.id"], ondelete="CASCADE"
    ),
    Index("device_keys_by_device", "licence_id", "device_id"),
)

enrolment_tokens = Table(
    "enrolment_tokens",
    metadata,
    Column("licence_id", Text, ForeignKey("licences.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("revoked_at", BigInteger),
    Column("max_uses", Integer),
    Column("uses", BigInteger, nullable=False),
    Column("ephemeral", Boolean, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", BigInteger, nullable=False),
    Column("licence_id", Text),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("detail", Text, nullable=False),  # a JSON object
    Column("event_id", BigInteger),  # its place in the feed of events; NULL until it has one
    Index("audit_by_licence", "licence_id", "id"),
    Index("audit_by_event", "event_id", "id"),
)

admin_tokens = Table(
    "admin_tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", BigInteger, nullable=False),
)

# The rows of the tables below are deleted after `keep_until`.

# Each is a lease that may still be running, beside the last lease of each of its device's keys.
copies = Table(
    "copies",
    metadata,
    Column("id", Text, primary_key=True),
    Column("licence_id", Text, nullable=False),
    Column("device_id", Text, nullable=False),
    Column("series", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("last_used", BigInteger, nullable=False),
    Column("keep_until", BigInteger, nullable=False),
    ForeignKeyConstraint(
        ["licence_id", "device_id"], ["devices.licence_id", "devices.id"], ondelete="CASCADE"
    ),
    Index("copies_by_device", "licence_id", "device_id"),
)

approvals = Table(
    "approvals",
    metadata,
    Column("device_code_digest", Text, primary_key=True),
    Column("user_code", Text, nullable=False, unique=True),
    Column("client_id", Text, nullable=False),
    Column("thumbprint", Text),
    Column("device_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("system", Text, nullable=False),
    Column("address", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("licence_id", Text, ForeignKey("licences.id")),
    Column("created_at", BigInteger, nullable=False),
    Column("polled_at", BigInteger, nullable=False),
    Column("poll_seconds", Integer, nullable=False),
    Column("keep_until", BigInteger, nullable=False),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("licence_id", Text, ForeignKey("licences.id"), nullable=False),
    Column("keep_until", BigInteger, nullable=False),
)

password_links = Table(
    "password_links",
    metadata,
    Column("licence_id", Text, ForeignKey("licences.id"), primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("used_by", Text),  # a digest of the form that used it
    Column("keep_until", BigInteger, nullable=False),
)

refusals = Table(
    "refusals",
    metadata,
    Column("licence_id", Text, ForeignKey("licences.id"), primary_key=True),
    Column("device_id", Text, primary_key=True),  # It need not be in `devices`.
    Column("name", Text, nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("reason", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("keep_until", BigInteger, nullable=False),
    Index("refusals_by_device", "device_id"),
)

counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("count", Integer, nullable=False),
    Column("keep_until", BigInteger, nullable=False),
)

spent_proofs = Table(
    "spent_proofs",
    metadata,
    Column("keep_until", BigInteger, primary_key=True),
    Column("digest", Text, primary_key=True),
    sqlite_with_rowid=False,
)

replies = Table(
    "replies",
    metadata,
    Column("digest", Text, primary_key=True),  # of an admin token and an idempotency key
    Column("request_digest", Text, nullable=False),
    Column("sealed", Text, nullable=False),
    Column("keep_until", BigInteger, nullable=False),
)

EXPIRING = (copies, approvals, sessions, password_links, refusals, counters, spent_proofs, replies)
