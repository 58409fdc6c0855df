"""Windows has no syslog."""

SOCKET = "for syslog on Windows"


def is_listening() -> bool:
    return False


def log_start(*, allowed: bool, **values: str) -> None:
    pass
