"""The places that are the same on every machine. No variable moves them, since they are root's."""

from pathlib import Path

SYSTEM_FOLDER = Path("/var/lib/veizik-system")
SYSTEM_CONFIG = Path("/etc/veizik")
POLICY_FILE = SYSTEM_CONFIG / "policy.toml"
SYSTEM_MARKER = SYSTEM_FOLDER / "system.json"  # exists from `install --system` to its uninstall
