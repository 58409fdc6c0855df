import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec import structs

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit, unlocked
from tests.support.starting import guard
from veizik.engine import server
from veizik.engine.memory.placement import LoadOptions
from veizik.guard.engine import check_engine
from veizik_base.errors import MachineError
from veizik_manifests.keys import PrivateKey
from veizik_manifests.manifest import MANIFEST_NAME
from veizik_manifests.tree import describe_tree

RUN = ("run", "qwen35_0p8b", "Hello", "--tokens", 4)


@pytest.fixture
def pack(user):
    return Path(user("version", "--json").json()["engine_path"])


def test_one_flipped_bit_stops_the_run_before_any_output(user, pack, tmp_path):
    flip_a_bit(pack / "bin" / "libllama.so")
    result = user(*RUN, "--out", tmp_path / "out", code=4)
    assert "bin/libllama.so" in result.err
    assert "veizik repair" in result.err
    assert result.out == ""
    assert not (tmp_path / "out").exists()


def test_every_changed_added_missing_and_linked_file_is_listed(user, pack, tmp_path):
    flip_a_bit(pack / "python" / "llama_cpp" / "llama.py")
    with unlocked(pack / "bin" / "libextra.so") as added:
        added.write_text("x")
    with unlocked(pack / "catalogue.json") as missing:
        missing.unlink()
    with unlocked(pack / "bin" / "libggml.so") as linked:
        shutil.move(linked, tmp_path / "same-bytes.so")
        linked.symlink_to(tmp_path / "same-bytes.so")
    lines = user(*RUN, code=4).err.splitlines()
    for path, problem in {
        "python/llama_cpp/llama.py": "changed",
        "bin/libextra.so": "added",
        "catalogue.json": "missing",
        "bin/libggml.so": "link",
    }.items():
        assert any(path in line and problem in line for line in lines), lines


def test_swapped_program_never_runs_even_with_a_manifest_rewritten_to_match(user, pack, tmp_path):
    manifest = check_engine(user.home).manifest
    with unlocked(pack / "bin" / "llama-server") as program:
        program.write_text(f"#!/bin/sh\n: > '{tmp_path}/ran'\n")
    files = tuple(file for file in describe_tree(pack) if file.path != MANIFEST_NAME)
    with unlocked(pack / MANIFEST_NAME) as path:
        path.write_bytes(structs.replace(manifest, files=files).sign(PrivateKey.generate()))
    assert MANIFEST_NAME in user(*RUN, code=4).err
    assert not (tmp_path / "ran").exists()


def test_faults_are_reported_in_the_order_of_the_contract(world, cli, tmp_path):
    nowhere = ("--weights", tmp_path / "nowhere")
    cli("run", "nonsense", "Hello", "--tokens", "many", code=2)
    cli("run", "nonsense", "Hello", *nowhere, code=6)

    user = world.new_user(tmp_path / "user", activated=False)
    catalogue = Path(user("version", "--json").json()["engine_path"], "catalogue.json")
    flip_a_bit(catalogue)
    user("run", "nonsense", "Hello", *nowhere, code=4)
    flip_a_bit(catalogue)
    user("run", "nonsense", "Hello", *nowhere, code=2)
    user(*RUN, "--image", "photo.jpg", *nowhere, code=2)
    assert "veizik activate" in user(*RUN, *nowhere, code=70).err

    world.new_user(tmp_path / "activated")(*RUN, *nowhere, code=3)


def test_changed_weights_stop_the_run(user, tmp_path):
    weights = Path(shutil.copy(tiny_qwen.dense().gguf(), tmp_path))
    user(*RUN, "--weights", weights)
    flip_a_bit(weights)
    assert f"veizik import qwen35_0p8b {weights}" in user(*RUN, "--weights", weights, code=4).err


def test_quick_check_is_shown_and_still_sees_a_rewrite(user, tmp_path):
    (user.home.config_folder / "config.toml").write_text('weights_check = "quick"\nthreads = 1\n')
    weights = Path(shutil.copy(tiny_qwen.dense().gguf(), tmp_path))
    assert user(*RUN, "--weights", weights, "--json").json()["weights_check"] == "quick"
    assert "quick" in user("status").out
    flip_a_bit(weights)  # The inode's change time can't be put back.
    user(*RUN, "--weights", weights, code=4)


def test_engine_takes_nothing_from_the_environment_or_the_current_folder(user, tmp_path):
    source, marker = tmp_path / "planted.c", tmp_path / "loaded"
    source.write_text(
        "#include <stdio.h>\n__attribute__((constructor)) static void mark(void)"
        f'{{ fopen({json.dumps(str(marker))}, "w"); }}'
    )
    planted = tmp_path / "libllama.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", planted], check=True)
    for name in ("libggml.so", "libggml-cpu.so", "libggml-cuda.so", "libgomp.so.1"):
        shutil.copy(planted, tmp_path / name)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("[*]\napi-key = planted\n")
    surroundings = {
        "LD_LIBRARY_PATH": tmp_path,
        "GGML_BACKEND_PATH": planted,
        "XDG_CONFIG_HOME": tmp_path,
        "LLAMA_API_KEY": "planted",
        "LLAMA_ARG_CHAT_TEMPLATE": "gemma",
    }
    # This mode has no file yet, so the quantiser meets the same surroundings.
    command = (*RUN, "--chat", "--mode", "low-memory")
    assert user(*command, env=surroundings, cwd=tmp_path).out == user(*command).out
    assert not marker.exists()


def test_system_wide_engine_settings_stop_the_start(user, tmp_path, monkeypatch):
    settings = tmp_path / "config.ini"
    settings.touch()
    monkeypatch.setattr(server, "SYSTEM_CONFIG", settings)
    with pytest.raises(MachineError, match=r"config\.ini exists"):
        server.Server(guard(user.home, "qwen35_0p8b"), LoadOptions(context=256))


def test_start_writes_nothing_to_the_install(user, tmp_path):
    def snapshot():
        return {path: path.lstat().st_mtime_ns for path in user.home.data.rglob("*")}

    before = snapshot()
    user(*RUN, "--mode", "ultrafast")
    assert snapshot() == before


def test_only_the_guard_can_clear_a_model(user):
    verified = guard(user.home, "qwen35_0p8b")
    for value in (verified, verified.engine):
        with pytest.raises(TypeError, match="Only"):
            dataclasses.replace(value, proof=object())
