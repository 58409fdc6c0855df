"""A vendor's shop calls these routes with an admin token. Each change can be made safe to retry."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from veizik_base.errors import UsageError, VeizikError
from veizik_base.times import iso_time, parse_duration
from veizik_licensing.daemon import subscriptions, vendor
from veizik_licensing.daemon.access import granting, owners, tokens
from veizik_licensing.daemon.audit import events
from veizik_licensing.daemon.problems import Conflict
from veizik_licensing.daemon.seating import versions
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.terms import licences, plans
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.api import admin_forms as forms
from veizik_licensing.daemon.web.api import replies
from veizik_licensing.protocol import OfflineRequest, checked_name

IdempotencyKey = Annotated[
    str | None, Header(min_length=1, max_length=255, description="Makes a change safe to retry")
]


class Admin:
    """The caller of an admin route. Making one raises `Problem` unless their token is valid."""

    def __init__(self, request: Request, idempotency_key: IdempotencyKey = None) -> None:
        self.service, self.idempotency_key = context.service_of(request), idempotency_key
        self.token = context.credentials_of(request, "bearer")
        self.target = f"{request.method} {request.url.path}"
        with self.service.reading() as tx:
            self.name = tokens.authenticate(tx, self.token)
        known = [it.alias for it in request.scope["route"].dependant.query_params]
        if unknown := sorted(request.query_params.keys() - known):  # Ignored, it would match all.
            hint = f"This route takes {', '.join(known) or 'none'}."
            raise UsageError(f"There is no query parameter {unknown[0][:40]!r}.", hint)

    def change(
        self,
        body: BaseModel | None,
        action: Callable[[Transaction], dict[str, Any]],
        status: int = 200,
    ) -> JSONResponse:
        """Run `action` in a transaction, only once if the request has an idempotency key."""
        with self.service.writing(f"token {self.name}") as tx:
            if self.idempotency_key is None:
                return JSONResponse(action(tx), status)
            request = f"{self.target} {body.model_dump(exclude_none=True) if body else None!a}"
            reply, repeat = tokens.run_once(
                tx, self.token, self.idempotency_key, request, lambda: action(tx)
            )
        return JSONResponse(reply, status, {"Idempotent-Replayed": "true"} if repeat else None)


Caller = Annotated[Admin, Depends(Admin)]
LicenceName = Annotated[str, Path(description="A licence's id, or its reference")]
Count = Annotated[int, Query(ge=1, le=1000)]
After = Annotated[str, Query(pattern="^[a-z0-9_]{0,16}$", description="The last id of a page")]
Cursor = Annotated[
    int,
    Query(ge=0, description="The `next` of the last reply", json_schema_extra={"format": "int64"}),
]

router = APIRouter(prefix="/admin/v1", tags=["Vendor"])


def _answers(reply: type[BaseModel], status: int = 200) -> dict[str, Any]:
    return replies.of(reply, "adminToken", status=status)


@router.post("/licences", **_answers(replies.IssuedLicence, status=201))
async def issue(request: Request, admin: Caller, body: forms.NewLicence) -> JSONResponse:
    """Issue a licence. The reply's `key` is not stored, so pass it on to the customer."""
    if (body.password is not None) == bool(body.password_link):
        hint = "With `password_link`, the owner chooses the password."
        raise UsageError('Give either a `password` or `"password_link": true`.', hint)
    terms = body.model_dump(exclude={"password", "password_link"})

    def add() -> JSONResponse:
        if body.password is None:
            url = context.public_url(request)
            return admin.change(body, lambda tx: vendor.issue_with_link(tx, terms, url), 201)
        hashed = owners.hash_password(body.password)
        return admin.change(body, lambda tx: vendor.issue(tx, terms, hashed), 201)

    return await context.in_hashing_thread(request, add)


