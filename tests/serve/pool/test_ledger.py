"""The memory ledger, with real engines on a machine that reports little free memory."""

import asyncio
from contextlib import closing

import psutil
import pytest

from tests.support import tiny_qwen
from tests.support.starting import guard
from veizik.engine.memory.placement import Machine, Placement
from veizik.serve.errors import NoRoomError, from_veizik_error
from veizik.serve.pool.ledger import Promise, choose_evictions, machine_after
from veizik.serve.pool.loader import Loader
from veizik.serve.pool.resident import Wanted
from veizik.serve.pool.settings import PoolSettings
from veizik_base.platform import hardware
from veizik_base.report import SILENT
from veizik_installer.machine import Gpu

SETTINGS = PoolSettings(slots=1, threads=1)


def test_memory_decides_the_context_and_who_is_unloaded(world, tmp_path, monkeypatch):
    user = world.new_user(tmp_path, pulled=False)
    for name in "abc":
        user("import", name, tiny_qwen.dense().gguf())
    loader = Loader(SETTINGS, lambda wanted: guard(user.home, wanted.key), SILENT)
    total = 1 << 34

    def available():
        # As in Linux's own figure, only the pages that the engines have written count as used.
        engines = (psutil.Process(each.server.child.pid) for each in loader.loaded)
        return total - sum(it.rss - it.shared for it in (each.memory_info() for each in engines))

    monkeypatch.setattr(hardware, "available_memory", available)

    async def use(key, context=4096):
        resident = loader.get(Wanted(key=key, context=context))
        with resident.in_use():
            await resident.settled.wait()
        return resident

    def loaded():
        return sorted(resident.wanted.key for resident in loader.loaded)

    async def story():
        nonlocal total
        promise = (await use("a")).promise()
        assert promise.outstanding > 0
        total = int(2.5 * promise.placement.host_bytes)
        await use("b")
        await use("a")
        assert loaded() == ["a", "b"]
        await use("c")
        assert loaded() == ["a", "c"]

        for key in "ab":
            failure = (await use(key, 262144)).failure
            assert isinstance(failure, NoRoomError)
            assert "It would fit with --context" in from_veizik_error(failure).message
            assert loaded() == ["a", "c"]
            assert not any(resident.leaving for resident in loader.residents)

        assert 4096 < (await use("b", None)).engine.context < 65536
        assert loaded() == ["b"]

    with closing(loader):
        asyncio.run(story())


def test_unloading_gives_back_a_model_s_share_of_each_gpu():
    gpus = tuple(Gpu(number, "", "card", "", 1000, 100) for number in range(2))
    unused = dict.fromkeys(Placement.__dataclass_fields__)
    used = {"gpus": gpus, "split": (1, 3), "host_bytes": 50, "gpu_bytes": 800}
    promise, machine = Promise(Placement(**unused | used), taken=20), Machine(1, 500, gpus=gpus)
    kept, gone = machine_after(machine, [promise], []), machine_after(machine, [], [promise])
    assert (kept.memory, [gpu.memory_free for gpu in kept.gpus]) == (470, [100, 100])
    assert (gone.memory, [gpu.memory_free for gpu in gone.gpus]) == (520, [300, 700])


def test_an_integrated_gpu_s_heap_is_promised_once():
    gpus = (Gpu(0, "", "integrated", "", 320, 320, shares_memory=True),)
    unused = dict.fromkeys(Placement.__dataclass_fields__)
    used = {"gpus": gpus, "split": (1,), "host_bytes": 0, "gpu_bytes": 200}
    promise, machine = Promise(Placement(**unused | used), taken=0), Machine(1, 440, gpus=gpus)
    assert machine_after(machine, [promise], []).gpus[0].memory_free == 120
    assert machine_after(machine, [], [promise]).gpus[0].memory_free == 320


@pytest.mark.parametrize(
    ("need", "chosen"),
    [(0, []), (1, [1]), (5, [5]), (6, [1, 5]), (8, [1, 7]), (9, [5, 7]), (13, [1, 5, 7])],
)
def test_no_model_is_unloaded_that_could_have_stayed(need, chosen):
    assert choose_evictions([1, 5, 7], lambda gone: sum(gone) >= need) == chosen
