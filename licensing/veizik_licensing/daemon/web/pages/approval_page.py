"""Takes a device's code, asks the owner to approve it, and shows what came of that."""

from fastapi import APIRouter, Response

from veizik_licensing.daemon.access import approvals
from veizik_licensing.daemon.problems import NotFound
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.web.pages.browser import BrowserRequest, FormRequest, PageRequest

router = APIRouter()


@router.get("/activate")
def show(browser: PageRequest, user_code: str = "") -> Response:
    return _answer(browser, approvals.normalise_code(user_code), None)


@router.post("/activate")
def decide(browser: FormRequest) -> Response:
    return _answer(browser, browser.code, browser.value("decision") == "approve")


def _answer(browser: BrowserRequest, code: str, approved: bool | None) -> Response:
    """Show the page for a code. If the owner has just decided, record that and redirect to it."""
    with browser.service.writing(browser.actor) as tx:
        licence = browser.licence(tx, lock=True)
        approval = approvals.look_up(tx, licence, code, browser.address) if code else None
        if approval is None:
            wrong = NotFound(
                "That code is wrong, used or out of date.",
                "Check it, or run veizik activate again for a new one.",
            )
            return browser.page("code.html", wrong if code else None, licence=licence, code=code)
        denial = licence.denial(tx.now)
        full = None if denial else seats.shortage(tx, licence, approval.device.id)
        # The owner can't approve the device, so it never gets as far as being refused a seat.
        if full and approval.status == "pending":
            seats.record_shortage(tx, full)
        if approved is not None:
            if not (approved and full):
                approvals.decide(tx, licence, approval, approved)
            return browser.redirect("/activate", user_code=code)
        return browser.page(
            "approve.html" if approval.status == "pending" else "decided.html",
            licence=licence,
            approval=approval,
            denial=denial,
            full=full,
            usage=seats.usage(tx, licence),
            known=seats.get(tx, licence, approval.device.id),
        )
