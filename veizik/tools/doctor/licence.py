"""Checks the licence service, the lease, the keyring and the clock, for `veizik doctor`."""

import os
import time
from email.utils import parsedate_to_datetime

from veizik.device import embedded
from veizik.device.licensee import Licensee
from veizik.site import TOKEN_FILE
from veizik.tools.doctor.check import Check
from veizik_base.errors import VeizikError
from veizik_base.hints import InstallCommand, ask_vendor, sentences
from veizik_base.timeouts import within
from veizik_base.times import show_span, show_time
from veizik_licensing.device.client import Client
from veizik_licensing.device.keystore import KeyringUnavailableError, KeyStore
from veizik_licensing.lease import ACTIVATE
from veizik_licensing.standing import CLOCK_TOLERANCE, Standing
from veizik_manifests.keys import PublicKey

_TIMEOUT_SECONDS = 3


def check_licence(licensee: Licensee) -> list[Check]:
    standing = licensee.records.standing(remember=False)
    service, skew = _service(licensee)
    return [service, _lease(standing), _key(licensee, standing), _clock(standing, skew)]


def _service(licensee: Licensee) -> tuple[Check, float | None]:
    """Return the service's check, and how far this machine's clock is ahead of the service's."""
    name = "activation service"

    def ask() -> tuple[PublicKey, float | None]:
        if licensee.self_signed:
            return embedded.authority(licensee.site.embedded_licensing), None
        with Client(licensee.service, _TIMEOUT_SECONDS) as client:
            key = client.authority_key()
        try:
            return key, time.time() - parsedate_to_datetime(client.date).timestamp()
        except ValueError:
            return key, None

    remedy = "A lease runs without it, until its grace period ends."
    try:
        key, skew = within(_TIMEOUT_SECONDS, ask)
    except TimeoutError:
        return Check(name, "warning", f"{licensee.service} did not answer in time", remedy), None
    except VeizikError as error:
        remedy = error.hint if licensee.self_signed else sentences(error.hint, remedy)
        return Check(name, "warning", error.message, remedy), None
    where = "the embedded service" if licensee.self_signed else licensee.service
    if key != licensee.records.authority:
        detail = f"{where} has another key than the one that the publisher pinned"
        remedy = ask_vendor("Run ", InstallCommand("update"), ", or tell the publisher.")
        return Check(name, "failure", detail, remedy), skew
    detail = "embedded; it starts when needed" if licensee.self_signed else f"{where} answers"
    return Check(name, "pass", detail), skew


def _lease(standing: Standing) -> Check:
    if standing.state == "inactive" and os.environ.get(TOKEN_FILE):
        detail = f"none yet; each command that runs a model enrols by itself with {TOKEN_FILE}"
        return Check("lease", "warning", detail)
    if standing.state != "active" or standing.lease is None:
        warning = standing.state == "grace"
        return Check("lease", "warning" if warning else "failure", standing.message, standing.hint)
    detail = f"{standing.plan} plan, good until {show_time(standing.lease.expires_at)}"
    return Check(
        "lease", "warning" if standing.expiry_notice else "pass", detail, standing.expiry_notice
    )


def _key(licensee: Licensee, standing: Standing) -> Check:
    if licensee.read_only:
        return Check("keyring", "pass", "only root can read the system install's key")
    keys = KeyStore(licensee.records.folder)
    try:
        key = keys.load()
    except KeyringUnavailableError as error:
        return Check("keyring", "warning", f"{error.message} The lease can't renew.", error.hint)
    if key:
        place = "the system keyring" if keys.place() == "keyring" else "a private file"
        return Check("keyring", "pass", f"the device's key is in {place}")
    if standing.reason == "not_activated":
        return Check("keyring", "pass", "no key is needed before activation")
    return Check(
        "keyring", "warning", "the device's key is gone, so the lease can't renew", ACTIVATE
    )


def _clock(standing: Standing, skew: float | None) -> Check:
    if standing.reason == "clock_set_back":
        return Check("clock", "failure", standing.message, standing.hint)
    if skew is not None and abs(skew) > CLOCK_TOLERANCE:
        way = "ahead of" if skew > 0 else "behind"
        detail = f"{show_span(int(abs(skew)))} {way} the licence service"
        return Check("clock", "warning", detail, "Correct it: `timedatectl set-ntp true`.")
    return Check("clock", "pass", show_time(int(time.time())))
