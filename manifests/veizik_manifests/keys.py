"""Ed25519 keys: their text form, their fingerprint and their files."""

from __future__ import annotations

import hashlib
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from veizik_base.errors import InputError
from veizik_base.files import write_atomically

PrivateKey = Ed25519PrivateKey


class PublicKey(str):
    """An Ed25519 public key, held as the 64 hexadecimal digits of its raw bytes."""

    @classmethod
    def of(cls, key: PrivateKey) -> PublicKey:
        return cls(key.public_key().public_bytes_raw().hex())

    @property
    def hex(self) -> str:
        return str(self)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(bytes.fromhex(self)).hexdigest()

    def verifies(self, signature: bytes, message: bytes) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(self)).verify(signature, message)
        except InvalidSignature:
            return False
        return True


def save_private_key(path: Path, key: PrivateKey, passphrase: bytes | None = None) -> None:
    """Write the key as a PKCS #8 PEM file that only its owner can read."""
    from cryptography.hazmat.primitives import serialization

    protection = (
        serialization.BestAvailableEncryption(passphrase)
        if passphrase
        else serialization.NoEncryption()
    )
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, protection
    )
    write_atomically(path, pem, 0o600)


def load_private_key(path: Path, passphrase: bytes | None = None) -> PrivateKey:
    from cryptography.hazmat.primitives import serialization

    restore = "Restore it from your backup."
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), passphrase)
    except OSError as cause:
        raise InputError(f"Could not read the key {path}: {cause.strerror}.", restore) from cause
    except (ValueError, TypeError, UnsupportedAlgorithm) as cause:
        raise InputError(
            f"Could not open the key {path}: it is damaged, or its passphrase is wrong or missing.",
            "Check the passphrase, or restore the key from your backup.",
        ) from cause
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an Ed25519 key.", restore)
    return key
