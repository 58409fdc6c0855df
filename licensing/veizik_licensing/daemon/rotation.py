"""These operations replace the service's keys while it runs, and keep its database."""

from pathlib import Path

import sqlalchemy as sa

from veizik_base.errors import UsageError
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.state import NEXT_AUTHORITY_KEY
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.schema import settings
from veizik_manifests.keys import PrivateKey, PublicKey, save_private_key


def rotate_key(service: Service, authority_file: Path | None) -> str:
    """Replace the key that signs leases, and return the new key's fingerprint."""
    with service.changing_keys(), service.writing("vendor") as tx:
        was = service.state.signing_fingerprint()
        fingerprint = service.state.rotate_signing_key(authority_file).fingerprint
        tx.audit("service.key_rotated", None, fingerprint=fingerprint, was=was)
    return fingerprint


def rotate_authority(service: Service) -> str:
    """Replace the authority key and the signing key, and return the latter's fingerprint.

    Neither old key is needed. Raises `UsageError` if a replica has just done the same.
    """
    with service.changing_keys():
        key = PrivateKey.generate()
        old, new = service.state.authority, PublicKey.of(key)
        save_private_key(service.state.folder / NEXT_AUTHORITY_KEY, key)
        unchanged = (settings.c.name == "authority") & (settings.c.value == old.hex)
        # `service.writing` would see the next key, and wait for the lock that is held here.
        with service.database.writing() as db:
            if not db.execute(sa.update(settings).where(unchanged).values(value=new.hex)).rowcount:
                raise UsageError(
                    "Another replica has just replaced the authority key.", "Copy its keys here."
                )
            detail = {"fingerprint": new.fingerprint, "was": old.fingerprint}
            tx = Transaction(db, int(service.clock()), "vendor")
            tx.audit("service.authority_rotated", None, **detail)
    return PublicKey.of(service.signer().key).fingerprint
