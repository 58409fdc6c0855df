"""A private model's files go only to devices whose seat, licence and plan allow it."""

import hashlib
import itertools
import logging
import os
import random
import traceback
from pathlib import Path

import pytest
import requests

from tests.support.daemon import PASSWORD, Clock, Daemon, daemon_process
from tests.support.needs import wait_for
from veizik.device import downloads
from veizik.device.licensee import Licensee
from veizik_base import https
from veizik_base.blobs import open_store
from veizik_base.errors import NotActivatedError, NotAllowedError, UnavailableError
from veizik_base.times import DAY
from veizik_installer import web
from veizik_installer.download import download
from veizik_installer.store import Store
from veizik_licensing.daemon import stock, vendor
from veizik_licensing.daemon.downloads import ADDRESS_SECONDS
from veizik_licensing.daemon.terms import licences
from veizik_licensing.daemon.web.api import download_api
from veizik_manifests.digests import digest_file
from veizik_manifests.model_note import ModelNote

DATA = random.Random(1).randbytes(3 << 20)
DIGEST = hashlib.sha256(DATA).hexdigest()


class Customer:
    def __init__(self, daemon, key=None, name="user", url=None):
        self.cli, self.key = daemon.user(name, url), key
        self.installed = Store(self.cli.home.data).installed()
        self.licensee = Licensee.of(self.cli.home, self.installed)
        self.file = self.cli.folder / "model.gguf"
        if key:
            with self.licensee.connect() as client:
                self.licensee.device().activate(client, key, PASSWORD, "file")

    def remote(self, model="acme", sha256=DIGEST):
        return downloads.private_file(self.cli.home, self.installed, model, "1.0.0", sha256)

    def address(self):
        return self.remote()._ask_for_address()

    def fetch(self, model="acme"):
        download(self.remote(model), self.file, len(DATA), DIGEST)
        return self.file.read_bytes()


def fill(location, tmp_path):
    (tmp_path / "acme.gguf").write_bytes(DATA)
    for model in ("acme", "other"):
        open_store(location).put(model, DIGEST, tmp_path / "acme.gguf")
    return location


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0, 0))


@pytest.fixture
def folder(tmp_path):
    return fill(str(tmp_path / "mes poids"), tmp_path)


@pytest.fixture
def shop(tmp_path, folder):
    with Daemon(tmp_path, None, Clock()) as daemon:
        stock.attach(daemon.service, folder)
        yield daemon


@pytest.fixture
def customer(shop):
    return Customer(shop, shop.issue(models=["acme"]))


@pytest.fixture
def http():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def fetches(daemon):
    entries = daemon.do(vendor.audit_log, None, 100)
    return [entry["detail"] for entry in entries if entry["action"] == "model.fetched"]


