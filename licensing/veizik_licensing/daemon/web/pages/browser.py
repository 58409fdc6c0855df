"""Handles a browser's cookies and CSRF token, and renders the pages."""

import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import jinja2
from fastapi import Depends, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse

from veizik_base import times
from veizik_base.errors import VeizikError
from veizik_base.hints import Support, ask_vendor, parts_of
from veizik_base.report import plural
from veizik_licensing.daemon.access import approvals, owners
from veizik_licensing.daemon.problems import NotFound, Problem
from veizik_licensing.daemon.storage.database import Transaction
from veizik_licensing.daemon.terms.licences import Licence
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.pages import uploads
from veizik_licensing.protocol import DEVICE_ID

_TOKEN = re.compile("[A-Za-z0-9_-]{32,43}")
PLACE = ("user_code", "q", "page")  # These fields say where on a page the owner was.
_NEVER_CARRIED = ("csrf", "then", "key", "password", "current", "new", "again")
_STATIC = {"style.css": "text/css", "icon.svg": "image/svg+xml", "link.js": "text/javascript"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("veizik_licensing.daemon.web.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    time=times.show_time,
    iso=times.iso_time,
    relative=times.show_relative,
    span=times.show_span,
    counted=plural,
)


def _is_for_vendor(advice: str) -> bool:
    return any(isinstance(part, Support) for part in parts_of(advice))


_TEMPLATES.tests["for_vendor"] = _is_for_vendor


class SignInNeeded(Exception):
    """Ends a request from a browser that is not signed in. Its argument is the page to answer."""


@dataclass(frozen=True)
class Notice:
    """The outcome of an action. A cookie takes it to the next page, so that it is shown once."""

    text: str
    device: str = ""  # The id of the device beside which it belongs.
    tone: str = "good"  # "warn" if the action fell short of its purpose, and "bad" if it failed

    def as_cookie(self) -> str:
        fields = {**vars(self), "vendor": _is_for_vendor(self.text)}
        return urlencode({name: value for name, value in fields.items() if value})

    @classmethod
    def from_cookie(cls, cookie: str) -> "Notice | None":
        fields = dict(parse_qsl(cookie))
        device = fields.get("device", "")
        if "text" not in fields or not re.fullmatch(f"({DEVICE_ID})?", device):
            return None
        text = ask_vendor(fields["text"]) if "vendor" in fields else fields["text"]
        return cls(text, device, fields.get("tone", "good"))


class BrowserRequest:
    """One request from a browser, with methods to answer it.

    Before sign-in, the cookie is a random value that serves only to derive the CSRF token.
    """

    def __init__(self, request: Request) -> None:
        url = urlsplit(context.public_url(request))
        self.request, self.service = request, context.service_of(request)
        self.base, self.secure = url.path, url.scheme == "https"
        self.address = context.address_of(request)
        self.actor = f"owner at {self.address}"
        self.cookie_name = "__Host-veizik" if self.secure else "veizik"
        sent = request.cookies.get(self.cookie_name, "")
        self.cookie = sent if _TOKEN.fullmatch(sent) else secrets.token_urlsafe(32)
        self.form: dict[str, str] = {}
        self._notice_cookie = f"{self.cookie_name}-notice"
        self.notice = Notice.from_cookie(request.cookies.get(self._notice_cookie, ""))

    @property
    def code(self) -> str:
        """The code of a device that waits for approval, from the form or else the address."""
        typed = self.value("user_code") or self.request.query_params.get("user_code", "")
        return approvals.normalise_code(typed)

    @property
    def next_token(self) -> str:
        """The token of the session that the posted form would start.

        A form that is sent twice, as by a double click, thus starts one session. Nobody else can
        send the same form, because each page's CSRF token has a random part.
        """
        return self.service.mac("session", json.dumps(self.form))

    def value(self, name: str) -> str:
        return self.form.get(name, "")

    def is_stale(self, current: object) -> bool:
        """Return whether the form's page showed another state of what it acts on than `current`."""
        return self.value("shown") not in ("", str(current))

    def licence(self, tx: Transaction, *, lock: bool = False) -> Licence:
        """Return the licence that the browser is signed in to. Raises `SignInNeeded` if none."""
        if licence := owners.signed_in(tx, self.cookie, lock=lock):
            return licence
        path, query = self.request.scope["path"], self.request.query_params
        if self.request.method == "POST":
            carried = self.form | {"posted": "yes"}
        else:
            # `posted` never comes from the address, or a link could make a sign-in act.
            names = (*PLACE, "device") if path == "/activity" else PLACE
            carried = {name: query.get(name, "") for name in names}
        raise SignInNeeded(self.sign_in_page(path, carried))

    def page(self, template: str, problem: VeizikError | None = None, **values: Any) -> Response:
        common = {
            "base": self.base,
            "csrf": f"{self.service.mac('csrf', self.cookie)}.{secrets.token_hex(16)}",
            "now": int(self.service.clock()),
            "problem": problem,
            "notice": self.notice,
            "licence": None,
            "asking": self.code,
            "product": self.service.product,
        }
        text = _TEMPLATES.get_template(template).render({**common, **values})
        if isinstance(problem, Problem):
            response = HTMLResponse(text, problem.status, problem.headers)
        else:
            response = HTMLResponse(text, 400 if problem else 200)
        if self.notice:
            self._set_cookie(response, self._notice_cookie, "", seconds=0)
        return self._with_session(response)

    def sign_in_page(
        self, then: str, fields: dict[str, str], problem: VeizikError | None = None
    ) -> Response:
        """Ask for a sign-in that leads on to `then`, with the place or the action in `fields`."""
        carried = {name: value for name, value in fields.items() if name not in _NEVER_CARRIED}
        # A key that is well formed may be right, so the password is what the owner types next.
        values = {"key": self.value("key"), "retype_password": isinstance(problem, Problem)}
        return self.page("sign_in.html", problem, then=then, carried=carried, **values)

    def resend(self, path: str) -> Response:
        """Have the browser post this form again, to `path`."""
        return self._with_session(RedirectResponse(self.base + path, 307))

    def redirect(self, path: str, notice: Notice | None = None, **query: str) -> Response:
        given = urlencode({name: value for name, value in query.items() if value})
        address = f"{self.base}{path}?{given}" if given else self.base + path
        if notice and notice.device:
            address += f"#device-{notice.device}"
        response = RedirectResponse(address, 303)
        if notice:
            self._set_cookie(response, self._notice_cookie, notice.as_cookie(), seconds=60)
        return self._with_session(response)

    def _with_session(self, response: Response) -> Response:
        if self.cookie != self.request.cookies.get(self.cookie_name):
            self._set_cookie(response, self.cookie_name, self.cookie, seconds=None)
        return response

    def _set_cookie(self, response: Response, name: str, value: str, seconds: int | None) -> None:
        response.set_cookie(name, value, seconds, secure=self.secure, httponly=True, samesite="lax")


async def static(name: str) -> Response:
    if name not in _STATIC:
        raise NotFound("There is no such file.", "Check the address.")
    return FileResponse(Path(__file__).with_name("static") / name, media_type=_STATIC[name])


async def read_post(request: Request) -> BrowserRequest:
    """Read a posted form. Raises `Problem` if it is cross-site or its CSRF token is wrong."""
    browser = BrowserRequest(request)
    read = uploads.read_form if uploads.has_files(request.scope) else context.form_of
    browser.form = await read(request)
    foreign = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    tag = browser.value("csrf").partition(".")[0]
    # A form that started this very session still holds the token of the cookie before it.
    repeated = secrets.compare_digest(browser.cookie, browser.next_token)
    if foreign or not (repeated or browser.service.verify_mac("csrf", browser.cookie, tag)):
        message = "That form is out of date, or came from another site."
        hint = "Nothing was changed. Go back, reload the page and try again."
        raise Problem(403, "invalid_request", message, hint)
    return browser


PageRequest = Annotated[BrowserRequest, Depends(BrowserRequest)]
FormRequest = Annotated[BrowserRequest, Depends(read_post)]
PageNumber = Annotated[int, Query(ge=1, le=10**6)]
