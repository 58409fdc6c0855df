"""Choosing a pack. The GPUs here are made up."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.installer.vendor import RecordingReporter, pack_id, refused
from veizik.guard.engine import check_engine
from veizik.site import Site
from veizik_base.errors import MachineError, UnavailableError, UsageError
from veizik_base.platform import hardware
from veizik_base.platform.linux import libraries
from veizik_base.platform.machine import cpu_features, glibc
from veizik_installer import backends, machine, vulkan
from veizik_installer import install as installer
from veizik_installer.choose import choose
from veizik_manifests.keys import PublicKey
from veizik_manifests.manifest import NEWEST_INTERFACE, Manifest, Requirements

CUDA = {"cuda_driver": "13.0", "gpu_architectures": ("80", "90a")}


@pytest.fixture
def plug_in(monkeypatch):
    """Answers in place of the NVIDIA driver's library."""

    def plug(capability, driver=13000):
        class NVMLError(Exception):
            pass

        def start():
            if capability is None:
                raise NVMLError

        nvml = SimpleNamespace(
            NVMLError=NVMLError,
            nvmlInit=start,
            nvmlShutdown=lambda: None,
            nvmlSystemGetCudaDriverVersion=lambda: driver,
            nvmlSystemGetDriverVersion=lambda: "580.65",
            nvmlDeviceGetMaxMigDeviceCount=lambda card: 0,
            nvmlDeviceGetCount=lambda: 1,
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetCudaComputeCapability=lambda card: capability,
            nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=8, free=6),
            nvmlDeviceGetUUID=lambda card: "GPU-0",
            nvmlDeviceGetName=lambda card: "Test card",
        )
        monkeypatch.setitem(sys.modules, "pynvml", nvml)

    return plug


@pytest.fixture
def both(vendor):
    vendor.pack("1.0.0", "cuda", **CUDA)
    vendor.release("1.0.0")
    return vendor.publisher.index


@pytest.mark.parametrize(
    ("capability", "driver", "backend", "why"),
    [
        (None, 0, "cpu", "no NVIDIA GPU answers"),
        ((8, 0), 13000, "cuda", "code for the Test card"),
        ((8, 9), 13010, "cuda", "code for the Test card"),
        ((9, 0), 13000, "cuda", "code for the Test card"),
        ((9, 1), 13000, "cpu", "no code for Test card (sm_91)"),
        ((7, 5), 13000, "cpu", "no code for Test card (sm_75)"),
        ((8, 6), 12080, "cpu", "driver for CUDA 13.0, and this one supports 12.8"),
    ],
)
def test_the_gpu_pack_is_chosen_where_it_would_use_the_gpu(
    both, plug_in, capability, driver, backend, why
):
    plug_in(capability, driver)
    choice = choose(both)
    assert choice.entry.pack.backend == backend
    assert why in choice.reason


@pytest.mark.parametrize(("card", "runs"), [("61", False), ("75", True), ("120", True)])
def test_ptx_runs_on_every_later_card(card, runs):
    gpu = machine.Gpu(0, "GPU-0", "Card", card, 8, 8)
    assert machine.has_code_for(Requirements(gpu_architectures=("70-virtual",)), gpu) == runs


def test_a_gpu_pack_that_was_asked_for_is_installed_with_a_warning_and_kept(
    both, vendor, store, plug_in
):
    plug_in(None)
    heard = RecordingReporter()
    vendor.install(store, backend="cuda", reporter=heard)
    assert heard.warnings == ["This pack will run on the CPU: no NVIDIA GPU answers."]
    vendor.pack("1.1.0", "cuda", **CUDA)
    vendor.release("1.1.0")
    pack = installer.update(store).installed.pack
    assert (pack.version, pack.backend) == ("1.1.0", "cuda")


@pytest.mark.parametrize(
    ("requires", "reason"),
    [
        ({"cpu_features": ("avx9000",)}, "needs a CPU with avx9000"),
        ({"glibc": "2.100"}, f"needs glibc 2.100, and this machine has {glibc()}"),
        ({"glibcxx": "3.4.100"}, "GLIBCXX 3.4.100"),
    ],
)
def test_a_pack_that_cannot_run_is_refused_before_the_download(
    vendor, store, mirror, requires, reason
):
    vendor.pack("2.0.0", **requires)
    vendor.release()
    with refused(store, MachineError, reason):
        vendor.install(store, mirror.url)
    assert mirror.ranges == []

    vendor.release("1.0.0")
    heard = RecordingReporter()
    assert vendor.install(store, reporter=heard).installed.pack.version == "1.0.0"
    assert "2.0.0 (cpu) is newer but does not suit this machine" in heard.warnings[0]


def test_a_newer_gpu_pack_that_the_driver_is_too_old_for_is_passed_over(both, vendor, plug_in):
    plug_in((8, 0))
    vendor.pack("2.0.0", "cuda", cuda_driver="14.0")
    vendor.release()
    choice = choose(vendor.publisher.index)
    assert (choice.entry.pack.version, choice.entry.pack.backend) == ("1.0.0", "cuda")
    assert "needs a driver for CUDA 14.0" in choice.warnings[0]


def test_what_this_machine_has_is_no_obstacle(vendor, store):
    features = tuple(cpu_features())
    assert features
    vendor.pack("1.0.0", cpu_features=features, glibc="2.9", glibcxx=machine.glibcxx())
    vendor.release()
    assert vendor.install(store).changed


