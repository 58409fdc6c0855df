import subprocess
import sys

HOLD = """
import errno, fcntl, pathlib, sys
from veizik_base import report
from veizik_base.platform import locks
def no_flock(*arguments): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = no_flock
reporter = report.Reporter()
reporter.note = lambda message: print("waiting", flush=True)
with locks.locked(pathlib.Path(sys.argv[1]), reporter):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_without_flock_a_lock_still_excludes_and_outlives_no_holder(tmp_path):
    (tmp_path / ".lock").touch()  # as an earlier command left it
    command = [sys.executable, "-W", "error", "-c", HOLD, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first:
        assert first.stdout.readline() == "held\n"
        with subprocess.Popen(command, **pipes) as second:
            said = second.stdout.readline()
            first.kill()
            first.wait()
            assert (said, second.stdout.readline()) == ("waiting\n", "held\n")
    assert second.returncode == 0
