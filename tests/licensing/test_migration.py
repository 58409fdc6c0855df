"""Upgrades of the released database, which is at revision 0001."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import sqlalchemy as sa
from alembic import command, config

from tests.support.daemon import PASSWORD, Clock, Daemon
from tests.support.enrolment import Caller, new_token
from tests.support.needs import wait_for
from veizik_base.times import DAY
from veizik_licensing.daemon import events, owners, schema
from veizik_licensing.daemon.database import Database, digest
from veizik_licensing.daemon.state import SQLITE
from veizik_licensing.licence_key import new_key

LICENCE = {"password_hash": "", "status": "active", "created_at": 0, "owner": "Old", "plan": "old"}
LICENCE |= {"seats": 2, "lease_seconds": DAY, "grace_seconds": 0, "reclaim": False, "models": ""}


def released_database(folder, url, **rows):
    """Make the released tables where a `Daemon` in `folder` looks, with the rows given for each."""
    settings = config.Config()
    settings.set_main_option("script_location", "veizik_licensing.daemon:migrations")
    (folder / "service").mkdir()
    with closing(Database(url or folder / "service" / SQLITE)) as opened, opened.writing() as db:
        settings.attributes["connection"] = db
        command.upgrade(settings, "0001")
        for table, values in rows.items():
            db.execute(sa.insert(schema.metadata.tables[table]), values)


def test_an_upgrade_does_not_announce_licences_that_expired_long_ago(database, tmp_path):
    ends = {"past": 1000, "soon": Clock().now + DAY}
    rows = [{**LICENCE, "id": it, "key_digest": it, "expires_at": end} for it, end in ends.items()]
    released_database(tmp_path, database, licences=rows)
    with Daemon(tmp_path, database, Clock()) as daemon:
        found = events.read(daemon.service, 0, 10)["events"]
    assert [(it["licence_id"], it["action"]) for it in found] == [("soon", "licence.expires_soon")]


def test_a_token_does_not_switch_on_a_device_that_was_off_before_the_upgrade(database, tmp_path):
    key, owned = new_key(), {"licence_id": "lic_0123456789ab"}
    secrets = {"key_digest": digest(key), "password_hash": owners.hash_password(PASSWORD)}
    times = dict.fromkeys(("created_at", "last_seen", "lease_until", "offline_until"), 0)
    device = {"id": "a" * 16, "name": "old", "system": "Debian 12", "enabled": False, **times}
    its_key = {"thumbprint": "old", "device_id": device["id"], "last_used": 0}
    released_database(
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


def test_an_upgrade_does_not_deadlock_with_a_renewal_on_an_older_replica(postgres_server, tmp_path):
    url = postgres_server.new_schema()
    released_database(tmp_path, url)
    blocked = sa.text(
        "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'device_keys'::regclass"
    )
    with closing(Database(url)) as database, ThreadPoolExecutor(1) as pool:
        with database.writing() as renewal:
            renewal.execute(sa.text("SELECT 1 FROM device_keys"))
            upgrade = pool.submit(database.migrate)
            wait_for(lambda: renewal.scalar(blocked), "the upgrade to wait for the renewal")
            renewal.execute(sa.text("SELECT 1 FROM devices, licences"))
        upgrade.result(120)
        with database.reading() as db:
            assert db.scalar(sa.text("SELECT version_num FROM alembic_version")) == schema.REVISION
