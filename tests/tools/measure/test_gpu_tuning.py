"""Tuning the 35B-A3B's shapes for a made-up 8 GB card. No GPU is involved."""

import json
from dataclasses import replace
from functools import cache
from hashlib import sha256
from types import SimpleNamespace as Fake

import pytest

from veizik.engine.memory.formats import requantise
from veizik.engine.memory.placement import LoadOptions, Machine, place
from veizik.engine.server import apply_settings
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.modes import MODES
from veizik.site.config import Config
from veizik.tools.fit.shape import Shape
from veizik.tools.measure.tune import TuneOptions, search_and_store
from veizik.tools.measure.workload import Sample
from veizik_base.errors import MachineError
from veizik_base.platform.machine import cpu_name
from veizik_base.report import SILENT
from veizik_installer.backends import CUDA, VULKAN
from veizik_installer.machine import Gpu

GIB = 1 << 30
MODEL = find_model(read_catalogue(BUNDLED_CATALOGUE).models, "qwen36_35b_a3b")
CARD = Gpu(0, "GPU-0", "Card", "75", 8 * GIB, 8 * GIB)
MACHINE = Machine(8, 32 * GIB, frozenset({"avx2"}), [CARD], CUDA)
PROMPT_RATES = {512: 317, 1024: 530, 2048: 836, 4096: 1189, 8192: 1526}


@cache
def header():
    return requantise(Shape(MODEL.shape, MODEL.key).header(mtp=False), "q4_k_m")


class FakeSetup:
    """A user, their machine, and what the guard would have checked."""

    def __init__(self, home):
        self.machine, self.placements = MACHINE, []
        pack = Fake(backend="cuda", version="1.0.0")
        self.verified = Fake(
            site=home,
            config=Config(),
            model=MODEL,
            mode=MODES["balanced"],
            engine=Fake(sha256="engine", installed=Fake(pack=pack), manifest=Fake(engine="")),
            weights=Fake(
                header=header(), projector=None, sha256="weights", model=Fake(sha256="weights")
            ),
        )

    def place(self, load):
        return place(header(), self.verified.mode, load, self.machine)

    def tune(self, fails=lambda placement: False):
        def trial(load, workload, seconds):
            placement = self.place(apply_settings(self.verified, load, self.machine))
            self.placements.append(placement)
            if fails(placement):
                raise MachineError("CUDA error: out of memory")
            read = PROMPT_RATES.get(
                min(placement.micro_batch, max(512, workload.prompt_tokens)), 99
            )
            threads = 1.2 if placement.threads == 6 else 1
            return Sample(read, threads * (110 - 2 * placement.cpu_expert_layers))

        options = TuneOptions(MODEL.key, budget=300)
        return search_and_store(self.verified, options, self.machine, trial, lambda t: None, SILENT)

    def start(self, context=16384, **flags):
        return self.place(
            apply_settings(self.verified, LoadOptions(context, **flags), self.machine)
        )


@pytest.fixture
def setup(cli, monkeypatch):
    setup = FakeSetup(cli.home)
    monkeypatch.setattr("veizik_installer.machine.cuda_driver", lambda: "13.0")
    return setup


def test_a_larger_micro_batch_is_paid_for_with_experts(setup):
    before = setup.start()
    result = setup.tune(fails=lambda placement: placement.micro_batch > 2048)
    after = setup.start()
    assert (result["verdict"], after.micro_batch, after.threads) == ("quicker", 2048, 6)
    assert after.cpu_expert_layers > before.cpu_expert_layers > 0
    assert any("out of memory" in (trial["error"] or "") for trial in result["trials"])
    assert {placement.gpu_layers for placement in setup.placements} == {before.gpu_layers}


def test_a_card_with_less_room_than_planned_gets_more_experts_on_the_cpu(setup):
    planned = setup.start().cpu_expert_layers
    result = setup.tune(fails=lambda p: p.micro_batch > 512 or p.cpu_expert_layers < planned + 2)
    assert (result["verdict"], result["speedup"]) == ("quicker", None)
    assert setup.start().cpu_expert_layers == planned + 2
    # That many leave no room for a long context, so there the plan decides again.
    assert setup.start(131072).cpu_expert_layers > planned + 2
    assert setup.start(131072).gpu_layers == setup.start().gpu_layers


