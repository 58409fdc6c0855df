"""Networks and servers that misbehave."""

import gzip
import ipaddress
import itertools
import ssl
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tests.installer.vendor import Mirror, contents, refused, running_version
from tests.support.drip import dripping
from tests.support.github import Reply, Server, serve_bytes
from tests.support.socks import socks_proxy
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_installer import install as installer
from veizik_installer import web
from veizik_installer.download import WebFile, read
from veizik_installer.web import PAUSES
from veizik_licensing.device.client import Client
from veizik_manifests.keys import PrivateKey, save_private_key


def cut_after(count, *, with_length=True):
    def serve(request, data):
        reply = serve_bytes(request, data)
        length = {"Content-Length": len(reply.body)} if with_length else {}
        return Reply(reply.status, iter([reply.body[:count]]), reply.headers | length)

    return serve


def in_turn(*answers):
    """The last one goes on answering."""
    turns = itertools.chain(answers, itertools.repeat(answers[-1]))
    return lambda request, data: next(turns)(request, data)


@pytest.fixture
def update(customer, vendor, mirror):
    """Takes the customer to 1.1.0 through the mirror."""
    vendor.install(customer, mirror.url)
    vendor.release("1.1.0")

    def run():
        installer.update(customer)
        assert running_version(customer) == "1.1.0"
        assert len(contents(customer)) == 4

    return run


@pytest.mark.parametrize("with_length", [True, False])
def test_a_download_resumes_for_as_long_as_it_makes_progress(update, mirror, with_length):
    mirror.for_packs = cut_after(10_000, with_length=with_length)
    update()
    assert mirror.ranges == [None] + [f"bytes={n}0000-" for n in range(1, 11)]


def test_a_cut_download_is_refused_and_the_next_command_resumes_it(update, customer, mirror):
    mirror.for_packs = in_turn(cut_after(30_000), cut_after(0))
    with pytest.raises(UnavailableError, match="was cut"):
        update()
    assert running_version(customer) == "1.0.0"
    mirror.for_packs, mirror.requests[:] = serve_bytes, []
    update()
    assert mirror.ranges == ["bytes=30000-"]


@pytest.mark.parametrize(
    "answer",
    [
        lambda request, data: Reply(200, data),
        lambda request, data: Reply(200, data[30_000:]),
        lambda request, data: Reply(200, iter([data[30_000:]])),
        lambda request, data: Reply(200, b'{"error": "try later"}'),
        lambda request, data: Reply(206, data, {"Content-Range": "bytes 30000-30001/*"}),
        lambda request, data: Reply(206, data[30_000:], {"Content-Range": "bytes 30000-30001/9"}),
        lambda request, data: Reply(416),
        lambda request, data: Reply(206, data[7:], {"Content-Range": "bytes 7-9/*"}),
    ],
    ids=[
        "ignored",
        "rest",
        "unsized rest",
        "error text",
        "whole",
        "wrong total",
        "refused",
        "misplaced",
    ],
)
def test_a_range_that_is_not_honoured_starts_again_and_never_appends(update, mirror, answer):
    mirror.for_packs = in_turn(cut_after(30_000), answer, serve_bytes)
    update()
    assert mirror.ranges == [None, "bytes=30000-", None]


@pytest.mark.parametrize(
    "fault",
    [
        lambda request, data: Reply(200, b"Down for maintenance"),
        lambda request, data: Reply(200, iter([b"Down for maintenance"])),
        lambda request, data: Reply(200, data[30_000:]),
        lambda request, data: Reply(200, iter([data[:9]]), {"Content-Length": len(data)}),
        lambda request, data: Reply(200, itertools.repeat(data[::-1])),
    ],
    ids=["error text", "unsized error text", "rest", "cut sooner", "endless"],
)
def test_a_lasting_fault_after_a_cut_keeps_the_half_and_is_not_tampering(update, mirror, fault):
    mirror.for_packs = in_turn(cut_after(30_000), fault)
    with pytest.raises(UnavailableError):
        update()
    mirror.for_packs, mirror.requests[:] = serve_bytes, []
    update()
    assert mirror.ranges == ["bytes=30000-"]


def test_pieces_that_do_not_fit_together_are_not_called_tampering(update, mirror):
    def spoilt(request, data):
        return cut_after(30_000)(request, data[::-1])

    mirror.for_packs = in_turn(spoilt, serve_bytes, spoilt, serve_bytes)
    with pytest.raises(UnavailableError, match="pieces"):
        update()


