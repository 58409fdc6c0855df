"""What was checked is what runs: the engine has the hashed files, and a change stops it."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from blake3 import blake3

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.gguf_files import rewrite
from tests.support.needs import wait_for
from tests.support.serving import serving
from tests.support.starting import guard
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server
from veizik.guard.weights import WeightsChangedError
from veizik.library import derive
from veizik.model.store import WeightsStore
from veizik.serve import upstream
from veizik_installer.weights.digest_cache import DigestCache

ASK = ("/completion", {"prompt": "Hi", "n_predict": 2, "ignore_eos": True})


def overwrite(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def cut_short(path):
    os.truncate(path, 0)


def change_and_delete(path):
    flip_a_bit(path)  # This puts mtime back, as `cp -p` does.
    path.unlink()


def change_and_restore(path):
    flip_a_bit(path)
    flip_a_bit(path)


def replace_by_rename(path):
    path.with_name("new").write_text("These are no weights.")
    path.with_name("new").replace(path)


@pytest.fixture
def mine(user, tmp_path):
    path = Path(shutil.copyfile(tiny_qwen.dense(any_token=True).gguf(), tmp_path / "mine.gguf"))
    user("import", "mine", path)
    return path


@pytest.fixture
def split(user, tmp_path):
    """The three parts of a model, and its projector."""
    (folder := tmp_path / "split").mkdir()
    rewrite(tiny_qwen.moe().gguf(), folder / "split.gguf", parts=3)
    projector = shutil.copyfile(tiny_qwen.moe().projector(), folder / "z-mmproj.gguf")
    user("import", "split", min(folder.iterdir()), "--projector", projector)
    return sorted(folder.iterdir())


def test_a_change_to_any_part_or_the_projector_fails_every_later_answer(user, split):
    assert len(split) == 4
    for path, change in zip(split, (overwrite, flip_a_bit, flip_a_bit, overwrite), strict=True):
        good = path.read_bytes()
        with Server(guard(user.home, "split", vision="required"), LoadOptions(256)) as server:
            server.call(*ASK)
            change(path)
            with pytest.raises(WeightsChangedError, match=path.name):
                server.call(*ASK)
            path.write_bytes(good)
            with pytest.raises(WeightsChangedError):
                next(server.stream(*ASK))


def test_the_engine_loads_the_checked_files_after_they_are_replaced_or_deleted(user, split):
    verified = guard(user.home, "split", vision="required")
    for path in split[::2]:
        path.unlink()
    for path in split[1::2]:
        replace_by_rename(path)
    with Server(verified, LoadOptions(256)) as server:
        assert server.call(*ASK)["tokens_predicted"] == 2


@pytest.mark.parametrize("change", [cut_short, change_and_delete, change_and_restore])
def test_a_change_before_the_load_is_named_as_the_cause(user, mine, change):
    verified = guard(user.home, "mine")
    change(mine)
    with pytest.raises(WeightsChangedError):
        Server(verified, LoadOptions(256))


@pytest.mark.parametrize(
    ("change", "flags"), [(cut_short, ()), (flip_a_bit, ("--checkpoint-every", 4))]
)
def test_run_exits_4_and_leaves_nothing_that_names_the_old_digest(user, mine, change, flags):
    out = mine.with_name("out")
    endless = ("--tokens", 30_000, "--ignore-eos", "--out", out)
    with user.start("run", "mine", "Hello", *endless, *flags) as process:
        assert process.stdout.read(1), process.stderr.read()
        change(mine)
        errors = process.communicate()[1].decode()
    assert (process.returncode, "changed while it was in use" in errors) == (4, True), errors
    assert not list(out.rglob("*.json"))


def test_a_file_that_shrinks_while_it_is_hashed_kills_nobody(tmp_path):
    megabytes = 300
    program = f"""
