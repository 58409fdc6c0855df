"""Times a start and decoding against the bare engine, both under the same Wine.

    python benchmarks/windows.py

It needs `scripts/test` to have compiled the engine for Windows. Wine's figures say little of
Windows: it starts programs and opens files far more slowly.
"""

import json
import re
import tempfile
import time
from pathlib import Path

import httpx
from harness import argument_parser, in_turns, ratio, spread
from question import default_file

from tests.support import wine
from tests.support.windows_shop import selling
from veizik.cli.console import table

_PROMPT, _TOKENS, _ROUNDS = "Once upon a time", 200, 7


def through_veizik(veizik, out):
    options = ("--tokens", _TOKENS, "--temperature", 0, "--out", out)
    began = time.perf_counter()
    with veizik.start("run", "acme", _PROMPT, *options) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.communicate()
    return seconds, json.loads((out / "run.json").read_bytes())["tokens_per_second"]


def bare(engine, weights, *, stream):
    with httpx.Client(timeout=120) as client:
        began = time.perf_counter()
        process = engine.start("--model", weights, "--port", 0, "--ctx-size", 4096)
        try:
            lines = (re.search(rb"listening on (\S+)", line) for line in process.stderr)
            url = f"{next(filter(None, lines))[1].decode()}/completion"
            body = {"prompt": _PROMPT, "temperature": 0, "ignore_eos": True}
            client.post(url, json=body | {"n_predict": 1})
            seconds = time.perf_counter() - began
            reply = client.post(url, json=body | {"n_predict": _TOKENS, "stream": stream})
            timings = json.loads(reply.text.split("data: ")[-1])["timings"]
        finally:
            process.kill()
            process.communicate()
    return seconds, timings["predicted_per_second"]


def main():
    argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        weights = default_file(scratch := Path(name))
        with wine.running(scratch / "wine") as machine, selling(scratch, weights) as shop:
            veizik = shop.customer(machine)
            veizik("install")
            shop.activate(veizik)
            veizik("pull", "acme")
            engine = machine.program([scratch / "engine/llama-server.exe"])
            jobs = {
                "veizik run": lambda: through_veizik(veizik, scratch / "run"),
                "llama-server": lambda: bare(engine, weights, stream=False),
                "llama-server, streamed": lambda: bare(engine, weights, stream=True),
            }
            columns = [zip(*rows, strict=True) for rows in in_turns(jobs, _ROUNDS).values()]
    names = ("Seconds to the first token", "Tokens a second")
    rows = [
        (
            it,
            *(spread(each, 2) for each in (ours, *theirs)),
            *(f"{ratio(ours, each):.2f}" for each in theirs),
        )
        for it, ours, *theirs in zip(names, *columns, strict=True)
    ]
    table(rows, ("Under Wine", *jobs, "Ratio", "To streamed"))


if __name__ == "__main__":
    main()
