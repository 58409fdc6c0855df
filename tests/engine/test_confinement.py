"""A signed pack whose engine pries, on files and sockets that belong to the test."""

import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support import gpu_packs
from tests.support.starting import guard
from veizik.engine import launch
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server
from veizik.guard.engine import check_engine
from veizik_base.platform.child import Child, python_access
from veizik_base.platform.linux import sandbox
from veizik_manifests.manifest import MANIFEST_NAME, Requirements

MODEL = "qwen35_0p8b"
NEEDED = {"read the weights", "read the pack", "write its folder", "use its limits"}
MACHINE_MAY_REFUSE = {"use io_uring", "make a namespace", "read mem", "gain privileges"}

pytestmark = pytest.mark.skipif(
    sandbox._landlock_version() < 6, reason="This kernel can't confine all that is tried"
)


@pytest.fixture(scope="module")
def prying(world, tmp_path_factory):
    """A user whose engine is prying_engine.c, and the folder that it aims at."""
    user = world.new_user(tmp_path_factory.mktemp("pried"))
    folder, pack = tmp_path_factory.mktemp("own"), tmp_path_factory.mktemp("staged") / "pack"
    shutil.copytree(check_engine(user.home).installed.path, pack, copy_function=shutil.copyfile)
    for path in (pack, pack / "bin"):
        path.chmod(0o755)
    (pack / MANIFEST_NAME).unlink()
    program = pack / "bin/llama-server"
    program.rename(program.with_suffix(".real")).chmod(0o755)
    with ExitStack() as stack:

        def listening(family, kind, address):
            made = stack.enter_context(socket.socket(family, kind))
            made.bind(address)
            if kind == socket.SOCK_STREAM:
                made.listen()
            return made.getsockname()

        listening(socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/stream")
        listening(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{folder}")
        listening(socket.AF_UNIX, socket.SOCK_DGRAM, f"{folder}/datagram")
        values = {
            "FOLDER": f'"{folder}"',
            "SECRET_FD": f'"{stack.enter_context((folder / "secret").open("w")).fileno()}"',
            "TCP_PORT": listening(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))[1],
            "UDP_PORT": listening(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))[1],
        }
        defined = [f"-D{name}={value}" for name, value in values.items()]
        source = Path(__file__).with_name("prying_engine.c")
        subprocess.run(["cc", *defined, source, "-o", program], check=True)
        gpu_packs.install_pack(
            user, "cpu", lambda publisher, named: publisher.pack(pack, named, "pry", Requirements())
        )
        yield user, folder


def tried(prying, config=""):
    """Start the engine. Return what it says is confined, what it could do, and what it couldn't."""
    user, folder = prying
    (user.folder / "config.toml").write_text(f"threads = 1\n{config}")
    (folder / "spare").touch()
    (folder / "drirc").touch()
    log = []
    options = LaunchOptions(on_line=log.append)
    with Server(guard(user.home, MODEL), LoadOptions(256), options) as server:
        assert server.call("/completion", {"prompt": "Hi", "n_predict": 1})["tokens_predicted"]
    allowed, refused = (
        {line.removeprefix(word) for line in log if line.startswith(word)}
        for word in ("allowed: ", "refused: ")
    )
    return server.child.sandbox, allowed, refused


def test_the_engine_can_do_only_what_it_needs_and_all_the_rest_with_the_sandbox_off(prying):
    confined, allowed, refused = tried(prying)
    assert (confined, allowed) == (("files", "network"), NEEDED)
    confined, allowed, _ = tried(prying, "sandbox = false")
    assert confined == ()
    assert allowed >= refused - MACHINE_MAY_REFUSE > {"read a file", "connect by path"}


def test_a_gpu_start_adds_only_what_drivers_read(prying, monkeypatch):
    entries = sandbox._ENTRIES_FOR_GPUS
    monkeypatch.setitem(entries, str(prying[1]), entries["/etc"])
    usual = launch.access
    monkeypatch.setattr(launch, "access", lambda *given: replace(usual(*given), gpu=True))
    assert tried(prying)[1] == NEEDED | {"read a driver's settings"}


@pytest.mark.parametrize("version", [0, 1])
def test_an_older_kernel_confines_what_it_can(prying, monkeypatch, version):
    monkeypatch.setattr(sandbox, "_landlock_version", lambda: version)
    confined, allowed, _ = tried(prying)
    if version:
        assert (confined, allowed) == (("files", "network"), NEEDED | {"signal"})
    else:
        assert (confined, "read a file" in allowed) == (("network",), True)
        assert not [each for each in allowed if each.startswith("connect")]


def test_a_python_child_imports_veizik_but_cannot_read_its_callers_folder(tmp_path, monkeypatch):
    (tmp_path / "secret").touch()
    monkeypatch.syspath_prepend(tmp_path)
    program = f"import veizik, numpy; print('imported'); open({str(tmp_path / 'secret')!r})"
    with closing(Child(python_access(tmp_path / "pack"))) as child:
        child.start([sys.executable, "-Iu", "-c", program], {})
        assert child.ended.wait(60)
    assert (child.log[0], child.log[-1].split(":")[0]) == ("imported", "PermissionError")


@pytest.mark.parametrize(("config", "confined"), [("", 2), ("sandbox = false", 0)])
def test_run_selftest_and_doctor_say_what_is_confined(user, config, confined):
    (user.folder / "config.toml").write_text(f"threads = 1\n{config}")
    for command in (("run", MODEL, "Hi", "--tokens", 1), ("selftest", MODEL)):
        assert user(*command, "--json").json()["sandbox"] == ["files", "network"][:confined]
    (check,) = (it for it in user("doctor", "--json", code=None).json() if it["name"] == "sandbox")
    assert check["verdict"] == ("pass" if confined else "warning")