@router.put("/subscriptions/{reference:path}", **_answers(replies.SubscribedLicence))
async def state_subscription(
    request: Request, admin: Caller, reference: str, body: forms.Subscription
) -> JSONResponse:
    """Make the licence follow the newest statement. The first issues it, and gets the `key`."""
    name, stated = checked_name(reference, "A reference"), body.statement()
    url = context.public_url(request) if body.password_link else None

    def accept(tx: Transaction) -> dict[str, Any]:
        return subscriptions.accept(tx, name, stated, link_url=url, token=body.enrolment_token)

    try:
        return await context.in_hashing_thread(request, lambda: admin.change(body, accept))
    except Conflict:  # Another request has just issued the licence.
        return await context.in_hashing_thread(request, lambda: admin.change(body, accept))


@router.get("/licences", **_answers(replies.LicencePage))
def list_licences(
    admin: Caller,
    after: After = "",
    limit: Count = 100,
    expiring: str | None = None,
    reference: str | None = None,
    owner: str | None = None,
    email: str | None = None,
    device: str | None = None,
    search: str | None = None,
) -> JSONResponse:
    """List licences. `expiring`, such as `30d`, selects those that end within that time.

    `search` takes an id, or words of an owner, an address or a reference. The rest match whole.
    """
    filters = {"owner": owner, "email": email, "device": device, "search": search}
    within = None if expiring is None else parse_duration(expiring)
    with admin.service.reading() as tx:
        found = vendor.list_licences(
            tx, expiring_within=within, reference=reference, after=after, limit=limit, **filters
        )
        next_id = found[-1].id if len(found) == limit else None
        return JSONResponse({"licences": vendor.summaries(tx, found), "next": next_id})


@router.get("/licences/{licence}", **_answers(replies.ShownLicence))
def show(admin: Caller, licence: LicenceName) -> JSONResponse:
    with admin.service.reading() as tx:
        return JSONResponse(vendor.with_refused_devices(tx, licences.find_by_any_name(tx, licence)))


@router.patch("/licences/{licence}", **_answers(replies.AmendedLicence))
def amend(admin: Caller, licence: LicenceName, body: forms.Amendment) -> JSONResponse:
    """Change a licence's terms. `expires` replaces its end, whereas `renew` adds to it."""
    return admin.change(body, lambda tx: vendor.amend(tx, licence, body.model_dump()))


@router.post("/licences/{licence}/renew", **_answers(replies.Licence))
def renew(admin: Caller, licence: LicenceName, body: forms.Renewal | None = None) -> JSONResponse:
    """Add time from the later of now and the end. An idempotency key keeps a retry from adding."""
    return admin.change(body, lambda tx: vendor.renew(tx, licence, body.duration if body else None))


@router.post("/licences/{licence}/suspend", **_answers(replies.Licence))
def suspend(admin: Caller, licence: LicenceName) -> JSONResponse:
    return admin.change(None, lambda tx: vendor.set_status(tx, licence, "suspended"))


@router.post("/licences/{licence}/resume", **_answers(replies.Licence))
def resume(admin: Caller, licence: LicenceName) -> JSONResponse:
    return admin.change(None, lambda tx: vendor.set_status(tx, licence, "active"))


@router.post("/licences/{licence}/revoke", **_answers(replies.Licence))
def revoke(admin: Caller, licence: LicenceName) -> JSONResponse:
    """Revoke a licence. This can't be undone."""
    return admin.change(None, lambda tx: vendor.set_status(tx, licence, "revoked"))


@router.post("/licences/{licence}/replace-key", **_answers(replies.LicenceWithKey))
def replace_key(admin: Caller, licence: LicenceName) -> JSONResponse:
    """Replace a leaked or lost key, which ends sign-ins. Devices keep running."""
    return admin.change(None, lambda tx: vendor.replace_key(tx, licence))


@router.post("/licences/{licence}/reset-password", **_answers(replies.PasswordReset))
async def reset_password(
    request: Request, admin: Caller, licence: LicenceName, body: forms.Password
) -> JSONResponse:
    """Set a new password, which ends sign-ins, pending approvals and the password link."""

    def reset() -> JSONResponse:
        hashed, disconnect = owners.hash_password(body.password), bool(body.disconnect)
        return admin.change(body, lambda tx: vendor.reset_password(tx, licence, hashed, disconnect))

    return await context.in_hashing_thread(request, reset)


