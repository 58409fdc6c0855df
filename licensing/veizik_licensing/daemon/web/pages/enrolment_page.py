"""Lists, makes and revokes a licence's enrolment tokens."""

import json
import re
from typing import Any

from fastapi import APIRouter, Response

from veizik_base.errors import UsageError
from veizik_base.report import plural
from veizik_base.times import DAY, MINUTE
from veizik_licensing import protocol
from veizik_licensing.daemon.access import enrolment
from veizik_licensing.daemon.storage.database import digest
from veizik_licensing.daemon.storage.limits import Limit
from veizik_licensing.daemon.web.pages.browser import (
    BrowserRequest,
    FormRequest,
    Notice,
    PageNumber,
    PageRequest,
)

_PATH, _PAGE_SIZE = "/enrolment", 25
_SHOWN_ONCE = "That form has already made its token, which is not shown again."

router = APIRouter()


@router.get(_PATH)
def show(browser: PageRequest, page: PageNumber = 1) -> Response:
    return _render(browser, page=page)


def _render(
    browser: BrowserRequest,
    problem: UsageError | None = None,
    *,
    page: int = 1,
    made: dict[str, Any] | None = None,
) -> Response:
    with browser.service.reading() as tx:
        licence = browser.licence(tx)
        newest = reversed(enrolment.list_tokens(tx, licence))
        digests = enrolment.digests(tx, licence)
    tokens = sorted(newest, key=lambda token: token["state"] != "active")
    return browser.page(
        "enrolment.html",
        problem,
        licence=licence,
        tokens=tokens[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE],
        digests=digests,
        page=page,
        more=len(tokens) > page * _PAGE_SIZE,
        made=made,
        typed=browser.form if problem else {},
    )


@router.post(_PATH)
def create(browser: FormRequest) -> Response:
    """Show the new token in this answer, since a redirect would put it in a cookie or a URL."""
    uses, ephemeral = browser.value("uses").strip(), bool(browser.value("ephemeral"))
    # A form that is sent twice, as by a double click, then shows the same token.
    secret = browser.service.mac("enrolment", json.dumps([browser.cookie, browser.form]))
    sent = Limit("token form", secret, maximum=1, seconds=30 * DAY)
    try:
        if not re.fullmatch("[0-9]{0,18}", uses):
            raise UsageError("The uses must be a whole number.", "Leave it empty for no limit.")
        with browser.service.writing(browser.actor) as tx:
            licence = browser.licence(tx, lock=True)
            if not sent.is_first(tx):
                # The token may have been revoked and forgotten since, and must not be made anew.
                hashed = digest(protocol.new_token(ephemeral=ephemeral, secret=secret))
                late = sent.seconds - sent.seconds_left(tx) > MINUTE
                if late or hashed not in enrolment.digests(tx, licence).values():
                    return browser.redirect(_PATH, Notice(_SHOWN_ONCE, tone="warn"))
            made = enrolment.create(
                tx,
                licence,
                browser.value("name"),
                uses=int(uses) if uses else None,
                expires=browser.value("expires"),
                ephemeral=ephemeral,
                secret=secret,
            )
    except UsageError as problem:
        return _render(browser, problem)
    if made["state"] != "active":
        return browser.redirect(_PATH, Notice(_SHOWN_ONCE, tone="warn"))
    return _render(browser, made=made)


@router.post(f"{_PATH}/revoke")
def revoke(browser: FormRequest) -> Response:
    name, with_devices = browser.value("name"), bool(browser.value("devices"))
    try:
        with browser.service.writing(browser.actor) as tx:
            licence = browser.licence(tx, lock=True)
            if (current := enrolment.digests(tx, licence).get(name)) and browser.is_stale(current):
                raise UsageError(f"A newer token now has the name {name}, so nothing was revoked.")
            token = enrolment.revoke(tx, licence, name, with_devices=with_devices)
    except UsageError as problem:
        return browser.redirect(_PATH, Notice(problem.message, tone="bad"))
    text = f"The token {token['name']} is revoked."
    if token["switched_off"]:
        count = plural(len(token["switched_off"]), "device")
        text += f" Switched off {count}. Each stops when it next asks for a lease."
    elif token["devices"]:
        text += " Its devices are off." if with_devices else " Its devices are left as they were."
    return browser.redirect(_PATH, Notice(text), page=browser.value("page"))
