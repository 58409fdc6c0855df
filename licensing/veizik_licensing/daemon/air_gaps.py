"""Answers an air-gapped device's request, for the vendor or for the licence's owner."""

import json

from veizik_base.errors import UsageError
from veizik_base.times import DAY
from veizik_licensing.daemon import leases, licences, proofs
from veizik_licensing.daemon.database import Transaction
from veizik_licensing.daemon.licences import Licence
from veizik_licensing.daemon.service import Service
from veizik_licensing.lease import Lease
from veizik_licensing.protocol import OfflineRequest

DEFAULT_SECONDS = 365 * DAY


def answer(
    service: Service,
    tx: Transaction,
    licence: Licence,
    request: OfflineRequest,
    seconds: int = DEFAULT_SECONDS,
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
