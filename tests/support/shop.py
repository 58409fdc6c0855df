"""A vendor's shop, which calls the admin API."""

import requests

from veizik_licensing.daemon.access import tokens


class Shop:
    def __init__(self, daemon):
        self.daemon, self.token, self.cursor = daemon, daemon.do(tokens.create, "shop"), 0

    def __call__(self, method, path, body=None, status=200, once=None):
        """Make a request, assert its status and return its JSON."""
        headers = {"Authorization": f"Bearer {self.token}", "Idempotency-Key": once}
        with requests.Session() as http:
            http.trust_env = False
            url = f"{self.daemon.url}/admin/v1{path}"
            reply = http.request(method, url, json=body, headers=headers, timeout=30)
        assert reply.status_code == status, reply.text
        return reply.json()

    def sell(self, status=201, once=None, **order):
        order = {"owner": "Acme", "password": "correct horse battery", **order}
        return self("POST", "/licences", order, status, once)

    def news(self):
        """Return the events since the last call."""
        found = []
        while (page := self("GET", f"/events?after={self.cursor}&limit=3"))["events"]:
            found, self.cursor = found + page["events"], page["next"]
        assert page["next"] == self.cursor
        return found
