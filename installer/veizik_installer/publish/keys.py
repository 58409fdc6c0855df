"""Makes and opens a publisher's private keys. Each file is named by its role and fingerprint."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from veizik_base.errors import InputError, UsageError
from veizik_base.report import plural
from veizik_manifests.keys import PrivateKey, PublicKey, load_private_key, save_private_key

_LOG = logging.getLogger(__name__)
ONLINE_ROLES = ("timestamp", "snapshot")
ROLES = ("root", "targets", "pack", *ONLINE_ROLES)

# It is called with the key's file, and whether the key is a new one.
Passphrase = Callable[[Path, bool], bytes]


def no_passphrase(path: Path, new: bool) -> bytes:
    raise InputError(
        f"The key {path} needs a passphrase.",
        "Run the command at a terminal, or set VEIZIK_KEY_PASSPHRASE.",
    )


class Keys:
    """Looks for offline keys in `folders`, then in the state. New ones go in the first folder."""

    def __init__(self, state: Path, folders: Sequence[Path], passphrase: Passphrase) -> None:
        self._online = state / "keys" / "online"
        self._offline = [*folders, state / "keys" / "offline"]
        self._passphrase = passphrase
        self._opened: dict[PublicKey, PrivateKey] = {}

    @property
    def folders(self) -> list[Path]:
        return [self._online, *self._offline]

    def make(self, role: str, *, encrypt: bool) -> PublicKey:
        key = PrivateKey.generate()
        public = PublicKey.of(key)
        path = self._paths(role, public)[0]
        secret = None
        if encrypt and role not in ONLINE_ROLES and not (secret := self._passphrase(path, True)):
            raise UsageError("The passphrase is empty.", "Choose a long one.")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_private_key(path, key, secret)
        self._opened[public] = key
        return public

    def find(self, role: str, public: PublicKey) -> Path | None:
        return next((path for path in self._paths(role, public) if path.is_file()), None)

    def open(self, role: str, candidates: Sequence[PublicKey], needed: int = 1) -> list[PrivateKey]:
        """Open `needed` of the candidates, preferring those that are open already.

        Raises InputError if too few of them are here.
        """
        present = {key: path for key in candidates if (path := self.find(role, key))}
        if len(present) < needed:
            absent = [self._paths(role, key)[0] for key in candidates if key not in present]
            raise InputError(
                f"This needs {plural(needed, f'{role} key')} and found {len(present)}. "
                f"Not in {absent[0].parent}: {', '.join(path.name for path in absent)}.",
                "Restore it, or replace it with `veizik publish rotate`."
                if role in ONLINE_ROLES
                else "Name each folder that holds offline keys with --offline-keys.",
            )
        chosen = sorted(present, key=lambda key: key not in self._opened)[:needed]
        return [self._load(present[key], key) for key in chosen]

    def _load(self, path: Path, public: PublicKey) -> PrivateKey:
        if public not in self._opened:
            _LOG.debug("Opening the key %s.", path)
            with path.open("rb") as file:
                encrypted = b"ENCRYPTED" in file.read(200)
            key = load_private_key(path, self._passphrase(path, False) if encrypted else None)
            if PublicKey.of(key) != public:
                raise InputError(f"{path} holds another key.", "Restore it from your backup.")
            self._opened[public] = key
        return self._opened[public]

    def _paths(self, role: str, public: PublicKey) -> list[Path]:
        folders = [self._online] if role in ONLINE_ROLES else self._offline
        return [folder / f"{role}-{public.fingerprint[:16]}.pem" for folder in folders]
