"""A real Vulkan pack, through the product, on Mesa's software driver. No real GPU is involved."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import gpu_packs
from tests.support.starting import guard
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server
from veizik.vendor.packs import vulkan

DENSE, MOE = "qwen35_0p8b", "qwen36_35b_a3b"
INTEGRATED, DISCRETE = 1, 2
GIB = 1 << 30


def with_driver(user, driver, **variables):
    files = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), driver)
    return replace(user, extra_env=user.extra_env | files | variables)


@pytest.fixture(scope="module")
def installed(world, tmp_path_factory):
    return gpu_packs.with_compiled_pack(world, tmp_path_factory.mktemp("vulkan"), "vulkan")


@pytest.fixture(scope="module")
def software(installed):
    """The engine takes a software device only when this variable names it. Here it is two."""
    return with_driver(installed, gpu_packs.software_driver(), GGML_VK_VISIBLE_DEVICES="0,0")


@pytest.fixture(scope="module")
def plug_in(installed, tmp_path_factory):
    """Return a function that gives the user a pretend card with so many bytes free."""
    folder = tmp_path_factory.mktemp("driver")
    described = json.loads(gpu_packs.software_driver().read_text())
    library, card = folder / "libcard.so", folder / "card"
    headers = vulkan.require_tools().vulkan_header.parents[1]
    # The sandbox lets the engine read a driver's folder, and this driver loads another.
    real = {"VK_ADD_DRIVER_FILES": gpu_packs.software_driver()}
    paths = f'-DLAVAPIPE="{described["ICD"]["library_path"]}"', f'-DCARD="{card}"'
    source = Path(__file__).with_name("pretend_card.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{headers}", *paths, source, "-o", library], check=True
    )
    described["ICD"]["library_path"] = str(library)

    def plug(free, kind=DISCRETE):
        card.write_text(f"{kind} {free}")
        if not (driver := folder / f"{kind}.json").exists():
            driver.write_text(json.dumps(described))
        return with_driver(installed, driver, **real)

    return plug


def run(user, model, *flags):
    done = user("run", model, "Hello", "--tokens", 4, "--ignore-eos", "--json", "--debug", *flags)
    assert done.json()["generated_tokens"] == 4
    return done.json(), done.err


def weights_held(user, monkeypatch, model, **options):
    """Start an engine as `run` does. Return its placement, and the MiB that it logs by device."""
    for name, value in user.extra_env.items():
        monkeypatch.setenv(name, str(value))
    log = []
    launch = LaunchOptions(arguments=("--verbosity", "4"), on_line=log.append)
    with Server(guard(user.home, model), LoadOptions(256, **options), launch) as server:
        answer = server.call("/completion", {"prompt": "Hi", "n_predict": 2, "ignore_eos": True})
    assert answer["tokens_predicted"] == 2
    found = re.findall(r"(Vulkan\d+) model buffer size = +([\d.]+)", "\n".join(log))
    return server.placement, {name: float(size) for name, size in found}


def test_a_real_model_answers_on_one_device_and_later_starts_reuse_what_was_learnt(software):
    flags = ("The capital of France is", "--tokens", 3, "--gpu", 1, "--json")
    record = software("run", "smollm2_135m", *flags).json()
    assert "Paris" in record["text"]
    (name,) = record["devices"]
    assert (record["device"], record["threads"]) == (f"GPU 1 ({name}, in software)", 1)
    assert list(software.home.cache.glob("drivers/vulkan/mesa_shader_cache*/*"))
    assert "--list-devices" not in run(software, DENSE)[1]
    hidden = software("run", DENSE, "Hi", "--json", env={"GGML_VK_VISIBLE_DEVICES": ""})
    assert hidden.json()["devices"] == ["CPU"]


def test_the_engine_holds_weights_on_exactly_the_devices_that_are_reported(software, monkeypatch):
    for choice, names in ((1, ["Vulkan1"]), ("all", ["Vulkan0", "Vulkan1"]), ("none", [])):
        placement, held = weights_held(software, monkeypatch, DENSE, gpu=choice)
        assert sorted(held) == [gpu.handle for gpu in placement.gpus] == names


def test_a_split_run_resumes_on_the_cpu(software, tmp_path):
    record, _ = run(software, DENSE, "--gpu", "1, 0", "--out", tmp_path, "--checkpoint-every", 2)
    assert re.fullmatch(r"GPU 1 \(.*\) and GPU 0 \(.*\)", record["device"])
    assert len(record["devices"]) == 2
    resumed = software("run", DENSE, "--resume-from", tmp_path, "--gpu", "none", "--json").json()
    assert (resumed["text"], resumed["devices"]) == (record["text"], ["CPU"])
    assert "There is no GPU 2" in software("run", DENSE, "Hi", "--gpu", "0,2", code=2).err
    assert "all or none" in software("run", DENSE, "Hi", "--gpu", "0,", code=2).err


def test_gpu_none_neither_asks_nor_loads_a_driver(software):
    with Server(guard(software.home, DENSE), LoadOptions(256, gpu="none")) as server:
        assert "libvulkan_lvp" not in Path(f"/proc/{server.child.pid}/maps").read_text()
    record, log = run(software, DENSE, "--gpu", "none")
    assert (record["devices"], record["device"]) == (["CPU"], "CPU, 1 thread")
    assert "--list-devices" not in log
    assert "runs on the CPU" not in log


@pytest.mark.parametrize("driver", ["none", "software"])
def test_with_no_real_gpu_the_model_runs_on_the_cpu_and_says_so(installed, driver):
    user = with_driver(installed, "/none.json" if driver == "none" else gpu_packs.software_driver())
    record, log = run(user, DENSE)
    assert record["devices"] == ["CPU"]
    assert "because the Vulkan engine finds no GPU" in log
    assert "no GPU to use" in user("run", DENSE, "Hi", "--gpu", "all", code=2).err
    (check,) = (it for it in user("doctor", "--json", code=None).json() if it["name"] == "GPU")
    assert (check["verdict"], "vulkaninfo" in check["remedy"]) == ("warning", True)


@pytest.mark.parametrize(("model", "moved"), [(DENSE, r"\d of 4 layers"), (MOE, "experts")])
def test_work_moves_to_the_cpu_as_the_card_fills(plug_in, monkeypatch, model, moved):
    whole, all_held = weights_held(plug_in(GIB), monkeypatch, model)
    assert whole.devices == ("Pretend card",)
    user = plug_in(whole.gpu_bytes - 1)
    record, _ = run(user, model, "--context", 256)
    assert record["devices"] == ["Pretend card", "CPU"]
    assert re.search(rf"{moved}.* on the CPU", record["device"])
    assert 0 < weights_held(user, monkeypatch, model)[1]["Vulkan0"] < all_held["Vulkan0"]
    record, log = run(plug_in(1 << 20), model)
    assert (record["devices"], "has only 1.0 MB free" in log) == (["CPU"], True)


def test_fit_doctor_and_tune_see_the_same_card(plug_in):
    user = plug_in(2 * GIB)
    fit = user("fit", DENSE, "--json").json()
    assert (fit["device"], fit["available"]) == ("Pretend card", 2 * GIB)
    assert "GPU 0 (Pretend card), 2.1 GB free" in user("doctor", code=None).out
    tuned = user("tune", DENSE, "--budget", "1s", "--context", 512, "--json").json()
    assert tuned["device"]["gpu"] == "Pretend card"
    assert "of the host's memory" in plug_in(GIB, INTEGRATED)("doctor", code=None).out


def test_vulkan_is_chosen_for_a_gpu_of_any_kind_but_not_for_software(plug_in, software):
    program = f"""
