"""The daemon as a vendor runs it: the admin API, limits, pages' defences, keys and backups."""

import json
import resource
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.daemon import PASSWORD, Daemon, Owner, daemon_process, words
from veizik_base.errors import InputError, UnavailableError, UsageError
from veizik_licensing.daemon import backup, vendor
from veizik_licensing.daemon.access import owners, tokens
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.server import ListenOptions, serving
from veizik_licensing.daemon.service import Service, initialise
from veizik_licensing.daemon.storage import schema
from veizik_licensing.device.client import Client, UnreachableError
from veizik_licensing.licence_key import new_key
from veizik_licensing.protocol import read_authority_key

PROXIED = {"public_url": "https://licences.invalid/vz", "proxies": ("127.0.0.1",)}


@pytest.fixture
def admin(daemon, http):
    token = daemon.do(tokens.create, "shop")

    def call(method, path, body=None, idempotency_key=None, token=token):
        headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": idempotency_key}
        return http.request(method, f"{daemon.url}/admin/v1{path}", json=body, headers=headers)

    return call


def everything_stored(daemon):
    with daemon.service.reading() as tx:
        tables = schema.metadata.sorted_tables
        return repr([tx.db.execute(sa.select(table)).all() for table in tables])


def test_the_migrations_make_the_schema_and_a_newer_one_is_left_alone(daemon):
    with daemon.service.writing("test") as tx:
        context = MigrationContext.configure(tx.db)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION
        tx.db.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UnavailableError, match="Upgrade veizik"):
        Service(daemon.state)


def test_a_shop_issues_amends_and_suspends_and_each_change_is_audited(daemon, admin):
    order = {"owner": "Zoë'); DROP TABLE licences;--", "password": PASSWORD, "expires": "20d"}
    issued = admin("POST", "/licences", order)
    assert issued.status_code == 201
    key, path = issued.json()["key"], f"/licences/{issued.json()['id']}"
    machine = daemon.machine().activate(key)
    daemon.issue()
    soon = admin("GET", "/licences?expiring=30d").json()["licences"]
    assert [(found["owner"], found["seats_used"]) for found in soon] == [(order["owner"], 1)]
    first = admin("GET", "/licences?limit=1").json()
    assert len(admin("GET", f"/licences?after={first['next']}").json()["licences"]) == 1

    assert admin("PATCH", path, {"seats": 4}).json()["seats"] == machine.renew().lease.seats == 4
    assert admin("GET", f"{path}/devices").json()["devices"][0]["id"] == machine.id
    admin("POST", f"{path}/suspend")
    assert machine.renew().reason == "licence_suspended"
    admin("POST", f"{path}/resume")
    admin("POST", f"{path}/reset-password", {"password": "a new password"})
    machine.activate(key, "a new password")
    admin("POST", f"{path}/revoke")
    assert admin("GET", path).json()["state"] == "revoked"

    entries = admin("GET", f"/audit?licence={issued.json()['id']}").json()["entries"]
    assert " ".join(entry["action"].partition(".")[2] for entry in entries) == (
        "issued activated amended suspended resumed password_changed activated revoked"
    )
    assert (entries[2]["actor"], entries[2]["detail"]) == (
        "token shop",
        {"seats": 4, "was": {"seats": 1}},
    )


def test_an_idempotency_key_issues_one_licence_and_no_secret_is_stored(daemon, admin):
    order = {"owner": "Acme", "password": PASSWORD}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: admin("POST", "/licences", order, "order 1"), range(6)))
    (key,) = {reply.json()["key"] for reply in replies}
    assert sum("Idempotent-Replayed" in reply.headers for reply in replies) == 5
    assert len(daemon.do(vendor.list_licences)) == 1
    assert admin("POST", "/licences", {**order, "seats": 2}, "order 1").status_code == 422

    owner = Owner(daemon.url).sign_in(key)
    token = replies[0].request.headers["Authorization"].split()[1]
    stored = everything_stored(daemon)
    assert "$argon2id$" in stored
    for secret in (key, PASSWORD, token, owner.session.cookies["veizik"]):
        assert secret not in stored


