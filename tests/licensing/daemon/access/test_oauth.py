"""The device flow and DPoP, as their RFCs and another party's client expect them."""

import json
import secrets

import pytest
from joserfc import jwk, jws
from requests_oauth2client import (
    AuthorizationPending,
    DPoPKey,
    DPoPToken,
    InvalidGrant,
    OAuth2Client,
)

from tests.support.daemon import PASSWORD, Owner, PendingDevice, words
from veizik_base.errors import NotAllowedError, UnavailableError
from veizik_licensing.daemon import vendor
from veizik_licensing.daemon.access import approvals, owners, proofs
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.device.client import Client, make_proof
from veizik_licensing.lease import open_statement
from veizik_licensing.protocol import DEVICE_GRANT, Description
from veizik_manifests.keys import PrivateKey


@pytest.mark.parametrize("algorithm", ["ES256", "EdDSA"])
def test_a_client_that_we_did_not_write_completes_the_flow(daemon, http, algorithm):
    key = daemon.issue()
    metadata = http.get(f"{daemon.url}/.well-known/oauth-authorization-server").json()
    client = OAuth2Client.from_discovery_document(
        metadata,
        issuer=daemon.url,
        device_authorization_endpoint=metadata["device_authorization_endpoint"],
        client_id="another-client",
        session=http,
        testing=True,  # It otherwise insists on HTTPS.
    )
    offer, device_key = client.authorize_device(), DPoPKey.generate(algorithm)
    with pytest.raises(AuthorizationPending):
        client.device_code(offer, dpop=True, dpop_key=device_key)
    owner = Owner(daemon.url).sign_in(key)
    owner.decide(offer.user_code)

    token = client.device_code(offer, dpop=True, dpop_key=device_key)
    assert isinstance(token, DPoPToken)
    assert "Device approved" in words(owner.get("/activate", user_code=offer.user_code))
    answer = http.post(f"{daemon.url}/v1/lease", json={"nonce": "abc"}, auth=token)
    lease = open_statement(json.dumps(answer.json()["lease"]).encode(), daemon.authority)
    assert (lease.plan, lease.nonce) == ("pro", "abc")
    assert daemon.devices(key)[lease.device_id].name == "another-client"
    with pytest.raises(InvalidGrant):
        client.device_code(offer, dpop=True, dpop_key=device_key)

    daemon.clock.now += proofs.TOKEN_SECONDS
    late = http.post(f"{daemon.url}/v1/lease", json={}, auth=token)
    assert late.json()["error"] == "invalid_token"


def test_polling_too_fast_adds_five_seconds_for_good_and_a_code_expires(daemon):
    device, answers = PendingDevice(daemon), []
    for wait in (0, 2, 0, 7, 2, 12, 600):
        daemon.clock.now += wait
        answers.append(device.poll())
    pending, slow = "authorization_pending", "slow_down"
    assert answers == [pending, pending, slow, pending, slow, pending, "expired_token"]
    assert Owner(daemon.url).sign_in(daemon.issue()).decide(device.code).status_code == 404


def test_a_code_is_approved_only_by_post_and_only_for_the_key_that_asked(daemon):
    device, owner = PendingDevice(daemon), Owner(daemon.url).sign_in(daemon.issue())
    typed = device.code.lower().replace("-", " ")
    assert device.code in words(owner.get("/activate", user_code=typed, decision="approve"))
    assert device.poll() == "authorization_pending"
    owner.decide(device.code)
    assert device.poll(PrivateKey.generate()) == "invalid_grant"
    assert device.poll(client_id="other") == "invalid_grant"
    assert device.poll()["token_type"] == "DPoP"


def test_a_password_reset_ends_sign_ins_and_pending_approvals(daemon):
    key, device = daemon.issue(), PendingDevice(daemon)
    owner = Owner(daemon.url).sign_in(key)
    owner.decide(device.code)
    daemon.do(vendor.reset_password, key, owners.hash_password("another password"))
    assert device.poll() == "access_denied"
    assert "Sign out" not in words(owner.get("/devices"))
    owner.sign_in(key, "another password")


