"""Takes a device's code, asks the owner to approve it, and shows what came of that."""

from fastapi import APIRouter, Response

from veizik_licensing.daemon import refusals
from veizik_licensing.daemon.access import approvals
from veizik_licensing.daemon.problems import NotFound
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.seating.occupancy import SeatsFull
from veizik_licensing.daemon.web.pages.browser import (
    BrowserRequest,
    FormRequest,
    Notice,
    PageRequest,
)

router = APIRouter()


@router.get("/activate")
def show(browser: PageRequest) -> Response:
    return _answer(browser, None)


@router.post("/activate")
def decide(browser: FormRequest) -> Response:
    return _answer(browser, browser.value("decision") == "approve")


def _answer(browser: BrowserRequest, approved: bool | None) -> Response:
    """Show the page for a code. If the owner has just decided, record that and redirect to it."""
    code = browser.code
    with browser.service.writing(browser.actor) as tx:
        licence = browser.licence(tx, lock=True)
        approval = approvals.look_up(tx, licence, code, browser.address) if code else None
        if approval is None:
            wrong = NotFound(
                "That code is wrong, used or out of date.",
                "Check it, or run veizik activate again for a new one.",
            )
            return browser.page(
                "code.html", wrong if code else None, licence=licence, code=code, asking=""
            )
        denial = licence.denial(tx.now)
        full = None if denial else seats.shortage(tx, licence, approval.device.id)
        # The owner can't approve the device, so it never gets as far as being refused a seat.
        if full and approval.status == "pending":
            seats.record_shortage(tx, full)
            why, device = SeatsFull(licence.id, full.usage, ".", ""), approval.device
            refusals.record(tx, why, licence.id, device.id, device.name)
        known, pending = seats.get(tx, licence, approval.device.id), approval.status == "pending"
        name, is_off = (known or approval.device).name, known is not None and not known.enabled
        if approved is not None:
            failure: str | None
            if approved and pending and (full or browser.is_stale(is_off)):
                failure = "Nothing was approved, because things have changed. Look again."
            else:
                failure = approvals.decide(tx, licence, approval, approved)
            notice = Notice(failure, tone="bad") if failure else None
            return browser.redirect("/activate", notice, user_code=code)
        return browser.page(
            "approve.html" if pending else "decided.html",
            asking=code if pending else "",
            name=name,
            is_off=is_off,
            licence=licence,
            approval=approval,
            denial=denial,
            full=full,
            usage=seats.usage(tx, licence),
            known=known,
        )
