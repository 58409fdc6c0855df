"""Pulls one file from a local server with `veizik pull` and with `ollama pull`, in one run.

    python benchmarks/pull.py [--megabytes 600] [--rounds 3]

With each connection held to 25 MB a second, the target is half of Ollama's time at 600 MB, and 0.9
of it at 5 GB, in under 150 MB of memory. With no such limit, many connections should be no slower
than one. Each time is of the whole command. Ollama's server is running already, and only veizik
waits until the file is on the disk.

It then counts the bytes that the server sends for `veizik update`, metadata included. The targets
are 0.02 of the file after a change of the chat template, and 1.05 times the size of changed
tensors. The file is a tiny model with random tensors added, so it is signed without a trial. It
needs ollama on the PATH, and ten times the file's size in TMPDIR.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import peers
from harness import argument_parser, in_turns, ratio, spread, time_and_memory
from private_pull import peak_memory

from tests.support.cli import Cli
from veizik.cli.console import table
from veizik_base.report import format_size

KEY, RATE = "acme", 25e6
_TENSOR_BYTES, _STEP_BYTES = 6_000_000, 1 << 20
_CONFIG = b'{"model_format": "gguf"}'


class Handler(BaseHTTPRequestHandler):
    """Serves a release folder, and its first weights file as a model in Ollama's registry."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        if "/manifests/" in self.path:
            self.answer(200, {"Content-Length": len(server.manifest)})
            self.wfile.write(server.manifest)
        elif "/blobs/" in self.path:  # Ollama wants a redirect to another host name.
            place = f"http://localhost:{server.server_port}/{name.removeprefix('sha256:')}.gguf"
            self.answer(307, {"Location": place, "Content-Length": 0})
        elif (server.folder / name).is_file():
            self.send_file(server.folder / name)
        else:
            self.answer(404, {"Content-Length": 0})

    def do_HEAD(self):
        blob = self.server.folder / f"{self.path.rpartition(':')[2]}.gguf"
        self.answer(200, {"Content-Length": blob.stat().st_size})

    def send_file(self, path):
        start, end = 0, (size := path.stat().st_size)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
        part = {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if asked else {}
        self.answer(206 if asked else 200, {"Content-Length": end - start, **part})
        began = time.monotonic()
        with path.open("rb") as file:
            for offset in range(start, end, _STEP_BYTES):
                count = min(_STEP_BYTES, end - offset)
                if rate := self.server.rate:  # The wait comes first, so no request gets a burst.
                    time.sleep(max(0, began + (offset + count - start) / rate - time.monotonic()))
                self.server.sent.append(self.connection.sendfile(file, offset, count))

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(128)
        server.folder, server.rate, server.sent = folder, None, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def release(scratch, megabytes, version, sentence="", every=0):
    """Release a version, in which each `every`th added tensor differs. Return the changed bytes."""
    import numpy as np

    from tests.support import tiny_qwen
    from tests.support.gguf_files import rewrite
    from veizik.model.gguf_header import read_header
    from veizik.vendor import models
    from veizik_base.report import SILENT
    from veizik_installer.publish import Publisher

    tiny, path = tiny_qwen.dense().gguf(), scratch / "model.gguf"
    count, length = megabytes * 10**6 // _TENSOR_BYTES, _TENSOR_BYTES // 4
    changed = range(0, count, every) if every else ()
    # Each tensor is another view of the same numbers, so no two are alike and few are in memory.
    numbers = np.random.default_rng(1).random(length + 2 * count, np.float32)
    starts = (number + count * (number in changed) for number in range(count))
    tensors = {f"added.{n}": numbers[start : start + length] for n, start in enumerate(starts)}
    template = {"tokenizer.chat_template": sentence + read_header(tiny).chat_template}
    rewrite(tiny, path, values=template, tensors=tensors)
    publisher = Publisher(scratch / "publisher")
    new = models.NewModel(key=KEY, version=version, paths=[path], private=False)
    with mock.patch.object(models, "try_model", return_value=None):
        models.add_model(publisher, Cli(scratch / "vendor").home, new, SILENT)
    publisher.release(scratch / "release")
    shutil.rmtree(scratch / "publisher/models/weights")
    return len(changed) * _TENSOR_BYTES


def in_another_process(function, *arguments):
    """Keep this process small, because a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def list_for_ollama(server, model):
    """Put the file in the server's registry, whole, and return its size."""

    def layer(kind, digest, size):
        return {"mediaType": f"application/vnd.{kind}", "digest": f"sha256:{digest}", "size": size}

    with model.open("rb") as file:
        digest, size = hashlib.file_digest(file, "sha256").hexdigest(), model.stat().st_size
    model.replace(server.folder / f"{digest}.gguf")
    config = hashlib.sha256(_CONFIG).hexdigest()
    (server.folder / f"{config}.gguf").write_bytes(_CONFIG)
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": layer("docker.container.image.v1+json", config, len(_CONFIG)),
        "layers": [layer("ollama.image.model", digest, size)],
    }
    server.manifest = json.dumps(manifest).encode()
    return size


