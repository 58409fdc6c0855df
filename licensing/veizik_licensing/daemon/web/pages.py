"""The owner's pages. Only a POST changes anything, and only on the licence that is signed in."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse

from veizik_licensing.daemon import approvals, owners, seats
from veizik_licensing.daemon.database import Work
from veizik_licensing.daemon.licences import Licence
from veizik_licensing.daemon.problems import Denied, NotFound, Problem
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.visit import Visit, posting, viewing
from veizik_licensing.protocol import MAX_NAME, UNPRINTABLE
from veizik_licensing.standing import EXPIRY_NOTICE
from veizik_manifests.errors import UsageError, VeizikError

Viewing = Annotated[Visit, Depends(viewing)]
Posting = Annotated[Visit, Depends(posting)]

_PAGE = 25
_STATIC = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_DESTINATIONS = ("/devices", "/activate", "/password")
_NOTICES = {
    "on": "The device is on.",
    "off": "The device is off. It stops as soon as it next asks for a lease.",
    "renamed": "The device was renamed.",
    "password": "The password was changed, and every other browser was signed out.",
}

router = APIRouter(include_in_schema=False)


@router.get("/static/{name}")
async def static(name: str) -> Response:
    if name not in _STATIC:
        raise NotFound("There is no such file.")
    return FileResponse(Path(__file__).with_name("static") / name, media_type=_STATIC[name])


@router.get("/")
@router.get("/sign-in")
async def front(visit: Viewing) -> Response:
    return visit.redirect("/devices")


@router.post("/sign-in")
async def sign_in(request: Request, visit: Posting) -> Response:
    then = visit.value("then") if visit.value("then") in _DESTINATIONS else "/devices"
    key, code = visit.value("key"), approvals.tidy_code(visit.value("user_code"))

    def attempt() -> Response:
        try:
            checked = owners.authenticate(
                visit.service, key, visit.value("password"), visit.address
            )
            with visit.service.writing(visit.actor) as work:
                visit.cookie = owners.sign_in(work, owners.lock_if_unchanged(work, checked))
        except (Problem, UsageError) as problem:
            return visit.page("sign_in.html", problem, then=then, code=code, key=key[:MAX_NAME])
        return visit.redirect(then, user_code=code)

    return await context.hashing(request, attempt)


@router.post("/sign-out")
def sign_out(visit: Posting) -> Response:
    with visit.service.writing(visit.actor) as work:
        owners.sign_out(work, visit.cookie)
    return visit.redirect("/activate" if visit.value("user_code") else "/devices", **_code(visit))


@router.get("/activate")
def ask(visit: Viewing, user_code: str = "") -> Response:
    return _approval(visit, approvals.tidy_code(user_code), None)


@router.post("/activate")
def decide(visit: Posting) -> Response:
    return _approval(visit, _code(visit)["user_code"], visit.value("decision") == "approve")


def _approval(visit: Visit, code: str, approved: bool | None) -> Response:
    with visit.service.writing(visit.actor) as work:
        licence = visit.licence(work, lock=True)
        if licence is None:
            return _sign_in_first(visit, "/activate", code)
        approval = approvals.look_up(work, licence, code, visit.address) if code else None
        if approval is None:
            wrong = NotFound(
                "That code is wrong, used or out of date.",
                "Check it, or run veizik activate again for a new one.",
            )
            return visit.page("code.html", wrong if code else None, licence=licence, code=code)
        bar = licence.bar(work.now)
        values: dict[str, Any] = {"licence": licence, "approval": approval, "bar": bar}
        full = not bar and seats.no_room(work, licence, approval.device.id) is not None
        if approved is False or (approved and not full):
            approvals.decide(work, licence, approval, approved)
            return visit.page("decided.html", **values, approved=approved)
        holders = [device for device in seats.search(work, licence, "", 10) if device.holds_seat]
        return visit.page(
            "approve.html",
            **values,
            usage=seats.usage(work, licence),
            known=seats.get(work, licence, approval.device.id),
            full=full,
            holders=holders,
        )


@router.get("/devices")
def devices(
    visit: Viewing, q: str = "", page: Annotated[int, Query(ge=1, le=10**6)] = 1, done: str = ""
) -> Response:
    with visit.service.reading() as work:
        licence = visit.licence(work)
        if licence is None:
            return _sign_in_first(visit, "/devices")
        return _device_list(visit, work, licence, None, q, page, _NOTICES.get(done))


@router.post("/devices")
def change_device(visit: Posting) -> Response:
    action = visit.value("action")
    with visit.service.writing(visit.actor) as work:
        licence = visit.licence(work, lock=True)
        if licence is None:
            return _sign_in_first(visit, "/devices")
        try:
            device = seats.resolve(work, licence, visit.value("device"))
            if action == "renamed":
                seats.rename(work, licence, device, visit.value("name"))
            elif action in ("on", "off"):
                seats.switch(work, licence, device, action == "on")
        except Denied as full:
            hint = "Switch another device off first, or ask the vendor for more seats."
            return _device_list(visit, work, licence, Denied(full.code, "No seat is free.", hint))
        except UsageError as problem:
            return _device_list(visit, work, licence, problem)
    if visit.value("user_code"):
        return visit.redirect("/activate", **_code(visit))
    return visit.redirect("/devices", done=action, q=visit.value("q"))


def _device_list(
    visit: Visit,
    work: Work,
    licence: Licence,
    problem: VeizikError | None,
    text: str = "",
    page: int = 1,
    notice: str | None = None,
) -> Response:
    text = UNPRINTABLE.sub("", text[:MAX_NAME]).strip()
    found = seats.search(work, licence, text, _PAGE + 1, (page - 1) * _PAGE)
    ends = licence.terms.expires_at
    values: dict[str, Any] = {
        "licence": licence,
        "usage": seats.usage(work, licence),
        "bar": licence.bar(work.now),
        "ending": ends is not None and ends - work.now <= EXPIRY_NOTICE,
        "devices": found[:_PAGE],
        "more": len(found) > _PAGE,
    }
    return visit.page("devices.html", problem, **values, q=text, page=page, notice=notice)


@router.get("/password")
def password_form(visit: Viewing) -> Response:
    with visit.service.reading() as work:
        licence = visit.licence(work)
    if licence is None:
        return _sign_in_first(visit, "/password")
    return visit.page("password.html", licence=licence)


@router.post("/password")
async def change_password(request: Request, visit: Posting) -> Response:
    def attempt() -> Response:
        service = visit.service
        with service.reading() as work:
            licence = visit.licence(work)
        if licence is None:
            return _sign_in_first(visit, "/password")
        try:
            if visit.value("new") != visit.value("again"):
                raise UsageError("The two new passwords differ.", "Type them again.")
            current = visit.value("current")
            owners.check_password(service, licence.id, licence, current, visit.address)
            hashed = owners.hash_password(visit.value("new"))
            with service.writing(visit.actor) as work:
                owners.set_password(work, owners.lock_if_unchanged(work, licence), hashed)
                visit.cookie = owners.sign_in(work, licence)
        except (Problem, UsageError) as problem:
            return visit.page("password.html", problem, licence=licence)
        return visit.redirect("/devices", done="password")

    return await context.hashing(request, attempt)


def _sign_in_first(visit: Visit, then: str, code: str = "") -> Response:
    return visit.page("sign_in.html", then=then, code=code, key="")


def _code(visit: Visit) -> dict[str, str]:
    return {"user_code": approvals.tidy_code(visit.value("user_code"))}
