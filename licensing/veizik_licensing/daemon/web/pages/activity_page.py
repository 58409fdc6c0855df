"""Shows a licence's own part of the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from veizik_licensing.daemon.audit import trail
from veizik_licensing.daemon.web.pages.browser import PageNumber, PageRequest
from veizik_licensing.protocol import DEVICE_ID

_PAGE_SIZE = 50
_DeviceId = Annotated[str, Query(pattern=f"^({DEVICE_ID})?$")]

router = APIRouter()


@router.get("/activity")
def show(browser: PageRequest, device: _DeviceId = "", page: PageNumber = 1) -> Response:
    with browser.service.reading() as tx:
        licence = browser.licence(tx)
        skip = (page - 1) * _PAGE_SIZE
        entries = trail.read(tx, licence, device=device, skip=skip, limit=_PAGE_SIZE + 1)
    values = {"entries": entries[:_PAGE_SIZE], "more": len(entries) > _PAGE_SIZE}
    return browser.page("activity.html", None, licence=licence, device=device, page=page, **values)
