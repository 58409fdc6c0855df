"""How veizik is set up here: its folders, config.toml, the policy and the system install."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from veizik.site.folders import SYSTEM_CONFIG, SYSTEM_FOLDER, SYSTEM_MARKER
from veizik_base.errors import UsageError
from veizik_base.files import user_path
from veizik_base.platform.accounts import account_id, is_anothers, keep_private
from veizik_base.platform.machine import default_home

if TYPE_CHECKING:
    from veizik.site.config import Config
    from veizik.site.policy import Policy

# In an index, this address stands for the embedded publisher's daemon, which takes a free port.
EMBEDDED_SERVICE = "http://127.0.0.1:0"
TOKEN_FILE = "VEIZIK_TOKEN_FILE"
# The temporary folder of this process's ephemeral seat, under the name of its token file.
EPHEMERAL_STATES: dict[str, Path] = {}
_WHOLE_PACKS = "publishers/*/packs/[!.]*"  # A killed install leaves a hidden folder there.


@dataclass(frozen=True)
class Site:
    """One account's folders, settings and policy. Asking for a folder never creates it."""

    config_folder: Path
    data: Path  # trust stores and packs, which a start only reads
    state: Path  # what belongs to one user: keys, leases, records of weights
    cache: Path  # what can be made again

    @classmethod
    def locate(cls, home: Path | None = None) -> Site:
        """Find the account's folders, but take the system's `data` if it has no engine itself."""
        own = cls.own(home)
        # Unlike Path.exists, this does not raise in a sandbox that closes /var/lib.
        if os.path.exists(SYSTEM_MARKER) and not any(own.data.glob(_WHOLE_PACKS)):  # noqa: PTH110
            return own.on_system()
        return own

    @classmethod
    def own(cls, home: Path | None = None) -> Site:
        """Find the account's own folders, and keep other accounts out of them.

        A folder that a variable names keeps its permissions, and so does an engine in it, which
        other accounts may run. An account with no home folder needs VEIZIK_HOME, for which a
        program may give `home`.
        """
        runs = default_output()
        named = home or path_from_environment("VEIZIK_HOME")
        cache = path_from_environment("VEIZIK_CACHE")
        if top := named or default_home():
            site = cls(top, top / "data", top / "state", cache or top / "cache")
        else:
            from platformdirs import PlatformDirs

            folders = PlatformDirs("veizik", appauthor=False)
            site = cls(
                folders.user_config_path,
                folders.user_data_path,
                folders.user_state_path,
                cache or folders.user_cache_path,
            )
        if not site.system:
            keep_private(site.state, site.converted if cache else site.cache)
        if not (named or os.environ.get("XDG_DATA_HOME")):
            keep_private(site.data)
        if runs != path_from_environment("VEIZIK_OUT"):
            keep_private(runs)
        return site

    @classmethod
    def of_system(cls) -> Site:
        """Return the folders of the system install, as its administrator's commands use them."""
        return cls(
            SYSTEM_CONFIG, SYSTEM_FOLDER / "data", SYSTEM_FOLDER / "state", SYSTEM_FOLDER / "cache"
        )

    def on_system(self) -> Site:
        """Return this account's view of the system install."""
        return Site(self.config_folder, Site.of_system().data, self.state, self.cache)

    @property
    def config(self) -> Config:
        """config.toml. Each use reads the file, so that a running server sees a change."""
        from veizik.site.config import Config

        return Config.read(self.config_folder / "config.toml")

    @property
    def policy(self) -> Policy:
        """The administrator's policy, read at each use. Without the file, it forbids nothing."""
        from veizik.site.policy import Policy

        return Policy.read()

    @property
    def system(self) -> bool:
        """Whether the engine, the weights and the lease are those of the system install."""
        return self.data == SYSTEM_FOLDER / "data"

    @property
    def install(self) -> Site:
        """The folders that hold the engine's weights and lease: the system's, or else these."""
        return Site.of_system() if self.system else self

    @property
    def read_only(self) -> bool:
        """Whether this is an account's view of the system install, which must not change it."""
        return self.install != self

    @property
    def converted(self) -> Path:
        """The folder of converted weights. Accounts that share a cache have one each."""
        usual = self.cache / "weights"
        if self != Site.of_system() and is_anothers(usual):
            return self.cache / f"weights-{account_id()}"
        return usual

    @property
    def saved_prompts(self) -> Path:
        """The engine's saved states. They hold the user's text, and `cache` may be shared."""
        return self.state / "prompts"

    @property
    def ephemeral(self) -> bool:
        """Whether this process has a seat to itself, as a container does."""
        return os.environ.get(TOKEN_FILE, "") in EPHEMERAL_STATES

    @property
    def licence_state(self) -> Path:
        """The folder of this process's device id, key, lease and update checks."""
        return EPHEMERAL_STATES.get(os.environ.get(TOKEN_FILE, ""), self.install.state)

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
    folder = path_from_environment("VEIZIK_HOME") or path_from_environment("XDG_DATA_HOME")
    if folder is None:
        raise UsageError(
            f"This account (uid {account_id()}) has no home folder, and HOME is not set.",
            "Set VEIZIK_HOME or HOME to a folder that it may write to.",
        )
    os.environ["HOME"] = str(folder)
    return folder


def default_output() -> Path:
    """Return where runs make their folders, unless VEIZIK_OUT is set."""
    return home_folder() / "veizik-out"


def path_from_environment(name: str) -> Path | None:
    value = os.environ.get(name)
    return user_path(value) if value else None