def test_the_admin_api_refuses_bad_tokens_and_bad_values(daemon, admin):
    order = {"owner": "Acme", "password": PASSWORD}
    for change in (
        {"seats": 0},
        {"seats": 10**30},
        {"seats": "2"},
        {"seat": 2},
        {"owner": "a\0"},
        {"owner": "\ud800"},
        {"lease": "0s"},
        {"grace": "99999d"},
        {"expires": "soon"},
        {"password": "short"},
        {"password": [PASSWORD]},
    ):
        answer = admin("POST", "/licences", order | change)
        assert (answer.status_code, answer.json()["error"]) == (400, "invalid_request")
        assert PASSWORD not in answer.text
    assert admin("GET", "/licences/lic_%00").status_code == 404
    assert admin("POST", "/licences", order, token="wrong").status_code == 401
    daemon.do(tokens.revoke, "shop")
    assert admin("POST", "/licences", order).status_code == 401
    assert daemon.do(vendor.list_licences) == []


def test_guessing_is_limited_across_replicas_and_locks_no_device_out(daemon, http):
    key, unknown = daemon.issue(), new_key()
    machine = daemon.machine().activate(key)
    with (
        Service(daemon.state, daemon.clock) as other,
        serving(daemon.service, ListenOptions(**PROXIED)) as one,
        serving(other, ListenOptions(**PROXIED)) as two,
    ):

        def attempt(url, address, password="wrong", key=key):
            headers = {"X-Forwarded-For": address}
            return http.get(f"{url}/v1/devices", auth=(key, password), headers=headers)

        for number in range(10):
            url, address = (one, two)[number % 2], f"2001:db8::{number}"
            wrong, strange = attempt(url, address), attempt(url, address, key=unknown)
            assert (wrong.status_code, wrong.text) == (strange.status_code, strange.text)
            assert wrong.status_code == 401
        limited = attempt(one, "2001:db8::ff", PASSWORD)
        assert (limited.status_code, limited.headers["Retry-After"]) == (429, "900")
        assert attempt(two, "2001:db8::ff", key=unknown).text == limited.text
        assert attempt(one, "192.0.2.1", PASSWORD).status_code == 200

        for number in range(90):
            attempt(one, f"198.51.100.{number}")
        assert attempt(two, "192.0.2.2", PASSWORD).status_code == 429
        assert attempt(two, "192.0.2.1", PASSWORD).status_code == 200
        assert machine.renew().state == "active"
        daemon.clock.now += 3600
        assert attempt(two, "192.0.2.2", PASSWORD).status_code == 200


def test_one_address_gets_a_hundred_guesses_across_all_keys(simple):
    key = simple.issue()
    for _ in range(100):
        with pytest.raises(Problem, match="wrong"):
            owners.authenticate(simple.service, new_key(), PASSWORD, "192.0.2.1")
    with pytest.raises(Problem, match="too many"):
        owners.authenticate(simple.service, key, PASSWORD, "192.0.2.1")
    assert owners.authenticate(simple.service, key, PASSWORD, "192.0.2.2").terms.owner == "Acme"


def test_a_password_that_is_reset_while_it_is_being_checked_does_not_sign_in(daemon):
    key = daemon.issue()
    checked = owners.authenticate(daemon.service, key, PASSWORD, "192.0.2.1")
    daemon.do(vendor.reset_password, key, owners.hash_password("another password"))
    with pytest.raises(Problem, match="wrong"):
        daemon.do(owners.lock_if_unchanged, checked)


def test_a_password_reset_leaves_other_licences_signed_in(daemon):
    owner = Owner(daemon.url).sign_in(daemon.issue())
    daemon.do(vendor.reset_password, daemon.issue(), owners.hash_password("another password"))
    assert "Sign out" in words(owner.get("/devices"))


def test_signing_out_ends_that_session_and_no_other(daemon):
    key = daemon.issue()
    leaving, staying = (Owner(daemon.url).sign_in(key) for _ in range(2))
    copied = Owner(daemon.url)
    copied.session.cookies.update(leaving.session.cookies)
    assert "Sign out" in words(copied.get("/devices"))
    leaving.post("/sign-out")
    assert "Sign out" not in words(copied.get("/devices"))
    assert "Sign out" in words(staying.get("/devices"))


