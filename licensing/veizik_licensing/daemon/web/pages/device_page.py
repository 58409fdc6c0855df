"""Lists a licence's devices and their activity, and switches, renames, removes or returns one."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Response

from veizik_base.errors import UsageError
from veizik_base.hints import ask_vendor, sentences
from veizik_base.times import show_time
from veizik_licensing.daemon.audit import trail
from veizik_licensing.daemon.problems import Denied
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.seating.occupancy import DeviceRow
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.daemon.web.pages.browser import (
    PLACE,
    BrowserRequest,
    FormRequest,
    Notice,
    PageNumber,
    PageRequest,
)
from veizik_licensing.protocol import DEVICE_ID, MAX_NAME
from veizik_manifests.product import UNPRINTABLE

_PAGE_SIZE = 25
_LOG_PAGE_SIZE = 50
_DeviceId = Annotated[str, Query(pattern=f"^({DEVICE_ID})?$")]

router = APIRouter()


@router.get("/devices")
def show(browser: PageRequest, q: str = "", page: PageNumber = 1) -> Response:
    text = UNPRINTABLE.sub("", q[:MAX_NAME]).strip()
    with browser.service.reading() as tx:
        licence = browser.licence(tx)
        found = seats.search(tx, licence, text)
        last_page = max(1, -(-len(found) // _PAGE_SIZE))
        page = min(page, last_page)
        shown = found[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
        # A device stays in view even if its new name belongs on another page or in another search.
        if browser.notice and browser.notice.device not in shown:
            shown.insert(0, browser.notice.device)
        return browser.page(
            "devices.html",
            licence=licence,
            usage=seats.usage(tx, licence),
            denial=licence.renewal_denial(tx.now),
            ending=licence.terms.ends_soon(tx.now),
            devices=seats.get_each(tx, licence, shown),
            q=text,
            page=page,
            more=page < last_page,
        )


@router.post("/devices")
def act(browser: FormRequest) -> Response:
    """Carry out the posted action, then return to the place that it came from with a notice."""
    action, device_id = browser.value("action"), browser.value("device")
    with browser.service.writing(browser.actor) as tx:
        licence = browser.licence(tx, lock=True)
        if not re.fullmatch(DEVICE_ID, device_id):
            raise UsageError("That form names no device.", "Reload the page and try again.")
        last = trail.last_about(tx, licence, device_id)
        if action == "remove" and last.get("action") == "device.removed":  # a double click
            notice = Notice(f"{last['name']} was removed.")
        elif device := seats.get(tx, licence, device_id):
            try:
                notice = _change(browser, tx, licence, device, last.get("action"))
            except Denied:
                notice = Notice(_why_still_off(tx, licence, device), device.id, "bad")
            except UsageError as problem:
                notice = Notice(sentences(problem.message, problem.hint), device.id, "bad")
        else:
            notice = Notice("That device is not on this licence, so nothing changed.", tone="bad")
    if browser.code and action in ("off", "return") and notice.tone == "good":
        return browser.redirect("/activate", notice, user_code=browser.code)
    return browser.redirect("/devices", notice, **{it: browser.value(it) for it in PLACE})


def _change(
    browser: BrowserRequest, tx: Transaction, licence: Licence, device: DeviceRow, last: str | None
) -> Notice:
    """Carry out the action. `last` is the audit log's latest action on the device."""
    action, name = browser.value("action"), browser.value("name")
    if action == "remove":
        seats.remove(tx, licence, device)
        return Notice(f"{device.name} was removed.")
    if action == "renamed":
        seats.rename(tx, licence, device, name)
        same = name.strip() == device.name and last != "device.renamed"
        return Notice(
            f"The device {'is still' if same else 'was renamed to'} {name.strip()}.", device.id
        )
    if action == "return":
        if device.offline_until and browser.is_stale(device.offline_until):
            raise UsageError(f"{device.name} has had a new lease since, so it keeps its seat.")
        if last != "device.seat_returned":  # Otherwise this is a double click's second.
            seats.return_air_gap_seat(tx, licence, device)
        return Notice(f"The seat of {device.name} was returned.", device.id)
    if action not in ("on", "off"):
        raise UsageError("That action is unknown.", "Reload the page and try again.")
    seats.switch(tx, licence, device, action == "on")
    if action == "off":
        return _switched_off(tx, licence, device)
    if denial := licence.renewal_denial(tx.now):
        text = f"You switched {device.name} on, but it gets no lease."
        return Notice(sentences(text, denial.message, denial.hint), device.id, "warn")
    return Notice(f"{device.name} is on.", device.id)


def _switched_off(tx: Transaction, licence: Licence, device: DeviceRow) -> Notice:
    text = f"{device.name} is off."
    if device.offline_until:
        until = show_time(device.runs_until or device.offline_until)
        text += f" It is air-gapped, so it can run until {until}, and its seat stays taken"
        return Notice(f"{text} unless you return it.", device.id, "warn")
    if device.runs_until:
        until = show_time(device.runs_until)
        text += f" It stops when it next asks for a lease, and by {until} at the latest."
    if seats.usage(tx, licence, without=device.id).used < seats.usage(tx, licence).used:
        text += " No seat is freed before then, because too many leases are unreturned."
        return Notice(text, device.id, "warn")
    return Notice(text, device.id)


def _why_still_off(tx: Transaction, licence: Licence, device: DeviceRow) -> str:
    advice: str = ask_vendor("Switch another device off first, or ask the vendor for more seats.")
    if (full := seats.shortage(tx, licence, device.id)) and not full.can_switch_off:
        advice = full.advice
    return sentences(f"No seat is free, so {device.name} is still off.", advice)


@router.get("/activity")
def activity(browser: PageRequest, device: _DeviceId = "", page: PageNumber = 1) -> Response:
    """Show the licence's part of the audit log, for one device or for all."""
    with browser.service.reading() as tx:
        licence = browser.licence(tx)
        skip = (page - 1) * _LOG_PAGE_SIZE
        entries = trail.read(tx, licence, device=device, skip=skip, limit=_LOG_PAGE_SIZE + 1)
    values = {"entries": entries[:_LOG_PAGE_SIZE], "more": len(entries) > _LOG_PAGE_SIZE}
    return browser.page("activity.html", None, licence=licence, device=device, page=page, **values)
