"""Says which folder holds this process's device id, key, lease and news."""

import os
from pathlib import Path

from veizik.site.home import Home

TOKEN_FILE = "VEIZIK_TOKEN_FILE"
# The temporary folder of this process's ephemeral seat, under the name of its token file.
EPHEMERAL_STATES: dict[str, Path] = {}


def ephemeral_state() -> Path | None:
    return EPHEMERAL_STATES.get(os.environ.get(TOKEN_FILE, ""))


def licence_state(home: Home) -> Path:
    """Return an ephemeral seat's folder, or else the system install's, or else the account's."""
    return ephemeral_state() or home.install.state
