import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from veizik.engine.loading import start_and_load
from veizik_base.errors import MachineError
from veizik_base.platform import child as child_module
from veizik_base.platform.child import Child


def python(program):
    return [sys.executable, "-I", "-u", "-c", f"import os, time\n{program}"]


@pytest.fixture
def child():
    with closing(Child()) as started:
        yield started


def test_a_listener_that_raises_ends_the_child_and_its_error_is_the_failure(child):
    def listener(line):
        raise BrokenPipeError

    child.start(python("while True: print('more')"), {}, listener)
    assert child.ended.wait(20)
    with pytest.raises(BrokenPipeError):
        raise child.failure("working")


@pytest.mark.parametrize(
    ("sent", "quotes_log"),
    [
        (signal.SIGKILL, False),
        (signal.SIGHUP, False),
        (signal.SIGSEGV, False),
        (signal.SIGBUS, False),
        (signal.SIGABRT, True),
    ],
)
def test_a_signal_is_named_and_only_an_abort_quotes_the_log(child, sent, quotes_log):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    default = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    child.start(python(f"{no_core}; {default}; print('a line'); os.kill(os.getpid(), {sent})"), {})
    assert child.ended.wait(20)
    message = child.failure("working").message
    assert sent.name in message
    assert ("a line" in message) == quotes_log


def test_a_slow_load_goes_on_while_it_reads_and_a_stalled_one_is_ended(child, monkeypatch):
    monkeypatch.setattr(child_module, "_CHECK_SECONDS", 0.25)
    monkeypatch.setattr(child_module, "STALL_SECONDS", 2)
    read = "os.read(os.open('/dev/zero', os.O_RDONLY), 1)"
    slow_disk = f"for _ in range(8): {read}; time.sleep(0.5)"
    start_and_load(
        child,
        child.folder / "socket",
        python(f"{slow_disk}\nprint('model loaded'); time.sleep(600)"),
        {},
    )

    with (
        closing(Child()) as stuck,
        pytest.raises(MachineError, match="nothing for 2 seconds while"),
    ):
        start_and_load(stuck, stuck.folder / "socket", python("time.sleep(600)"), {})
    assert stuck.exit_code == -signal.SIGKILL


def test_time_in_which_the_whole_job_is_paused_is_no_stall():
    program = """
import sys
from veizik_base.platform import child as module
module._CHECK_SECONDS, module.STALL_SECONDS = 0.25, 2
child = module.Child()
child.start([sys.executable, "-c", "while True: pass"], {})
print(child.pid)
input()
print(child.ended.wait(1))
child.close()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(program), **pipes) as parent:
        job = (parent.pid, int(parent.stdout.readline()))
        for pid in job:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(3)
        for pid in job:
            os.kill(pid, signal.SIGCONT)
        assert parent.communicate("\n")[0] == "False\n"


@pytest.mark.parametrize("has_flock", [True, False])
def test_only_folders_that_are_known_to_be_abandoned_are_swept(monkeypatch, has_flock):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    with closing(Child()) as outer:  # Its folder's path is short enough to hold others.
        base = outer.folder
        monkeypatch.setenv("TMPDIR", str(base))
        (base / "veizik-engine-abandoned").mkdir()
        (base / "veizik-engine-notes.txt").write_text("mine")
        (base / "veizik-engine-link").symlink_to(base)
        with closing(Child()) as live, closing(Child()) as sweeper:
            assert live.folder.parent == base
            before = set(base.iterdir())
            for path in before:
                os.utime(path, (0, 0), follow_symlinks=False)
            sweeper.start(python(""), {})
            gone = {path.name for path in before - set(base.iterdir())}
    assert gone == ({"veizik-engine-abandoned"} if has_flock else set())


@pytest.mark.parametrize("names", [["XDG_RUNTIME_DIR"], ["XDG_RUNTIME_DIR", "TMPDIR"]])
def test_the_folder_is_not_one_that_a_logout_deletes(child, monkeypatch, names):
    for name in names:
        monkeypatch.setenv(name, str(child.folder))
    with closing(Child()) as other:
        assert not other.folder.is_relative_to(child.folder)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_signal_ends_a_child_whose_handler_would_hang(child, sent):
    program = (
        f"import signal; signal.signal({int(sent)}, lambda *_: time.sleep(100))\n"
        "print('model loaded')\n"
        "time.sleep(100)"
    )
    start_and_load(child, child.folder / "socket", python(program), {})
    os.kill(child.pid, sent)
    assert child.ended.wait(20)
    assert f"ended by {sent.name}" in child.failure("answering").message
