"""These are the bodies of the admin API's requests."""

import re
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

from veizik_base.times import LAST_TIME
from veizik_licensing.daemon.subscriptions import Statement

_DISCONNECT = "Also deactivate every device and revoke every enrolment token"


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


# A stored idempotency key covers a body's fields in their order, so new ones go last, as None.
class Amendment(_Form):
    """A term that is left out or null stays as it is, unless the plan that is named sets it."""

    owner: str | None = None
    plan: str | None = None
    seats: int | None = None
    expires: str | None = Field(None, examples=["2031-12-31", "365d", "never"])
    lease: str | None = Field(None, examples=["7d"])
    grace: str | None = Field(None, examples=["7d"])
    reclaim: bool | None = None
    models: list[str] | None = Field(
        None, description="Catalogue keys. None, or `all`, covers every public model"
    )
    devices_need_password: bool | None = None
    reference: str | None = Field(None, description="Unique, such as an order number")
    allow_air_gap: bool | None = Field(None, description="Let the owner answer air-gap requests")
    allow_ephemeral: bool | None = Field(None, description="Let the owner use ephemeral tokens")
    channels: list[str] | None = Field(None, description="Those whose private files it may fetch")
    email: str | None = Field(None, description="The customer's address, to find the licence by")


class _FirstPassword(_Form):
    password: str | None = None


class NewLicence(Amendment, _FirstPassword):
    """Give either `password` or `password_link`."""

    owner: str
    password_link: bool | None = Field(None, description="Let the owner choose the password")


class Password(BaseModel):
    password: str
    disconnect: bool | None = Field(None, description=_DISCONNECT)


class LinkRequest(_Form):
    disconnect: bool | None = Field(None, description=f"{_DISCONNECT}, and end the password now")


class Renewal(_Form):
    duration: str | None = Field(None, examples=["30d"], description="By default, the plan's")


class PlanTerms(_Form):
    """A term that is left out or null gets its default."""

    seats: int | None = Field(None, description="Leave it out to let each licence have its own")
    duration: str | None = Field(None, examples=["365d"])
    trial: bool | None = None
    lease: str | None = Field(None, examples=["7d"])
    grace: str | None = Field(None, examples=["7d"])
    reclaim: bool | None = None
    models: list[str] | None = None
    devices_need_password: bool | None = None
    allow_air_gap: bool | None = None
    allow_ephemeral: bool | None = None
    channels: list[str] | None = None


def _to_end_of_day(time: object) -> object:
    return re.sub(r"^\d{4}-\d\d-\d\d$", r"\g<0>T23:59:59Z", time) if isinstance(time, str) else time


class Subscription(_Form):
    """All that is true of a subscription at one time. A time has a zone, or is in Unix seconds."""

    owner: str
    plan: str
    paid_until: Annotated[AwareDatetime, BeforeValidator(_to_end_of_day)] = Field(strict=False)
    as_of: AwareDatetime = Field(strict=False, description="The time of the shop's event")
    status: Literal["active", "suspended"] = "active"
    seats: int | None = Field(None, ge=1, description="By default the plan's, or 1")
    email: str | None = None
    trial: bool = Field(False, description="A trial plan implies it")
    enrolment_token: bool = Field(False, description="Give one, unless that has been done")
    password_link: bool = Field(False, description="Give one, if this issues the licence")

    def statement(self) -> Statement:
        facts = self.model_dump(exclude={"enrolment_token", "password_link"})
        facts["paid_until"] = max(0, min(int(self.paid_until.timestamp()), LAST_TIME))
        facts["as_of"] = self.as_of.timestamp()
        return Statement(**facts)


class AirGapRequest(_Form):
    request: str = Field(description="The text of the device's request file")
    lease: str | None = Field(None, examples=["365d"], description="How long the lease lasts")