from pathlib import Path
from veizik_installer.backends import suited_backend
from veizik_installer.choose import choose
from veizik_installer.publish import Publisher
from veizik_manifests.manifest import Requirements
index = Publisher(Path({str(software.home.embedded / "publisher")!r})).index
print(suited_backend(Requirements()).backend.name, choose(index).entry.pack.backend)
"""

    def chosen(user):
        return subprocess.check_output([sys.executable, "-c", program], env=user.env, text=True)

    assert chosen(plug_in(GIB)) == "vulkan vulkan\n"
    assert chosen(software) == chosen(plug_in(GIB, INTEGRATED)) == "cpu cpu\n"
    card = plug_in(GIB)
    hidden = replace(card, extra_env=card.extra_env | {"GGML_VK_VISIBLE_DEVICES": ""})
    assert chosen(hidden) == "cpu cpu\n"


def loaded_on(user, statements, **variables):
    """Run Python that calls `load`. Return the devices that it gave weights to, and its log."""
    program = f"""
import functools, logging, os, veizik
logging.basicConfig(level=logging.INFO)
load = functools.partial(veizik.load, "{DENSE}", n_ctx=256, verbose=True)
{statements}
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=user.env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return re.findall(r"(Vulkan\d) model buffer", done.stderr), done.stderr


