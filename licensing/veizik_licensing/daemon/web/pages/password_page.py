"""Signs an owner in and out, and sets or changes the password."""

from fastapi import APIRouter, Request, Response

from veizik_base.errors import UsageError
from veizik_licensing.daemon.access import owners, password_links
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.pages import device_page
from veizik_licensing.daemon.web.pages.browser import (
    BrowserRequest,
    FormRequest,
    Notice,
    PageRequest,
)

_DESTINATIONS = ("/devices", "/activate", "/enrolment", "/air-gap", "/activity", "/password")
_PASSWORD_CHANGED = Notice("The password was changed, and every other browser was signed out.")
_PASSWORD_SET = Notice("The password is set. Sign in with it and the licence key.")

router = APIRouter()


@router.get("/")
@router.get("/sign-in")
async def home(browser: PageRequest) -> Response:
    return browser.redirect("/devices")


@router.post("/sign-in")
async def sign_in(request: Request, browser: FormRequest) -> Response:
    then = browser.value("then") if browser.value("then") in _DESTINATIONS else "/devices"

    def attempt() -> Response:
        key, password = browser.value("key"), browser.value("password")
        try:
            checked = owners.authenticate(browser.service, key, password, browser.address)
            with browser.service.writing(browser.actor) as tx:
                owners.sign_in(tx, owners.lock_if_unchanged(tx, checked), browser.next_token)
        except (Problem, UsageError) as problem:
            return browser.sign_in_page(then, problem)
        browser.cookie = browser.next_token
        if browser.value("action"):
            return device_page.act(browser)
        place = {field: browser.value(field) for field in ("q", "page")}
        return browser.redirect(then, None, user_code=browser.code, **place)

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
            owners.sign_in(tx, licence, browser.next_token)


@router.get(password_links.PATH)
def link_form(browser: PageRequest, token: str = "") -> Response:
    """Show the page that a link opens. Mail scanners open links too, so this uses none up."""
    with browser.service.reading() as tx:
        licence = password_links.licence_of(tx, token)
    return browser.page("set_password.html", token=token, owner=licence.terms.owner)


@router.post(password_links.PATH)
async def use_link(request: Request, browser: FormRequest) -> Response:
    def attempt() -> Response:
        token = browser.value("token")
        with browser.service.reading() as tx:
            licence = password_links.licence_of(tx, token, browser.next_token)
        try:
            hashed = owners.hash_password(_new_password(browser))
        except UsageError as problem:
            return browser.page(
                "set_password.html", problem, token=token, owner=licence.terms.owner
            )
        with browser.service.writing(browser.actor) as tx:
            password_links.redeem(tx, token, browser.next_token, hashed)
            owners.sign_out(tx, browser.cookie)  # It may be signed in to another licence.
        return browser.redirect("/devices", _PASSWORD_SET)

    return await context.in_hashing_thread(request, attempt)


def _new_password(browser: BrowserRequest) -> str:
    if browser.value("new") != browser.value("again"):
        raise UsageError("The two new passwords differ.", "Type them again.")
    return browser.value("new")
