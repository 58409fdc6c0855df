"""A CPU pack that picks its variant at run time."""

from pathlib import Path

from tests.support import gpu_packs
from tests.support.starting import guard
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server
from veizik_base.platform.machine import cpu_features


def test_the_best_variant_for_this_cpu_is_loaded_and_answers(world, tmp_path):
    user = gpu_packs.with_compiled_pack(world, tmp_path / "home", "cpu")
    verified = guard(user.home, "smollm2_135m")
    assert verified.engine.manifest.requires.cpu_features == ()
    assert len(list(verified.engine.binaries.glob("libggml-cpu-*"))) == 2
    with Server(verified, LoadOptions(256)) as server:
        maps = Path(f"/proc/{server.child.pid}/maps").read_text()
    best = gpu_packs.VARIANTS[bool({"avx2", "asimddp"} & cpu_features())]
    assert [name for name in gpu_packs.VARIANTS if f"libggml-cpu-{name}.so" in maps] == [best]

    done = user(
        "run", "smollm2_135m", "The capital of France is", "--tokens", 3, "--json", "--debug"
    )
    assert ("Paris" in done.json()["text"], done.json()["devices"]) == (True, ["CPU"])
    assert "--list-devices" not in done.err