import os, threading
from veizik_manifests.digests import blake3_file
file = os.open("weights", os.O_CREAT | os.O_RDWR)
os.truncate(file, {megabytes} << 20)
whole = blake3_file(file)
for delay in (0.005, 0.02, 0.06):
    os.truncate(file, {megabytes} << 20)
    (cutter := threading.Timer(delay, os.truncate, (file, 0))).start()
    blake3_file(file)
    cutter.join()
print(whole)
"""
    digest = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert digest.strip() == blake3(bytes(megabytes << 20)).hexdigest()


@pytest.mark.parametrize("change", [replace_by_rename, change_and_delete])
def test_an_answer_waits_for_a_new_hash_but_not_the_event_loop(user, mine, monkeypatch, change):
    may_hash = threading.Event()

    def slowly(*arguments, usual=DigestCache.still_matches):
        assert may_hash.wait(30)
        return usual(*arguments)

    async def ask(server):
        check = server.verified.weights.is_settled
        answer = asyncio.create_task(upstream.post(server.socket, *ASK, check=check))
        assert not (await asyncio.wait([answer], timeout=1))[0]
        may_hash.set()
        return await answer

    monkeypatch.setattr(DigestCache, "still_matches", slowly)
    with Server(guard(user.home, "mine"), LoadOptions(256)) as server:
        change(mine)
        with nullcontext() if change is replace_by_rename else pytest.raises(WeightsChangedError):
            assert asyncio.run(ask(server))["tokens_predicted"] == 2


def test_files_are_marked_as_in_use_and_closed_with_the_last_reference(user, mine):
    with Server(guard(user.home, "mine"), LoadOptions(256)) as server, mine.open() as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        server.call(*ASK)
    del server
    held = psutil.Process().open_files
    wait_for(lambda: str(mine) not in (file.path for file in held()), "the file to be closed")


@pytest.mark.parametrize("change", [flip_a_bit, replace_by_rename])
def test_a_conversion_is_recorded_only_if_made_from_the_checked_file(
    user, tmp_path, monkeypatch, change
):
    source = Path(shutil.copyfile(tiny_qwen.dense().gguf("bf16"), tmp_path / "wide.gguf"))
    user("import", "wide", source)

    def write_model(*arguments, write=derive.write_model):
        change(source)
        write(*arguments)

    monkeypatch.setattr(derive, "write_model", write_model)
    if change is replace_by_rename:
        assert guard(user.home, "wide", mode="ultrafast").weights.model.type == "q4_0"
    else:
        with pytest.raises(WeightsChangedError):
            guard(user.home, "wide", mode="ultrafast")
        assert not WeightsStore(user.home).converted("wide")


def test_a_checkpoint_is_converted_from_its_open_files(user):
    user("import", "raw", tiny_qwen.dense().checkpoint)
    assert guard(user.home, "raw", mode="quality").weights.model.type == "q8_0"


def test_a_loaded_object_survives_a_rename_but_gives_nothing_after_a_change(user, split):
    program = f"""
import os, psutil, veizik
llm = veizik.load("split", n_ctx=256, embedding=True)
os.unlink({str(split[0])!r})
assert llm("Hi", max_tokens=2)["model"] == {str(split[0])!r}
stream = llm("Hi", max_tokens=50, stream=True)
os.truncate({str(split[1])!r}, 0)
for use in (lambda: list(stream), lambda: llm("Hi", max_tokens=1), lambda: llm.embed("Hi")):
    try:
        use()
    except veizik.IntegrityError:
        print("refused")
llm.close()
assert not [it for it in psutil.Process().open_files() if it.path.endswith(".gguf")]
"""
    done = subprocess.run([sys.executable, "-c", program], env=user.env, capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, [b"refused"] * 3), done.stderr


def test_a_server_closes_the_files_of_a_model_that_it_has_unloaded(user, mine):
    with serving(user) as served:
        assert (
            served.post("/v1/completions", model="mine", prompt="Hi", max_tokens=1).status_code
            == 200
        )
        held = psutil.Process(served.process.pid).open_files
        assert str(mine) in (file.path for file in held())
        user("stop", "mine")
        wait_for(lambda: str(mine) not in (file.path for file in held()), "the file to be closed")
