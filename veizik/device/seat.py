"""Takes a seat for this device, refreshes it, or gives it back to its licence."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from veizik.device.licensee import Licensee
from veizik.device.token_file import Token
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.site import TOKEN_FILE, Site
from veizik_base.errors import NotActivatedError, UnavailableError, UsageError, VeizikError
from veizik_base.hints import Hint, LicenceCommand, sentences
from veizik_base.report import Reporter
from veizik_base.times import show_time
from veizik_installer.store import Store
from veizik_licensing.lease import Lease
from veizik_licensing.standing import Standing

if TYPE_CHECKING:
    from veizik_licensing.device.keystore import Place

_CHECK_TIMEOUT_SECONDS = 10
_TIMER_CHECK_TIMEOUT_SECONDS = 60  # Nobody waits for a system install's timer.
_TOO_MANY_UNRETURNED = (
    "The licence has too many unreturned leases, so a seat stays taken until one of them ends. "
    "This device can still activate again."
)


def take_seat(
    licensee: Licensee,
    proof: tuple[str, str] | Token | Callable[[str, str], Any],
    place: Place | None = None,
) -> Standing:
    """Activate by key and password, by token, or by showing an address and a code for approval."""
    if isinstance(proof, Token) and proof.ephemeral:
        raise UsageError(
            "That token is ephemeral, so its seat would be returned as soon as this command ends.",
            f"Set {TOKEN_FILE} to its file for the command that runs the model, such as `serve`.",
        )
    device, place = licensee.device(place), licensee.key_place(place)
    with licensee.connect() as client:
        if isinstance(proof, Token):
            return device.enrol(client, proof.text, place)
        if isinstance(proof, tuple):
            return device.activate(client, *proof, place)
        return device.activate_by_approval(client, proof, place)


def require_lease(standing: Standing, reporter: Reporter) -> Lease:
    """Return a new lease if it is usable, and warn if it or its licence ends soon."""
    lease = standing.require()
    for warning in filter(None, (standing.message, standing.expiry_notice)):
        reporter.warn(warning)
    return lease


def refresh_lease(licensee: Licensee, reporter: Reporter) -> Standing:
    """Renew the lease, check for updates at once, and warn if the engine is withdrawn."""
    records, check = licensee.records, licensee.update_check
    standing = records.standing()
    # The timer runs this, and must not swap an air-gap lease for a shorter one.
    if records.shared and standing.lease and standing.lease.offline:
        return standing
    with licensee.connect() as client:
        standing = licensee.device().renew(client)
    if check.due and (installed := Store(licensee.site.data).installed()):
        check.run(_TIMER_CHECK_TIMEOUT_SECONDS if records.shared else _CHECK_TIMEOUT_SECONDS)
        try:
            require_not_withdrawn(licensee.site, installed)
        except UnavailableError as error:
            reporter.warn(sentences(error.message, error.hint))
    return standing


def give_up_seat(
    licensee: Licensee, reporter: Reporter, *, local: bool = False, force: bool = False
) -> bool:
    """Tell the service, delete the key and lease, and return whether the device was activated.

    With `local`, the service is not told. If telling it fails, nothing is deleted and the error is
    raised, unless `force` is set. `force` also deletes a key that has no lease, and tells no one.
    """
    records, device = licensee.records, licensee.device()
    standing = records.standing()
    if standing.reason == "not_activated":
        if device.keys.place() is None:
            return False
        if force:
            device.deactivate(None)
            return False
    # A key that came with another device's lease would switch that device off.
    foreign = records.statement() if standing.reason == "other_device" else None
    holder = foreign.device_id if foreign else records.device_id
    still_taken = f"The seat stays taken until device {holder} is switched off."
    if local or foreign:
        device.deactivate(None)
    else:
        try:
            with licensee.connect() as client:
                if device.deactivate(client):
                    reporter.warn(_TOO_MANY_UNRETURNED)
        except VeizikError as error:
            if force:
                reporter.warn(f"{error.message} {still_taken}")
                device.deactivate(None)
            elif isinstance(error, UnavailableError | NotActivatedError):
                local_only = LicenceCommand("deactivate --local")
                hint = Hint("Nothing was changed. ", local_only, " forgets it here alone.")
                raise type(error)(error.message, hint) from error
            else:
                raise
    if standing.lease and standing.lease.offline:
        until = show_time(standing.lease.expires_at)
        reporter.note(f"The lease was an air-gap one, so its seat stays taken until {until}.")
    elif local or foreign:
        reporter.note(still_taken)
    return standing.reason not in ("not_activated", "other_device")


def leave_old_id(site: Site, reporter: Reporter) -> None:
    """Delete the key and lease for every publisher, before this device takes a new id.

    No service is told, since a clone can't tell that it is one, and would switch its original off.
    So would a key that was kept, when it was next activated.
    """
    for licensor in filter(None, (folder.read() for folder in Store(site.data).publishers())):
        give_up_seat(Licensee.of(site, licensor), reporter, local=True, force=True)
