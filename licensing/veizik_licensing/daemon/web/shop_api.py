"""These admin routes concern the whole service: its plans, its events and its reports."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse

from veizik_base.times import parse_duration
from veizik_licensing.daemon import events, plans, vendor, versions
from veizik_licensing.daemon.web import replies
from veizik_licensing.daemon.web.admin import PREFIX, Caller, Count, answers
from veizik_licensing.daemon.web.admin_forms import PlanTerms

Cursor = Annotated[
    int,
    Query(ge=0, description="The `next` of the last reply", json_schema_extra={"format": "int64"}),
]

router = APIRouter(prefix=PREFIX, tags=["Vendor"])


@router.get("/plans", **answers(replies.PlanList))
def list_plans(admin: Caller) -> JSONResponse:
    with admin.service.reading() as tx:
        return JSONResponse({"plans": [plan.as_json() for plan in plans.list_plans(tx)]})


@router.put("/plans/{name:path}", **answers(replies.Plan))
def set_plan(admin: Caller, name: str, body: PlanTerms) -> JSONResponse:
    """Add a plan, or replace it whole. The licences that are already on it keep their terms."""
    plan = plans.Plan(name=name).changed(body.model_dump())
    return admin.change(body, lambda tx: plans.save(tx, plan))


@router.get("/events", **answers(replies.EventPage))
def list_events(admin: Caller, after: Cursor = 0, limit: Count = 100) -> JSONResponse:
    """List the events after a cursor, oldest first. Ask again until the list is empty."""
    return JSONResponse(events.read(admin.service, after, limit))


@router.get("/versions", **answers(replies.VersionsInUse))
def versions_in_use(admin: Caller, licence: str | None = None, seen: str = "30d") -> JSONResponse:
    """Count the versions on the devices that are on and were seen within `seen`."""
    with admin.service.reading() as tx:
        return JSONResponse(versions.in_use(tx, parse_duration(seen), licence))


@router.get("/audit", **answers(replies.AuditPage))
def audit(
    admin: Caller,
    licence: str | None = None,
    before: Annotated[int | None, Query(ge=0, lt=1 << 63, description="An entry's id")] = None,
    limit: Count = 100,
) -> JSONResponse:
    """List the newest audit entries, oldest first."""
    with admin.service.reading() as tx:
        return JSONResponse({"entries": vendor.audit_log(tx, licence, limit, before)})
