"""Says where veizik keeps its files. Asking for a folder never creates it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from veizik_base.errors import UsageError
from veizik_base.files import user_path

# In an index, this address stands for the embedded publisher's daemon, which takes a free port.
EMBEDDED_SERVICE = "http://127.0.0.1:0"
# No variable moves these, since they belong to the machine's administrator.
SYSTEM_FOLDER = Path("/var/lib/veizik-system")
SYSTEM_CONFIG = Path("/etc/veizik")
POLICY_FILE = SYSTEM_CONFIG / "policy.toml"
SYSTEM_MARKER = SYSTEM_FOLDER / "system.json"  # exists from `install --system` to its uninstall
_WHOLE_PACKS = "publishers/*/packs/[!.]*"  # A killed install leaves a hidden folder there.


@dataclass(frozen=True)
class Home:
    config: Path  # config.toml
    data: Path  # trust stores and packs, which a start only reads
    state: Path  # what belongs to one user: keys, leases, records of weights
    cache: Path  # what can be made again

    @classmethod
    def locate(cls) -> Home:
        """Find the account's folders, but take the system's `data` if it has no engine itself."""
        own = cls.own()
        # Unlike Path.exists, this does not raise in a sandbox that closes /var/lib.
        if os.path.exists(SYSTEM_MARKER) and not any(own.data.glob(_WHOLE_PACKS)):  # noqa: PTH110
            return own.on_system()
        return own

    @classmethod
    def own(cls) -> Home:
        """Find the account's own folders. One that has no home folder needs VEIZIK_HOME."""
        home_folder()
        home, cache = path_from_environment("VEIZIK_HOME"), path_from_environment("VEIZIK_CACHE")
        if home:
            return cls(home, home / "data", home / "state", cache or home / "cache")
        from platformdirs import PlatformDirs

        folders = PlatformDirs("veizik", appauthor=False)
        return cls(
            folders.user_config_path,
            folders.user_data_path,
            folders.user_state_path,
            cache or folders.user_cache_path,
        )

    @classmethod
    def of_system(cls) -> Home:
        """Return the folders of the system install, as its administrator's commands use them."""
        return cls(
            SYSTEM_CONFIG, SYSTEM_FOLDER / "data", SYSTEM_FOLDER / "state", SYSTEM_FOLDER / "cache"
        )

    def on_system(self) -> Home:
        """Return this account's view of the system install."""
        return Home(self.config, Home.of_system().data, self.state, self.cache)

    @property
    def system(self) -> bool:
        """Whether the engine, the weights and the lease are those of the system install."""
        return self.data == SYSTEM_FOLDER / "data"

    @property
    def install(self) -> Home:
        """The folders that hold the engine's weights and lease: the system's, or else these."""
        return Home.of_system() if self.system else self

    @property
    def read_only(self) -> bool:
        """Whether this is an account's view of the system install, which must not change it."""
        return self.install != self

    @property
    def embedded(self) -> Path:
        """The folder of the embedded publisher, its release and its licence service."""
        return self.state / "embedded"

    @property
    def embedded_licensing(self) -> Path:
        return self.embedded / "licensing"

    @property
    def embedded_credentials(self) -> Path:
        return self.embedded / "licence.json"


def home_folder() -> Path:
    """Return the account's home folder. If it has none, set HOME to a stand-in.

    The Hugging Face cache, keyrings and pip all keep their files under HOME.
    """
    with suppress(RuntimeError):
        return Path.home()
    home = path_from_environment("VEIZIK_HOME") or path_from_environment("XDG_DATA_HOME")
    if home is None:
        raise UsageError(
            f"This account (uid {os.getuid()}) has no home folder, and HOME is not set.",
            "Set VEIZIK_HOME or HOME to a folder that it may write to.",
        )
    os.environ["HOME"] = str(home)
    return home


def path_from_environment(name: str) -> Path | None:
    value = os.environ.get(name)
    return user_path(value) if value else None
