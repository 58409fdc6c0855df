"""A vendor and a customer, through the real commands, the real daemon and the real engine."""

from pathlib import Path

from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.damage import flip_a_bit
from tests.support.hub import FakeHub

FRANCE = ("run", "smollm2_135m", "The capital of France is", "--tokens", 4, "--threads", 1)


def test_publish_install_activate_run_tamper_repair(world, tmp_path):
    cache = {"VEIZIK_CACHE": world.cache}
    vendor, customer = Cli(tmp_path / "vendor", cache), Cli(tmp_path / "customer", cache)
    service, release = tmp_path / "service", tmp_path / "release"
    licences, packs = ("--state", service), ("--state", tmp_path / "publisher")

    vendor("licensing", "init", *licences)
    with daemon_process(service) as daemon, FakeHub() as hub:
        made = vendor("publish", "init", *packs, "--licence-service", daemon.url, "--json").json()
        vendor("publish", "pack", *packs, "--version", "1.0.0", env=hub.env(tmp_path))
        vendor("publish", "release", *packs, "--to", release)
        terms = ("--owner", "Acme", "--models", "smollm2_135m", "--password-stdin", "--json")
        key = vendor("licensing", "issue", *licences, *terms, stdin=PASSWORD).json()["key"]

        customer(*FRANCE, code=6)
        customer("install", "--source", release, "--root-sha256", made["root_sha256"])
        customer(*FRANCE, code=70)
        activate = ("activate", "--key", key, "--password-stdin", "--key-store", "file")
        customer(*activate, stdin=f"{PASSWORD}\r\n")

        # Other weights are outside the plan, even under the name of a model that is in it.
        for name in ("mine", "smollm2_135m"):
            customer("import", name, tiny_qwen.dense().gguf())
            assert "does not cover" in customer("run", name, "Hello", code=74).err

    # From here on there is no licence service.
    customer("pull", "smollm2_135m", "--mode", "quality")
    france = (*FRANCE, "--mode", "quality", "--out", tmp_path / "out")
    assert "Paris" in customer(*france).out

    engine = Path(customer("version", "--json").json()["engine_path"])
    flip_a_bit(engine / "bin" / "libggml-cpu.so")
    assert "bin/libggml-cpu.so" in customer(*france, code=4).err
    assert "Paris" in (tmp_path / "out" / "gen.txt").read_text()

    release.rename(tmp_path / "gone")
    customer("repair")
    assert "Paris" in customer(*france).out
