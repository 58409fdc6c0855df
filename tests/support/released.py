"""Exports a released commit from git history, so that tests can run it beside today's code."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.needs import unavailable

# Add a line for each release, oldest first. Git can fetch a commit only by its full hash.
RELEASED = [
    "dc95f30558f51eeee299cea0e857394eb16cf0b7",
    "e981f490a6a5b8ca2108a0d20286a1493f18489d",
]

_ROOT = Path(__file__).parents[2]
_LIBRARIES = Path(pytest.__file__).parents[1]
_FIND_PACKAGES = """\
import importlib.util, json, sys
print(json.dumps([importlib.util.find_spec(name).origin for name in sys.argv[1:]]))
"""


@dataclass(frozen=True)
class Version:
    """One version of veizik: its source tree, and a Python that imports it."""

    source: Path
    python: Path
    commit: str = ""  # empty for today's code

    @property
    def program(self):
        return str(self.python.with_name("veizik"))

    def run_python(self, *arguments, env=None):
        """Run this version's Python, and parse what it prints as JSON."""
        command = [self.python, "-I", *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


TODAY = Version(_ROOT, Path(sys.executable))


def export(commit, folder):
    """Unpack a commit into `folder`, with a virtual environment of its own.

    That environment borrows this one's interpreter and libraries, but not its editable install.
    PYTHONPATH would not do, because veizik starts some child processes without it.
    """
    source, prefix = folder / "source", folder / "environment"
    source.mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=_archive(commit), check=True)
    settings = tomllib.loads((source / "pyproject.toml").read_text())
    wheel = settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    packages = [source / name for name in wheel["packages"]]

    venv.create(prefix, symlinks=True)
    search_path = [*(package.parent for package in packages), _LIBRARIES]
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (site_packages / "released.pth").write_text("".join(f"{path}\n" for path in search_path))

    version = Version(source, prefix / "bin" / "python", commit)
    module, function = settings["project"]["scripts"]["veizik"].split(":")
    program = Path(version.program)
    program.write_text(f"#!{version.python} -I\nfrom {module} import {function}\n{function}()\n")
    program.chmod(0o755)

    found = version.run_python("-c", _FIND_PACKAGES, *(package.name for package in packages))
    assert found == [str(package / "__init__.py") for package in packages]
    return version


def _archive(commit):
    if not shutil.which("git"):
        unavailable("git is not installed")
    done = _git("archive", commit)
    if done.returncode and os.environ.get("CI"):
        _git("fetch", "--no-tags", "origin", commit)
        done = _git("archive", commit)
    if done.returncode:
        reason = done.stderr.decode().strip()
        unavailable(f"The released commit {commit[:7]} needs a full clone. Git says: {reason}")
    return done.stdout


def _git(*arguments):
    return subprocess.run(["git", "-C", _ROOT, *arguments], capture_output=True)
