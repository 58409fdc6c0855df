"""Records which versions each device has."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # The default lets replicas that have not been upgraded yet go on adding devices.
    op.add_column("devices", sa.Column("versions", sa.Text, nullable=False, server_default=""))
