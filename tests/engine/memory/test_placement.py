"""Placing the catalogue's shapes on made-up machines. No GPU is involved."""

import re
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veizik.engine.memory.formats import requantise, scale_to_size
from veizik.engine.memory.placement import LoadOptions, Machine, largest_context, place
from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.modes import MODES
from veizik.tools.fit.shape import Shape
from veizik_base.errors import MachineError, UsageError
from veizik_installer.backends import CPU, CUDA, VULKAN
from veizik_installer.machine import Gpu

MIB, GIB = 1 << 20, 1 << 30
NINE, MOE = "qwen35_9b", "qwen36_35b_a3b"
BALANCED, SHORT = MODES["balanced"], LoadOptions(4096)


@cache
def header(key, type="q4_k_m", mtp=False):
    model = find_model(read_catalogue(BUNDLED_CATALOGUE).models, key)
    return requantise(Shape(model.shape, key).header(mtp=mtp), type)


def machine(memory, *gpus, backend=CUDA):
    """Free memory, in GiB."""
    cards = [Gpu(n, f"GPU-{n}", "Card", "86", 80 * GIB, int(g * GIB)) for n, g in enumerate(gpus)]
    return Machine(8, int(memory * GIB), frozenset({"avx2"}), cards, backend)


def on_cpu(key, memory, load=SHORT, mode=BALANCED):
    return place(header(key, mode.types[0]), mode, load, machine(memory, backend=CPU))


def on_gpu(key, *gpus, load=SHORT, memory=64):
    return place(header(key), BALANCED, load, machine(memory, *gpus))


def refusal(*arguments, **options):
    with pytest.raises(MachineError) as caught:
        on_cpu(*arguments, **options)
    return caught.value


def test_model_with_room_runs_whole_on_the_gpu():
    placed = on_gpu(NINE, 24)
    assert (placed.gpu_layers, placed.cpu_expert_layers) == (33, 0)
    assert (placed.description, placed.notes) == ("GPU 0 (Card)", ())


def test_freest_gpu_is_taken_unless_one_is_named():
    assert on_gpu(NINE, 8, 24, 12).gpus[0].uuid == "GPU-1"
    assert on_gpu(NINE, 8, 24, 12, load=replace(SHORT, gpu=2)).gpus[0].uuid == "GPU-2"


@pytest.mark.parametrize(
    ("backend", "named"),
    [(CUDA, r"no GPU 3.\nThis machine has 0"), (CPU, "needs a Vulkan or CUDA")],
)
def test_gpu_that_cannot_be_used_is_refused(backend, named):
    with pytest.raises(UsageError, match=named):
        place(header(NINE), BALANCED, replace(SHORT, gpu=3), machine(64, 24, backend=backend))


def test_a_model_too_large_for_one_card_is_split_over_several_only_when_asked():
    assert on_gpu(MOE, 16, 10).cpu_expert_layers > 0
    placed = on_gpu(MOE, 16, 10, load=replace(SHORT, gpu="all"))
    assert (placed.cpu_expert_layers, sum(placed.split)) == (0, 41)
    assert placed.split[0] > placed.split[1] > 0
    assert placed.description == "GPU 0 (Card) and GPU 1 (Card)"
    assert placed.gpu_bytes > on_gpu(MOE, 80).gpu_bytes + 512 * MIB


def test_a_split_goes_by_bytes_when_the_first_layers_have_lost_their_experts():
    placed = on_gpu(MOE, 6, 6, load=replace(SHORT, gpu="0,1"))
    assert placed.split[0] > placed.cpu_expert_layers > 20
    assert placed.gpu_bytes <= 12 * GIB
    assert placed.devices == ("Card", "Card", "CPU")


def test_a_full_card_gets_no_layers_and_is_not_reported():
    placed = on_gpu(NINE, 0.1, 24, load=replace(SHORT, gpu="all"))
    assert (placed.description, placed.split) == ("GPU 1 (Card)", (33,))
    assert placed.notes == ("No layers go to GPU 0 (Card).",)


def test_an_integrated_gpu_takes_its_memory_from_the_host_and_yields_to_a_card():
    def integrated(memory, *cards, load=SHORT):
        gpu = Gpu(9, "", "Integrated", "", 64 * GIB, int(memory * GIB), shares_memory=True)
        host = machine(memory, *cards)
        return place(header(NINE), BALANCED, load, replace(host, gpus=[gpu, *host.gpus]))

    assert integrated(16).devices == ("Integrated",)
    assert on_gpu(NINE, 6.5, memory=6.5).gpu_layers == 33
    assert integrated(6.5).devices == ("CPU",)
    assert integrated(64, 8, load=replace(SHORT, gpu="all")).devices == ("Card",)
    with pytest.raises(MachineError, match="does not fit"):
        integrated(4)