def test_a_pack_for_another_platform_is_refused(both):
    entry = both.packs[0]
    foreign = replace(entry, pack=replace(entry.pack, platform="plan9-mips"))
    with pytest.raises(MachineError, match="it is for plan9-mips"):
        choose(replace(both, packs=(foreign,)))


def test_an_unknown_version_lists_those_on_offer(both):
    with pytest.raises(UsageError, match=r"no engine 3.0.0.\n.*1.0.0 \(cpu\), 1.0.0 \(cuda\)"):
        choose(both, version="3.0.0")


def test_only_a_driver_counts_as_installed_through_the_library_path(tmp_path, monkeypatch):
    needed = ["libgomp.so.1", "libvulkan.so.1"]
    monkeypatch.setattr(libraries, "_installed", lambda: frozenset({"libc.so.6"}))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert libraries.missing(needed) == needed
    for name in needed:
        (tmp_path / name).touch()
    assert libraries.missing(needed) == ["libgomp.so.1"]


def test_vulkan_is_not_chosen_for_cards_that_are_hidden_from_cuda(monkeypatch):
    cards = tuple(machine.Gpu(n, f"GPU-{n}", name, "", 1, 1) for n, name in enumerate("AAB"))
    monkeypatch.setattr(machine, "all_gpus", lambda: cards)
    monkeypatch.setattr(vulkan, "gpus", lambda: [*map(vulkan.Device, "AAB")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert backends.VULKAN.survey(Requirements()).gpus == ("B",)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "CUDA_VISIBLE_DEVICES" in backends.VULKAN.survey(Requirements()).obstacle


def test_a_missing_library_is_named_with_its_package_before_the_download(
    vendor, store, monkeypatch
):
    needed = ("libc.so.6", "libabsent.so.9")
    assert libraries.missing(needed) == ["libabsent.so.9"]
    monkeypatch.setattr(libraries, "_installed", lambda: frozenset({"libssl.so.3"}))
    vendor.pack("2.0.0", libraries=("libgomp.so.1", "libssl.so.3"))
    vendor.release()
    vendor.released("2.0.0").unlink()
    with refused(store, MachineError, r"(?s)needs libgomp\.so\.1,.*apt install libgomp1\n"):
        vendor.install(store)
    vendor.release("1.0.0")
    choice = choose(vendor.publisher.index)
    assert choice.entry.pack.version == "1.0.0"
    assert "apt install libgomp1" in choice.warnings[-1]
    vendor.pack("1.0.0", "vulkan", libraries=("libvulkan.so.1",))
    vendor.release()
    assert "apt install libvulkan1" in choose(vendor.publisher.index).reason


def test_a_manifest_is_signed_with_the_newest_interface_and_opens_without_one(vendor, monkeypatch):
    assert vendor.pack("1.0.0").requires.engine_interface == NEWEST_INTERFACE
    (key,), values = vendor.keys("pack"), Manifest(pack_id("1.0.0"), "made up").to_json()
    del values["requires"]["engine_interface"]
    monkeypatch.setattr(Manifest, "to_json", lambda manifest: values)
    signed = Manifest(pack_id("1.0.0"), "made up").sign(key)
    assert not machine.obstacles(Manifest.open(signed, [PublicKey.of(key)])[0].requires)


def test_a_pack_with_an_unknown_engine_interface_is_refused(vendor, store, monkeypatch):
    vendor.pack("2.0.0", engine_interface=NEWEST_INTERFACE + 1)
    vendor.release()
    with refused(store, MachineError, "needs a newer veizik"):
        vendor.install(store)
    monkeypatch.setattr(machine, "NEWEST_INTERFACE", NEWEST_INTERFACE + 1)
    vendor.install(store)  # As a newer veizik would.
    with pytest.raises(UnavailableError, match="has interface 3"):
        check_engine(Site(*[store.folder] * 4))


@pytest.mark.parametrize(
    ("device", "set_aside", "backend"),
    [
        (vulkan.Device("Card"), 0, "vulkan"),
        (vulkan.Device("Iris", integrated=True), 0, "cpu"),
        (vulkan.Device("8060S", integrated=True), 96 << 30, "vulkan"),
        (vulkan.Device("Microsoft Direct3D12 (NVIDIA L4)"), 0, "cpu"),
    ],
)
def test_vulkan_suits_only_a_gpu_that_a_start_would_use(monkeypatch, device, set_aside, backend):
    monkeypatch.setattr(vulkan, "gpus", lambda: [device])
    monkeypatch.setattr(hardware, "gpu_set_aside", lambda: (set_aside, set_aside))
    assert backends.suited_backend(Requirements()).backend.name == backend


def test_an_idle_nvidia_card_is_named_unless_it_is_hidden(vendor, monkeypatch):
    vendor.release("1.0.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(machine, "all_gpus", tuple)
    assert "Install NVIDIA's driver" in choose(vendor.publisher.index).warnings[0]
    monkeypatch.setattr(machine, "all_gpus", lambda: (machine.Gpu(0, "GPU-0", "L4", "89", 1, 1),))
    assert "The L4 is idle" in choose(vendor.publisher.index).warnings[0]
    assert backends.idle_nvidia(["L4"]) == ""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose(vendor.publisher.index).warnings == ()


def test_the_cpp_library_that_counts_is_the_systems_and_not_pythons(tmp_path):
    old = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libstdc++.so.6"]
    subprocess.run(old, input=b'char version[] = "GLIBCXX_3.4.1";', check=True)
    program = "from veizik_base.platform.libraries import glibcxx; print(glibcxx())"
    beside = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", program], env=beside, text=True)
    assert machine.version_key(found) > (3, 4, 20)
