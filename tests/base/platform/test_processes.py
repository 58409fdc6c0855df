import os
import subprocess
import sys

import pytest

from veizik_base.platform.processes import python_environment

PROGRAM = """
import subprocess, sys
sys.path.insert(0, sys.path[0] + "/lib")
from veizik_base.platform.processes import python_command
from job import work
sys.exit(subprocess.run(python_command(work), cwd="/").returncode)
"""


@pytest.mark.parametrize("on_pythonpath", [False, True])
def test_a_programs_own_modules_hide_no_library_from_a_child(tmp_path, on_pythonpath):
    (tmp_path / "lib").mkdir()
    for name in ("secrets.py", "lib/requests.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    (tmp_path / "job.py").write_text("def work(): import veizik_licensing.device.client")
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path) if on_pythonpath else ""}
    subprocess.run([sys.executable, tmp_path / "program.py"], env=environment, check=True)


def test_a_python_child_keeps_its_library_path_behind_the_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/python/lib::")
    assert python_environment(tmp_path) == {"LD_LIBRARY_PATH": f"{tmp_path}:/opt/python/lib"}
