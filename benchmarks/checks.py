"""Times the checks and the small commands, each against the least that it could cost.

    python benchmarks/checks.py

It uses the installed, activated engine, and `model_signing` if that is on the PATH.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from blake3 import blake3
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from harness import in_turns, ratio, spread, veizik
from peers import QUIET

from tests.support.cli import EXECUTABLE
from veizik.cli.console import table
from veizik_base.report import SILENT
from veizik_installer.weights.digest_cache import DigestCache

_ROUNDS = 15
_CHECK_ENGINE = """
from veizik.guard.engine import check_engine
from veizik.site import Site
check_engine(Site.locate())
"""


def timed(function, *arguments):
    began = time.perf_counter()
    assert function(*arguments)
    return time.perf_counter() - began


def process(*command):
    return partial(timed, partial(subprocess.run, command, check=True, **QUIET))


def row(what, ours, peer, theirs):
    samples = in_turns({"ours": ours, "theirs": theirs}, _ROUNDS)
    ours, theirs = samples.values()
    return what, spread(ours, 3), peer, spread(theirs, 3), f"{ratio(ours, theirs):.2f}"


def engine_row(scratch):
    engine = json.loads(veizik("version", "--json"))["engine_path"]
    key, pem = ec.generate_private_key(ec.SECP256R1()), forms.Encoding.PEM
    private, public = scratch / "private.pem", scratch / "public.pem"
    private.write_bytes(key.private_bytes(pem, forms.PrivateFormat.PKCS8, forms.NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo))
    signed = (engine, "--signature", scratch / "engine.sig")
    process("model_signing", "sign", "key", *signed, "--private_key", private)()
    theirs = process("model_signing", "verify", "key", *signed, "--public_key", public)
    ours = process(sys.executable, "-c", _CHECK_ENGINE)
    return row("the engine, whole process", ours, "model-signing", theirs)


def weights_row(scratch):
    path, digests = scratch / "weights", DigestCache(scratch, SILENT)
    with path.open("wb") as file:
        for _ in range(100):
            file.write(os.urandom(10_000_000))
    pin = digests.pin(path)
    # Each start is a new process, which has hashed nothing yet.
    ours = partial(timed, lambda: DigestCache(scratch, SILENT).matches(path, pin))
    theirs = partial(timed, lambda: blake3(max_threads=blake3.AUTO).update_mmap(path).digest())
    return row("1 GB of weights", ours, "BLAKE3 alone", theirs)


def main():
    typer = process(sys.executable, "-c", "import typer")
    rows = [
        row(f"veizik {command}", process(EXECUTABLE, command), "importing typer", typer)
        for command in ("version", "status", "device-id")
    ]
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("model_signing"):
            rows.append(engine_row(Path(folder)))
        rows.append(weights_row(Path(folder)))
    table(rows, ("WHAT", "SECONDS", "BESIDE", "SECONDS", "RATIO"))


if __name__ == "__main__":
    main()
