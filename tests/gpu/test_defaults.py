"""Which device a start takes unasked, with a pretend GPU on Mesa's software driver."""

import json
import shutil
from pathlib import Path

import pytest

from tests.gpu import test_vulkan
from tests.gpu.test_vulkan import DENSE, GIB, INTEGRATED, run
from tests.support.starting import guard
from veizik.engine import devices
from veizik.engine.memory.plan import LoadOptions
from veizik.engine.server import Server
from veizik.tools.fit.devices import find_device
from veizik.vendor.quickstart import backend_for
from veizik_base.platform import hardware

installed, plug_in = test_vulkan.installed, test_vulkan.plug_in


@pytest.fixture
def laptop(plug_in, monkeypatch):
    user = plug_in(GIB, INTEGRATED)
    for name in ("VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES"):
        monkeypatch.setenv(name, str(user.extra_env[name]))
    yield user
    configure(user, "")


def configure(user, settings):
    (user.folder / "config.toml").write_text(f"threads = 1\n{settings}\n")


def test_an_integrated_gpu_is_used_once_the_settings_name_it(laptop):
    record, log = run(laptop, DENSE)
    assert (record["devices"], "`--gpu 0` uses that" in log) == (["CPU"], True)
    configure(laptop, "gpu = 0")
    assert laptop("fit", DENSE, "--json").json()["device"] == "Pretend card"
    assert test_vulkan.loaded_on(laptop, "load()")[0] == ["Vulkan0"]
    assert run(laptop, DENSE, "--gpu", "none")[0]["devices"] == ["CPU"]
    configure(laptop, "gpu = 3")
    assert "`gpu` in config.toml" in laptop("run", DENSE, "Hi", code=2).err


def test_fit_counts_the_memory_that_is_set_aside(laptop, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_set_aside", lambda: (8 * GIB, 5 * GIB))
    monkeypatch.setattr(hardware, "available_memory", lambda: GIB)
    device = find_device(None, 1, guard(laptop.home, DENSE).engine, laptop.home)
    assert (device.name, device.memory, device.set_aside) == ("Pretend card", 6 * GIB, 5 * GIB)


def test_a_switch_reaches_the_engine(laptop):
    configure(laptop, 'gpu = 0\n[gpu_variables]\nGGML_VK_DISABLE_F16 = "1"')
    with Server(guard(laptop.home, DENSE), LoadOptions(256)) as server:
        assert server.load_options.gpu == 0
        assert "GGML_VK_DISABLE_F16=1" in Path(f"/proc/{server.child.pid}/environ").read_text()


@pytest.mark.parametrize(
    "line",
    [
        'LD_PRELOAD = "x"',
        'LLAMA_ARG_MODEL = "x"',
        'GGML_BACKEND_PATH = "x"',
        'VK_INSTANCE_LAYERS = "x"',
        'VK_DRIVER_FILES = "x"',
        'RADV_DEBUG = "/tmp/x"',
    ],
)
def test_any_other_variable_is_refused(laptop, line):
    configure(laptop, f"[gpu_variables]\n{line}")
    assert line.split()[0] in laptop("fit", DENSE, code=2).err


def test_on_wsl_dozen_is_left_out_and_the_idle_card_is_named(laptop, monkeypatch, tmp_path):
    shutil.copy(Path(__file__).with_name("nvidia") / "pynvml.py", tmp_path)
    card = {"name": "L4", "uuid": "GPU-L4", "capability": (8, 9), "free": GIB}
    (tmp_path / "libcuda.so.1").write_text(json.dumps({"cards": [card], "cuda": 13000}))
    env = {"PYTHONPATH": tmp_path}
    assert "The L4 is idle" in laptop("run", DENSE, "Hi", "--tokens", 1, env=env).err
    checks = laptop("doctor", "--json", env=env, code=None).json()
    assert "--backend cuda" in next(it["remedy"] for it in checks if it["name"] == "GPU")
    listed = ["  Vulkan0: Microsoft Direct3D12 (NVIDIA L4) (8192 MiB, 8192 MiB free)"]
    monkeypatch.setattr(devices, "_ask", lambda _, backend, __: devices._read_list(listed, backend))
    machine = devices.probe(guard(laptop.home, DENSE).engine)
    assert (machine.gpus, "Dozen" in machine.why_no_gpu) == ([], True)


def test_quickstart_takes_the_gpu_that_it_is_given_and_a_back_end_for_it(laptop, reader, cli):
    assert [backend_for(cli.home, gpu) for gpu in (None, "none", 0)] == [None, "cpu", "vulkan"]
    assert (backend_for(reader.home, "all"), backend_for(laptop.home, 0)) == ("vulkan", None)
    assert "There is no GPU 3" in laptop("quickstart", "--model", DENSE, "--gpu", 3, code=2).err
