"""Answers the request files of air-gapped devices, and returns their leases in one archive.

No lease is stored. A request that is answered again keeps its seat and gets a new lease, so the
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
from veizik_licensing.daemon.access import granting
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.web.pages.browser import (
    MAX_UPLOADS,
    BrowserRequest,
    PageRequest,
    UploadRequest,
)
from veizik_licensing.protocol import MAX_FILE_BYTES, MAX_NAME, OfflineRequest

_DAYS = (granting.AIR_GAP_SECONDS // DAY, 180, 90, 30)
_NO_SEAT = "No seat is free. Free one, or ask the vendor for more. Then send this file again."

router = APIRouter()


@dataclass(frozen=True, kw_only=True)
class _Result:
    upload: str
    device: str = ""  # its name
    problem: str = ""
    lease_file: str = ""
    expires_at: int = 0
    shares_id: bool = False  # whether an earlier request of the upload has the same device id


@router.get("/air-gap")
def show(browser: PageRequest) -> Response:
    return _render(browser)


def _render(
    browser: BrowserRequest, problem: UsageError | None = None, **values: object
) -> Response:
    with browser.service.reading() as tx:
        licence = browser.licence(tx)
        usage = seats.usage(tx, licence)
    values = {"results": [], "archive": "", "days": _DAYS, "most": MAX_UPLOADS, **values}
    return browser.page("air_gap.html", problem, licence=licence, usage=usage, **values)


@router.post("/air-gap")
def answer(browser: UploadRequest) -> Response:
    with browser.service.reading() as tx:
        browser.licence(tx)
    if browser.value("days") not in map(str, _DAYS):
        return _render(
            browser, UsageError("That length is not on offer.", "Choose one of the list.")
        )
    if not browser.uploads:
        return _render(
            browser, UsageError("No file was chosen.", "Choose the request files first.")
        )
    batch = _Batch(browser, int(browser.value("days")) * DAY)
    results = [batch.answer(name[:MAX_NAME], data) for name, data in browser.uploads]
    results.sort(key=lambda result: not (result.problem or result.shares_id))
    return _render(browser, results=results, archive=batch.archive() if batch.leases else "")


class _Batch:
    def __init__(self, browser: BrowserRequest, seconds: int) -> None:
        self._browser, self._seconds = browser, seconds
        self._answered: list[OfflineRequest] = []
        self.leases: dict[str, str] = {}

    def answer(self, upload: str, data: bytes) -> _Result:
        """Answer one file in a transaction of its own, so that a refusal stops no other."""
        service, name = self._browser.service, ""
        try:
            request = OfflineRequest.parse(decode_text(data, "file", MAX_FILE_BYTES).encode())
            name = request.device.name
            if request in self._answered:
                raise UsageError("This is a copy of another file, which was answered.")
            with service.writing(self._browser.actor) as tx:
                licence = self._browser.licence(tx, lock=True)
                lease, text = granting.answer_air_gap(service, tx, licence, request, self._seconds)
        except (Denied, InputError, IntegrityError, UsageError) as error:
            full = isinstance(error, Denied) and error.code == "seats_full"
            problem = ask_vendor(_NO_SEAT) if full else sentences(error.message, error.hint)
            return _Result(upload=upload, device=name, problem=problem)
        earlier = sum(it.device.id == request.device.id for it in self._answered)
        self._answered.append(request)
        words = [*re.findall("[A-Za-z0-9]+", name), *([str(earlier + 1)] if earlier else [])]
        file = "-".join([*words, f"{request.device.id}.json"])
        self.leases[file] = text
        return _Result(
            upload=upload,
            device=name,
            lease_file=file,
            expires_at=lease.expires_at,
            shares_id=bool(earlier),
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