@pytest.mark.parametrize("kind", ["folder", "s3", "postgresql"])
def test_named_model_is_fetched_resumed_and_recorded_once(request, tmp_path, monkeypatch, kind):
    s3 = request.getfixturevalue("s3") if kind == "s3" else None
    postgres = request.getfixturevalue("postgres_server") if kind == "postgresql" else None
    # S3 refuses an address that comes with a login.
    (tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Daemon(tmp_path, postgres and postgres.new_schema()) as daemon:
        stock.attach(daemon.service, fill(s3.new_location() if s3 else f"{tmp_path}/w", tmp_path))
        customer = Customer(daemon, daemon.issue(models=["all", "acme"]))
        assert customer.address().startswith(s3.endpoint if s3 else daemon.url)
        assert customer.fetch() == DATA
        with customer.remote().open(1000) as body:
            assert (body.start, body.total, b"".join(body.chunks)) == (1000, len(DATA), DATA[1000:])
        device = customer.licensee.records.device_id
        entry = {"device": device, "model": "acme", "version": "1.0.0", "sha256": DIGEST}
        assert fetches(daemon) == [entry]
        stock.record(daemon.service)
        assert stock.known_models(daemon.service) == ["acme", "other"]


def test_device_that_is_not_activated_is_told_to_activate(shop):
    with pytest.raises(NotActivatedError, match="veizik activate"):
        Customer(shop).remote()


@pytest.mark.parametrize("models", [[], ["all"], ["other"], ["all", "other"]])
def test_licence_that_does_not_name_the_model_gets_nothing(shop, models):
    customer = Customer(shop, shop.issue(models=models))
    for model in ("acme", "absent", "all"):
        with pytest.raises(NotAllowedError, match=f"does not cover {model}"):
            customer.fetch(model)
    assert not fetches(shop)


def test_suspension_and_resumption_take_effect_at_once(shop, customer):
    shop.do(vendor.set_status, customer.key, "suspended")
    assert customer.licensee.records.standing().usable
    with pytest.raises(NotAllowedError, match="suspended"):
        customer.fetch()
    assert (
        customer.licensee.try_renewal(customer.licensee.records.standing(), 30)[0].state
        == "refused"
    )
    shop.do(vendor.set_status, customer.key, "active")
    assert customer.fetch() == DATA


def test_expired_licence_and_device_that_is_off_get_nothing(shop):
    customer = Customer(shop, shop.issue(models=["acme"], expires="1d"))
    shop.switch(customer.key, customer.licensee.records.device_id, False)
    with pytest.raises(NotAllowedError, match="switched off"):
        customer.fetch()
    shop.clock.now += 2 * DAY
    with pytest.raises(NotAllowedError, match="expired"):
        customer.fetch()


def test_device_whose_seat_was_reclaimed_gets_nothing(shop):
    customer = Customer(shop, shop.issue(models=["acme"], reclaim=True, lease="1d"))
    shop.clock.now += 2 * DAY
    shop.add_device(customer.key, "newcomer")
    with pytest.raises(NotAllowedError, match="seat"):
        customer.fetch()


def test_file_that_the_service_lacks_is_unavailable(shop, customer):
    with (
        pytest.raises(UnavailableError, match="--weights"),
        customer.remote(sha256="0" * 64).open(0),
    ):
        pass
    shop.service.weights = None
    with pytest.raises(UnavailableError, match="--weights"):
        customer.fetch()
    assert not fetches(shop)


def test_address_gives_one_file_until_it_expires(shop, customer, http):
    address = customer.address()
    place, _, token = address.partition("?token=")
    later = f"{place}?token={int(token[:10]) + 1}{token[10:]}"
    for changed in (place, later, address.replace("/acme/", "/other/"), f"{place}?token=é.%00"):
        assert http.get(changed).status_code == 403
    assert http.get(address).content == DATA
    shop.clock.now += ADDRESS_SECONDS
    assert http.get(address).status_code == 403


def test_ranges(customer, http):
    address = customer.address()
    for wanted, status, expected in [
        ("bytes=5-9", 206, DATA[5:10]),
        ("bytes=-7", 206, DATA[-7:]),
        ("bytes=300000-99999999", 206, DATA[300000:]),
        ("bytes=0-1,5-6", 200, DATA),
        ("pages=1", 200, DATA),
    ]:
        answer = http.get(address, headers={"Range": wanted})
        assert (answer.status_code, answer.content == expected) == (status, True), wanted
    past = http.get(address, headers={"Range": f"bytes={len(DATA)}-"})
    assert (past.status_code, past.headers["Content-Range"]) == (416, f"bytes */{len(DATA)}")


def expire_addresses(monkeypatch, shop, count):
    """Make the next `count` addresses expire before they are used. Return all that are given."""
    ask, given = downloads._PrivateFile._ask_for_address, []

    def ask_and_dawdle(self):
        given.append(ask(self))
        shop.clock.now += ADDRESS_SECONDS if len(given) <= count else 0
        return given[-1]

    monkeypatch.setattr(downloads._PrivateFile, "_ask_for_address", ask_and_dawdle)
    return given


def test_expired_address_is_replaced(shop, customer, monkeypatch):
    given = expire_addresses(monkeypatch, shop, 1)
    assert customer.fetch() == DATA
    assert len(set(given)) == 2


def test_address_is_in_no_log_message_or_traceback(shop, customer, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    given = expire_addresses(monkeypatch, shop, 99)
    with pytest.raises(UnavailableError, match="HTTP 403") as refused:
        customer.fetch()
    shop.stop()
    monkeypatch.setattr(downloads._PrivateFile, "_ask_for_address", lambda self: given[0])
    with pytest.raises(UnavailableError, match="Could not reach") as unreachable:
        customer.fetch()
    shown = [
        *traceback.format_exception(refused.value),
        *traceback.format_exception(unreachable.value),
    ]
    # uvicorn's access log is off, but pytest gives it a handler.
    shown += [repr(vars(record)) for record in caplog.records if record.name != "uvicorn.access"]
    assert "/v1/weights/acme/" in caplog.text
    assert not [address for address in given if address[-32:] in "".join(shown)]


def test_address_that_is_not_https_is_not_used(customer, monkeypatch):
    monkeypatch.setattr(downloads._PrivateFile, "_ask_for_address", lambda self: "ftp://127.0.0.1/")
    with pytest.raises(UnavailableError, match="not HTTPS"):
        customer.fetch()


def test_full_service_asks_downloads_to_wait_and_still_renews(shop, customer, http, monkeypatch):
    monkeypatch.setattr(download_api, "MAX_TRANSFERS", 1)
    address = customer.address()
    # The file is sparse, and too long to be read to its end.
    os.truncate(f"{shop.service.weights.location}/acme/{DIGEST}", 1 << 40)
    with http.get(address, stream=True):
        assert http.get(address, stream=True).headers["Retry-After"] == "60"
        assert shop.machine().activate(shop.issue()).renew().usable
    wait_for(lambda: http.get(address, headers={"Range": "bytes=0-0"}).ok, "the free place")


def test_stopping_the_service_cuts_a_download_without_an_error(shop, customer, http, caplog):
    os.truncate(f"{shop.service.weights.location}/acme/{DIGEST}", 1 << 40)
    with http.get(customer.address(), stream=True):
        shop.stop()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_download_goes_on_after_the_service_restarts(shop, customer, monkeypatch):
    path, size = Path(shop.service.weights.location, "acme", DIGEST), 48 << 20
    os.truncate(path, size)  # This is more than the sockets hold.
    digest = digest_file(path).sha256
    path.rename(path.with_name(digest))
    chunks, given = https.chunks, expire_addresses(monkeypatch, shop, 0)

    answers = itertools.count()

    def restart_in_first_download(response):
        for number, chunk in enumerate(chunks(response)):
            if number == 3 and next(answers) == 0:
                shop.start()
            yield chunk

    monkeypatch.setattr(https, "chunks", restart_in_first_download)
    download(customer.remote(sha256=digest), customer.file, size, digest)
    assert (len(given), customer.file.stat().st_size) == (1, size)


def test_replica_honours_the_address_and_logs_none_of_it(tmp_path, folder, http):
    with Daemon(tmp_path) as daemon, daemon_process(daemon.state, "--weights", folder) as replica:
        stock.attach(daemon.service, folder)
        address = Customer(daemon, daemon.issue(models=["acme"])).address()
        assert http.get(address.replace(daemon.url, replica.url)).content == DATA
    assert "/v1/weights/{model}/{sha256}" in replica.log.read_text()
    assert address[-32:] not in replica.log.read_text()


def test_address_is_under_the_public_one(shop, customer, http):
    shop.start(public_url="https://example.com/licences")
    with customer.licensee.connect() as client:
        # This does a proxy's part: the proof is for the public address, and the prefix is removed.
        send, client.url = client._session.send_once, "https://example.com/licences"

        def forward(request, timeout):
            request.url = request.url.replace(client.url, shop.url)
            return send(request, timeout)

        client._session.send_once = forward
        wanted = {"model": "acme", "version": "1.0.0", "sha256": DIGEST}
        key = customer.licensee.device().require_key()
        address = client.download_address(key, wanted)
    assert address.startswith("https://example.com/licences/v1/weights/")
    assert http.get(address.replace(client.url, shop.url)).content == DATA


@pytest.mark.parametrize("fetched", ["acme", "other"])
def test_a_licence_from_before_channels_keeps_those_that_it_fetched_from(shop, folder, fetched):
    customer = Customer(shop, shop.issue(models=["acme", "other"]))
    shop.do(lambda tx: licences.update(tx, licences.find(tx, customer.key), channels=""))
    customer.fetch(fetched)
    channels = {f"acme/{DIGEST}": ("beta",), f"other/{DIGEST}": ("stable",)}
    ModelNote(channels=channels).write_to(open_store(folder))
    if fetched == "acme":
        assert customer.address()
        assert shop.summary(customer.key)["channels"] == ["stable", "beta"]
    else:
        with pytest.raises(NotAllowedError, match="beta channel"):
            customer.address()
        assert shop.summary(customer.key)["channels"] == ["stable"]
