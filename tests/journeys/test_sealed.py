"""An engine that is sealed from an archive, through the real commands."""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.support import gpu_packs, tiny_qwen
from tests.support.cli import Cli
from tests.support.damage import flip_a_bit
from tests.support.hub import FakeHub
from tests.support.upstream import Upstream, archive_of, lay_out
from veizik.model.modes import MODES
from veizik.vendor.packs import Archive, build_pack, seal_pack, upstream, vulkan
from veizik.vendor.packs.sealing import backend_of
from veizik_base.platform.machine import platform_name

pytestmark = pytest.mark.timeout(3600)

LOAD = """\
import veizik
llm = veizik.load("smollm2_135m", n_threads=1)
print(llm("The capital of France is", max_tokens=4, temperature=0)["choices"][0]["text"])
print(*{line.split("/")[-1].strip() for line in open("/proc/self/maps") if "/libllama" in line})
"""


def test_a_sealed_engine_answers_loads_quantises_and_runs_every_mode(world, tmp_path):
    path, sha256 = archive_of(lay_out(tmp_path / "bin"), tmp_path / "mon moteur é.tar.gz")
    quickstart = ("quickstart", "--archive", path, "--archive-sha256", sha256)
    with FakeHub() as hub:
        settings = {"VEIZIK_CACHE": world.cache, "HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        user = Cli(tmp_path / "home", settings)
        user.folder.mkdir()
        (user.folder / "config.toml").write_text("threads = 1\n")
        first = user(*quickstart, env={"PATH": tmp_path, "CC": "", "CXX": ""})
        assert "Paris" in first.out and "warning" not in first.err
        assert "Signing" in first.err and "Signing" not in user(*quickstart).err

        done = subprocess.run([sys.executable, "-c", LOAD], env=user.env, capture_output=True)
        assert b"Paris" in done.stdout, done.stderr
        assert done.stdout.splitlines()[-1] == b"libllama.so.1"

        user("import", "mine", tiny_qwen.dense().gguf())
        runs = [user("run", "mine", "Hello", "--tokens", 4, "--mode", mode) for mode in MODES]
        assert all(run.out for run in runs) and any("Quantising" in run.err for run in runs)

        # Asking for a compiled engine replaces the sealed one, which is kept to go back to.
        assert "Signing" in user("quickstart", "--build", "--model", "mine").err
        assert "Signing" not in user("quickstart", "--build", "--model", "mine").err
        user("rollback")
    engine = user.home.data.glob("publishers/*/packs/*/bin/libllama.so.1")
    flip_a_bit(next(engine))
    assert "bin/libllama.so.1" in user("run", "mine", "Hello", code=4).err


def test_a_wrong_digest_exits_4_and_never_compiles(cli, tmp_path):
    asset = upstream.BUILDS[platform_name(), "cpu"].assets[0]
    with FakeHub() as hub, closing(Upstream()) as github:
        github.add_asset(github.release, asset.name, bytes(asset.size))
        env = {**hub.env(tmp_path), **github.env, "VEIZIK_CACHE": tmp_path / "cache"}
        assert asset.sha256 in cli("quickstart", "--backend", "cpu", env=env, code=4).err
        (tmp_path / "file").touch()
        given = ("--archive", tmp_path / "file", "--archive-sha256", asset.sha256)
        assert asset.sha256 in cli("quickstart", *given, env=env, code=4).err
    made = [path.name for path in tmp_path.glob("cache/*/**/*") if path.name[0] != "."]
    assert made == ["downloads"]


def test_a_sealed_vulkan_pack_runs_on_a_device(world, user, tmp_path):
    gpu_packs.require_compiled("vulkan")
    path, sha256 = archive_of(lay_out(tmp_path / "bin", vulkan.stage(vulkan.require_tools())))
    archive = Archive(path, sha256)
    assert backend_of(archive) == "vulkan"

    def sign(publisher, pack):
        options = {"archive": archive, "catalogue": world.catalogue}
        entry = build_pack(publisher, world.cache, pack, seal_pack, **options)
        assert "libvulkan.so.1" in entry.requires.libraries

    gpu_packs.install_pack(user, "vulkan", sign)
    driver = {"VK_DRIVER_FILES": gpu_packs.software_driver(), "GGML_VK_VISIBLE_DEVICES": "0"}
    record = user("run", "qwen35_0p8b", "Hello", "--tokens", 4, "--json", env=driver).json()
    assert "llvmpipe" in record["devices"][0]
