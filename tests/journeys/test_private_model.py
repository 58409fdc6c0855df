"""A vendor sells a private model, through the real commands, service and engine."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.hub import FakeHub

HELLO = ("Hello", "--tokens", 2, "--threads", 1)
STEP = 7  # A pull is killed at every seventh write, since trying them all is slow.


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("shop"), tiny_qwen.dense().gguf()
    vendor, weights = Cli(folder / "vendor"), folder / "mes poids"
    licences, publisher = ("--state", folder / "service"), ("--state", folder / "publisher")
    vendor("licensing", "init", *licences)
    with daemon_process(folder / "service", "--weights", weights) as service, FakeHub() as hub:
        made = vendor("publish", "init", *publisher, "--licence-service", service.url, "--json")
        vendor("publish", "pack", *publisher, "--version", "1.0.0", env=hub.env(folder))
        vendor("publish", "model", "add", "acme", model, *publisher, "--version", "1.0.0")
        vendor("publish", "release", *publisher, "--to", folder / "out", "--weights-to", weights)

        def customer(name):
            cli = Cli(folder / name, {"VEIZIK_CACHE": folder / name / "cache"})
            cli("install", "--source", folder / "out", "--root-sha256", made.json()["root_sha256"])
            return cli

        def licensing(*arguments):
            return vendor("licensing", *arguments, *licences, "--json", stdin=PASSWORD).json()

        def sell(cli, models):
            key = licensing("issue", "--owner", "Jo", "--models", models, "--password-stdin")["key"]
            cli("activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=PASSWORD)
            return key

        yield SimpleNamespace(
            publish=lambda *arguments: vendor("publish", *arguments, *publisher),
            model=model,
            customer=customer,
            licensing=licensing,
            sell=sell,
            log=service.log,
        )


def test_only_a_paying_customer_pulls_and_runs_it(shop):
    customer = shop.customer("customer")
    customer("pull", "acme", code=70)
    key = shop.sell(customer, "all")
    assert "does not cover acme" in customer("pull", "acme", code=74).err

    # A copy from elsewhere runs neither under the model's name nor under another.
    customer("import", "acme", shop.model, code=2)
    customer("run", "acme", *HELLO, "--weights", shop.model, code=74)
    customer("import", "mine", shop.model)
    assert "does not cover acme" in customer("run", "mine", *HELLO, code=74).err

    shop.licensing("amend", key, "--models", "all,acme")
    shop.licensing("suspend", key)
    assert "suspended" in customer("pull", "acme", code=74).err
    shop.licensing("resume", key)
    pulled = customer("--debug", "pull", "acme")
    assert "token=" not in pulled.out + pulled.err + shop.log.read_text()
    assert customer("run", "acme", *HELLO, "--json").json()["model"] == "acme"
    (fetch,) = (each for each in shop.licensing("audit", key) if each["action"] == "model.fetched")
    assert (fetch["detail"]["model"], fetch["detail"]["version"]) == ("acme", "1.0.0")

    shop.licensing("amend", key, "--models", "all")
    customer("activate", "--refresh")
    customer("run", "acme", *HELLO, code=74)


def test_killed_pull_resumes(shop, tmp_path):
    customer = shop.customer("unlucky")
    shop.sell(customer, "acme")
    places = (customer.folder, tmp_path)
    command = [sys.executable, "-m", "tests.journeys.killed_pull", *places, "acme", str(STEP)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=customer.env)
    kept, whole = list(map(int, output.split())), shop.model.read_bytes()
    assert any(0 < size < len(whole) for size in kept)
    for number, size in enumerate(kept):
        home = tmp_path / str(number * STEP)
        assert [path.read_bytes() == whole for path in home.rglob("*.gguf*")] == [True]
        if 0 < size < len(whole):
            assert f"from byte {size}." in (home / "log").read_text()


def test_a_private_beta_goes_only_to_licences_that_have_its_channel(shop, tmp_path):
    (tmp_path / "beta.gguf").write_bytes(shop.model.read_bytes() + bytes(32))
    shop.publish("model", "add", "acme", tmp_path / "beta.gguf", "--version", "2.0.0")
    shop.publish("release", "--channel", "beta")
    trial = shop.customer("trial")
    key = shop.sell(trial, "acme")
    assert "beta channel" in trial("install", "acme", "--channel", "beta", code=74).err
    trial("install", "acme", "--channel", "stable")
    assert shop.licensing("amend", key, "--channels", "beta")["channels"] == ["stable", "beta"]
    trial("install", "acme", "--channel", "beta")
    fetched = [it for it in shop.licensing("audit", key) if it["action"] == "model.fetched"]
    assert [it["detail"]["version"] for it in fetched] == ["1.0.0", "2.0.0"]
