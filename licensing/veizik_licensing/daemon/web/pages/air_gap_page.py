"""Answers the request files of air-gapped devices, and returns their leases in one archive.

No lease is stored. A device that still has its seat gets a new lease for the same request, so the
owner can make up for a lost download by sending the same files.
"""

import base64
import io
import re
import time
import zipfile
from dataclasses import dataclass

from fastapi import APIRouter, Response

from veizik_base.errors import InputError, IntegrityError, UsageError
from veizik_base.files import decode_text
from veizik_base.hints import ask_vendor, sentences
from veizik_base.times import DAY
from veizik_licensing.daemon.access import granting, proofs
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.seating import device_keys, seats
from veizik_licensing.daemon.seating.occupancy import DeviceRow
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.storage.limits import Limit
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.daemon.web.pages import uploads
from veizik_licensing.daemon.web.pages.browser import BrowserRequest, FormRequest, PageRequest
from veizik_licensing.protocol import OfflineRequest

_DAYS = (granting.AIR_GAP_SECONDS // DAY, 180, 90, 30)
_NO_SEAT = "No seat is free. Free one, or ask the vendor for more. Then send this file again."
_SWITCHED_ON = "The device was off, and this new request has switched it on."
_SHARES_ID = (
    "Another request has the same device id, so they share a seat and a lease. If they are from "
    "two machines, run `veizik device-id --regenerate` on one, and make a new request."
)
_MEMORY = 10 * 365 * DAY  # how long an answered request is known as such

router = APIRouter()


@dataclass(frozen=True, kw_only=True)
class _Result:
    upload: str
    device: str = ""  # its name
    problem: str = ""
    lease_file: str = ""
    expires_at: int = 0
    warning: str = ""


@router.get("/air-gap")
def show(browser: PageRequest) -> Response:
    return _render(browser)


def _allowed(licence: Licence) -> Licence:
    if not licence.terms.allow_air_gap:
        hint = ask_vendor("Ask the vendor to allow them, or to answer the request files for you.")
        raise Denied("air_gap_not_allowed", "This licence has no air-gap leases.", hint)
    return licence


def _render(
    browser: BrowserRequest, problem: UsageError | None = None, **values: object
) -> Response:
    with browser.service.reading() as tx:
        licence = _allowed(browser.licence(tx))
        usage = seats.usage(tx, licence)
    values = {"results": [], "leases": 0, "days": _DAYS, "most": uploads.MAX_FILES, **values}
    return browser.page("air_gap.html", problem, licence=licence, usage=usage, **values)


@router.post("/air-gap")
def answer(browser: FormRequest) -> Response:
    with browser.service.reading() as tx:
        _allowed(browser.licence(tx))
    if browser.value("days") not in map(str, _DAYS):
        return _render(
            browser, UsageError("That length is not on offer.", "Choose one of the list.")
        )
    if not (files := uploads.files_in(browser.form)):
        return _render(
            browser, UsageError("No file was chosen.", "Choose the request files first.")
        )
    batch = _Batch(browser, int(browser.value("days")) * DAY)
    results = [batch.answer(name, data) for name, data in files]
    results.sort(key=lambda result: not (result.problem or result.warning))
    return _render(browser, results=results, archive=batch.archive(), leases=len(batch.leases))


class _Batch:
    """Keeps one lease for each device id, since the manual's command finds its file by the id."""

    def __init__(self, browser: BrowserRequest, seconds: int) -> None:
        self._browser, self._seconds = browser, seconds
        self._answered: list[OfflineRequest] = []
        self._files: dict[str, str] = {}  # by device id
        self.leases: dict[str, str] = {}  # by file

    def answer(self, upload: str, data: bytes | None) -> _Result:
        """Answer one file in a transaction of its own, so that a refusal stops no other."""
        service, name = self._browser.service, ""
        try:
            if data is None:
                raise UsageError("The file is too large to be a request.")
            request = OfflineRequest.parse(decode_text(data, "file", len(data)).encode())
            device, name = request.device, request.device.name
            if request in self._answered:
                raise UsageError("This is a copy of another file, which was answered.")
            with service.writing(self._browser.actor) as tx:
                licence = _allowed(self._browser.licence(tx, lock=True))
                known = seats.get(tx, licence, device.id)
                name = (known or device).name
                is_new = _check_not_retired(tx, licence, request, known)
                lease, text = granting.answer_air_gap(service, tx, licence, request, self._seconds)
        except (Denied, InputError, IntegrityError, UsageError) as error:
            full = isinstance(error, Denied) and error.code == "seats_full"
            problem = ask_vendor(_NO_SEAT) if full else sentences(error.message, error.hint)
            return _Result(upload=upload, device=name, problem=problem)
        self._answered.append(request)
        warning = _SWITCHED_ON if known and not known.enabled else ""
        warning = _SHARES_ID if device.id in self._files else warning
        words = [*re.findall("[A-Za-z0-9]+", device.name), f"{device.id}.json"]
        file = self._files.setdefault(device.id, "-".join(words))
        # Any of them would run, but only the answer to the newest request resets a wrong clock.
        if is_new or file not in self.leases:
            self.leases[file] = text
        return _Result(
            upload=upload,
            device=name,
            lease_file=file,
            expires_at=lease.expires_at,
            warning=warning,
        )

    def archive(self) -> str:
        """Return a ZIP file in base64, which the page holds in its download link."""
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, text in self.leases.items():
                entry = zipfile.ZipInfo(name, time.gmtime()[:6])
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, text, zipfile.ZIP_DEFLATED)
        return base64.b64encode(data.getvalue()).decode()


def _check_not_retired(
    tx: Transaction, licence: Licence, request: OfflineRequest, known: DeviceRow | None
) -> bool:
    """Return whether a request is new. Raises `UsageError` if it would bring back a retired device.

    A folder of requests outlives its machines, so being in one does not show that a seat is meant.
    """
    key = proofs.thumbprint_of(request.key)
    holder = device_keys.holder_of(tx, key)
    if holder and holder.licence.id == licence.id and not holder.enabled:
        raise UsageError(
            "The device was switched off, or its seat was returned.",
            "To use it again, switch it on under Devices, and send this file again.",
        )
    answered = Limit("air-gap request", licence.id, key, request.nonce, maximum=1, seconds=_MEMORY)
    is_new = answered.is_first(tx)
    if not is_new and not (known and known.enabled and known.holds_seat):
        raise UsageError(
            "This request was answered before, and the device has given up that seat since.",
            "To use it again, run `veizik deactivate --local` on it, and make a new request.",
        )
    return is_new