def time_pulls(server, customer, ollama, rounds):
    def ours(settings=""):
        (customer.folder / "config.toml").write_text(settings)
        measured = time_and_memory([customer.program, "pull", KEY], env=customer.env)
        customer("remove", KEY)
        return measured

    def theirs():
        name = f"http://127.0.0.1:{server.server_port}/library/{KEY}"
        seconds, _ = time_and_memory(["ollama", "pull", "--insecure", name], env=ollama.env)
        subprocess.run(["ollama", "rm", name], env=ollama.env, check=True, **peers.QUIET)
        return seconds, peak_memory(ollama)

    pulls = {"veizik pull": ours, "ollama pull": theirs}
    single = {"veizik, one connection": partial(ours, "download_connections = 1")}
    for heading, server.rate, more in (("25 MB/S EACH", RATE, {}), ("UNTHROTTLED", None, single)):
        samples = in_turns(pulls | more, rounds)
        seconds = {name: [each[0] for each in runs] for name, runs in samples.items()}
        peaks = {name: format_size(max(each[1] for each in runs)) for name, runs in samples.items()}
        rows = [
            (name, spread(values, 2), f"{ratio(seconds['veizik pull'], values):.2f}", peaks[name])
            for name, values in seconds.items()
        ]
        table(rows, (heading, "SECONDS", "VEIZIK / THIS", "PEAK MEMORY"))
    (customer.folder / "config.toml").unlink()


def count_updates(server, customer, publish, size):
    customer("pull", KEY, timeout=3600)
    rows = []
    for version, change, every in (("1.0.1", "the template", 0), ("1.0.2", "some tensors", 10)):
        changed = publish(version, "Answer as a sailor would. ", every)
        server.sent.clear()
        (done,) = customer("update", "--json", timeout=3600).json()["models"]
        assert done["version"] == version
        sent, against = sum(server.sent), "their size" if changed else "the file"
        rows.append((change, format_size(sent), f"{sent / (changed or size):.4f} of {against}"))
    table(rows, ("UPDATE OF", "SENT", "RATIO"))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("ollama"):
        sys.exit("ollama is not on the PATH.")
    os.environ["no_proxy"] = "127.0.0.1,localhost"
    with tempfile.TemporaryDirectory() as name, serving(Path(name, "release")) as server:
        scratch = Path(name)
        vendor, customer = Cli(scratch / "vendor"), Cli(scratch / "customer")
        state, service = ("--state", scratch / "publisher"), "https://licence.example.com"
        key = vendor("licensing", "init", "--state", scratch / "service", "--json").json()
        authority = ("--licence-service", service, "--licence-key", key["authority_file"])
        root = vendor("publish", "init", *state, *authority, "--json").json()["root_sha256"]
        vendor("publish", "pack", *state, "--version", "1.0.0", timeout=3600)
        publish = partial(in_another_process, release, scratch, options.megabytes)
        publish("1.0.0")
        size = list_for_ollama(server, scratch / "model.gguf")
        source = f"http://127.0.0.1:{server.server_port}"
        customer("install", "--source", source, "--root-sha256", root)
        print(f"A file of {format_size(size)}, of random weights.")
        with peers.ollama_server(scratch) as ollama:
            time_pulls(server, customer, ollama, options.rounds)
        count_updates(server, customer, publish, size)


if __name__ == "__main__":
    main()