def test_a_download_that_has_begun_outlasts_an_outage(customer, vendor, mirror, monkeypatch):
    pauses = []
    monkeypatch.setattr(web, "PAUSES", PAUSES)
    monkeypatch.setattr(web.time, "sleep", pauses.append)
    vendor.release("1.1.0")
    mirror.for_packs = lambda *_: Reply(503)
    with pytest.raises(UnavailableError):
        vendor.install(customer, mirror.url)
    assert sum(pauses) < 10  # With no progress, a user hears of the fault soon.
    pauses.clear()
    mirror.for_packs = in_turn(
        cut_after(30_000), lambda *asked: serve_bytes(*asked) if sum(pauses) > 75 else Reply(503)
    )
    vendor.install(customer, mirror.url, reporter=vendor.heard)
    assert running_version(customer) == "1.1.0"
    assert mirror.ranges[-1] == "bytes=30000-"
    assert sum("Trying again for up to 90 seconds" in note for note in vendor.heard.notes) == 1


def test_a_bad_part_is_discarded_and_tried_once_from_zero(update, mirror):
    mirror.for_packs = in_turn(
        lambda request, data: cut_after(99)(request, data[::-1]), serve_bytes
    )
    update()
    assert mirror.ranges == [None, "bytes=99-", None]


def test_a_download_that_is_always_wrong_blocks_no_later_one(update, customer, mirror):
    mirror.for_packs = lambda request, data: serve_bytes(request, data[::-1])
    with refused(customer, IntegrityError, "expected SHA-256 .*\n  received SHA-256"):
        update()
    assert mirror.ranges == [None, None]
    mirror.for_packs = serve_bytes
    update()


def test_an_endless_download_stops_at_the_signed_length(update, customer, mirror):
    mirror.for_packs = lambda request, data: Reply(200, itertools.repeat(data))
    with refused(customer, IntegrityError, "longer than the 10.,... bytes"):
        update()


def test_endless_metadata_is_refused_even_behind_an_endless_redirect_body(customer):
    def answer(request):
        if request.path.endswith("root.json"):
            return Reply(404)
        endless = itertools.repeat(b" " * 4096)
        return Reply(200 if request.path == "/x" else 302, endless, {"Location": "/x"})

    with closing(Server(answer)) as server, refused(customer, IntegrityError, "longer than"):
        installer.install(customer, server.url)


def test_a_busy_server_is_tried_again_with_growing_pauses(update, mirror, monkeypatch):
    pauses = []
    monkeypatch.setattr(web, "PAUSES", (1, 2, 4, 8))
    monkeypatch.setattr(web.time, "sleep", pauses.append)
    replies = [Reply(503), Reply(502), Reply(429, headers={"Retry-After": 7})]
    mirror.for_packs = in_turn(*(lambda *_, it=it: it for it in replies), serve_bytes)
    update()
    assert pauses == [1, 2, 7]


def test_a_long_rate_limit_is_reported_and_not_waited_for(update, customer, mirror):
    mirror.for_packs = lambda *_: Reply(403, headers={"Retry-After": 900})
    with pytest.raises(UnavailableError, match=r"limiting requests.*\n.*900 seconds"):
        update()
    assert len(mirror.ranges) == 1


def test_a_source_that_is_down_or_empty_is_unavailable(customer, mirror, tmp_path):
    for source, message in (
        (f"{mirror.url}/typo", "no veizik release"),
        (tmp_path / "x", "folder"),
    ):
        with refused(customer, UnavailableError, message):
            installer.install(customer, source)
    mirror.close()
    with refused(customer, UnavailableError, "Could not reach .*Connection refused"):
        installer.install(customer, mirror.url)


def test_a_redirect_loop_ends():
    loop = Server(lambda request: Reply(302, headers={"Location": "/again?sig=secret"}))
    with closing(loop), pytest.raises(UnavailableError, match="without end") as caught:
        read(WebFile(web.Client(), loop.url), 10)
    assert "secret" not in str(caught.value)


def test_plain_http_to_this_machine_never_goes_through_a_proxy(customer, mirror, monkeypatch):
    with closing(Server(lambda request: Reply(404))) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        installer.install(customer, mirror.url)
        assert not proxy.requests


