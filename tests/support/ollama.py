"""Runs the real Ollama, on a free port of loopback and with a home of its own."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.needs import unavailable, wait_for


@dataclass(frozen=True)
class Ollama:
    """`ollama("list")` runs the command against the server at `url`, and returns its output."""

    home: Path
    url: str

    @property
    def models(self):
        return self.home / ".ollama/models"

    @property
    def env(self):
        own = {"HOME": str(self.home), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        return own | {"PATH": os.environ["PATH"]}

    def __call__(self, *arguments, stdin=""):
        command = [_program(), *map(str, arguments)]
        done = subprocess.run(
            command, env=self.env, input=stdin, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, name, modelfile):
        (self.home / "Modelfile").write_text(modelfile)
        self("create", name, "--file", self.home / "Modelfile")


def _program():
    return shutil.which("ollama") or unavailable("Ollama is not installed.")


@contextmanager
def running(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        ollama = Ollama(home, f"http://127.0.0.1:{free.getsockname()[1]}")
    with (home / "log").open("wb") as log:
        process = subprocess.Popen([_program(), "serve"], env=ollama.env, stdout=log, stderr=log)

    def ready():
        assert process.poll() is None, (home / "log").read_text()
        try:
            return httpx.get(ollama.url, trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(ready, "Ollama")
        yield ollama
    finally:
        process.terminate()  # This lets it end its runners.
        process.wait(60)