def test_guessing_codes_is_limited(daemon):
    device, owner = PendingDevice(daemon), Owner(daemon.url).sign_in(daemon.issue())
    answers = [owner.get("/activate", user_code="AAAA-AAAA").status_code for _ in range(11)]
    assert answers == [404] * 10 + [429]
    assert owner.decide(device.code).status_code == 429
    daemon.clock.now += 900
    assert owner.decide(PendingDevice(daemon).code).status_code == 200


def test_one_address_may_ask_for_three_hundred_codes(simple):
    device = Description("a" * 16, "laptop", "Linux")
    with simple.service.writing("test") as tx:
        for _ in range(300):
            approvals.create(tx, "veizik", device, None, "192.0.2.1")
        with pytest.raises(Problem, match="too many"):
            approvals.create(tx, "veizik", device, None, "192.0.2.1")
        approvals.create(tx, "veizik", device, None, "192.0.2.2")


def approve_with(daemon, machine, decide):
    """Run the device's side, calling `decide` with the code after its first poll."""
    codes, waits = [], []

    def sleep(seconds):
        waits.append(seconds)
        daemon.clock.now += seconds
        if len(waits) == 2:
            decide(codes[0])

    with Client(daemon.url) as client:
        return machine.device.activate_by_approval(
            client, lambda link, code: codes.append(code), sleep=sleep
        )


def test_the_device_is_told_each_outcome(daemon):
    key, machine = daemon.issue(), daemon.machine()
    owner = Owner(daemon.url).sign_in(key)
    with pytest.raises(UnavailableError, match="denied"):
        approve_with(daemon, machine, lambda code: owner.decide(code, "deny"))

    def lose_the_seat(code):
        owner.decide(code)
        daemon.machine("f" * 16).activate(key)

    with pytest.raises(NotAllowedError, match="f" * 16):
        approve_with(daemon, machine, lose_the_seat)

    def make_room(code):
        assert "No seat is free" in words(owner.decide(code))
        page = owner.post("/devices", device="f" * 16, action="off", user_code=code)
        assert "0 of 1 in use" in words(page)
        owner.decide(code)

    assert approve_with(daemon, machine, make_room).plan == "pro"
    daemon.do(vendor.set_status, key, "suspended")
    with pytest.raises(NotAllowedError, match="suspended"):
        approve_with(daemon, machine, owner.decide)


def test_a_proof_works_once_on_any_replica_and_its_nonce_ages(daemon, http):
    key = daemon.machine().activate(daemon.issue()).device.require_key()
    url, nonce = f"{daemon.url}/v1/lease", proofs.current_nonce(daemon.service)

    def send(proof):
        return http.post(url, json={}, headers={"DPoP": proof})

    proof = make_proof(key, "POST", url, nonce)
    assert send(proof).status_code == 200
    daemon.clock.now += 300
    daemon.service.sweep()
    daemon.start()
    assert "used before" in send(proof).json()["error_description"]

    daemon.clock.now += 300
    stale = send(make_proof(key, "POST", url, nonce))
    assert stale.status_code == 401
    assert stale.headers["WWW-Authenticate"].startswith('DPoP error="use_dpop_nonce"')
    assert send(make_proof(key, "POST", url, stale.headers["DPoP-Nonce"])).status_code == 200


def test_every_route_that_takes_a_proof_refuses_it_the_second_time(simple, http):
    key, device = PrivateKey.generate(), {"id": "a" * 16, "name": "laptop", "system": "Linux"}

    def send_twice(method, path, **body):
        proof = make_proof(key, method, simple.url + path, proofs.current_nonce(simple.service))
        first, second = (
            http.request(method, simple.url + path, headers={"DPoP": proof}, **body)
            for _ in range(2)
        )
        assert "used before" not in first.text, path
        assert "used before" in second.text, path
        return first.json()

    credentials = {"key": simple.issue(), "password": PASSWORD}
    send_twice("POST", "/v1/activate", json={**credentials, "device": device})
    send_twice("GET", "/v1/devices")
    send_twice("POST", "/v1/devices/switch", json={"device": "laptop", "enabled": True})
    send_twice("POST", "/v1/deactivate")
    form = {"client_id": "veizik", "grant_type": DEVICE_GRANT}
    offer = send_twice("POST", "/oauth/device_authorization", data=form)
    send_twice("POST", "/oauth/token", data={**form, "device_code": offer["device_code"]})


