"""Gives this device's seat back to its licence."""

from veizik.device.licensee import Licensee
from veizik.site.home import Home
from veizik_base.errors import NotActivatedError, UnavailableError, VeizikError
from veizik_base.report import Reporter
from veizik_base.times import show_time
from veizik_installer.store import Store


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
                device.deactivate(client)
        except VeizikError as error:
            if force:
                reporter.warn(f"{error.message} {still_taken}")
                device.deactivate(None)
            elif isinstance(error, UnavailableError | NotActivatedError):
                hint = "Nothing was changed. `veizik deactivate --local` forgets it here alone."
                raise type(error)(error.message, licensee.reword(hint)) from error
            else:
                raise
    if standing.lease and standing.lease.offline:
        until = show_time(standing.lease.expires_at)
        reporter.note(f"The lease was an air-gap one, so its seat stays taken until {until}.")
    elif local or foreign:
        reporter.note(still_taken)
    return standing.reason not in ("not_activated", "other_device")


def leave_old_id(home: Home, reporter: Reporter, *, keep_seat: bool) -> None:
    """Delete the key and lease for every publisher, before this device takes a new id.

    A key that was kept would take its old seat away when it was next activated. Unless `keep_seat`
    is set, the seats are given back, and failing to tell the publisher in use is an error.
    """
    store = Store(home.data)
    origin = store.origin()
    for licensor in filter(None, (folder.read() for folder in store.publishers())):
        licensee = Licensee.of(home, licensor)
        if keep_seat:
            licensee.device().deactivate(None)
        else:
            former = origin is None or licensor.root_sha256 != origin.root_sha256
            give_up_seat(licensee, reporter, force=former)
