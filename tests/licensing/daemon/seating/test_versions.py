"""Devices report their versions with each renewal, and the vendor counts them."""

import pytest
import sqlalchemy as sa

from tests.support.cli import Cli
from veizik_base.times import DAY
from veizik_licensing.daemon import backup, vendor
from veizik_licensing.daemon.access import tokens
from veizik_licensing.daemon.seating import versions
from veizik_licensing.daemon.service import Service
from veizik_licensing.device.activation import Device
from veizik_licensing.device.client import Client
from veizik_licensing.versions import MAX_MODELS, Versions

OLD = Versions(veizik="1.0.0", engine="1.0.0", models={"acme": "1.0.0", "zed": "3.0.0"})
NEW = Versions(veizik="1.0.0", engine="1.1.0", models={"acme": "2.0.0"})


def reporting(machine, report):
    machine.device = Device(machine.records, lambda: report)
    return machine


def counts(found):
    return {f"{it['name']} {it['version']}": it["devices"] for it in found["versions"]}


def test_the_vendor_counts_the_versions_on_devices_that_are_on(daemon, http):
    key, other = daemon.issue(seats=9), daemon.issue()
    reporting(daemon.machine(), OLD).activate(key)
    daemon.clock.now += 31 * DAY
    first, _, off, quiet = (reporting(daemon.machine(), OLD).activate(key) for _ in range(4))
    reporting(daemon.machine(), NEW).activate(other)
    reporting(first, NEW).renew()
    reporting(quiet, None).renew()
    daemon.switch(key, off.id, False)

    def ask(token, **query):
        headers = {"Authorization": f"Bearer {token}"}
        return http.get(f"{daemon.url}/admin/v1/versions", params=query, headers=headers)

    token = daemon.do(tokens.create, "shop")
    found = ask(token).json()
    assert (found["devices"], found["unreported"]) == (4, 1)
    assert list(counts(found).items()) == [
        ("veizik 1.0.0", 3),
        ("engine 1.1.0", 2),
        ("engine 1.0.0", 1),
        ("acme 2.0.0", 2),
        ("acme 1.0.0", 1),
        ("zed 3.0.0", 1),
    ]
    assert ask(token, licence=daemon.summary(other)["id"]).json()["devices"] == 1
    assert counts(ask(token, seen="60d").json())["zed 3.0.0"] == 2
    assert [ask(token, seen="soon").status_code, ask("wrong").status_code] == [400, 401]
    listed = {it["id"]: it["versions"] for it in daemon.do(vendor.details, key)["devices"]}
    assert (listed[first.id], listed[quiet.id]) == (NEW.to_json(), None)


@pytest.mark.parametrize("reclaim", [False, True])
def test_a_report_costs_a_statement_only_when_it_has_changed(simple, reclaim):
    machine = reporting(simple.machine(), OLD).activate(simple.issue(reclaim=reclaim))
    statements = []
    sa.event.listen(
        simple.service.database._engine,
        "before_cursor_execute",
        lambda *it: statements.append(it[2]),
    )
    reordered = Versions(veizik="1.0.0", engine="1.0.0", models=dict(reversed(OLD.models.items())))
    for report, writes in ((OLD, 0), (reordered, 0), (NEW, 1), (NEW, 1)):
        reporting(machine, report).renew()
        assert sum("SET versions" in it for it in statements) == writes


def test_a_bad_report_is_ignored_and_the_lease_is_given(daemon):
    key = daemon.issue()
    machine = reporting(daemon.machine(), OLD).activate(key)
    for report in (
        "1.0.0",
        {"engine": "1.0.0"},
        {"veizik": "1" * 65},
        {"veizik": "1.0\0\ud800"},
        {"veizik": "1", "models": {"<b>\x1b[2J": "1"}},
        {"veizik": "1", "models": {f"m{n}": "1" for n in range(MAX_MODELS + 1)}},
    ):
        with Client(daemon.url) as client:
            body = {"versions": report}
            answer = client.call("POST", "/v1/lease", machine.device.require_key(), json=body)
        assert answer["lease"]
        assert daemon.do(versions.in_use, DAY) == {"devices": 1, "unreported": 1, "versions": []}
    assert versions.stored_form({"veizik": "1", "later": "x" * 9000}) == '{"veizik":"1"}'


def test_the_commands_show_them_and_a_backup_keeps_them(simple, tmp_path):
    key, cli = simple.issue(), Cli(tmp_path / "home")
    reporting(simple.machine(), NEW).activate(key)
    simple.service.name_product("Acme", None)
    backup.back_up(simple.service, tmp_path / "backup")
    backup.restore(tmp_path / "backup", tmp_path / "new", None, simple.clock.now)
    state = ("--state", tmp_path / "new")
    assert counts(cli("licensing", "versions", *state, "--json").json())["acme 2.0.0"] == 1
    assert "engine 1.1.0 1" in " ".join(cli("licensing", "versions", *state, key).out.split())
    assert "engine 1.1.0, veizik 1.0.0, acme 2.0.0" in cli("licensing", "show", *state, key).out
    with Service(tmp_path / "new") as restored:
        assert restored.product.name == "Acme"
