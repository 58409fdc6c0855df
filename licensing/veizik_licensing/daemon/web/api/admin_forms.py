"""These are the bodies of the admin API's requests."""

from pydantic import BaseModel, ConfigDict, Field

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


class AirGapRequest(_Form):
    request: str = Field(description="The text of the device's request file")
    lease: str | None = Field(None, examples=["365d"], description="How long the lease lasts")
