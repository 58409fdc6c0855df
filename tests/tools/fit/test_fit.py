"""`veizik fit`, against published figures and real files."""

import json
import re
import shutil

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import synthetic, tiny_qwen
from veizik.cli.models import fit as command
from veizik.cli.models import fit_report
from veizik.engine.memory.formats import requantise
from veizik.engine.memory.plan import LoadOptions
from veizik.model.catalogue import BUNDLED_CATALOGUE, read_catalogue
from veizik.model.modes import MODES
from veizik.tools.fit.devices import card_device
from veizik.tools.fit.estimate import Estimate, Scenario
from veizik.tools.fit.gpus import CARDS, find_card, label
from veizik.tools.fit.model_info import ModelInfo
from veizik.tools.fit.shape import Shape
from veizik_base.errors import InputError, UsageError

MIB, GIB, GB = 1 << 20, 1 << 30, 1e9
MODELS = {model.key: model for model in read_catalogue(BUNDLED_CATALOGUE).models}
GROUPS = ("weights", "kv_cache", "linear_state", "overhead")
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def fit(tmp_path, monkeypatch, capsys):
    """The command's JSON, in this process and with nothing installed."""
    monkeypatch.setenv("VEIZIK_HOME", str(tmp_path / "home"))

    def call(model, gpu="4090", **options):
        command.fit(str(model), gpu, as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return call


@pytest.fixture
def config(tmp_path):
    def save(values, encoding="utf-8"):
        path = tmp_path / "my modèle" / "config.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(values, indent=1), encoding, newline="\r\n")
        return path

    return save


def test_published_vllm_case_for_the_35b(cli):
    arguments = ("Qwen/Qwen3.6-35B-A3B", "--gpu", "RTX 4090", "--runtime", "vllm", "--json")
    found = cli("fit", *arguments, "--context", 4096, "--concurrency", 1).json()
    assert found["kv_cache"] == 4096 * 10 * 2 * 2 * 256 * 2
    assert found["linear_state"] == 30 * 557_056 * 4
    figures = [
        found["weights"],
        found["overhead"],
        sum(found[group] for group in GROUPS),
        found["required"],
        found["required"] - found["available"],
    ]
    assert [figure / GB for figure in figures] == pytest.approx(
        [71.9, 7.2, 79.3, 88.1, 62.3], abs=0.1
    )
    assert (found["fits"], found["max_concurrency"]) == (False, 0)
    assert not cli.folder.exists()


@pytest.mark.parametrize(("context", "cache", "total"), [(32768, 288, 6177), (131072, 1152, 7041)])
def test_published_laptop_case_for_the_9b(fit, context, cache, total):
    found = fit("qwen35_9b", "RTX 3070 Ti Laptop", context=context, kv_type="q4_0")
    assert (found["kv_cache"], found["linear_state"]) == (cache * MIB, 50.25 * MIB)
    assert found["required"] == pytest.approx(total * MIB, rel=0.05)
    assert found["fits"]
    assert 60 < found["max_tokens_per_second"] < 120, "a ceiling over the 60 that were seen"


@pytest.mark.parametrize(("kv_type", "context"), [("f16", 81920), ("q8_0", 131072)])
def test_published_contexts_for_the_27b_fit_a_3090(fit, config, kv_type, context):
    shape = dict(MODELS["qwen35_9b"].shape) | {"hidden_size": 5120, "intermediate_size": 17408}
    shape |= {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48}
    found = fit(config(synthetic.config_json(shape)), "3090", kv_type=kv_type)
    assert context <= found["max_context"] < 2 * context


@pytest.mark.parametrize(
    ("key", "parameters", "per_token", "state"),
    [
        ("qwen35_0p8b", 873_438_784, 12_288, 20_201_472),
        ("qwen35_2b", 2_274_069_824, 12_288, 20_201_472),
        ("qwen35_4b", 4_659_865_088, 32_768, 52_690_944),
        ("qwen35_9b", 9_653_104_368, 32_768, 52_690_944),
        ("qwen36_35b_a3b", 35_951_822_704, 20_480, 65_863_680),
    ],
)
def test_name_and_config_give_the_published_counts(fit, config, key, parameters, per_token, state):
    for model in (key, config(synthetic.config_json(MODELS[key].shape))):
        assert fit(model, runtime="transformers")["weights"] == 2 * parameters
        found = fit(model, context=1024, concurrency=3)
        assert (found["kv_cache"], found["linear_state"]) == (3 * 1024 * per_token, 3 * state)


@pytest.mark.parametrize("key", [key for key in MODELS if len(MODELS[key].variants) > 1])
def test_estimated_file_sizes_are_near_the_published_ones(key):
    for listed in (file for file in MODELS[key].variants if file.type in ("q8_0", "q4_k_m")):
        header = requantise(Shape(MODELS[key].shape, key).header(mtp=listed.mtp), listed.type)
        size = sum(tensor.size for tensor in header.tensors.values())
        assert size == pytest.approx(listed.size, rel=0.05)


@pytest.mark.parametrize("make", [tiny_qwen.dense, tiny_qwen.moe])
def test_checkpoint_and_its_gguf_file_agree(fit, make):
    model = make(mtp=True)
    estimated, real = (fit(path, mode="quality") for path in (model.checkpoint, model.gguf()))
    for group in GROUPS:
        assert estimated[group] == pytest.approx(real[group], rel=0.001), group


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_of_another_family_as_windows_saves_it(fit, config, encoding):
    found = fit(config(LLAMA_8B, encoding), runtime="vllm", context=8192)
    assert (found["weights"], found["kv_cache"]) == (2 * 8_030_261_248, GIB)


def test_sliding_layers_cache_only_their_window(fit, config):
    kinds = ["sliding_attention", "full_attention"] * 16
    path = config(LLAMA_8B | {"layer_types": kinds, "sliding_window": 1024})
    assert fit(path, runtime="vllm", context=8192)["kv_cache"] == GIB // 2 + GIB // 16


@pytest.mark.parametrize(
    ("runtime", "gpu"), [("veizik", "3070"), ("vllm", "4070"), ("transformers", "4070")]
)
def test_largest_context_and_concurrency_are_the_last_that_fit(fit, runtime, gpu):
    def ask(**options):
        return fit("qwen35_4b", gpu, runtime=runtime, **options)

    context, requests = ask()["max_context"], ask()["max_concurrency"]
    assert [ask(context=context + more)["fits"] for more in (0, 256)] == [True, False]
    assert [ask(concurrency=requests + more)["fits"] for more in (0, 1)] == [True, False]


def test_several_gpus_pool_their_memory_for_vllm_but_not_for_the_engine(fit):
    assert fit("qwen36_35b_a3b", runtime="vllm", gpu_count=4)["fits"]
    assert not fit("qwen36_35b_a3b", "3060", gpu_count=4)["fits"]
    one, two = (fit("qwen35_9b", gpu_count=count)["max_concurrency"] for count in (1, 2))
    assert two == 2 * one


def test_model_too_large_for_the_gpu_gets_an_offload(fit):
    found = fit("qwen36_35b_a3b", "2080")
    assert not found["fits"]
    assert found["offload"]["gpu_required"] <= 8 * GIB
    assert 25 < found["offload"]["cpu_expert_layers"] <= 40


def test_modes_projector_and_conversation_change_the_need(fit):
    def need(**options):
        found = fit("qwen36_35b_a3b", **options)
        return found["required"] + found["host_required"]

    assert need(mode="low-memory") < need() < need(mode="fast") < need(mode="quality")
    assert need(vision=True) > need() + 899_283_680
    assert need(serve=True) > need()


@pytest.mark.parametrize("device", ["cpu", "none"])
def test_this_machine_gets_a_verdict_and_a_measured_ceiling(fit, device):
    found = fit(tiny_qwen.dense().gguf(), device)
    assert (found["fits"], found["gpu_count"]) == (True, 0)
    assert found["max_tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("4090", "RTX 4090"),
        ("rtx3070ti mobile", "RTX 3070 Ti Laptop"),
        ("NVIDIA GeForce RTX 3070 Ti Laptop GPU", "RTX 3070 Ti Laptop"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("Tesla T4", "T4"),
        ("rtx_4060_ti 16 GB", "RTX 4060 Ti 16GB"),
    ],
)
def test_gpus_are_found_as_people_and_drivers_name_them(typed, expected):
    assert label(find_card(typed)) == expected


def test_every_gpu_is_reached_by_its_own_label():
    assert len(CARDS) >= 20
    assert tuple(find_card(label(card)) for card in CARDS) == CARDS


def test_size_stands_for_a_gpu_outside_the_table(fit):
    found = fit("qwen35_9b", "20GB")
    assert (found["available"], found["max_tokens_per_second"]) == (20 * GIB, None)


def test_comparison_lists_exactly_the_gpus_that_fit(fit):
    found = fit("qwen36_35b_a3b", compare=True)
    listed = {row["device"] for row in found["compare"]}
    assert listed == {label(c) for c in CARDS if c.gibibytes * GIB >= found["required"]}
    assert "RTX 3090" in listed
    assert "RTX 4080" not in listed


def test_report_draws_explains_and_compares(cli):
    arguments = ("qwen35_9b", "--gpu", "3060", "--context", 32768, "--kv-type", "q4_0")
    out = cli("fit", *arguments, "--explain", "--compare").out
    for expected in (
        r"Weights +5.1 GB  █{10}",
        r"It fits, with \d.\d GB to spare",
        r"Largest context +262,144 tokens",
        r"KV cache +302.0 MB  = 1 × 32,768 tokens × 8 layers × 2,048 values × 0.5625 bytes",
        r"Speed ceiling .* = 360 GB/s ÷ 5.1 GB",
        r"\nRTX 4090 +24 GiB",
    ):
        assert re.search(expected, out), out


def test_report_stays_readable_in_ascii(cli):
    out = cli("fit", "qwen36_35b_a3b", "--gpu", "2080", env={"PYTHONIOENCODING": "ascii"}).out
    assert "###" in out
    assert "?" not in out
    assert re.search(r"does not fit: .* short.\nveizik would still run it", out)


@pytest.mark.parametrize(
    ("model", "options", "error", "named"),
    [
        ("qwen35_9", {}, UsageError, "Did you mean qwen35_9b"),
        ("qwen35_9b", {"gpu": "RTX 4091"}, UsageError, "Did you mean RTX 4090"),
        ("qwen35_9b", {"gpu": "cpu", "gpu_count": 2}, UsageError, "needs a GPU"),
        ("qwen35_9b", {"runtime": "vllm", "mode": "fast"}, UsageError, "--mode does not apply"),
        ("qwen35_9b", {"vision": True}, UsageError, "--vision does not apply"),
        ("absent.gguf", {}, InputError, "No such file"),
        ("absent/config.json", {}, InputError, "No such file"),
    ],
)
def test_wrong_request_is_explained(fit, model, options, error, named):
    with pytest.raises(error, match=named):
        fit(model, **options)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([], "not a JSON object"),
        ({}, "'hidden_size' is missing"),
        (LLAMA_8B | {"vocab_size": "many"}, "'vocab_size' is not a whole number"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, "more than 1024 layers"),
        (LLAMA_8B | {"mamba_d_state": 16}, "Mamba layers"),
        (LLAMA_8B | {"layer_types": ["conv"] * 32}, "layers of the kind 'conv'"),
    ],
)
def test_config_that_cannot_be_judged_is_refused(fit, config, values, named):
    with pytest.raises(InputError, match=named):
        fit(config(values))


