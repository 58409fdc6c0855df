"""A trial starts at its first activation, and each device id can take part in only one."""

from dataclasses import replace

import sqlalchemy as sa

from veizik_base.times import iso_time
from veizik_licensing.daemon import licences
from veizik_licensing.daemon.database import Transaction
from veizik_licensing.daemon.licences import Licence
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.schema import trial_devices


class TrialUsed(Denied):
    def __init__(self) -> None:
        message = "This device has already had a trial of the product."
        super().__init__("trial_used", message, "Ask its vendor for a full licence.")

    def as_json(self) -> dict[str, object]:
        """Send a code that released clients know, or they would report a fault of the network."""
        return super().as_json() | {"error": "licence_expired", "reason": self.code}


def admit(tx: Transaction, licence: Licence, device_id: str | None) -> Licence:
    """Return the licence for an activation, with its trial started if it was waiting for one.

    The caller must have locked `licence`. `device_id` is None for an ephemeral device, whose id is
    never seen again. Raises `TrialUsed` if the device has had another trial.
    """
    terms = licence.terms
    if terms.trial_seconds and device_id:
        tx.insert_new(trial_devices, device_id=device_id, licence_id=licence.id)
        first = sa.select(trial_devices.c.licence_id).where(trial_devices.c.device_id == device_id)
        if tx.db.scalar(first) != licence.id:
            raise TrialUsed
    if not terms.trial_pending:
        return licence
    terms = replace(terms, expires_at=tx.now + terms.trial_seconds, trial_pending=False)
    licences.update(tx, licence, **terms.as_row())
    tx.audit("licence.trial_started", licence.id, expires_at=iso_time(terms.expires_at))
    return replace(licence, terms=terms)