@router.post("/licences/{licence}/password-link", **_answers(replies.PasswordLink))
def make_password_link(
    request: Request, admin: Caller, licence: LicenceName, body: forms.LinkRequest | None = None
) -> JSONResponse:
    """Make a link for the owner to set a password with. It works once, and ends any earlier one."""
    url, disconnect = context.public_url(request), bool(body and body.disconnect)
    return admin.change(body, lambda tx: vendor.reset_by_link(tx, licence, url, disconnect))


@router.get("/licences/{licence}/devices", **_answers(replies.DevicePage))
def list_its_devices(
    admin: Caller, licence: LicenceName, after: After = "", limit: Count = 100
) -> JSONResponse:
    with admin.service.reading() as tx:
        found = vendor.list_devices(tx, licences.find(tx, licence), limit, after)
    next_id = found[-1]["id"] if len(found) == limit else None
    return JSONResponse({"devices": found, "next": next_id})


@router.post("/licences/{licence}/devices/{device}/switch-off", **_answers(replies.Device))
def switch_off(
    admin: Caller,
    licence: LicenceName,
    device: Annotated[str, Path(description="A device's id or name")],
) -> JSONResponse:
    """Switch a device off. It is refused when it next renews."""
    return admin.change(None, lambda tx: vendor.switch_off(tx, licence, device))


@router.post("/licences/{licence}/offline", **_answers(replies.AirGapLease))
def answer_air_gap(admin: Caller, licence: LicenceName, body: forms.AirGapRequest) -> JSONResponse:
    """Answer an air-gapped device's request. Give the customer the reply's `lease` as a file."""
    try:
        asked = OfflineRequest.parse(body.request.removeprefix("\ufeff").encode(errors="replace"))
    except VeizikError as cause:  # Any other kind would be answered as the service's own fault.
        raise UsageError(cause.message, cause.hint) from cause
    seconds = granting.AIR_GAP_SECONDS if body.lease is None else parse_duration(body.lease)

    def answer(tx: Transaction) -> dict[str, Any]:
        lease, text = vendor.offline_lease(admin.service, tx, licence, asked, seconds)
        return {
            "lease": text,
            "device_id": lease.device_id,
            "expires_at": iso_time(lease.expires_at),
        }

    return admin.change(body, answer)


@router.get("/plans", **_answers(replies.PlanList))
def list_plans(admin: Caller) -> JSONResponse:
    with admin.service.reading() as tx:
        return JSONResponse({"plans": [plan.as_json() for plan in plans.list_plans(tx)]})


@router.put("/plans/{name:path}", **_answers(replies.SavedPlan))
def set_plan(admin: Caller, name: str, body: forms.PlanTerms) -> JSONResponse:
    """Add a plan, or replace it whole. The licences that are already on it keep their terms."""
    plan = plans.Plan(name=name).changed(body.model_dump())
    return admin.change(body, lambda tx: vendor.set_plan(tx, plan))


@router.delete("/plans/{name:path}", **_answers(replies.Plan))
def delete_plan(admin: Caller, name: str) -> JSONResponse:
    """Delete a plan that has no licences, apart from revoked ones."""
    return admin.change(None, lambda tx: plans.delete(tx, name))


@router.get("/events", **_answers(replies.EventPage))
def list_events(admin: Caller, after: Cursor = 0, limit: Count = 100) -> JSONResponse:
    """List the events after a cursor, oldest first. Ask again until the list is empty."""
    return JSONResponse(events.read(admin.service, after, limit))


@router.get("/versions", **_answers(replies.VersionsInUse))
def versions_in_use(admin: Caller, licence: str | None = None, seen: str = "30d") -> JSONResponse:
    """Count the versions on the devices that are on and were seen within `seen`."""
    with admin.service.reading() as tx:
        return JSONResponse(versions.in_use(tx, parse_duration(seen), licence))


@router.get("/audit", **_answers(replies.AuditPage))
def audit(
    admin: Caller,
    licence: str | None = None,
    before: Annotated[int | None, Query(ge=0, lt=1 << 63, description="An entry's id")] = None,
    limit: Count = 100,
) -> JSONResponse:
    """List the newest audit entries, oldest first."""
    with admin.service.reading() as tx:
        return JSONResponse({"entries": vendor.audit_log(tx, licence, limit, before)})