def test_experts_move_only_as_far_as_needed():
    placed = on_gpu(MOE, 12)
    assert placed.gpu_layers == 41
    assert 0 < placed.cpu_expert_layers < 40
    assert f"the experts of {placed.cpu_expert_layers} layers on the CPU" in placed.description
    one_fewer = replace(SHORT, cpu_expert_layers=placed.cpu_expert_layers - 1)
    assert placed.gpu_bytes <= 12 * GIB < on_gpu(MOE, 80, load=one_fewer).gpu_bytes


def test_layers_move_only_after_every_expert():
    placed = on_gpu(MOE, 2)
    assert placed.cpu_expert_layers == 40
    assert 0 < placed.gpu_layers < 41


def test_dense_model_gives_up_layers():
    placed = on_gpu(NINE, 4)
    assert (placed.cpu_expert_layers, 0 < placed.gpu_layers < 33) == (0, True)
    assert f"{33 - placed.gpu_layers} of 32 layers on the CPU" in placed.description


@pytest.mark.parametrize(("gpus", "named"), [((), "finds no GPU"), ((0.3,), "has only 322.1 MB")])
def test_cpu_takes_over_and_says_so(gpus, named):
    placed = on_gpu(NINE, *gpus)
    assert (placed.gpus, placed.gpu_layers, placed.description) == ((), 0, "CPU, 8 threads")
    assert named in placed.notes[0]


@pytest.mark.parametrize("micro_batch", [512, 4096])
@pytest.mark.parametrize("moved", [35, 40])
def test_published_settings_for_the_35b_fit_an_8_gb_card(moved, micro_batch):
    weights = scale_to_size(header(MOE, "q4_k_s"), int(19.17 * GIB))
    load = replace(SHORT, cpu_expert_layers=moved, micro_batch=micro_batch)
    placed = place(weights, BALANCED, load, machine(32, 8))
    assert (placed.gpu_layers, placed.cpu_expert_layers) == (41, moved)


def test_projector_is_counted():
    seeing = replace(SHORT, projector_bytes=900 * MIB)
    assert on_gpu(MOE, 12, load=seeing).cpu_expert_layers >= on_gpu(MOE, 12).cpu_expert_layers + 2
    assert on_cpu(MOE, 64, seeing).host_bytes > on_cpu(MOE, 64).host_bytes + 900 * MIB
    large = replace(seeing, image_pixels=1 << 24)
    assert on_cpu(MOE, 64, large).host_bytes > on_cpu(MOE, 64, seeing).host_bytes + 2 * GIB


def test_conversations_caches_are_bounded_and_counted():
    alone, talking = on_cpu(NINE, 64), on_cpu(NINE, 64, replace(SHORT, conversation=True))
    assert (alone.snapshots, alone.prompt_cache_mib) == (0, 0)
    assert 0 < talking.prompt_cache_mib <= 2048
    caches = talking.prompt_cache_mib + talking.snapshots * 50.25
    assert talking.host_bytes - alone.host_bytes == caches * MIB


def test_tight_memory_costs_the_prompt_cache_then_snapshots():
    talking, seen = replace(SHORT, conversation=True), []
    for tenths in range(120, 0, -1):
        try:
            placed = on_cpu(NINE, tenths / 10, talking, MODES["ultrafast"])
        except MachineError:
            break
        seen.append((placed.repack, placed.snapshots))
    assert list(dict.fromkeys(seen)) == [(True, 4), (True, 2)]
    assert on_cpu(NINE, 6.5, talking).prompt_cache_mib < on_cpu(NINE, 64, talking).prompt_cache_mib


@pytest.mark.parametrize(
    ("flags", "repacking"),
    [
        ("sse2", []),
        ("avx2", ["ultrafast"]),
        ("avx2 avx512f", ["balanced", "fast", "ultrafast"]),
        ("avx2 avx512f amx_int8", ["quality", "balanced", "fast", "ultrafast"]),
        ("asimddp", ["quality", "balanced", "fast", "ultrafast"]),
    ],
)
def test_weights_are_repacked_where_it_pays_and_are_never_held_twice(flags, repacking):
    here = Machine(8, 64 * GIB, frozenset(flags.split()))
    for name, mode in MODES.items():
        weights = header(NINE, mode.types[0])
        placed = place(weights, mode, SHORT, here)
        assert (placed.repack, placed.mapped) == (name in repacking, name not in repacking)
        assert placed.host_bytes < 1.15 * sum(tensor.size for tensor in weights.tensors.values())


