"""The tools that veizik is compared with. None of them checks anything at a start."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import default_build
from harness import sampling, veizik

from veizik.vendor.packs import source_folder

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL}
_LLAMA = """
import sys
from llama_cpp import Llama
model = Llama(sys.argv[1], verbose=False)
for piece in model(sys.argv[2], temperature=0, stream=True):
    print(piece["choices"][0]["text"] or " ", flush=True)
    break
"""


def first_output(command, env=None):
    """Return the seconds from starting a command to the first byte on its stdout."""
    began = time.perf_counter()
    with subprocess.Popen(command, env=env, **QUIET | {"stdout": subprocess.PIPE}) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - began
        process.terminate()
    return seconds


def ask(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port)
    headers = {"Content-Type": "application/json"}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return connection.getresponse()


class Running(NamedTuple):
    port: int
    pid: int

    def timings(self, prompt, tokens, **settings):
        """Return llama-server's own timings of one answer."""
        body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
        return json.load(ask(self.port, "/completion", body | settings))["timings"]


@contextmanager
def _serving(command, port, health, env=None):
    with subprocess.Popen(command, env=env, **QUIET) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    if ask(port, health).status == 200:
                        break
                time.sleep(0.005)
            yield Running(port, process.pid)
        finally:
            process.terminate()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def installed_build():
    return Path(json.loads(veizik("version", "--json"))["engine_path"], "bin")


def bare_server(weights, *flags, build=None, env=None):
    """Start llama-server, by default of the default build, and yield it once it is ready.

    The context alone is set, or it would spend seconds clearing a cache for Qwen's 262,144 tokens.
    """
    port = _free_port()
    command = [(build or default_build.build()) / "llama-server", "--model", weights, *flags]
    return _serving([*command, "--port", str(port), "--ctx-size", "4096"], port, "/health", env)


def bare_first_token(weights, prompt):
    began = time.perf_counter()
    with bare_server(weights) as (port, _):
        body = {"prompt": prompt, "n_predict": 16, "temperature": 0, "stream": True}
        assert ask(port, "/completion", body).readline().startswith(b"data:")
        return time.perf_counter() - began


def bare_rate(weights, prompt, tokens, *flags, build=None):
    with bare_server(weights, *flags, build=build) as server:
        return server.timings(prompt, tokens, **sampling(prompt))["predicted_per_second"]


def llama_first_token(weights, prompt):
    """Time the first token of llama-cpp-python, on the default build's libraries."""
    places = {
        "PYTHONPATH": str(source_folder(default_build.CACHE)),
        "PYTHONPYCACHEPREFIX": str(default_build.BINARIES.parent / "bytecode"),
        "LLAMA_CPP_LIB_PATH": str(default_build.build()),
    }
    return first_output([sys.executable, "-c", _LLAMA, weights, prompt], os.environ | places)


class Ollama:
    """A running Ollama server. Its model is unloaded after each use but `warm_first_token`."""

    def __init__(self, port, env):
        self.port, self._env = port, env

    def warm_first_token(self, prompt):
        return first_output(["ollama", "run", "peer", prompt], self._env)

    def first_token(self, prompt):
        seconds = self.warm_first_token(prompt)
        self._unload()
        return seconds

    def rate(self, prompt, tokens):
        options = {"num_predict": tokens, "repeat_penalty": 1, **sampling(prompt)}
        body = {"model": "peer", "prompt": prompt, "raw": True, "stream": False, "options": options}
        answer = json.load(ask(self.port, "/api/generate", body))
        self._unload()
        return answer["eval_count"] / answer["eval_duration"] * 1e9

    def _unload(self):
        subprocess.run(["ollama", "stop", "peer"], env=self._env, check=True, **QUIET)
        while json.load(ask(self.port, "/api/ps"))["models"]:
            time.sleep(0.02)


class OllamaServer(NamedTuple):
    port: int
    pid: int
    env: dict


@contextmanager
def ollama_server(scratch):
    port = _free_port()
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(scratch)}
    env = os.environ | settings
    with _serving(["ollama", "serve"], port, "/api/version", env) as running:
        yield OllamaServer(*running, env)


@contextmanager
def ollama(scratch, weights, template="{{ .Prompt }}"):
    """Start Ollama with these weights, or yield None if it is not on the PATH."""
    if not shutil.which("ollama"):
        print("ollama is not on the PATH, so it is left out.", file=sys.stderr)
        yield None
        return
    with ollama_server(scratch) as (port, _, env):
        (scratch / "Modelfile").write_text(f'FROM "{weights}"\nTEMPLATE """{template}"""\n')
        subprocess.run(["ollama", "create", "peer"], env=env, cwd=scratch, check=True, **QUIET)
        yield Ollama(port, env)
