"""A frozen replica or database, or a restart, holds up nobody for long."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest
import sqlalchemy as sa

from tests.support.daemon import Daemon, daemon_process
from tests.support.enrolment import enrolled, new_token
from tests.support.needs import wait_for
from tests.support.shop import Shop
from veizik_licensing.daemon.storage import database, postgres
from veizik_licensing.daemon.storage.database import Database, DatabaseError
from veizik_licensing.device.client import Client, UnreachableError


@pytest.fixture
def url(postgres_server):
    return postgres_server.new_database()


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def sessions(url, which):
    others = "datname = current_database() AND pid != pg_backend_pid()"
    with psycopg.connect(url) as db:
        return db.execute(f"SELECT pid FROM pg_stat_activity WHERE {others} AND {which}").fetchall()


def test_a_replica_frozen_in_a_renewal_stops_no_other_licence_and_not_for_good(url, tmp_path, http):
    def renew(machine, at):
        with suppress(UnreachableError):
            return machine.renew(at).state

    with Daemon(tmp_path, url) as daemon, ThreadPoolExecutor(45) as pool:
        key, other = daemon.issue(seats=45, reclaim=True), daemon.machine().activate(daemon.issue())
        first, *fleet = (daemon.machine() for _ in range(45))
        token = new_token(daemon, key)
        for machine in (first, *fleet):
            with Client(daemon.url) as client:
                machine.device.enrol(client, token, "file")
        with daemon_process(shutil.copytree(daemon.state, tmp_path / "replica")) as replica:
            # The renewal waits for this row with its licence locked, so it is frozen just there.
            blocker = psycopg.connect(url)
            blocker.execute("SELECT FROM devices WHERE id = %s FOR UPDATE", [first.id])
            interrupted = pool.submit(renew, first, replica.url)
            wait_for(lambda: sessions(url, "wait_event_type = 'Lock'"), "the renewal")
            with frozen(replica.pid):
                blocker.close()
                renewals, most = [pool.submit(renew, it, daemon.url) for it in fleet], 0
                while not all(it.done() for it in renewals):
                    most = max(most, len(sessions(url, "wait_event_type = 'Lock'")))
                    assert other.renew().state == "active"
                    assert http.get(f"{daemon.url}/healthz").ok
                assert most <= 4
                assert {it.result() for it in renewals} <= {"active", None}
                assert {machine.renew().state for machine in fleet} == {"active"}
            assert interrupted.result() is None
            assert first.renew(replica.url).state == "active"
        assert daemon.summary(key)["unreturned_leases"] == 0


def test_a_shops_statement_takes_its_turn_with_the_renewals(url, tmp_path):
    def waiting():
        return len(sessions(url, "wait_event_type = 'Lock'"))

    with Daemon(tmp_path, url) as daemon, ThreadPoolExecutor(6) as pool:
        shop, key = Shop(daemon), daemon.issue(seats=5, reclaim=True, reference="sub_1")
        fleet = [enrolled(daemon, new_token(daemon, key, f"token {n}")) for n in range(5)]
        facts = {"owner": "Acme", "plan": "standard", "seats": 5, "paid_until": "2099-01-01"}
        with psycopg.connect(url) as blocker:
            blocker.execute("SELECT FROM licences FOR NO KEY UPDATE")
            stated = pool.submit(shop, "PUT", "/subscriptions/sub_1", facts | {"as_of": 0})
            wait_for(waiting, "the statement")
            first = next(as_completed(pool.submit(it.renew) for it in fleet))
            assert (first.result(), waiting()) == ("busy", 4)
        assert stated.result()["applied"]


def test_the_first_request_after_every_connection_has_ended_succeeds(url, tmp_path):
    with Daemon(tmp_path, url) as daemon:
        machine = daemon.machine().activate(daemon.issue())
        with psycopg.connect(url) as db:
            for pid in sessions(url, f"pid != {db.info.backend_pid}"):
                db.execute("SELECT pg_terminate_backend(%s, 60000)", pid)
        assert machine.renew().state == "active"


def test_a_wait_for_a_lock_ends(url, monkeypatch):
    monkeypatch.setattr(database, "_IDLE_SECONDS", 0.5)
    with closing(Database(url)) as opened, psycopg.connect(url) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        with pytest.raises(DatabaseError, match="lock timeout"), opened.writing() as db:
            db.execute(sa.select(sa.func.pg_advisory_lock(1)))


def test_a_wait_for_a_frozen_server_ends(url, monkeypatch):
    def ask_while_frozen(db):
        with frozen(db.scalar(sa.select(sa.func.pg_backend_pid()))):
            monkeypatch.setattr(postgres.Connection, "answer_seconds", 0.2)
            db.execute(sa.select(1))

    with closing(Database(url)) as opened:
        with pytest.raises(DatabaseError, match="did not answer"), opened.reading() as db:
            ask_while_frozen(db)
        monkeypatch.undo()
        with opened.reading() as db:
            assert db.scalar(sa.select(1)) == 1


@pytest.mark.parametrize("holder", ["a thread", "a process"])
def test_a_wait_for_sqlite_ends(tmp_path, monkeypatch, holder):
    monkeypatch.setattr(database, "_SQLITE_WAIT_SECONDS", 0.1)
    with (
        closing(Database(tmp_path / "db")) as opened,
        closing(Database(tmp_path / "db")) as second,
        (opened if holder == "a thread" else second).writing(),
        pytest.raises(DatabaseError, match=r"busy|locked"),
        opened.writing(),
    ):
        pass
