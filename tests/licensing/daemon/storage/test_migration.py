"""Upgrades of a database that is at revision 0001 or 0003."""

from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command, config

from tests.support.daemon import PASSWORD, Clock, Daemon
from tests.support.enrolment import Caller, new_token
from veizik_base.times import DAY
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import owners
from veizik_licensing.daemon.audit import events
from veizik_licensing.daemon.state import SQLITE
from veizik_licensing.daemon.storage import schema
from veizik_licensing.daemon.storage.database import Database, digest
from veizik_licensing.daemon.terms import plans
from veizik_licensing.licence_key import new_key

LICENCE = {"password_hash": "", "status": "active", "created_at": 0, "owner": "Old", "plan": "old"}
LICENCE |= {"seats": 2, "lease_seconds": DAY, "grace_seconds": 0, "reclaim": False, "models": ""}


def first_database(folder, url, revision="0001", **rows):
    """Make an old revision's tables where a `Daemon` in `folder` looks, with the given rows."""
    settings = config.Config()
    settings.set_main_option("script_location", "veizik_licensing.daemon.storage:migrations")
    (folder / "service").mkdir()
    with closing(Database(url or folder / "service" / SQLITE)) as opened, opened.writing() as db:
        settings.attributes["connection"] = db
        command.upgrade(settings, revision)
        for table, values in rows.items():
            db.execute(sa.insert(schema.metadata.tables[table]), values)


def test_an_upgrade_does_not_announce_licences_that_expired_long_ago(database, tmp_path):
    ends = {"past": 1000, "soon": Clock().now + DAY}
    rows = [{**LICENCE, "id": it, "key_digest": it, "expires_at": end} for it, end in ends.items()]
    first_database(tmp_path, database, licences=rows)
    with Daemon(tmp_path, database, Clock()) as daemon:
        found = events.read(daemon.service, 0, 10)["events"]
    assert [(it["licence_id"], it["action"]) for it in found] == [("soon", "licence.expires_soon")]


def test_a_licence_from_before_the_upgrade_is_found_by_its_owner(database, tmp_path):
    rows = [{**LICENCE, "id": it, "key_digest": it, "owner": f"Café {it}"} for it in ("a", "b")]
    first_database(tmp_path, database, licences=rows)
    with Daemon(tmp_path, database, Clock()) as daemon, daemon.service.reading() as tx:
        assert [it.id for it in vendor.list_licences(tx, search="cafe b")] == ["b"]


def test_a_token_does_not_switch_on_a_device_that_was_off_before_the_upgrade(database, tmp_path):
    key, owned = new_key(), {"licence_id": "lic_0123456789ab"}
    secrets = {"key_digest": digest(key), "password_hash": owners.hash_password(PASSWORD)}
    times = dict.fromkeys(("created_at", "last_seen", "lease_until", "offline_until"), 0)
    device = {"id": "a" * 16, "name": "old", "system": "Debian 12", "enabled": False, **times}
    its_key = {"thumbprint": "old", "device_id": device["id"], "last_used": 0}
    first_database(
        tmp_path,
        database,
        licences={**LICENCE, "id": owned["licence_id"], **secrets},
        devices={**owned, **device, "runs_until": 0},
        device_keys={**owned, **its_key, "runs_until": 0},
    )
    with Daemon(tmp_path, database, Clock()) as daemon:
        token = new_token(daemon, key)
        assert Caller(daemon, device["id"]).enrol(token) == "device_off"
        assert Caller(daemon).enrol(token) == "ok"


@pytest.mark.parametrize("revision", ["0001", "0003"])
def test_a_licence_keeps_only_the_terms_that_it_uses(database, tmp_path, revision):
    def entry(licence, actor, action, detail="{}"):
        return {"at": 0, "licence_id": licence, "actor": actor, "action": action, "detail": detail}

    air_gap, online = '{"name": "a", "offline": true}', '{"name": "a", "offline": false}'
    rows = {
        "audit": [
            entry("page", "owner at 127.0.0.1", "device.activated", air_gap),
            entry("plain", "owner at 127.0.0.1", "device.activated", online),
            entry("plain", "vendor", "device.activated", air_gap),
            entry("fetched", "device at 127.0.0.1", "model.fetched"),
            entry("local", "quickstart", "licence.issued"),
        ]
    }
    kept = {
        "plain": (False, False, ["stable"]),
        "page": (True, False, ["stable"]),
        "fetched": (False, False, []),
        "local": (True, True, ["stable"]),
    }
    if revision == "0003":
        token = {"name": "a", "created_at": 0, "uses": 0}
        rows["enrolment_tokens"] = [
            {**token, "licence_id": it, "digest": it, "ephemeral": it == "pods"}
            for it in ("pods", "plain")
        ]
        kept["pods"] = (False, True, ["stable"])
    keys = {name: new_key() for name in kept}
    licences = [{**LICENCE, "id": it, "key_digest": digest(keys[it])} for it in kept]
    first_database(tmp_path, database, revision, licences=licences, **rows)
    with Daemon(tmp_path, database, Clock()) as daemon:

        def terms(name, **changes):
            after = daemon.do(vendor.amend, keys[name], changes)
            return after["allow_air_gap"], after["allow_ephemeral"], after["channels"]

        assert {name: terms(name) for name in kept} == kept
        daemon.do(plans.save, plans.Plan(name="larger"))
        assert {name: terms(name, plan="larger") for name in kept} == kept
        # Once the vendor has set a term, it follows the plan as any other does.
        terms("page", allow_air_gap=True)
        assert terms("page", plan="larger") == kept["plain"]