def test_an_undeclared_proxy_is_not_trusted(simple, http):
    key, headers = simple.issue(), {"X-Forwarded-For": "192.0.2.1"}
    device = simple.machine().activate(key).id
    body = {"device": device, "enabled": False}
    http.post(f"{simple.url}/v1/devices/switch", json=body, auth=(key, PASSWORD), headers=headers)
    assert simple.do(vendor.audit_log, key, 1)[0]["actor"] == "owner at 127.0.0.1"


def test_pages_change_nothing_without_the_token_and_only_for_their_licence(daemon):
    key, other_key = daemon.issue(), daemon.issue()
    machine = daemon.machine().activate(key)
    owner, stranger = Owner(daemon.url).sign_in(key), Owner(daemon.url).sign_in(other_key)
    form = {"device": machine.id, "action": "off"}
    their_token = stranger.get("/password").text.split('name="csrf" value="')[1][:32]
    for csrf in ("", their_token):
        assert owner.post("/devices", **form, csrf=csrf).status_code == 403
    owner.session.headers["Sec-Fetch-Site"] = "same-site"
    assert owner.post("/devices", **form).status_code == 403
    assert "is off" not in stranger.post("/devices", **form).text
    assert daemon.devices(key)[machine.id].enabled
    assert machine.id not in stranger.get("/devices", q=machine.id[:4]).text
    assert machine.id in owner.get("/devices", q=machine.id[:4] + "\0").text
    assert "Sign in" in words(Owner(daemon.url).post("/devices", **form))
    assert daemon.devices(key)[machine.id].enabled


def test_an_owner_changes_the_password_and_sign_ins_end(daemon):
    key = daemon.issue()
    owner, elsewhere = (Owner(daemon.url).sign_in(key) for _ in range(2))
    new = {"new": "caf\u00e9 au lait ", "again": "caf\u00e9 au lait "}
    assert owner.post("/password", current="wrong", **new).status_code == 401
    assert "differ" in words(owner.post("/password", current=PASSWORD, new="a" * 8, again="b"))
    assert "was changed" in words(owner.post("/password", current=PASSWORD, **new))
    assert "Sign out" not in words(elsewhere.get("/"))
    daemon.machine().activate(key, "cafe\u0301 au lait ")
    daemon.clock.now += 12 * 3600
    assert "Sign out" not in words(owner.get("/"))


def test_behind_a_proxy_addresses_and_cookies_follow_the_public_url(simple, http):
    assert http.get(simple.url, headers={"Host": "other.invalid"}).status_code == 400
    simple.start(**PROXIED)
    metadata = http.get(f"{simple.url}/.well-known/oauth-authorization-server/vz").json()
    assert metadata["token_endpoint"] == "https://licences.invalid/vz/oauth/token"
    page = http.get(f"{simple.url}/devices")
    assert 'action="/vz/sign-in"' in page.text
    name, *flags = page.headers["Set-Cookie"].split("; ")
    assert name.startswith("__Host-")
    assert set(flags) == {"HttpOnly", "Path=/", "SameSite=lax", "Secure"}
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
    with pytest.raises(UnavailableError, match="--public-url"):
        simple.machine().activate(simple.issue())


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"host": "0.0.0.0"}, "--tls-cert"),
        ({"proxies": ("127.0.0.1",)}, "--public-url"),
        ({**PROXIED, "proxies": ("*",)}, "--behind-proxy"),
    ],
)
def test_plain_http_is_served_only_on_loopback_or_behind_a_declared_proxy(simple, options, remedy):
    with pytest.raises(UsageError, match=remedy):
        simple.start(**options)


def test_a_large_body_is_refused_with_or_without_a_length(simple, http):
    for path in ("/v1/activate", "/sign-in"):
        kind = "json" if "v1" in path else "x-www-form-urlencoded"
        for body in (b"x" * 70_000, iter([b"x" * 35_000] * 2)):
            headers = {"Content-Type": f"application/{kind}"}
            assert http.post(simple.url + path, data=body, headers=headers).status_code == 413


def test_health_metrics_and_openapi(simple, http):
    simple.machine().activate(simple.issue())
    assert http.get(f"{simple.url}/healthz").json() == {"status": "ok"}
    metrics = http.get(f"{simple.url}/metrics").text
    assert 'veizik_leases_total{outcome="granted"} 1.0' in metrics
    assert 'method="POST",route="/v1/activate",status="200"} 1.0' in metrics
    paths = http.get(f"{simple.url}/openapi.json").json()["paths"]
    assert paths["/admin/v1/licences"]["post"]["security"] == [{"adminToken": []}]
    with Client(simple.url) as client:
        assert client.authority_key() == read_authority_key(simple.state / "authority.json")


