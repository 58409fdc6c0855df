"""The cases for `veizik_base.platform` on Windows, which `test_platform.py` runs under Wine."""

import importlib
import os
import pkgutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from veizik_base import disk
from veizik_base.files import write_atomically
from veizik_base.platform import accounts, files, hardware, links, machine, sockets
from veizik_base.platform.child import Child
from veizik_base.platform.layouts import HERE
from veizik_base.platform.locks import mark_in_use
from veizik_base.platform.open_files import link_all, open_in_use, path_of
from veizik_base.platform.processes import users_of
from veizik_base.platform.sandbox import Access
from veizik_base.platform.terminal import has_bytes, is_readable

FOR_LINUX = (".vendor", ".quickstart", ".publish", ".daemon", ".linux", ".__main__")


@pytest.mark.parametrize(
    "package", ["veizik", "veizik_base", "veizik_installer", "veizik_licensing"]
)
def test_every_module_of_a_client_imports(package):
    waiting = [importlib.import_module(package)]
    for module in waiting:
        found = pkgutil.iter_modules(getattr(module, "__path__", ()), f"{module.__name__}.")
        waiting += [
            importlib.import_module(it.name) for it in found if not it.name.endswith(FOR_LINUX)
        ]
    assert len(waiting) > 10


def test_the_machine_is_described():
    assert len(machine.machine_id()) == 16 and machine.platform_name() == "windows-x86_64"
    assert 1 <= hardware.default_threads() <= hardware.usable_processors() <= os.cpu_count()
    assert hardware.available_memory() > 100e6 and "sse4_2" in machine.cpu_features()


@pytest.mark.parametrize("name", ["a:b", "con", "NUL.txt", "a.", "com1 .x", "a\\b", "a?"])
def test_any_name_becomes_a_file_of_its_own(name, tmp_path):
    (tmp_path / HERE.file_name(name)).write_text("x")
    assert [path.name for path in tmp_path.iterdir()] == [HERE.file_name(name)] != [name]


def test_a_private_folder_is_closed_to_other_accounts(tmp_path):
    (folder := tmp_path / "state").mkdir()
    with pytest.raises(PermissionError), sockets.private_folder(folder):
        pass
    accounts.keep_private(folder)
    assert accounts.is_private(folder) and not accounts.close_to_others(folder)
    write_atomically(tmp_path / "key", b"secret", 0o600)
    write_atomically(tmp_path / "public", b"text")
    assert accounts.is_private(tmp_path / "key") and not accounts.is_private(tmp_path / "public")


def test_a_held_file_cannot_be_changed_renamed_or_deleted(tmp_path):
    (path := tmp_path / "模型 a.gguf").write_bytes(b"one\r\n\x1atwo")
    descriptor = open_in_use(path)
    for change in (lambda: path.open("r+b"), lambda: path.rename(tmp_path / "b"), path.unlink):
        with pytest.raises(PermissionError):
            change()
    assert users_of([path]) and files.read_at(descriptor, 9, 3) == b"\r\n\x1atwo"
    assert link_all(tmp_path / "links", {"other": path_of(descriptor)}).samefile(path)
    os.close(descriptor)
    assert not users_of([path])


def test_a_replacement_outlasts_a_reader(tmp_path):
    write_atomically(tmp_path / "record", b"old")
    threading.Timer(0.3, (tmp_path / "record").open("rb").close).start()
    write_atomically(tmp_path / "record", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_a_passing_file_outlives_its_name_and_a_hole_reads_as_zeros(tmp_path):
    disk.write_sparse(path := tmp_path / "state", b"a\n", 5)
    with files.open_passing(path) as file:
        path.unlink()
        assert file.read() == b"a\n\0\0\0"


def test_marks_exclude_each_other_however_the_folder_is_spelt(tmp_path):
    shared = [mark_in_use(tmp_path, shared=True) for _ in range(2)]
    with pytest.raises(BlockingIOError):
        mark_in_use(Path(str(tmp_path).upper()))
    os.close(mark_in_use(tmp_path.parent))
    for descriptor in shared:
        os.close(descriptor)
    sole = mark_in_use(tmp_path)
    with pytest.raises(BlockingIOError):
        mark_in_use(tmp_path, shared=True, wait=False)
    threading.Timer(0.2, os.close, [sole]).start()
    os.close(mark_in_use(tmp_path, shared=True))


def test_a_child_has_a_private_folder_and_none_of_the_accounts_variables(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1")
    program = "import os; print(os.getcwd(), os.environ['PATH'], os.getenv('LLAMA_ARG_CTX_SIZE'))"
    with closing(Child(Access())) as child:
        child.start([sys.executable, "-c", program], {})
        child.wait()
        assert list(child.log) == [f"{child.folder} {child.folder} None"]
        assert accounts.is_private(child.folder)
    assert not child.folder.exists()


def test_the_other_end_of_a_connection_is_known(tmp_path):
    with (
        sockets.listen(tmp_path / "a", "key") as listener,
        sockets.connect(tmp_path / "a", 5) as one,
    ):
        other, peer = listener.accept()
        one.sendall(b"Wine knows a socket's process once that has used it.")
        assert sockets.own_peer(one) == sockets.own_peer(other) == os.getpid()
        assert sockets.peer_account(other.getsockname(), peer) == accounts.account_id()
        assert sockets.peer_account(other.getsockname(), ("127.0.0.1", 1)) is None
        assert sockets.key_for(tmp_path / "a") == "key"
        other.close()


def test_the_address_of_an_ended_process_refuses(tmp_path):
    program = "import sys, pathlib; from veizik_base.platform import sockets as s; "
    subprocess.run(
        [sys.executable, "-c", f"{program}s.listen(pathlib.Path('a'))"], cwd=tmp_path, check=True
    )
    with pytest.raises(ConnectionRefusedError):
        sockets.connect(tmp_path / "a", 5)


def test_a_pipe_is_looked_at_without_being_read():
    source, sink = os.pipe()
    assert not is_readable(source, 0.05)
    os.write(sink, b"x")
    assert has_bytes(source) and os.read(source, 1) == b"x"
    os.close(sink)
    assert is_readable(source, 0) and not has_bytes(source)


def test_the_command_follows_the_link(tmp_path):
    link, command = tmp_path / "é 中/client", tmp_path / "bin/veizik.exe"
    launcher = Path(sys.prefix).parent / HERE.client
    for version in "12":
        write_atomically(link.parent / "clients" / version / HERE.client, launcher.read_bytes())
    links.link_atomically(link, Path("clients/1"))
    links.link_command(command, link)
    links.link_atomically(link, Path("clients/2"))
    links.refresh_command(command, link)
    assert links.link_of(command) == link and links.link_of(Path(sys.executable)) is None
    assert rb"clients\2\python" in command.read_bytes() and len(list(command.parent.iterdir())) == 1
