"""Runs the real `veizik` command in a home of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from veizik.site import Site

EXECUTABLE = str(Path(sys.executable).with_name("veizik"))
# The cache that `scripts/quickstart` uses, so that the two share one engine build.
SHARED_CACHE = Site.locate().cache
NO_GITHUB = "http://127.0.0.1:1"  # A closed port, so that no test reaches the real GitHub.
_NOT_INHERITED = ("VEIZIK_", "VZ_", "GITHUB_TOKEN", "DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


class Process(subprocess.Popen):
    def __exit__(self, kind, *rest):
        if kind:  # Otherwise a test that fails or times out could wait here for ever.
            self.kill()
        super().__exit__(kind, *rest)


@dataclass
class Cli:
    """`cli("status", code=70)` runs a command and asserts its exit code; None accepts any."""

    folder: Path
    extra_env: dict = field(default_factory=dict)
    program: str = EXECUTABLE

    @property
    def env(self):
        return {
            **{k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)},
            "VEIZIK_HOME": str(self.folder),
            "VEIZIK_CACHE": str(SHARED_CACHE),
            "VEIZIK_GITHUB_URL": NO_GITHUB,
            "VEIZIK_OUT": str(self.folder / "out"),
            **{name: str(value) for name, value in self.extra_env.items()},
        }

    @property
    def home(self):
        cache = Path(self.env["VEIZIK_CACHE"])
        return Site(self.folder, self.folder / "data", self.folder / "state", cache)

    def __call__(self, *arguments, code=0, stdin="", env=None, cwd=None, timeout=300):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            env=self.env | {name: str(value) for name, value in (env or {}).items()},
            cwd=cwd,
            timeout=timeout,
        )
        result = Result(done.returncode, done.stdout.decode(), done.stderr.decode())
        shown = f"exit {result.code}\nstdout: {result.out}\nstderr: {result.err}"
        assert code is None or result.code == code, shown
        assert "Traceback" not in result.err, shown
        assert "error: Unexpected" not in result.err, shown
        return result

    def start(self, *arguments, **options):
        """Start a command and return its process, which the caller must end."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": self.env, **options}
        return Process([self.program, *map(str, arguments)], **options)