def test_weights_that_are_read_from_disk_as_it_runs_are_mapped():
    assert on_cpu(NINE, 3, replace(SHORT, allow_paging=True), MODES["ultrafast"]).mapped


def test_refusal_gives_the_numbers_and_the_largest_context_that_fits():
    error = refusal(NINE, 8, LoadOptions(262144))
    assert re.search(r"needs 1\d.\d GB of memory, and 8.6 GB is free", error.message)
    context = int(re.search(r"--context (\d+)", error.hint)[1])
    on_cpu(NINE, 8, LoadOptions(context))
    refusal(NINE, 8, LoadOptions(context + 256))


def test_refusal_gives_slots_that_fit():
    slots = int(re.search(r"--slots (\d+)", refusal(NINE, 8, LoadOptions(32768, 8)).hint)[1])
    on_cpu(NINE, 8, LoadOptions(32768, slots))
    refusal(NINE, 8, LoadOptions(32768, slots + 1))


@pytest.mark.parametrize(
    ("mode", "memory", "advice"),
    [("quality", 7, "balanced"), ("quality", 5, "low-memory"), ("balanced", 5, "low-memory")],
)
def test_refusal_names_a_mode_whose_own_weights_fit(mode, memory, advice):
    hint = refusal(NINE, memory, mode=MODES[mode]).hint
    assert f"--mode {advice} on that mode's own {MODES[advice].types[0]} weights" in hint
    on_cpu(NINE, memory, mode=MODES[advice])


def test_refusal_with_no_way_out_says_so():
    assert "smaller model" in refusal(MOE, 8).hint


def test_weights_larger_than_memory_run_only_where_paging_is_allowed():
    assert "read from disk" in on_cpu(MOE, 8, replace(SHORT, allow_paging=True)).notes[0]
    refusal(MOE, 2, LoadOptions(262144, allow_paging=True))


def test_largest_context_keeps_the_model_on_the_gpu():
    context = largest_context(header(NINE), BALANCED, SHORT, machine(64, 8))
    assert on_gpu(NINE, 8, load=LoadOptions(context)).gpu_layers == 33
    assert on_gpu(NINE, 8, load=LoadOptions(context + 256)).gpu_layers < 33
    assert largest_context(header(NINE), BALANCED, SHORT, machine(64, 80)) == 262144


@settings(max_examples=60)
@given(
    st.sampled_from(["qwen35_0p8b", NINE, MOE]),
    st.sampled_from(list(MODES.values())),
    st.builds(LoadOptions, st.integers(1, 262144), st.integers(1, 8), conversation=st.booleans()),
    st.integers(1, 48),
    st.integers(0, 24),
)
def test_placement_never_takes_more_than_is_free(key, mode, load, memory, gpu):
    try:
        placed = place(header(key, mtp=True), mode, load, machine(memory, gpu))
    except MachineError as error:
        assert "does not fit" in error.message
    else:
        assert placed.host_bytes <= memory * GIB
        assert placed.gpu_bytes <= gpu * GIB


def test_an_integrated_vulkan_gpu_waits_to_be_chosen_unless_it_has_memory_set_aside():
    gpu = Gpu(0, "", "Integrated", "", 64 * GIB, 16 * GIB, shares_memory=True)
    host = replace(machine(16, backend=VULKAN), gpus=[gpu])

    def placed(here, **options):
        return place(header(NINE), BALANCED, replace(SHORT, **options), here)

    assert (placed(host).devices, "`--gpu 0`" in placed(host).notes[0]) == (("CPU",), True)
    assert placed(host, gpu=0).devices == placed(host, gpu="all").devices == ("Integrated",)
    assert placed(replace(host, configured_gpu=0)).devices == ("Integrated",)
    assert placed(replace(host, configured_gpu=0), gpu="none").devices == ("CPU",)
    assert placed(replace(host, configured_gpu="none")).notes == ()
    with pytest.raises(UsageError) as refused:
        placed(replace(host, configured_gpu=3), gpu=3)
    assert "`gpu` in config.toml" in refused.value.hint
    halo = replace(gpu, set_aside=13 * GIB, set_aside_free=13 * GIB)
    assert placed(replace(host, memory=4 * GIB, gpus=[halo]).without(GIB)).devices == (
        "Integrated",
    )
