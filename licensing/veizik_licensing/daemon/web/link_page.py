"""A password link opens this page. Mail scanners open links too, so only a POST uses one up."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from veizik_base.errors import UsageError
from veizik_licensing.daemon import owners, password_links
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.browser import BrowserRequest, Notice, read_get, read_post

_DONE = Notice("The password is set. Sign in with it and the licence key.")

router = APIRouter(include_in_schema=False)


@router.get(password_links.PATH)
def form(browser: Annotated[BrowserRequest, Depends(read_get)], token: str = "") -> Response:
    with browser.service.reading() as tx:
        licence = password_links.licence_of(tx, token)
    return browser.page("set_password.html", token=token, owner=licence.terms.owner)


@router.post(password_links.PATH)
async def set_password(
    request: Request, browser: Annotated[BrowserRequest, Depends(read_post)]
) -> Response:
    def attempt() -> Response:
        token = browser.value("token")
        with browser.service.reading() as tx:
            licence = password_links.licence_of(tx, token, browser.next_token)
        try:
            if browser.value("new") != browser.value("again"):
                raise UsageError("The two passwords differ.", "Type them again.")
            hashed = owners.hash_password(browser.value("new"))
        except UsageError as problem:
            return browser.page(
                "set_password.html", problem, token=token, owner=licence.terms.owner
            )
        with browser.service.writing(browser.actor) as tx:
            password_links.redeem(tx, token, browser.next_token, hashed)
            owners.sign_out(tx, browser.cookie)  # It may be signed in to another licence.
        return browser.redirect("/devices", _DONE)

    return await context.in_hashing_thread(request, attempt)
