import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from tests.support import tiny_qwen
from tests.support.cli import SHARED_CACHE
from tests.support.needs import wait_for
from veizik.vendor import packs as packer
from veizik_base.report import SILENT


@pytest.fixture
def dense(tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(tiny_qwen.dense().checkpoint, tmp_path / "my modèle")


@pytest.fixture
def moe(tmp_path):
    return shutil.copytree(tiny_qwen.moe().checkpoint, tmp_path / "moe")


@pytest.fixture
def engine():
    """`engine(gguf, *flags)` starts a bare llama-server, and gives a function that posts to it."""
    program = packer.engine_folder(SHARED_CACHE, SILENT) / "bin" / "llama-server"
    quiet = {"GGML_NO_BACKTRACE": "1"}

    def start(weights, *flags):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        socket, log = folder / "engine.sock", folder / "log"
        command = [program, "-m", weights, "--host", socket, "-t", "1", "-c", "2048", "-np", "1"]
        command += ["--no-ui", "--offline", "--no-warmup", "--fit", "off", *flags]
        with log.open("wb") as file:
            process = stack.enter_context(subprocess.Popen(command, env=quiet, stderr=file))
        stack.callback(process.kill)
        transport = httpx.HTTPTransport(uds=str(socket))
        client = httpx.Client(transport=transport, base_url="http://localhost", timeout=120)
        stack.enter_context(closing(client))

        def ready():
            assert process.poll() is None, log.read_text()
            try:
                return client.get("/health").is_success
            except httpx.TransportError:
                return False

        wait_for(ready, "the engine")
        return lambda path, **body: client.post(path, json=body).raise_for_status().json()

    with ExitStack() as stack:
        yield start