def test_a_database_outage_answers_503_and_the_daemon_recovers(tmp_path, postgres_server, http):
    url = postgres_server.new_database()
    name = sa.make_url(url).database
    with Daemon(tmp_path, url) as daemon:
        machine = daemon.machine().activate(daemon.issue())
        postgres_server.run(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        postgres_server.run(
            f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        assert http.get(f"{daemon.url}/healthz").status_code == 503
        with pytest.raises(UnreachableError, match="has a fault"):
            machine.renew()
        postgres_server.run(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        assert machine.renew().state == "active"
        with pytest.raises(UsageError, match="does not belong"):
            initialise(tmp_path / "second", url)


def test_devices_follow_a_rotation_made_with_an_offline_authority_key(simple, tmp_path):
    machine = simple.machine().activate(simple.issue())
    offline = shutil.move(simple.state / "keys" / "authority.pem", tmp_path / "safe.pem")
    with pytest.raises(InputError):
        simple.service.state.rotate_signing_key()
    new = simple.service.state.rotate_signing_key(offline)
    assert machine.standing.state == machine.renew().state == "active"
    signature = json.loads(machine.records.lease_file.read_bytes())["signatures"][0]
    assert signature["keyid"] == new.fingerprint


@pytest.mark.parametrize("onto_postgres", [False, True])
def test_a_backup_taken_while_serving_restores_onto_either_database(
    daemon, tmp_path, request, onto_postgres
):
    key, file, folder = daemon.issue(seats=2), tmp_path / "saved", tmp_path / "restored"
    before = daemon.machine().activate(key)
    assert backup.back_up(daemon.service, file)["devices"] == 1
    assert file.stat().st_mode & 0o777 == 0o600
    saved, after = file.read_bytes(), daemon.machine().activate(key)

    target = request.getfixturevalue("postgres_server").new_schema() if onto_postgres else None
    backup.restore(file, folder, target, daemon.clock.now)
    assert file.read_bytes() == saved
    with Service(folder) as service, serving(service) as url:
        assert before.renew(url).state == "active"
        after.activate(key, url=url)
        with service.reading() as tx:
            actions = [entry["action"] for entry in vendor.audit_log(tx, None, 3)]
    assert actions == ["device.activated", "service.restored", "device.activated"]
    with pytest.raises(UsageError, match="already holds"):
        backup.restore(file, folder, None, 0)


def test_a_damaged_backup_restores_nothing_and_a_backup_overwrites_no_key(simple, tmp_path):
    with pytest.raises(UsageError):
        backup.back_up(simple.service, simple.state / "licences.sqlite")
    backup.back_up(simple.service, tmp_path / "good")
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:30_000])
    (tmp_path / "text").write_text("not a database" * 100)
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE t (x)")
    for name in ("cut", "text", "other", "absent"):
        with pytest.raises(InputError):
            backup.restore(tmp_path / name, tmp_path / "restored", None, 0)
    backup.restore(tmp_path / "good", tmp_path / "restored", None, 0)


def test_a_database_that_cannot_grow_is_unhealthy_and_the_machines_fault(simple, cli, http):
    key = simple.issue()
    machine = simple.machine().activate(key)
    time.sleep(1)  # A renewal in the same second changes only one page, for which there is room.
    # The kernel then refuses to extend the write-ahead log, as it does on a full disk.
    full = ((simple.state / "licences.sqlite-wal").stat().st_size + 5000, resource.RLIM_INFINITY)
    with daemon_process(simple.state) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, full)
        with pytest.raises(UnreachableError, match="has a fault"):
            machine.renew(process.url)
        assert http.get(f"{process.url}/healthz").status_code == 503

        suspend = ("licensing", "suspend", "--state", simple.state, key)
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, full)
        with cli.start(*suspend, preexec_fn=limit) as command:
            assert b"free space" in command.communicate()[1]
        assert command.returncode == 1

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert http.get(f"{process.url}/healthz").status_code == 200
        assert machine.renew(process.url).state == "active"