def test_folder_must_hold_one_model(fit, tmp_path):
    with pytest.raises(InputError, match="no language model"):
        fit(shutil.copy(tiny_qwen.moe().projector(), tmp_path))
    shutil.copy(tiny_qwen.moe().gguf(), tmp_path / "a.gguf")
    assert fit(tmp_path, vision=True)["weights"] > fit(tmp_path)["weights"]
    shutil.copy(tiny_qwen.dense().gguf(), tmp_path / "b.gguf")
    with pytest.raises(InputError, match=r"more than one model: a\.gguf, b\.gguf"):
        fit(tmp_path)


def test_split_gguf_is_read_whole(fit, tmp_path):
    whole = gguf.GGUFReader(tiny_qwen.dense().gguf("f32"))
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "qwen35", split_max_tensors=20)
    for key, field in whole.fields.items():
        if key.startswith("qwen35."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    last = max(tmp_path.glob("big-*-of-00003.gguf"))
    expected = fit(tiny_qwen.dense().gguf("f32"))["required"]
    assert fit(last)["required"] == fit(tmp_path)["required"] == expected


@given(st.data(), st.sampled_from([None, 0, 1, 7, -1, (1 << 31) - 1, 1.5, True, "", [], {}]))
def test_any_value_in_a_config_gives_a_figure_or_a_reason(data, value):
    config = synthetic.config_json(tiny_qwen.moe().shape)
    part = config[data.draw(st.sampled_from(["text_config", "vision_config"]))]
    part[data.draw(st.sampled_from(sorted(part)))] = value
    try:
        shape = Shape(config, "config.json")
        header = requantise(shape.header(mtp=True), "q4_k_m")
        model_info = ModelInfo("", header, "", shape.vision_parameters)
    except InputError as error:
        assert "can't be worked out" in error.message
    else:
        scenario = Scenario(model_info, MODES["fast"], LoadOptions(4096))
        found = fit_report.to_json(Estimate(scenario, card_device(CARDS[0], 1)), [])
        assert found["fits"] == (found["required"] <= found["available"])
