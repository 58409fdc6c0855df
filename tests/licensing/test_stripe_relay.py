"""Runs the relay in the shop's manual on events that Stripe's library signs."""

import json
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import stripe
from fastapi.testclient import TestClient

from tests.support.enrolment import enrolled
from tests.support.shop import Shop
from veizik_base.times import DAY, HOUR, iso_time

MANUAL = Path(__file__).parents[2] / "docs/vendor/shop.md"
SECRET = "whsec_test"


class Stripe:
    def __init__(self, shop, relay, smtp):
        self.shop, self.relay, self.smtp = shop, TestClient(relay), smtp

    def event(self, kind, status, at, period_end, plan="basic", quantity=1):
        price = {"id": "price_1", "object": "price", "metadata": {"plan": plan}}
        item = {"id": "si_1", "object": "subscription_item", "price": price, "quantity": quantity}
        subscription = {
            "id": "sub_1",
            "object": "subscription",
            "status": status,
            "metadata": {"owner": "Éloïse’s", "email": "it@example.com"},
            "items": {"object": "list", "data": [item | {"current_period_end": period_end}]},
        }
        head = {"id": f"evt_{status}{at}", "object": "event", "created": at}
        return head | {"type": f"customer.subscription.{kind}", "data": {"object": subscription}}

    def send(self, event, secret=SECRET, age=0):
        payload, signed_at = json.dumps(event, ensure_ascii=False), int(time.time()) - age
        signature = stripe.WebhookSignature.generate_signature_header(payload, secret, signed_at)
        return self.relay.post("/stripe", content=payload, headers={"Stripe-Signature": signature})

    def deliver(self, *events):
        """Send the events, and return the licence."""
        assert [self.send(event).status_code for event in events] == [200] * len(events)
        return self.shop("GET", "/licences/sub_1")

    @property
    def mails(self):
        return [it.args[0] for it in self.smtp.return_value.__enter__().send_message.call_args_list]


@pytest.fixture
def payments(simple, monkeypatch):
    shop, program = Shop(simple), {}
    for plan in ("basic", "pro"):
        shop("PUT", f"/plans/{plan}", {"duration": "30d"})
    settings = {"LICENCE_SERVICE": simple.url, "ADMIN_TOKEN": shop.token, "no_proxy": "127.0.0.1"}
    for name, value in (settings | {"STRIPE_WEBHOOK_SECRET": SECRET, "SMTP_SERVER": "-"}).items():
        monkeypatch.setenv(name, value)
    exec(re.search(r"(?s)```python\n(.*?)```", MANUAL.read_text())[1], program)
    with mock.patch("smtplib.SMTP") as smtp:
        yield Stripe(shop, program["app"], smtp)


def test_a_subscription_from_its_trial_to_its_end(payments, simple):
    start, event = simple.clock.now, payments.event
    trial_end, month_end = start + 14 * DAY, start + 44 * DAY
    trial = event("created", "trialing", start, trial_end)
    assert payments.deliver(trial)["trial"]
    (mail,) = payments.mails
    assert mail["To"] == "it@example.com" and "VZ-" in mail.get_content()
    device = enrolled(simple, re.search(r"vze_\w+", mail.get_content())[0])

    simple.clock.now = trial_end + DAY
    paid = event("updated", "active", trial_end, month_end)
    upgraded = event("updated", "active", trial_end + HOUR, month_end, "pro", 3)
    licence = payments.deliver(upgraded, paid, paid)
    assert (licence["plan"], licence["seats"], licence["trial"]) == ("pro", 3, False)
    assert (licence["expires_at"], licence["owner"][0]) == (iso_time(month_end), "É")

    simple.clock.now = failed_at = month_end + HOUR
    cycled = event("updated", "active", month_end, month_end + 30 * DAY)
    failed = event("updated", "past_due", failed_at, month_end + 30 * DAY)
    failed["data"]["previous_attributes"] = {"status": "active"}
    edited = event("updated", "past_due", failed_at + HOUR, month_end + 30 * DAY)
    assert payments.deliver(failed, cycled, edited)["expires_at"] == iso_time(failed_at)
    assert device.renew() == "ok"

    last = event("updated", "active", failed_at + 1, month_end + 30 * DAY)
    payments.deliver(event("deleted", "canceled", failed_at + 1, month_end + 30 * DAY), last)
    assert device.renew() == "licence_suspended"
    assert len(payments.mails) == 1


def test_forged_replayed_and_unpaid_events_issue_nothing(payments, simple):
    now = simple.clock.now
    paid = payments.event("created", "active", now, now + DAY)
    assert payments.send(paid, secret="whsec_other").status_code == 400
    assert payments.send(paid, age=HOUR).status_code == 400
    assert payments.relay.post("/stripe", json=paid).status_code == 400
    assert payments.send(payments.event("created", "incomplete", now, now + DAY)).status_code == 200
    misspelt = payments.send(payments.event("created", "active", now, now + DAY, "gold"))
    assert misspelt.status_code == 502 and "no plan" in misspelt.text
    del paid["data"]["object"]["metadata"]["owner"]
    assert payments.send(paid).json() == {"detail": "'owner' is not set."}
    assert payments.shop("GET", "/licences")["licences"] == []


def test_a_mail_that_failed_is_sent_when_stripe_tries_again(payments, simple):
    paid = payments.event("created", "active", simple.clock.now, simple.clock.now + DAY)
    payments.smtp.side_effect = [ConnectionRefusedError, mock.DEFAULT]
    with pytest.raises(ConnectionRefusedError):
        payments.send(paid)
    payments.deliver(paid)
    assert "VZ-" in payments.mails[0].get_content()
