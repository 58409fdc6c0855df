"""A client that is generated from the OpenAPI document drives a service under a path prefix."""

import importlib
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.daemon import PASSWORD
from veizik_licensing.daemon.access import tokens

PREFIX = "/shop/licensing"


@contextmanager
def proxy_to(daemon):
    """Yield an address with a path prefix, which is removed as a vendor's proxy would remove it."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection(daemon.url.removeprefix("http://"), timeout=30)) as service:
                service.request(self.command, self.path[len(PREFIX) :], body, dict(self.headers))
                reply = service.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(reply.read())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        finally:
            server.shutdown()


def generate(document, folder):
    folder.mkdir()
    (folder / "openapi.json").write_text(document)
    (folder / "config.json").write_text('{"post_hooks": []}')
    options = "--path openapi.json --config config.json --meta none --output-path licence_client"
    command = [sys.executable, "-m", "openapi_python_client", "generate", *options.split()]
    subprocess.run([*command, "--fail-on-warning"], cwd=folder, check=True, timeout=120)


def undescribed(value):
    """Return the keys of a parsed reply that its schema does not name."""
    if isinstance(value, list):
        return [key for item in value for key in undescribed(item)]
    fields = [it.name for it in getattr(value, "__attrs_attrs__", ())]
    if len(fields) < 2:  # It is a plain value, or an object that may hold any key.
        return []
    inside = [getattr(value, name) for name in fields]
    return [*value.additional_properties, *undescribed(inside)]


def test_a_generated_client_calls_every_admin_route(simple, http, tmp_path, monkeypatch):
    def call(name, *arguments, **options):
        (operation,) = (it for it in operations if it.startswith(f"{name}_admin_v1"))
        module = importlib.import_module(f"licence_client.api.vendor.{operation}")
        reply = module.sync(*arguments, client=client, **options)
        assert undescribed(reply) == []
        if not isinstance(reply, models.Error):
            succeeded.add(operation)
        return reply

    with proxy_to(simple) as url:
        simple.start(public_url=url)
        document = http.get(f"{url}/openapi.json", timeout=30)
        generate(document.text, tmp_path / "generated")
        monkeypatch.syspath_prepend(tmp_path / "generated")
        models, succeeded = importlib.import_module("licence_client.models"), set()
        modules = (tmp_path / "generated/licence_client/api/vendor").glob("[a-z]*.py")
        operations = {path.stem for path in modules}
        client = importlib.import_module("licence_client").AuthenticatedClient(
            document.json()["servers"][0]["url"],
            simple.do(tokens.create, "shop"),
            timeout=30,
            httpx_args={"trust_env": False},
        )
        with client:
            call("set_plan", "pro", body=models.PlanTerms(seats=2, duration="365d"))
            assert call("list_plans").plans[0].seats == 2
            now = datetime.now(UTC)
            facts = models.Subscription("B", "pro", paid_until=now, as_of=now, enrolment_token=True)
            assert call("state_subscription", "sub_1", body=facts).enrolment_token
            call("set_plan", "old", body=models.PlanTerms())
            assert call("delete_plan", "old").name == "old"
            order = models.NewLicence(owner="Acme", plan="pro", reference="A 1", password_link=True)
            sold = call("issue", body=order, idempotency_key="A 1")
            assert f'action="{PREFIX}/set-password' in http.get(sold.password_link, timeout=30).text
            assert call("issue", body=order).error == "reference_taken"
            renewed = call("renew", "A 1", body=models.Renewal(duration="30d"))
            assert (renewed.expires_at - sold.expires_at).days == 30
            assert call("list_licences", reference="A 1").licences[0].id == sold.id
            assert call("amend", sold.id, body=models.Amendment(seats=3)).switched_off == []
            call("reset_password", sold.id, body=models.Password(password=PASSWORD))

            key = call("replace_key", sold.id).key
            machine, lab = simple.machine().activate(key, url=url), simple.machine()
            assert call("switch_off", sold.id, machine.id).enabled is False
            assert machine.renew(url).reason == "device_off"
            lab.device.write_request(tmp_path / "request")
            damaged = models.AirGapRequest(request="{")
            assert call("answer_air_gap", sold.id, body=damaged).error == "invalid_request"
            asked = models.AirGapRequest(request="\ufeff" + (tmp_path / "request").read_text())
            (tmp_path / "lease").write_text(call("answer_air_gap", sold.id, body=asked).lease)
            assert lab.device.import_lease(tmp_path / "lease").lease.offline
            assert len(call("list_its_devices", sold.id).devices) == 2
            assert call("versions_in_use").devices == 1

            link = call("make_password_link", sold.id, body=models.LinkRequest(disconnect=True))
            assert link.air_gapped == [lab.id]
            states = [call(name, sold.id).state for name in ("suspend", "resume", "revoke", "show")]
            assert states == ["suspended", "active", "revoked", "revoked"]
            assert call("list_events").events[-1].action == call("audit").entries[-1].action
    assert succeeded == operations


def test_every_json_route_describes_its_reply(simple, http):
    paths = http.get(f"{simple.url}/openapi.json", timeout=30).json()["paths"]
    vague = [
        f"{method} {path}"
        for path, methods in paths.items()
        for method, operation in methods.items()
        for reply in operation["responses"].values()
        if "$ref" not in reply.get("content", {}).get("application/json", {}).get("schema", "$ref")
    ]
    assert vague == []
