"""Tells the machine's syslog who started which model, and whether that was allowed."""

import json
import logging
import os
import socket
from pathlib import Path

from veizik_base.platform.linux.accounts import account_id, account_name

SOCKET = Path("/dev/log")

_LOG = logging.getLogger(__name__)
_INFO, _WARNING = 14, 12  # in the facility "user"
_MAX_VALUE_CHARACTERS = 300
_TIMEOUT_SECONDS = 1


def is_listening() -> bool:
    return SOCKET.is_socket()


def log_start(*, allowed: bool, **values: str) -> None:
    """Send one line. A syslog that is missing or stuck loses it, and does not stop the start."""
    outcome = "allowed" if allowed else "refused"
    values = {"user": account_name(), "uid": str(account_id()), "outcome": outcome, **values}
    # As JSON strings, values can't add a field or a line.
    fields = (f"{name}={json.dumps(text[:_MAX_VALUE_CHARACTERS])}" for name, text in values.items())
    line = f"<{_INFO if allowed else _WARNING}>veizik[{os.getpid()}]: start {' '.join(fields)}\n"
    # The syslog module would wait for ever, and would rename the log of a program that imports us.
    for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
        try:
            with socket.socket(socket.AF_UNIX, kind) as channel:
                channel.settimeout(_TIMEOUT_SECONDS)
                channel.connect(str(SOCKET))
                channel.sendall(line.encode())
            return
        except OSError as cause:
            _LOG.debug("Could not write to %s as a %s: %s", SOCKET, kind.name, cause)
