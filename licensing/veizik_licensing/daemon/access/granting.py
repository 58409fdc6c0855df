"""Answers a request for a lease that is signed by a known device, or comes in a request file."""

import json

from veizik_base.errors import UsageError
from veizik_base.times import DAY
from veizik_licensing.daemon.access import proofs
from veizik_licensing.daemon.seating import device_keys, leases
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.lease import Lease, Refusal
from veizik_licensing.protocol import OfflineRequest

AIR_GAP_SECONDS = 365 * DAY


def renew(service: Service, proof: proofs.Proof, request: leases.DeviceRequest) -> Lease | Refusal:
    with service.writing("device") as tx:
        holder = device_keys.require_holder(tx, proof.thumbprint)
        proof.spend(tx)
        if lease := leases.renew_without_lock(tx, holder, request):
            return lease
    # This needs a new transaction, because the licence must be locked before the device.
    with service.writing("device") as tx:
        return leases.renew(tx, request)


def answer_air_gap(
    service: Service, tx: Transaction, licence: Licence, request: OfflineRequest, seconds: int
) -> tuple[Lease, str]:
    """Give the device a seat, and return its lease with the text of the lease file.

    The caller must have locked `licence`. Raises `UsageError` if the request is for another
    service, and `Denied` if the licence is not active or is full.
    """
    licences.check_lease_length(seconds)
    signer = service.signer()
    if request.publisher != signer.publisher:
        raise UsageError(
            "That request is for another publisher's licence service.",
            "Check that this is the right service, and which source the device's engine came from.",
        )
    thumbprint = proofs.thumbprint_of(request.key)
    asked = leases.DeviceRequest(thumbprint, request.nonce, offline_seconds=seconds)
    lease = leases.activate(tx, licence, request.device, asked)
    return lease, json.dumps(signer.sign(lease), indent=1) + "\n"
