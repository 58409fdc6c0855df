"""Enrols devices through the protocol alone, as any client would."""

import json
import secrets

import requests

from tests.support.daemon import PASSWORD
from veizik_licensing.daemon.terms import licences
from veizik_licensing.device.client import make_proof
from veizik_licensing.lease import open_statement
from veizik_manifests.keys import PrivateKey


def as_owner(url, key, path="", **body):
    """Call a route for enrolment tokens with the licence's key and password."""
    with requests.Session() as session:
        session.trust_env = False
        method, address = "POST" if body else "GET", f"{url}/v1/enrolment-tokens{path}"
        return session.request(method, address, json=body or None, auth=(key, PASSWORD), timeout=60)


def new_token(daemon, key, name="fleet", **options):
    if options.get("ephemeral"):
        daemon.do(lambda tx: licences.update(tx, licences.find(tx, key), allow_ephemeral=True))
    return as_owner(daemon.url, key, name=name, **options).json()["token"]


def enrolled(daemon, token, device_id=None):
    device = Caller(daemon, device_id)
    assert device.enrol(token) == "ok", device.answer
    return device


class Caller:
    """A device key and an id. Each call returns the answer's error code, or "ok"."""

    def __init__(self, daemon, device_id=None):
        self.daemon, self.url = daemon, daemon.url
        self.id, self.key = device_id or secrets.token_hex(8), PrivateKey.generate()
        self.answer = {}

    def enrol(self, token):
        return self.call("/v1/enrol", token=token, device=self._description())

    def activate(self, key):
        return self.call("/v1/activate", key=key, password=PASSWORD, device=self._description())

    def renew(self):
        return self.call("/v1/lease")

    def deactivate(self):
        return self.call("/v1/deactivate")

    @property
    def statement(self):
        """The verified lease or refusal in the last answer."""
        envelope = self.answer.get("lease") or self.answer["refusal"]
        return open_statement(json.dumps(envelope).encode(), self.daemon.authority)

    def call(self, path, method="POST", **body):
        nonce, url = "", self.url + path
        with requests.Session() as session:
            session.trust_env = False
            for _ in range(2):
                headers = {"DPoP": make_proof(self.key, method, url, nonce)}
                reply = session.request(method, url, headers=headers, json=body, timeout=60)
                self.answer, nonce = reply.json(), reply.headers["DPoP-Nonce"]
                if self.answer.get("error") != "use_dpop_nonce":
                    break
        return self.answer.get("error", "ok")

    def _description(self):
        return {"id": self.id, "name": f"host-{self.id}", "system": "Debian 12"}
