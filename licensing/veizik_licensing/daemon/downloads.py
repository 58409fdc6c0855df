"""Decides who may fetch a private model's file, records it, and makes an address that expires."""

import json
import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from veizik_base.blobs import S3Store, blob_name
from veizik_base.hints import ask_vendor
from veizik_base.schema import STABLE
from veizik_base.times import DAY, HOUR, MINUTE
from veizik_licensing.daemon import refusals, stock
from veizik_licensing.daemon.access.proofs import Proof
from veizik_licensing.daemon.problems import Denied, Problem
from veizik_licensing.daemon.seating import device_keys, leases, seats
from veizik_licensing.daemon.seating.device_keys import KeyHolder
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.limits import Limit
from veizik_licensing.daemon.storage.schema import audit, licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_manifests.model_note import ModelNote

# A download only has to start within this time.
ADDRESS_SECONDS = 5 * MINUTE


@dataclass(frozen=True, kw_only=True)
class WantedFile:
    model: str
    version: str  # as the device states it, for the record
    sha256: str


def grant(service: Service, proof: Proof, wanted: WantedFile, *, sender: str, base_url: str) -> str:
    """Return an address for the file. Raises `Problem` if the device may not have it.

    The licence is checked before the store is, so that others learn nothing of what it holds.
    """
    with service.writing("device") as tx:
        holder = device_keys.require_holder(tx, proof.thumbprint)
        proof.spend(tx)
        if denial := _denial(tx, holder, wanted.model):
            refusals.record(tx, denial, holder.licence.id, holder.device_id)
    if denial:
        raise denial
    # No transaction is open here, since a slow store would hold up every renewal.
    store = service.weights
    if store is None or store.size(wanted.model, wanted.sha256) is None:
        raise no_such_file(wanted.model)
    name = blob_name(wanted.model, wanted.sha256)
    if (note := stock.publishers_note(store)) is None:  # The file may be withdrawn, or a beta.
        message = "The licence service can't tell which files are on offer."
        raise Problem(503, "unavailable", message, ask_vendor("Try again, or tell the vendor."))
    if name in note.withdrawn:
        message = f"The publisher has withdrawn this version of {wanted.model}."
        raise Problem(404, "no_such_file", message, "Run `veizik update`.")
    if isinstance(store, S3Store):
        address = store.presign(wanted.model, wanted.sha256, ADDRESS_SECONDS)
    else:
        until = int(service.clock()) + ADDRESS_SECONDS
        tag = service.mac("download", f"{name} {until}")
        # The id tells the connections of one download from those of another.
        address = f"{base_url}/v1/weights/{name}?token={until}.{tag}&id={secrets.token_hex(4)}"
    with service.writing(f"device at {sender}") as tx:
        allowed = holder.licence.terms.channels or _keep_used_channels(tx, holder.licence, note)
        offered = note.channels.get(name, (STABLE,))
        if set(offered) & set(allowed):
            _record(tx, holder, wanted)
            return address
        denial = Denied(
            "channel_not_covered",
            f"This version of {wanted.model} is in the {offered[0]} channel, "
            "which the licence does not cover.",
            ask_vendor(f"Run `veizik install --channel {STABLE}`, or ask the vendor to add it."),
        )
        refusals.record(tx, denial, holder.licence.id, holder.device_id)
    raise denial


def check_token(service: Service, model: str, sha256: str, token: str) -> None:
    """Raise `Problem` unless `grant` gave out this token for this file, and it has not expired."""
    until, _, tag = token.partition(".")
    genuine = service.verify_mac("download", f"{model}/{sha256} {until}", tag)
    if not genuine or not until.isdecimal() or int(until) <= service.clock():
        message = "This address has expired, or was never valid."
        raise Problem(403, "invalid_address", message, "Ask for another at /v1/downloads.")


def no_such_file(model: str) -> Problem:
    message = (
        f"The licence service does not have this file of {model}. "
        "Its `--weights` may not name the place where the weights were released."
    )
    hint = ask_vendor("Run `veizik update`. If that does not help, tell the vendor.")
    return Problem(404, "no_such_file", message, hint)


def _denial(tx: Transaction, holder: KeyHolder, model: str) -> Denied | None:
    licence, terms = holder.licence, holder.licence.terms
    if denial := licence.renewal_denial(tx.now):
        return denial
    if not holder.enabled:
        return leases.device_off(holder)
    if full := seats.shortage(tx, licence, holder.device_id):
        named = full.denial(tx.now)
        return named if holder.may_manage else named.without_devices()
    if model not in terms.named_models:
        message = f"The {terms.plan} plan does not cover {model}, which is a private model."
        return Denied("model_not_covered", message, ask_vendor("Ask the vendor to add it."))
    return None


def _keep_used_channels(tx: Transaction, licence: Licence, note: ModelNote) -> tuple[str, ...]:
    """Give a licence from before this term the channels of the files that it has fetched."""
    if not note.channels:  # The publisher has not said yet.
        return (STABLE,)
    its_own = (audit.c.licence_id == licence.id) & (audit.c.action == "model.fetched")
    fetched = map(json.loads, tx.db.scalars(sa.select(audit.c.detail).where(its_own)))
    files = {blob_name(it["model"], it["sha256"]) for it in fetched}
    offers = (note.channels.get(file, ()) for file in files)
    # A file that is now stable does not show that the licence took it as a beta.
    used = {channel for offer in offers if STABLE not in offer for channel in offer}
    channels = (STABLE, *sorted(used))
    kept = [name for name in licence.terms.kept_terms if used or name != "channels"]
    settled = {"channels": ",".join(channels), "kept_terms": ",".join(kept)}
    unsettled = (licences.c.id == licence.id) & (licences.c.channels == "")
    tx.db.execute(sa.update(licences).where(unsettled).values(settled))
    return channels


def _record(tx: Transaction, holder: KeyHolder, wanted: WantedFile) -> None:
    """Add an audit entry at most once an hour, so that a download which reconnects gets one."""
    licence, name = holder.licence.id, blob_name(wanted.model, wanted.sha256)
    who, seconds = holder.device_id, HOUR
    if holder.ephemeral:  # Each start has a new id, so all of a token's devices count as one.
        who, seconds = f"token {holder.enrolled_with}", DAY
    if Limit("download", licence, who, name, maximum=1, seconds=seconds).is_first(tx):
        tx.audit("model.fetched", licence, device=holder.device_id, **vars(wanted))
