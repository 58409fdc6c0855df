"""`bench` and `tune` on the real engine, with a tiny random model."""

import psutil
import pytest

from tests.support.starting import guard
from veizik.engine.devices import host_only
from veizik.engine.memory.placement import LoadOptions
from veizik.guard.engine import check_engine
from veizik.model.modes import MODES
from veizik.tools.measure import bench, tune
from veizik.tools.measure.workload import Sample, Workload
from veizik_base.errors import MachineError
from veizik_base.platform.machine import cpu_name
from veizik_base.report import SILENT

DENSE = "qwen35_0p8b"
SMALL = ("--prompt-tokens", 32, "--tokens", 8)


def test_bench_measures_every_mode_and_says_on_what(reader):
    result = reader("bench", DENSE, *SMALL, "--repeats", 2, "--json").json()
    assert result["device"]["cpu"] == cpu_name()
    assert result["engine_sha256"] == check_engine(reader.home).sha256
    assert [row["mode"] for row in result["modes"]] == list(MODES)
    for row in result["modes"]:
        assert row["weights_type"] == MODES[row["mode"]].types[0]
        assert row["peak_memory_bytes"] > 10_000_000
        assert len(row["ranges"]) == 4
        for name, (least, most) in row["ranges"].items():
            assert 0 < least <= row[name] <= most


def test_bench_prints_a_table(reader):
    out = reader("bench", DENSE, *SMALL, "--repeats", 1, "--mode", "Quality").out
    assert cpu_name() in out
    assert out.splitlines()[-1].split()[:2] == ["quality", "q8_0"]


def test_a_mode_that_cannot_run_does_not_stop_the_others(reader, monkeypatch):
    warm_up = bench.warm_up

    def killing(server):
        if server.verified.mode.name == "quality":
            server.child.kill()
        warm_up(server)

    monkeypatch.setattr(bench, "warm_up", killing)
    options = bench.BenchOptions(DENSE, ["quality", "balanced"], Workload(8, 2), repeats=1)
    quality, balanced = bench.bench(reader.home, options, SILENT)["modes"]
    assert "killed" in quality["error"]
    assert balanced["tokens_per_second"] > 0
    with pytest.raises(MachineError, match="killed"):
        bench.bench(reader.home, bench.BenchOptions(DENSE, ["quality"], Workload(8, 2), 1), SILENT)


def test_tune_runs_real_trials_and_stores_only_a_proved_gain(user):
    # The search ends when it has no setting left to try, long before this budget does.
    result = user("tune", DENSE, "--budget", "10m", "--json").json()
    assert result["complete"]
    usual, *others = result["trials"]
    assert (usual["micro_batch"], usual["error"]) == (512, None)
    assert min(usual["prompt_tokens_per_second"], usual["tokens_per_second"]) > 0
    assert 256 in {trial["micro_batch"] for trial in others}
    assert {trial["threads"] for trial in result["trials"]} == {1}  # as config.toml says
    assert (result["stored"] is not None) == (result["verdict"] == "quicker")


def test_a_trial_past_its_time_is_stopped(reader):
    verified, load = guard(reader.home, DENSE), LoadOptions(65536)
    assert tune.run_trial(verified, load, Workload(16, 4), 300).decode_rate > 0
    with pytest.raises(tune.OutOfTimeError):
        tune.run_trial(verified, load, Workload(16, 60_000), 0.2)
    assert not [
        child for child in psutil.Process().children() if str(verified.site.data) in child.exe()
    ]


def test_a_stored_tuning_reaches_the_engine_until_it_is_reset(user):
    def trial(load, workload, seconds):
        return Sample(200 if load.micro_batch == 256 else 100, 10)

    def micro_batch():
        result = user("bench", DENSE, *SMALL, "--repeats", 1, "--mode", "balanced", "--json").json()
        return result["modes"][0]["micro_batch"]

    verified, options = guard(user.home, DENSE), tune.TuneOptions(DENSE, budget=600)
    tune.search_and_store(verified, options, host_only(), trial, lambda trial: None, SILENT)
    assert micro_batch() == 256
    assert "has no tuning" in user("tune", DENSE, "--reset", "--mode", "fast").out
    assert user("tune", "Qwen3.5-0.8B", "--reset", "--json").json()["removed"] == ["balanced"]
    assert micro_batch() == 512


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["tune", DENSE, "--budget", "soon"], "30s, 10m"),
        (["bench", DENSE, "--mode", "warp"], "no mode"),
        (["bench", DENSE, "--prompt-tokens", 300_000], "262,144"),
    ],
)
def test_wrong_usage(reader, arguments, said):
    assert said in reader(*arguments, code=2).err


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_they_need_an_activated_device(world, tmp_path, command):
    world.new_user(tmp_path, activated=False)(command, DENSE, code=70)
