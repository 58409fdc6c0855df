"""The service behind the manual's own Caddyfiles, with real processes and real TLS."""

import json
import re
import shutil
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from urllib.parse import urljoin

import pytest

from tests.support.caddy import behind_caddy
from tests.support.daemon import Daemon, Owner
from tests.support.enrolment import as_owner, new_token
from veizik_base.errors import NotAllowedError
from veizik_licensing.device.client import Client

FLEET = 200


def trust_only(site, monkeypatch):
    """Each client would otherwise load two whole lists of authorities, which is slow."""
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(variable, site.certificate)


def get_unchanged(site, path):
    """Send a path as it is written, which requests would tidy up."""
    trust = ssl.create_default_context(cafile=site.certificate)
    connection = HTTPSConnection(site.origin.removeprefix("https://"), context=trust, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize("prefix", ["/licences", ""])
def test_documented_caddyfile_serves_everything_but_the_metrics(
    simple, tmp_path, http, monkeypatch, prefix
):
    key = simple.issue()
    with behind_caddy(tmp_path / "caddy", [simple.state], prefix) as site:
        trust_only(site, monkeypatch)
        assert simple.machine().activate(key, url=site.url).renew(site.url).state == "active"

        owner = Owner(site.url)
        owner.session.verify = site.certificate
        page = owner.sign_in(key).get("")
        links = re.findall('(?:href|src)="(.*?)"', page.text)
        assert "Sign out" in page.text
        assert {owner.session.get(urljoin(page.url, it)).status_code for it in links} == {200}

        metadata = get_unchanged(site, f"/.well-known/oauth-authorization-server{prefix}")
        assert json.loads(metadata)["issuer"] == site.url

        assert "veizik_seats" in http.get(f"{site.replicas[0].url}/metrics", timeout=60).text
        for path in ("/metrics", "//metrics", "/%6Detrics", "/v1/../metrics", "/metrics?x"):
            assert "veizik_seats" not in get_unchanged(site, prefix + path) + get_unchanged(
                site, path
            )


def test_fleet_enrols_at_once_on_two_replicas_and_none_is_oversold(
    tmp_path, postgres_server, monkeypatch
):
    with Daemon(tmp_path, postgres_server.new_schema()) as daemon:
        states = [daemon.state, shutil.copytree(daemon.state, tmp_path / "replica")]
        with behind_caddy(tmp_path / "caddy", states, "/licences") as site:
            trust_only(site, monkeypatch)
            for seats, ephemeral in ((FLEET, False), (FLEET // 4, True)):
                key = daemon.issue(seats=seats)
                token = new_token(daemon, key, uses=FLEET, ephemeral=ephemeral)
                seated = enrol_together(daemon, site.url, token)
                assert len(seated) == daemon.summary(key)["seats_used"] == seats
                assert set(daemon.devices(key)) == seated
                assert as_owner(daemon.url, key).json()["tokens"][0]["uses"] == seats
    for replica in site.replicas:
        lines = [json.loads(line) for line in replica.log.read_text().splitlines()]
        assert {it["status"] for it in lines if it.get("route") == "/v1/enrol"} == {200, 403}


def enrol_together(daemon, url, token):
    """Return the ids of the machines that got a seat. Any error but a full licence is raised."""
    together, connecting = threading.Barrier(FLEET, timeout=300), threading.Semaphore(4)

    def enrol(machine):
        with Client(url, timeout=120) as client:
            # So many TLS handshakes at once in this one process could outlast the time to connect.
            with connecting:
                client.authority_key()
            together.wait()
            try:
                return machine.device.enrol(client, token, "file").require().device_id
            except NotAllowedError as refused:
                if "none is free" not in refused.message:
                    raise
                return None

    with ThreadPoolExecutor(FLEET) as pool:
        return set(pool.map(enrol, [daemon.machine() for _ in range(FLEET)])) - {None}
