"""The service shows its vendor's name and support address."""

import pytest

from tests.support.cli import Cli
from tests.support.daemon import Owner, words
from veizik_base.errors import NotAllowedError, UnavailableError
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.service import Service

CONTACT = "Support: Acme (help@example.com)"


def test_a_change_reaches_a_running_services_pages_and_refusals(daemon):
    key, owner = daemon.issue(), Owner(daemon.url)
    machine = daemon.machine().activate(key)
    assert "Sign in · veizik" in owner.get("/devices").text
    assert "Support" not in owner.get("/devices").text

    with Service(daemon.state) as another_process:
        another_process.name_product("Acme", None)
        another_process.name_product(None, "help@example.com")
    daemon.clock.now += 1
    page = owner.get("/devices")
    assert "Sign in · Acme" in page.text
    assert "can reset it. Support: help@example.com" in words(page)
    assert 'href="mailto:help@example.com"' in page.text

    with pytest.raises(UnavailableError) as wrong:
        daemon.machine().activate(key, "not the password")
    assert wrong.value.hint.endswith(CONTACT)
    daemon.do(vendor.set_status, key, "suspended")
    assert machine.renew().hint == f"Contact its vendor. {CONTACT}"
    with pytest.raises(NotAllowedError) as denied:
        daemon.machine().activate(key)
    assert denied.value.hint == f"Contact its vendor. {CONTACT}"
    assert "Contact its vendor. Support: help@" in words(owner.sign_in(key).get("/devices"))


def test_markup_in_either_stays_text(simple, tmp_path):
    name, support = "<b>{{ 7 * 7 }}</b>", 'javascript:alert("<i>")'
    init = ("licensing", "init", "--state", simple.state)
    changed = Cli(tmp_path / "home")(*init, "--product", name, "--support", support)
    assert "already there" in changed.err
    simple.clock.now += 1
    page = Owner(simple.url).get("/devices")
    assert name in words(page)
    assert support in words(page)
    assert not any(part in page.text for part in ("<b>", "<i>", 'href="javascript'))

    simple.service.name_product(None, 'https://example.com/"onclick="x')
    assert '"onclick' not in Owner(simple.url).get("/devices").text


def test_a_bad_name_makes_no_service(tmp_path):
    init = ("licensing", "init", "--state", tmp_path / "new", "--product", "two\nlines")
    assert "product's name" in Cli(tmp_path / "home")(*init, code=2).err
    assert not (tmp_path / "new").exists()


def test_a_notice_that_refers_to_the_vendor_has_the_support_address(simple):
    key = simple.issue()
    simple.service.name_product(None, "help@example.com")
    off = simple.switch(key, simple.add_device(key, "old"), False).devices[0].id
    simple.add_device(key, "new")
    page = Owner(simple.url).sign_in(key).post("/devices", device=off, action="on")
    assert "ask the vendor for more seats. Support: help@example.com" in words(page)
