"""A server runs for long, so its lease and its engine change under it."""

import json
import shutil
import signal
import time

from msgspec.structs import replace

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.needs import wait_for
from tests.support.serving import QWEN, error_of, read_all, serving
from veizik.vendor import quickstart
from veizik_base.report import SILENT
from veizik_installer.store import Store
from veizik_installer.verify import verify_pack


def test_it_needs_an_activated_device(world, tmp_path):
    world.new_user(tmp_path, activated=False)("serve", *QWEN, "--port", 0, code=70, timeout=60)


def test_it_needs_the_catalogue_s_weights(reader, tmp_path):
    changed = shutil.copyfile(tiny_qwen.dense().gguf(), tmp_path / "model.gguf")
    flip_a_bit(changed)
    reader("serve", QWEN[0], "--weights", changed, "--port", 0, code=4, timeout=60)


def test_it_renews_its_lease_and_obeys_what_it_hears(user):
    licence = json.loads((user.home.embedded / "licence.json").read_text())
    named = ("--state", user.home.embedded / "licensing", "--key", licence["key"])
    user("licensing", "amend", *named, "--lease", "4s")
    user("activate", "--refresh")
    (lease,) = user.home.state.rglob("lease.json")
    device = user("device-id").out.strip()

    with serving(user, *QWEN) as served:
        first = lease.read_bytes()
        wait_for(lambda: lease.read_bytes() != first, "a renewal")
        assert served.post().status_code == 200

        owner = ("--key", licence["key"], "--password-stdin")
        user("devices", "off", device, *owner, stdin=licence["password"])
        served.wait_for_metric("ready", 0)
        assert "switched off" in error_of(served.post(), 403, "licence_refused")
        assert served.http.get("/readyz").status_code == 503
        assert served.http.get("/healthz").status_code == 200

        user("devices", "on", device, *owner, stdin=licence["password"])
        served.wait_for_metric("ready", 1)
        assert served.post().status_code == 200

        # Only the server's own renewal can hear of this.
        user("licensing", "suspend", *named)
        served.wait_for_metric("ready", 0)
        assert "suspended" in error_of(served.post(), 403, "licence_refused")


def test_updates_do_not_disturb_a_running_server(user, world):
    store = Store(user.home.data)
    old = store.require()
    with serving(user, *QWEN) as served:
        before, engine = served.chat(), served.engine
        engine.suspend()  # So that a request stays open through both updates.
        waiting = served.open_request(max_tokens=40)
        served.wait_for_metric("slots_busy", 1)
        # After two, the running version is neither the current one nor the one to roll back to.
        for version in ("90.0.0", "91.0.0"):
            quickstart.publish(
                user.home, replace(old.pack, version=version), (), SILENT, world.catalogue
            )
            user("update")
        engine.resume()
        served.wait_for_metric("ready", 1)

        assert store.require().pack.version == "91.0.0"
        assert '"completion_tokens": 40' in read_all(waiting)
        assert served.chat().choices == before.choices
        assert served.engine == engine
        assert engine.exe().startswith(str(old.path))
        verify_pack(old)

        engine.kill()
        served.wait_for_metric("engine_restarts_total", 1)
        assert served.engine.exe().startswith(str(store.require().path))


def test_it_does_not_answer_on_waking_after_its_lease_has_ended(user):
    licence = json.loads((user.home.embedded / "licence.json").read_text())
    named = ("--state", user.home.embedded / "licensing", "--key", licence["key"])
    user("licensing", "amend", *named, "--lease", "3s", "--grace", "0s")
    user("activate", "--refresh")
    with serving(user, *QWEN) as served:
        served.process.send_signal(signal.SIGSTOP)
        user("licensing", "suspend", *named)
        waiting = served.open_request(max_tokens=2)
        time.sleep(4)
        served.process.send_signal(signal.SIGCONT)
        assert read_all(waiting).startswith("HTTP/1.1 403")
