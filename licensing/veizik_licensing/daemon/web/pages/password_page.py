"""Signs an owner in and out, and sets or changes the password."""

from functools import partial

from fastapi import APIRouter, Request, Response

from veizik_base.errors import UsageError
from veizik_licensing.daemon.access import owners, password_links
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.pages.browser import (
    PLACE,
    BrowserRequest,
    FormRequest,
    Notice,
    PageRequest,
)

# A form for one of these is sent again after a sign-in. New passwords are never put in a page.
_ACTIONS = ("/devices", "/activate", "/enrolment", "/enrolment/revoke", "/air-gap")
_DESTINATIONS = (*_ACTIONS, "/activity", "/password")
_TYPE_AGAIN = Notice("The password was not changed yet. Type the passwords again.", tone="warn")
_PASSWORD_CHANGED = Notice("The password was changed, and every other browser was signed out.")
_PASSWORD_SET = Notice("The password is set. Sign in with it and the licence key.")

router = APIRouter()


@router.get("/")
@router.get("/sign-in")
@router.get("/air-gap/sign-in")
async def home(browser: PageRequest) -> Response:
    return browser.redirect("/devices")


@router.post("/sign-in")
@router.post("/air-gap/sign-in")  # This address takes a form that is large enough for an upload.
async def sign_in(request: Request, browser: FormRequest) -> Response:
    then = browser.value("then") if browser.value("then") in _DESTINATIONS else "/devices"

    def attempt() -> Response:
        key, password = browser.value("key"), browser.value("password")
        try:
            checked = owners.authenticate(browser.service, key, password, browser.address)
            with browser.service.writing(browser.actor) as tx:
                owners.sign_in(tx, owners.lock_if_unchanged(tx, checked), browser.next_token)
        except (Problem, UsageError) as problem:
            return browser.sign_in_page(then, browser.form, problem)
        browser.cookie = browser.next_token
        if browser.value("posted") and then in _ACTIONS:
            return browser.resend(then)
        place = {field: browser.value(field) for field in (*PLACE, "device")}
        return browser.redirect(then, _TYPE_AGAIN if browser.value("posted") else None, **place)

    return await context.in_hashing_thread(request, attempt)


@router.post("/sign-out")
def sign_out(browser: FormRequest) -> Response:
    with browser.service.writing(browser.actor) as tx:
        owners.sign_out(tx, browser.cookie)
    return browser.redirect("/activate" if browser.code else "/devices", user_code=browser.code)


@router.get("/password")
def password_form(browser: PageRequest) -> Response:
    with browser.service.reading() as tx:
        return browser.page("password.html", licence=browser.licence(tx))


@router.post("/password")
async def change_password(request: Request, browser: FormRequest) -> Response:
    def attempt() -> Response:
        with browser.service.reading() as tx:
            repeated = owners.signed_in(tx, browser.next_token)
            licence = repeated or browser.licence(tx)
        if not repeated:
            try:
                _set_password(browser, licence)
            except (Problem, UsageError) as problem:
                return browser.page("password.html", problem, licence=licence)
        browser.cookie = browser.next_token
        return browser.redirect("/devices", _PASSWORD_CHANGED)

    return await context.in_hashing_thread(request, attempt)


def _set_password(browser: BrowserRequest, licence: Licence) -> None:
    new, current = _new_password(browser), browser.value("current")
    owners.check_password(browser.service, licence.id, licence, current, browser.address)
    hashed = owners.hash_password(new)
    with browser.service.writing(browser.actor) as tx:
        licences.find(tx, licence.id, lock=True)
        # The other click of a double click may have finished while this one was hashing.
        if not owners.signed_in(tx, browser.next_token):
            owners.set_password(tx, owners.lock_if_unchanged(tx, licence), hashed)
            owners.start_session(tx, licence, browser.next_token)


@router.get(password_links.PATH)
def open_link(browser: PageRequest) -> Response:
    """Show a page that posts its own address, since a browser leaves the link's secret out here."""
    return browser.page("open_link.html")


@router.post(password_links.PATH)
async def use_link(request: Request, browser: FormRequest) -> Response:
    def attempt() -> Response:
        token = browser.value("token").rpartition("token=")[2].strip()
        with browser.service.reading() as tx:
            licence = password_links.licence_of(tx, token, browser.next_token)
        ask = partial(browser.page, "set_password.html", token=token, owner=licence.terms.owner)
        if "new" not in browser.form:  # Mail scanners open links too, so that uses none up.
            return ask()
        try:
            hashed = owners.hash_password(_new_password(browser))
        except UsageError as problem:
            return ask(problem)
        with browser.service.writing(browser.actor) as tx:
            password_links.redeem(tx, token, browser.next_token, hashed)
            owners.sign_out(tx, browser.cookie)  # It may be signed in to another licence.
        return browser.redirect("/devices", _PASSWORD_SET)

    return await context.in_hashing_thread(request, attempt)


def _new_password(browser: BrowserRequest) -> str:
    if browser.value("new") != browser.value("again"):
        raise UsageError("The two new passwords differ.", "Type them again.")
    return browser.value("new")
