"""Choosing and reporting NVIDIA's cards, with stand-ins for the driver and for the CUDA engine."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import gpu_packs
from veizik.guard.engine import check_engine
from veizik_manifests.manifest import MANIFEST_NAME, Requirements

MODEL, GIB = "qwen35_0p8b", 1 << 30
STAND_INS = Path(__file__).with_name("nvidia")
REQUIRES = Requirements(cuda_driver="13.0", gpu_architectures=("80", "86", "89", "90a"))


def card(name, capability, gibibytes, **more):
    uuid = f"GPU-{name.replace(' ', '-')}"
    return {"name": name, "uuid": uuid, "capability": capability, "free": gibibytes * GIB, **more}


L4, T4 = card("L4", (8, 9), 24), card("T4", (7, 5), 16)
P40, RTX = card("P40", (6, 1), 24), card("RTX 3060", (8, 6), 12)


@pytest.fixture(scope="module")
def installed(world, tmp_path_factory):
    user = world.new_user(tmp_path_factory.mktemp("cuda"))
    # The stand-in is a Python script that keeps a log, which the sandbox would not allow.
    (user.folder / "config.toml").write_text("threads = 1\nsandbox = false\n")
    folder = tmp_path_factory.mktemp("staged") / "pack"
    shutil.copytree(check_engine(user.home).installed.path, folder, copy_function=shutil.copyfile)
    for path in (folder, folder / "bin"):
        path.chmod(0o755)
    (folder / MANIFEST_NAME).unlink()
    server = folder / "bin/llama-server"
    server.rename(folder / "bin/real-server").chmod(0o755)
    server.write_text(f"#!{sys.executable} -I\n{(STAND_INS / 'llama_server.py').read_text()}")
    server.chmod(0o755)
    return gpu_packs.install_pack(
        user, "cuda", lambda publisher, pack: publisher.pack(folder, pack, "stand-in", REQUIRES)
    )


class Host:
    """A machine whose driver is found only through LD_LIBRARY_PATH, as on GKE and Colab."""

    def __init__(self, user, folder):
        self.driver = folder / "nvidia"
        self.driver.mkdir()
        shutil.copy(STAND_INS / "pynvml.py", self.driver)
        path = f"{folder}::.:{self.driver}:/usr/local/cuda/lib64"
        variables = {"PYTHONPATH": self.driver, "LD_LIBRARY_PATH": path}
        self.user = replace(user, extra_env=user.extra_env | variables)

    def plug_in(self, *cards, cuda=13000, **more):
        (self.driver / "libcuda.so.1").write_text(
            json.dumps({"cards": cards, "cuda": cuda, **more})
        )

    def run(self, *flags, **options):
        return self.user("run", MODEL, "Hi", "--tokens", 1, "--json", *flags, **options)

    def starts(self):
        """Return the engines that reached the driver since the last call."""
        log = self.driver.with_name("starts")
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return list(map(json.loads, lines))


@pytest.fixture
def host(installed, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Host(installed, tmp_path)


def flag(start, name):
    return start["arguments"][start["arguments"].index(name) + 1]


def test_the_engine_gets_the_drivers_folder_and_a_lasting_cache(host):
    host.plug_in(L4)
    record = host.run().json()
    assert (record["device"], record["devices"]) == ("GPU 0 (L4)", ["L4"])
    _, start = host.starts()
    assert flag(start, "--device") == "CUDA0"
    assert start["environment"]["LD_LIBRARY_PATH"] == f"$ORIGIN:{host.driver}"
    assert start["environment"]["CUDA_CACHE_PATH"] == str(host.user.home.cache / "drivers/cuda")


def test_a_library_beside_the_driver_does_not_replace_the_packs(host):
    host.plug_in(L4)
    (host.driver / "libllama.so").write_text("not a library")
    assert host.run().json()["devices"] == ["L4"]


def test_the_list_is_remembered_but_not_the_free_memory_nor_for_another_driver(host):
    host.plug_in(L4, RTX)
    assert (host.run().json()["devices"], len(host.starts())) == (["L4"], 2)
    host.plug_in(L4 | {"free": GIB}, RTX)
    assert (host.run().json()["devices"], len(host.starts())) == (["RTX 3060"], 1)
    (host.user.home.cache / "drivers/devices.json").write_text("{")
    assert (host.run().json()["devices"], len(host.starts())) == (["RTX 3060"], 2)
    host.plug_in(L4, RTX, cuda=13010)
    assert (host.run().json()["devices"], len(host.starts())) == (["L4"], 2)


def test_a_card_that_the_engine_cannot_reach_is_never_claimed(host):
    host.plug_in(L4)
    host.run()
    host.plug_in(L4, unreachable=True)
    moved = host.run()
    assert moved.json()["devices"] == ["CPU"]
    assert "invalid device" in moved.err and "so it runs on the CPU" in moved.err
    done = host.run()
    assert done.json()["devices"] == ["CPU"]
    assert "GPU 0 (L4) is not found by the engine" in done.err


@pytest.mark.parametrize(
    ("visible", "used"),
    [("", "CPU"), ("-1,0", "CPU"), ("1", "RTX 3060"), ("GPU-RTX,9,0", "RTX 3060"), ("1,0", "L4")],
)
def test_only_visible_cards_are_used(host, visible, used):
    host.plug_in(L4, RTX)
    assert host.run(env={"CUDA_VISIBLE_DEVICES": visible}).json()["devices"] == [used]
    shown = [start["environment"]["CUDA_VISIBLE_DEVICES"] for start in host.starts()]
    assert any(L4["uuid"] in uuids for uuids in shown) == (used == "L4")


def test_cards_keep_the_numbers_of_nvidia_smi(host):
    host.plug_in(L4, T4, RTX)
    only_last = {"CUDA_VISIBLE_DEVICES": "2"}
    assert host.run("--gpu", 2, env=only_last).json()["device"] == "GPU 2 (RTX 3060)"
    assert "hidden by CUDA_VISIBLE_DEVICES" in host.run("--gpu", 0, env=only_last, code=2).err
    assert "GPU 1 (T4) needs code for sm_75" in host.run("--gpu", 1, code=2).err
    assert host.run("--gpu", "all").json()["devices"] == ["L4", "RTX 3060"]
    start = host.starts()[-1]
    assert start["environment"]["CUDA_VISIBLE_DEVICES"] == "GPU-L4,GPU-RTX-3060"
    assert flag(start, "--device") == "CUDA0,CUDA1"
    assert sum(map(int, flag(start, "--tensor-split").split(","))) == int(
        flag(start, "--gpu-layers")
    )


@pytest.mark.parametrize(
    ("cards", "cuda", "used", "said"),
    [
        ([T4], 13000, "CPU", "GPU 0 (T4) needs code for sm_75"),
        ([P40, RTX], 13000, "RTX 3060", ""),
        ([L4], 12020, "CPU", "needs a driver for CUDA 13.0, and this one supports 12.2"),
        ([card("GB10", (8, 6), 100, integrated=True)], 13000, "GB10", ""),
    ],
)
def test_only_a_card_that_can_run_the_pack_is_used(host, cards, cuda, used, said):
    host.plug_in(*cards, cuda=cuda)
    done = host.run()
    assert (done.json()["devices"], said in done.err) == ([used], True)
    (check,) = (it for it in host.user("doctor", "--json", code=None).json() if it["name"] == "GPU")
    assert (check["verdict"], said in check["detail"]) == ("warning" if said else "pass", True)


def test_a_mig_slice_in_a_container_is_a_gpu(host):
    part = card("A100 MIG 1g.10gb", (8, 0), 10) | {"uuid": "MIG-1"}
    host.plug_in(card("A100", (8, 0), 80, slices=[part]))
    for variables in ({}, {"CUDA_VISIBLE_DEVICES": "MIG-1"}):
        assert host.run(env=variables).json()["devices"] == [part["name"]]
        assert host.starts()[-1]["environment"]["CUDA_VISIBLE_DEVICES"] == "MIG-1"
    assert host.user("fit", MODEL, "--json").json()["available"] == 10 * GIB


def test_a_driver_that_crashes_is_reported_with_a_way_round_it(host):
    host.plug_in(L4, crashes=True)
    assert "`--gpu none` uses the CPU" in host.run(code=1).err
    assert host.run("--gpu", "none").json()["devices"] == ["CPU"]


def test_selftest_fails_a_gpu_that_computes_wrongly_or_holds_nothing(host, tmp_path):
    host.plug_in(L4, fault=["--rope-freq-base", "100"])
    done = host.user("selftest", "smollm2_135m", "--output", tmp_path / "record.json", code=1)
    text = (tmp_path / "record.json").read_text()
    record = json.loads(text)
    cpu, gpu = record["devices"]
    assert (record["passed"], cpu["passed"], gpu["passed"]) == (False, True, False)
    assert gpu["difference"] > record["tolerance"] > cpu["difference"]
    assert "L4 failed: it holds none of the weights; its probabilities differ" in done.out
    assert L4["uuid"] not in text
    assert "/" not in text
