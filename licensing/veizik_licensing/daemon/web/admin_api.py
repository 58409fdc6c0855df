"""A vendor's shop calls these routes to issue and manage licences."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import JSONResponse

from veizik_base.errors import UsageError, VeizikError
from veizik_base.times import iso_time, parse_duration
from veizik_licensing.daemon import air_gaps, licences, owners, password_links, seats, vendor
from veizik_licensing.daemon.database import Transaction
from veizik_licensing.daemon.web import admin_forms as forms
from veizik_licensing.daemon.web import context, replies
from veizik_licensing.daemon.web.admin import PREFIX, Caller, Count, LicenceName, answers
from veizik_licensing.protocol import OfflineRequest

After = Annotated[str, Query(pattern="^[a-z0-9_]{0,16}$", description="The last id of a page")]

router = APIRouter(prefix=f"{PREFIX}/licences", tags=["Vendor"])


@router.post("", **answers(replies.IssuedLicence, 201))
async def issue(request: Request, admin: Caller, body: forms.NewLicence) -> JSONResponse:
    """Issue a licence. The reply's `key` is not stored, so pass it on to the customer."""
    if (body.password is not None) == bool(body.password_link):
        hint = "With `password_link`, the owner chooses the password."
        raise UsageError('Give either a `password` or `"password_link": true`.', hint)
    terms = body.model_dump(exclude={"password", "password_link"})

    def add() -> JSONResponse:
        if body.password is None:
            url = context.public_url(request)
            return admin.change(body, lambda tx: password_links.issue(tx, terms, url), 201)
        hashed = owners.hash_password(body.password)
        return admin.change(body, lambda tx: vendor.issue(tx, terms, hashed), 201)

    return await context.in_hashing_thread(request, add)


@router.get("", **answers(replies.LicencePage))
def list_licences(
    admin: Caller,
    after: After = "",
    limit: Count = 100,
    expiring: str | None = None,
    reference: str | None = None,
) -> JSONResponse:
    """List licences. `expiring`, such as `30d`, selects those that end within that time."""
    within = None if expiring is None else parse_duration(expiring)
    with admin.service.reading() as tx:
        found = vendor.list_licences(
            tx, expiring_within=within, reference=reference, after=after, limit=limit
        )
        next_id = found[-1].id if len(found) == limit else None
        return JSONResponse({"licences": vendor.summaries(tx, found), "next": next_id})


@router.get("/{licence}", **answers(replies.Licence))
def show(admin: Caller, licence: LicenceName) -> JSONResponse:
    with admin.service.reading() as tx:
        return JSONResponse(vendor.summary(tx, licences.find(tx, licence)))


@router.patch("/{licence}", **answers(replies.AmendedLicence))
def amend(admin: Caller, licence: LicenceName, body: forms.Amendment) -> JSONResponse:
    """Change a licence's terms. `expires` replaces its end, whereas `renew` adds to it."""
    return admin.change(body, lambda tx: vendor.amend(tx, licence, body.model_dump()))


@router.post("/{licence}/renew", **answers(replies.Licence))
def renew(admin: Caller, licence: LicenceName, body: forms.Renewal | None = None) -> JSONResponse:
    """Add time from the later of now and the end. An idempotency key keeps a retry from adding."""
    return admin.change(body, lambda tx: vendor.renew(tx, licence, body.duration if body else None))


@router.post("/{licence}/suspend", **answers(replies.Licence))
def suspend(admin: Caller, licence: LicenceName) -> JSONResponse:
    return admin.change(None, lambda tx: vendor.set_status(tx, licence, "suspended"))


@router.post("/{licence}/resume", **answers(replies.Licence))
def resume(admin: Caller, licence: LicenceName) -> JSONResponse:
    return admin.change(None, lambda tx: vendor.set_status(tx, licence, "active"))


@router.post("/{licence}/revoke", **answers(replies.Licence))
def revoke(admin: Caller, licence: LicenceName) -> JSONResponse:
    """Revoke a licence. This can't be undone."""
    return admin.change(None, lambda tx: vendor.set_status(tx, licence, "revoked"))


@router.post("/{licence}/replace-key", **answers(replies.LicenceWithKey))
def replace_key(admin: Caller, licence: LicenceName) -> JSONResponse:
    """Replace a leaked or lost key, which ends sign-ins. Devices keep running."""
    return admin.change(None, lambda tx: vendor.replace_key(tx, licence))


@router.post("/{licence}/reset-password", **answers(replies.PasswordReset))
async def reset_password(
    request: Request, admin: Caller, licence: LicenceName, body: forms.Password
) -> JSONResponse:
    """Set a new password, which ends sign-ins, pending approvals and the password link."""

    def reset() -> JSONResponse:
        hashed, disconnect = owners.hash_password(body.password), bool(body.disconnect)
        return admin.change(body, lambda tx: vendor.reset_password(tx, licence, hashed, disconnect))

    return await context.in_hashing_thread(request, reset)


@router.post("/{licence}/password-link", **answers(replies.PasswordLink))
def make_password_link(
    request: Request, admin: Caller, licence: LicenceName, body: forms.LinkRequest | None = None
) -> JSONResponse:
    """Make a link for the owner to set a password with. It works once, and ends any earlier one."""
    url, disconnect = context.public_url(request), bool(body and body.disconnect)
    return admin.change(body, lambda tx: password_links.reset(tx, licence, url, disconnect))


@router.get("/{licence}/devices", **answers(replies.DevicePage))
def list_its_devices(
    admin: Caller, licence: LicenceName, after: After = "", limit: Count = 100
) -> JSONResponse:
    with admin.service.reading() as tx:
        found = seats.list_devices(tx, licences.find(tx, licence), limit, after)
    next_id = found[-1].id if len(found) == limit else None
    return JSONResponse({"devices": [device.as_json() for device in found], "next": next_id})


@router.post("/{licence}/devices/{device}/switch-off", **answers(replies.Device))
def switch_off(
    admin: Caller,
    licence: LicenceName,
    device: Annotated[str, Path(description="A device's id or name")],
) -> JSONResponse:
    """Switch a device off. It is refused when it next renews."""
    return admin.change(None, lambda tx: vendor.switch_off(tx, licence, device))


@router.post("/{licence}/offline", **answers(replies.AirGapLease))
def answer_air_gap(admin: Caller, licence: LicenceName, body: forms.AirGapRequest) -> JSONResponse:
    """Answer an air-gapped device's request. Give the customer the reply's `lease` as a file."""
    try:
        asked = OfflineRequest.parse(body.request.removeprefix("\ufeff").encode(errors="replace"))
    except VeizikError as cause:  # Any other kind would be answered as the service's own fault.
        raise UsageError(cause.message, cause.hint) from cause
    seconds = air_gaps.DEFAULT_SECONDS if body.lease is None else parse_duration(body.lease)

    def answer(tx: Transaction) -> dict[str, Any]:
        lease, text = vendor.offline_lease(admin.service, tx, licence, asked, seconds)
        return {
            "lease": text,
            "device_id": lease.device_id,
            "expires_at": iso_time(lease.expires_at),
        }

    return admin.change(body, answer)