def test_load_uses_one_of_the_devices_that_the_variable_names(software):
    statements = "load()('Hi', max_tokens=2); load(n_gpu_layers=-1)"
    assert loaded_on(software, statements)[0] == ["Vulkan0", "Vulkan0"]


def test_load_puts_the_layers_that_it_is_told_to_on_a_card_that_looks_full(plug_in):
    held, log = loaded_on(plug_in(1 << 20), "load(n_gpu_layers=-1)")
    assert (held, "runs on the CPU" in log) == (["Vulkan0"], False)


def test_load_finds_its_card_in_a_process_that_numbers_the_devices_differently(plug_in):
    user = plug_in(GIB)
    user = with_driver(user, f"{user.extra_env['VK_DRIVER_FILES']}:{gpu_packs.software_driver()}")
    # The engine keeps the order that it first saw, in which the card is second.
    statements = "load(n_gpu_layers=0); del os.environ['GGML_VK_VISIBLE_DEVICES']; load()"
    held, log = loaded_on(user, statements, GGML_VK_VISIBLE_DEVICES="1,0")
    assert (held, "using device Vulkan1 (Pretend card)" in log) == (["Vulkan1"], True)


def test_vulkan_leaves_a_card_alone_that_is_hidden_from_cuda(plug_in, tmp_path):
    shutil.copy(Path(__file__).with_name("nvidia") / "pynvml.py", tmp_path)
    cards = [
        {"name": name, "uuid": f"GPU-{name}", "capability": (8, 6), "free": GIB}
        for name in ("Another card", "Pretend card")
    ]
    (tmp_path / "libcuda.so.1").write_text(json.dumps({"cards": cards, "cuda": 13000}))
    user = plug_in(GIB)

    def seen(visible, **variables):
        variables |= {"PYTHONPATH": tmp_path, "CUDA_VISIBLE_DEVICES": visible}
        return user("fit", DENSE, "--gpu", 0, env=variables, code=None)

    assert "CUDA_VISIBLE_DEVICES hides" in seen("").err
    assert "CUDA_VISIBLE_DEVICES hides" in seen("0").err
    assert "Pretend card" in seen("1").out
    assert "Pretend card" in seen("", GGML_VK_VISIBLE_DEVICES="0").out
    # Not even a number of layers overrules it.
    hidden = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    held, log = loaded_on(user, "load(n_gpu_layers=-1)", **hidden)
    assert (held, "runs on the CPU, because GPU 0" in log) == ([], True)


def test_selftest_passes_and_labels_the_software_device(software, tmp_path):
    one = {"GGML_VK_VISIBLE_DEVICES": "0"}
    shown = software("selftest", DENSE, "--output", tmp_path / "record.json", env=one).out
    record = json.loads((tmp_path / "record.json").read_text())
    assert [(it["kind"], it["passed"]) for it in record["devices"]] == [
        ("cpu", True),
        ("software", True),
    ]
    assert record["devices"][1]["memory_bytes"] > 0
    assert "(in software)" in shown


def test_a_card_that_fails_in_the_sandbox_gives_way_to_the_cpu_unless_chosen(plug_in, tmp_path):
    user = plug_in(GIB)
    card = Path(user.extra_env["VK_DRIVER_FILES"]).with_name("card")
    card.symlink_to(shutil.move(card, tmp_path))  # The driver crashes if it can't read this.
    try:
        record, log = run(user, DENSE)
        chosen = user("run", DENSE, "Hi", "--gpu", 0, code=1).err
    finally:
        card.unlink()
    assert (record["devices"], record["sandbox"]) == (["CPU"], ["files", "network"])
    assert "Pretend card failed to load the model, so it runs on the CPU" in log
    assert "sandbox = false" in log
    assert "sandbox = false" in chosen
