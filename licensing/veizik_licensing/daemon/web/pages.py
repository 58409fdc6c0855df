"""These are the owner's pages. Only a POST changes anything, and only on the signed-in licence."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse

from veizik_base.errors import UsageError
from veizik_licensing.daemon import approvals, licences, owners
from veizik_licensing.daemon.licences import Licence
from veizik_licensing.daemon.problems import NotFound, Problem
from veizik_licensing.daemon.web import (
    activity_page,
    air_gap_page,
    approval_page,
    context,
    device_page,
    enrolment_page,
)
from veizik_licensing.daemon.web.browser import (
    BrowserRequest,
    Notice,
    read_get,
    read_post,
    read_upload,
)
from veizik_licensing.protocol import DEVICE_ID

PageRequest = Annotated[BrowserRequest, Depends(read_get)]
FormRequest = Annotated[BrowserRequest, Depends(read_post)]
_PageNumber = Annotated[int, Query(ge=1, le=10**6)]

_STATIC = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_DESTINATIONS = ("/devices", "/activate", "/enrolment", "/air-gap", "/activity", "/password")
_PASSWORD_CHANGED = Notice("The password was changed, and every other browser was signed out.")

router = APIRouter(include_in_schema=False)


@router.get("/static/{name}")
async def static(name: str) -> Response:
    if name not in _STATIC:
        raise NotFound("There is no such file.")
    return FileResponse(Path(__file__).with_name("static") / name, media_type=_STATIC[name])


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


@router.get("/activate")
def approval_form(browser: PageRequest, user_code: str = "") -> Response:
    return approval_page.answer(browser, approvals.normalise_code(user_code), None)


@router.post("/activate")
def decide(browser: FormRequest) -> Response:
    return approval_page.answer(browser, browser.code, browser.value("decision") == "approve")


@router.get("/devices")
def devices(browser: PageRequest, q: str = "", page: _PageNumber = 1) -> Response:
    return device_page.show(browser, q, page)


@router.post("/devices")
def change_device(browser: FormRequest) -> Response:
    return device_page.act(browser)


@router.get("/enrolment")
def tokens(browser: PageRequest, page: _PageNumber = 1) -> Response:
    return enrolment_page.show(browser, page=page)


@router.post("/enrolment")
def create_token(browser: FormRequest) -> Response:
    return enrolment_page.create(browser)


@router.post("/enrolment/revoke")
def revoke_token(browser: FormRequest) -> Response:
    return enrolment_page.revoke(browser)


@router.get("/air-gap")
def air_gap_form(browser: PageRequest) -> Response:
    return air_gap_page.show(browser)


@router.post("/air-gap")
def answer_requests(browser: Annotated[BrowserRequest, Depends(read_upload)]) -> Response:
    return air_gap_page.answer(browser)


@router.get("/activity")
def activity(
    browser: PageRequest,
    device: Annotated[str, Query(pattern=f"^({DEVICE_ID})?$")] = "",
    page: _PageNumber = 1,
) -> Response:
    return activity_page.show(browser, device, page)


@router.get("/password")
def password_form(browser: PageRequest) -> Response:
    with browser.service.reading() as tx:
        licence = browser.licence(tx)
    if licence is None:
        return browser.sign_in_page("/password")
    return browser.page("password.html", licence=licence)


@router.post("/password")
async def change_password(request: Request, browser: FormRequest) -> Response:
    def attempt() -> Response:
        with browser.service.reading() as tx:
            licence, repeated = browser.licence(tx), owners.signed_in(tx, browser.next_token)
        if not repeated:
            if licence is None:
                return browser.sign_in_page("/password")
            try:
                _set_password(browser, licence)
            except (Problem, UsageError) as problem:
                return browser.page("password.html", problem, licence=licence)
        browser.cookie = browser.next_token
        return browser.redirect("/devices", _PASSWORD_CHANGED)

    return await context.in_hashing_thread(request, attempt)


def _set_password(browser: BrowserRequest, licence: Licence) -> None:
    if browser.value("new") != browser.value("again"):
        raise UsageError("The two new passwords differ.", "Type them again.")
    current = browser.value("current")
    owners.check_password(browser.service, licence.id, licence, current, browser.address)
    hashed = owners.hash_password(browser.value("new"))
    with browser.service.writing(browser.actor) as tx:
        licences.find(tx, licence.id, lock=True)
        # The other click of a double click may have finished while this one was hashing.
        if not owners.signed_in(tx, browser.next_token):
            owners.set_password(tx, owners.lock_if_unchanged(tx, licence), hashed)
            owners.sign_in(tx, licence, browser.next_token)