def test_only_unified_memory_goes_past_the_card(setup):
    setup.tune()
    assert all(placement.gpu_bytes <= CARD.memory_free for placement in setup.placements)
    setup.verified.config = Config(unified_memory=True)
    assert setup.start().micro_batch == 512
    setup.tune()
    assert setup.start().gpu_bytes > CARD.memory_free


def test_flags_come_before_config_and_config_before_the_tuning(setup):
    setup.tune()
    setup.verified.config = Config(threads=3)
    assert (setup.start().threads, setup.start().micro_batch) == (3, 4096)
    flagged = setup.start(threads=2, micro_batch=256)
    assert (flagged.threads, flagged.micro_batch) == (2, 256)


def test_a_tuning_is_stored_under_the_released_name_and_outlives_hiding_another_card(setup):
    other = replace(CARD, index=1, uuid="GPU-1", memory_free=GIB)
    setup.machine = replace(MACHINE, gpus=[CARD, other])
    setup.tune()
    (path,) = setup.verified.site.state.glob("tuning/*/*.json")
    assert path.name.startswith(sha256(f"{cpu_name()}\n8\nGPU-0\nGPU-1".encode()).hexdigest()[:16])
    assert json.loads(path.read_text())["for"]["gpu"] == "GPU-0"
    setup.machine = replace(MACHINE, unusable={other: "is hidden"})
    assert setup.start().threads == 6


def test_a_second_tune_is_measured_against_the_untuned_setting(setup):
    assert setup.tune()["trials"] == setup.tune()["trials"]


def test_a_tuning_gives_way_when_the_card_is_busy(setup):
    setup.tune()
    setup.machine = replace(MACHINE, gpus=[replace(CARD, memory_free=3 * GIB)])
    assert (setup.start().threads, setup.start().micro_batch) == (6, 512)


@pytest.mark.parametrize(
    "change",
    [
        lambda setup: setattr(setup.verified.engine, "sha256", "newer"),
        lambda setup: setattr(setup.verified.weights, "sha256", "other"),
        lambda setup: setattr(setup.verified, "mode", MODES["fast"]),
        lambda setup: setattr(setup, "machine", replace(MACHINE, threads=7)),
        lambda setup: setattr(
            setup, "machine", replace(MACHINE, gpus=[replace(CARD, uuid="GPU-1")])
        ),
    ],
    ids=["engine", "weights", "mode", "cores", "gpu"],
)
def test_a_tuning_holds_only_for_what_it_was_measured_on(setup, change):
    setup.tune()
    change(setup)
    assert setup.start().micro_batch == 512


@pytest.mark.parametrize(
    ("change", "threads"),
    [
        ({"format": 1, "setting": {"threads": 5}}, 5),
        ({"format": 2}, 8),
        ({"setting": {"threads": 10**6}}, 8),
        ({"setting": "fast"}, 8),
    ],
)
def test_a_damaged_or_newer_tuning_never_stops_a_start(setup, change, threads):
    setup.tune()
    (path,) = setup.verified.site.state.glob("tuning/*/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert setup.start().threads == threads


@pytest.mark.parametrize(("gpu_rate", "device"), [(20, "Integrated"), (5, "CPU")])
def test_an_integrated_gpu_is_taken_only_if_it_beats_the_cpu(setup, gpu_rate, device):
    gpu = Gpu(0, "", "Integrated", "", 64 * GIB, 64 * GIB, shares_memory=True)
    setup.machine = replace(MACHINE, memory=64 * GIB, gpus=[gpu], backend=VULKAN)

    def trial(load, workload, seconds):
        on_gpu = setup.place(apply_settings(setup.verified, load, setup.machine)).gpus
        return Sample(100, gpu_rate if on_gpu else 10)

    arguments = (TuneOptions(MODEL.key, budget=300), setup.machine, trial, lambda t: None, SILENT)
    assert setup.start().devices == ("CPU",)
    first, second = (search_and_store(setup.verified, *arguments) for _ in range(2))
    assert first["trials"] == second["trials"]
    assert setup.start().devices == (device,)
    assert setup.start().description.endswith(", tuned") == (device != "CPU")
    assert setup.start(gpu="none").description == "CPU, 8 threads"