def test_a_faulty_proof_is_refused(simple, http):
    key = jwk.OKPKey.import_key(simple.machine().activate(simple.issue()).device.require_key())
    url = f"{simple.url}/v1/lease"

    def proof(header=(), signer=key, **changes):
        claims = {"jti": secrets.token_hex(), "htm": "POST", "htu": url, "iat": 1}
        claims |= {"nonce": proofs.current_nonce(simple.service), **changes}
        protected = {"typ": "dpop+jwt", "alg": "Ed25519", "jwk": key.as_dict(private=False)}
        protected |= dict(header)
        return jws.serialize_compact(protected, json.dumps(claims), signer, [protected["alg"]])

    def error(text, **headers):
        return http.post(url, json={}, headers={"DPoP": text, **headers}).json().get("error")

    assert error(proof()) is None
    assert error(proof(htu=url.replace("http", "HTTP") + "?query")) is None
    assert error(proof(nonce="1.made-up")) == "use_dpop_nonce"
    faulty = [
        proof(htm="GET"),
        proof(htu=f"{simple.url}/v1/deactivate"),
        proof(htu=7),
        proof(jti=None),
        proof(iat="now"),
        proof({"typ": "JWT"}),
        proof({"jwk": key.as_dict(private=True)}),
        proof({"jwk": {"kty": "OKP"}}),
        proof({"alg": "HS256"}, jwk.OctKey.generate_key()),
        proof(signer=jwk.OKPKey.generate_key("Ed25519")),
        proof().rpartition(".")[0] + ".",
        "e30.W10.",
        "nonsense",
    ]
    assert [error(text) for text in faulty] == ["invalid_dpop_proof"] * len(faulty)
    assert error(proof(), Authorization="DPoP token") == "invalid_dpop_proof"
    hash_of_token = "PEaenWxYddN6Q_NT1PiOYfz4EsZu7jRXRlpAsNpBU-A"
    assert error(proof(ath=hash_of_token), Authorization="DPoP token") == "invalid_token"


@pytest.mark.parametrize(
    ("form", "error"),
    [
        ("", "invalid_request"),
        ("grant_type=password", "unsupported_grant_type"),
        ("grant_type=a&grant_type=b", "invalid_request"),
        (f"grant_type={DEVICE_GRANT}&client_id=a&device_code=b", "invalid_dpop_proof"),
    ],
)
def test_token_errors_take_the_oauth_form(simple, http, form, error):
    kind = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = http.post(f"{simple.url}/oauth/token", data=form, headers=kind)
    assert (answer.status_code, answer.json()["error"]) == (400, error)
    assert answer.headers["Cache-Control"] == "no-store"


def test_errors_outside_the_pages_are_json_and_every_401_has_a_challenge(simple, http):
    http.headers["Accept"] = "text/html, application/json"
    for path in ("/oauth/token", "/oauth/device_authorization", "/v1/lease", "/admin/v1/licences"):
        assert http.post(simple.url + path).json()["error"]
    assert "text/html" in http.get(f"{simple.url}/no-such-page").headers["Content-Type"]

    def signed(path, **body):
        url, nonce = simple.url + path, proofs.current_nonce(simple.service)
        proof = make_proof(PrivateKey.generate(), "POST", url, nonce)
        return http.post(url, json=body, headers={"DPoP": proof})

    wrong = {"key": simple.issue(), "password": "wrong"}
    device = {"id": "a" * 16, "name": "a", "system": "a"}
    for scheme, answer in (
        ("Basic", http.get(f"{simple.url}/v1/devices")),
        ("Bearer", http.get(f"{simple.url}/admin/v1/licences")),
        ("DPoP", signed("/v1/lease")),
        ("DPoP", signed("/v1/activate", **wrong, device=device)),
        ("Form", Owner(simple.url).post("/sign-in", **wrong)),
    ):
        assert (answer.status_code, answer.headers["WWW-Authenticate"].split()[0]) == (401, scheme)
