"""The places that are the same on every machine. No variable moves them, since they are root's."""

from veizik_base.platform.accounts import ADMINISTRATORS_ROOT

SYSTEM_FOLDER = ADMINISTRATORS_ROOT / "var/lib/veizik-system"
SYSTEM_CONFIG = ADMINISTRATORS_ROOT / "etc/veizik"
POLICY_FILE = SYSTEM_CONFIG / "policy.toml"
SYSTEM_MARKER = SYSTEM_FOLDER / "system.json"  # exists from `install --system` to its uninstall
