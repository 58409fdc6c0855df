"""What an orchestrator and a monitor see of a server."""

import pytest

from tests.support.serving import serving
from veizik.device.licensee import Licensee


@pytest.fixture(scope="module")
def server(reader, tmp_path_factory):
    keys = tmp_path_factory.mktemp("probes") / "keys.txt"
    keys.write_text("sesame\n")
    with serving(reader, "--keyfile", keys, key="sesame") as served:
        yield served


@pytest.mark.parametrize("host", ["10.244.1.7:8000", "[fd00:10:244::7]:8000"])
def test_only_the_health_routes_answer_to_the_address_of_a_pod(server, host):
    probe = {"Host": host, "Authorization": ""}
    for path in ("/health", "/healthz", "/readyz"):
        assert server.http.get(path, headers=probe).status_code == 200
        assert server.http.get(path, headers={"Host": "evil.example"}).status_code == 403
    for path in ("/v1/models", "/metrics"):
        assert server.http.get(path, headers={"Host": host}).status_code == 403


def test_metrics_show_when_the_lease_and_its_grace_end(server, reader):
    lease = Licensee.current(reader.home).records.statement()
    assert server.metric("lease_expiry_timestamp_seconds") == lease.expires_at
    assert server.metric("lease_grace_end_timestamp_seconds") == lease.grace_ends_at