@pytest.fixture
def tls(tmp_path):
    """A server's context, and the file of the certificate that a company would have to trust."""
    key, now = PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Company proxy")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, None)
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    save_private_key(tmp_path / "key.pem", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    return context, tmp_path / "ca.pem"


def test_https_uses_the_systems_trust_store(customer, vendor, tls, monkeypatch):
    with closing(Mirror(vendor.release_folder, tls[0])) as mirror:
        with refused(customer, UnavailableError, "certificate is not trusted.*\n.*trust store"):
            installer.install(customer, mirror.url)
        # OpenSSL's own setting, which requests alone would ignore.
        monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
        assert installer.install(customer, mirror.url).installed.source == mirror.url


def test_https_goes_through_the_proxy_unless_it_is_exempt(customer, vendor, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
    proxy, mirror = Server(lambda request: Reply(403)), Mirror(vendor.release_folder, tls[0])
    with closing(proxy), closing(mirror):
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with refused(customer, UnavailableError, "through the proxy"):
            installer.install(customer, mirror.url)
        assert not mirror.requests
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert installer.install(customer, mirror.url).installed.source == mirror.url


def test_https_is_never_left_for_http(mirror, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
    server = Server(lambda request: Reply(302, headers={"Location": mirror.url}), tls[0])
    with closing(server), pytest.raises(UnavailableError, match="not HTTPS"):
        read(WebFile(web.Client(), server.url), 10)
    assert not mirror.requests


def test_a_socks_proxy_carries_downloads_and_activation(customer, vendor, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
    service = Server(lambda request: Reply(200, b'{"up": true}'), tls[0])
    with socks_proxy() as proxy, closing(Mirror(vendor.release_folder, tls[0])) as mirror:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        installer.install(customer, mirror.url)
        with closing(service), Client(service.url) as client:
            assert client.call("GET", "/")["up"]
    assert {f"https://127.0.0.1:{port}" for port in proxy.ports} == {mirror.url, service.url}


def test_a_proxys_refusal_names_it_and_not_its_password(mirror, monkeypatch):
    url = mirror.url.replace("http:", "https:")
    with closing(Server(lambda request: Reply(404))) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:secret@"))
        for ask in (lambda: read(WebFile(web.Client(), url), 10), Client(url).authority_key):
            with pytest.raises(UnavailableError, match=f"proxy {proxy.url[7:]}: .*HTTP 501") as it:
                ask()
            assert "secret" not in str(it.value)


@pytest.mark.parametrize("entry", ["default", "machine 127.0.0.1"])
def test_a_netrc_login_follows_no_redirect_to_another_origin(tmp_path, monkeypatch, entry):
    (tmp_path / "netrc").write_text(f"{entry} login anonymous password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    storage = Server(lambda request: Reply(200, b"data"))
    front = Server(lambda request: Reply(302, headers={"Location": storage.url}))
    with closing(storage), closing(front):
        assert read(WebFile(web.Client(), front.url), 10) == b"data"
    assert "Authorization" in front.requests[0].headers
    assert "Authorization" not in storage.requests[0].headers


def test_a_mirror_that_compresses_everything_works(vendor, store, mirror):
    def compressing(request):
        reply = mirror._answer(request)
        return Reply(reply.status, gzip.compress(reply.body), {"Content-Encoding": "gzip"})

    vendor.release("1.0.0")
    with closing(Server(compressing)) as server:
        vendor.install(store, server.url)
    assert running_version(store) == "1.0.0"


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"Content-Type": "text/html"}, "a web page"),
        ({"Content-Encoding": "gzip"}, "Content-Encoding"),
        ({"Content-Encoding": "compress"}, "compressed with"),
    ],
)
def test_a_servers_fault_is_not_called_tampering(vendor, store, headers, words):
    server = Server(lambda request: Reply(200, b"<html>Sign in", headers))
    with closing(server), refused(store, UnavailableError, words):
        vendor.install(store, server.url)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_server_that_drips_is_given_up_on(start):
    with dripping(start=start) as server:
        with pytest.raises(UnavailableError, match="did not answer in time"):
            read(WebFile(web.Client(0.5), server.url), 1000)
        with pytest.raises(UnavailableError, match="did not answer in time"):
            Client(server.url, 0.5).authority_key()
        assert not server.gave_up.is_set()


def test_a_slow_download_outlasts_the_timeout(update, mirror, monkeypatch):
    def slowly(data):
        for offset in range(0, len(data), 5000):
            time.sleep(0.1)
            yield data[offset : offset + 5000]

    monkeypatch.setattr(web, "_TIMEOUT_SECONDS", 1)
    mirror.for_packs = lambda request, data: Reply(200, slowly(data))
    update()


def test_a_rate_limit_header_is_obeyed_and_announced(customer, vendor, mirror, monkeypatch):
    pauses = []
    monkeypatch.setattr(web.time, "sleep", pauses.append)
    limited = Reply(429, headers={"RateLimit": '"api";r=9;t=280, "resolvers";r=0;t=200'})
    mirror.for_packs = in_turn(lambda *_: limited, serve_bytes)
    vendor.release("1.1.0")
    vendor.install(customer, mirror.url, reporter=vendor.heard)
    assert pauses == [200]
    assert any("Waiting 200 seconds" in note for note in vendor.heard.notes)
