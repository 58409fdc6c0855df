"""Sends `veizik serve` 20,000 mixed requests over three models, and kills engines meanwhile.

    python benchmarks/soak.py [--requests 20000]

The models are MiniLM and two tiny chat models with random weights, all at the default context. Only
two may be loaded, and the two in demand keep changing. The requests are in every API, with
disconnects and bad bodies among them.

It passes if every request gets the right status, or a 503 if an engine was killed under it; if
every slot still generates at the end; if no engine outlives its model or the server; and if the
server's memory grows by at most 5% in the second half. It uses the installed, activated engine.
"""

import asyncio
import math
import random
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import uvloop
from harness import argument_parser, imported, veizik
from serve import request, running

from tests.support import tiny_qwen
from tests.support.processes import has_ended
from veizik.cli.console import table
from veizik.engine import control
from veizik.site import Site
from veizik_base.report import format_size

_CLIENTS, _STAGES = 8, 10
# About how many times in a run the models in demand change, and an engine is killed.
_CHANGES, _KILLS = 80, 30
_MOST_DISTURBED = 1 / 50  # of the requests, so that a short run is not all loads
_SECONDS_TO_NOTICE_A_KILL = 1
_MOST_GROWTH = 0.05
_TIMEOUT_SECONDS = 300
_SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
_TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": _SCHEMA}}]
_CHAT_MODELS, _EMBEDDER = ("soak-dense", "soak-experts"), "minilm_l6"


def chat(model, question="Hello", path="/v1/chat/completions", **fields):
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "max_tokens": 2, "reasoning_effort": "none"}
    return request(body | fields, path)


def endless(model, *, stream):
    return chat(model, max_tokens=1_000_000, ignore_eos=True, stream=stream)


def cases(rng, model):
    """Return each kind's weight, request, and expected status or the bytes to disconnect after."""
    question, stream = f"Say {rng.randrange(40)}.", rng.random() < 0.5

    def post(path, **fields):
        return request({"model": model, **fields}, path)

    def ask(**fields):
        return chat(model, question, **fields)

    common = {
        "models": (4, request(b"", "/v1/models", "GET"), 200),
        "not JSON": (4, request(b'{"' + rng.randbytes(200)), 400),
        "too large": (1, request(b"").replace(b"Length: 0", b"Length: 99000000"), 413),
        "unknown model": (3, chat(f"model-{rng.random()}"), 404),
        "unknown route": (2, request(b"", f"/{rng.random()}", "GET"), 404),
        "leaves in its body": (4, ask()[:-9], b""),
    }
    if model == _EMBEDDER:
        batch = post("/v1/embeddings", input=[question] * 8, encoding_format="base64")
        return common | {
            "embedding": (40, post("/v1/embeddings", input=question), 200),
            "batch of embeddings": (20, batch, 200),
            "leaves a batch": (8, batch, b""),
            "text too long": (3, post("/v1/embeddings", input=question * 2000), 400),
            "wrong kind": (3, ask(), 400),
        }
    response = {"input": question, "max_output_tokens": 2, "reasoning": {"effort": "none"}}
    return common | {
        "chat": (10, ask(), 200),
        "stream": (10, ask(stream=True, logprobs=True), 200),
        "completion": (8, post("/v1/completions", prompt=question, max_tokens=2), 200),
        "response": (12, post("/v1/responses", stream=stream, **response), 200),
        "message": (12, ask(path="/v1/messages", stream=stream), 200),
        "token count": (3, ask(path="/v1/messages/count_tokens"), 200),
        "choices and stops": (3, ask(n=2, stop=["e", " "]), 200),
        "schema": (3, ask(response_format={"type": "json_object"}), 200),
        "tool call": (1, ask(tools=_TOOLS, tool_choice="required"), 200),
        "leaves a stream": (6, endless(model, stream=True), b'"content"'),
        "leaves at once": (2, endless(model, stream=stream), b""),
        "bad field": (4, ask(temperature="warm"), 400),
        "bad schema": (2, ask(response_format={"type": "json_object", "schema": {"type": 1}}), 400),
        "prompt too long": (0.2, chat(model, "a " * 1_100_000), 400),
    }


async def exchange(connect, data, until=None):
    reader, writer = await connect()
    try:
        writer.write(data)
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            if until == b"":
                await asyncio.sleep(0.01)
                return b""
            return await (reader.readuntil(until) if until else reader.read())
    except asyncio.IncompleteReadError as cut:
        return cut.partial
    finally:
        writer.close()


class Soak:
    def __init__(self, process, connect, total):
        self.server, self.connect = psutil.Process(process.pid), connect
        self.rng, self.total = random.Random(0), total
        self.in_demand = _CHAT_MODELS
        self.sent, self.wrong, self.hit, self.statuses = (Counter() for _ in range(4))
        self.kills, self.killed_at = 0, -math.inf
        self.engines = set()  # every engine that was seen

    async def client(self, count):
        for _ in range(count):
            self.disturb()
            kinds = cases(self.rng, self.rng.choice(self.in_demand))
            (kind,) = self.rng.choices(list(kinds), [weight for weight, *_ in kinds.values()])
            _, data, expected = kinds[kind]
            began, leaves = time.monotonic(), isinstance(expected, bytes)
            answer = await exchange(self.connect, data, expected if leaves else None)
            status = int(answer[9:12] or 0)
            self.sent[kind] += 1
            self.statuses[status] += 1
            failed = re.search(rb'"error": ?\{|event: (error|response.failed)', answer)
            if expected == b"" or (
                status == (200 if leaves else expected) and bool(failed) == (status != 200)
            ):
                continue
            killed = self.killed_at > began - _SECONDS_TO_NOTICE_A_KILL
            if killed and status in (200, 503) and b"The engine " in answer:
                self.hit[kind] += 1
            else:
                self.wrong[kind] += 1
                print(f"{kind}: {answer[:12]} ... {answer[-300:]}", file=sys.stderr)

    def disturb(self):
        if self.rng.random() > min(_MOST_DISTURBED, (_CHANGES + _KILLS) / self.total):
            return
        if self.rng.randrange(_CHANGES + _KILLS) < _CHANGES:
            self.in_demand = self.rng.sample([*_CHAT_MODELS, _EMBEDDER], 2)
            self.live_engines()
        elif engines := self.live_engines():
            with suppress(psutil.NoSuchProcess):
                self.rng.choice(engines).kill()
                self.kills, self.killed_at = self.kills + 1, time.monotonic()

    def live_engines(self):
        engines = []
        for child in self.server.children():
            with suppress(psutil.NoSuchProcess):
                engines += [child] if child.name() == "llama-server" else []
        self.engines.update(engines)
        return engines

    async def metric(self, name):
        text = await exchange(self.connect, request(b"", "/metrics", "GET"))
        return int(float(re.search(rb"\nveizik_%b (\S+)" % name.encode(), text)[1]))

    def status(self):
        for connection in control.connections(Site.locate()):
            if connection.pid == self.server.pid:
                return connection.status().to_json()
        sys.exit("The server has no private socket.")

    async def sample(self):
        """Return the figures at rest, and how many engines run for no loaded model."""
        await asyncio.sleep(1.5)  # An engine notices a closed connection within a second.
        engines, models = self.live_engines(), self.status()["models"]
        return {
            "Requests": self.sent.total(),
            "Loads": await self.metric("model_loads_total"),
            "Server": self.server.memory_info().rss,
            "Files": self.server.num_fds(),
            "Threads": self.server.num_threads(),
            "Engines": sum(engine.memory_info().rss for engine in engines),
            "Set aside": sum(model["memory_bytes"] for model in models),
            "Orphans": max(0, len(engines) - len(models)),
        }

    async def lost_slots(self):
        """Start an endless answer in each slot of both chat models, and count those that don't."""
        for model in _CHAT_MODELS * 2:
            await exchange(self.connect, chat(model))
        models = self.status()["models"]
        names = [model["model"] for model in models for _ in range(model["slots"])]
        connections = [await self.connect() for _ in names]
        for name, (_, writer) in zip(names, connections, strict=True):
            writer.write(endless(name, stream=True))
        waits = [asyncio.create_task(reader.readuntil(b'"content"')) for reader, _ in connections]
        await asyncio.wait(waits, timeout=_TIMEOUT_SECONDS)
        lost = len(names) - await self.metric("slots_busy")
        for _, writer in connections:
            writer.close()
        return lost

    async def run(self):
        samples = []
        for _ in range(_STAGES):
            each, extra = divmod(self.total // _STAGES, _CLIENTS)
            await asyncio.gather(*(self.client(each + (n < extra)) for n in range(_CLIENTS)))
            samples.append(await self.sample())
        stuck = await self.metric("requests_open") + await self.metric("slots_busy")
        return samples, stuck, await self.lost_slots()


def report(soak, samples, stuck, lost):
    """Print the results, and return whether they pass."""
    rows = [(kind, n, soak.wrong[kind], soak.hit[kind]) for kind, n in sorted(soak.sent.items())]
    table(rows, ("Kind", "Sent", "Wrong", "Hit by a kill"))
    print()
    sizes = ("Server", "Engines", "Set aside")
    rows = [[format_size(v) if k in sizes else v for k, v in each.items()] for each in samples]
    table(rows, list(samples[0]))
    growth = samples[-1]["Server"] / samples[_STAGES // 2 - 1]["Server"] - 1
    orphans = sum(each["Orphans"] for each in samples)
    orphans += sum(not has_ended(engine) for engine in soak.engines)
    print(f"\nThe server's growth in the second half: {growth:+.1%}")
    print(
        f"Engines killed: {soak.kills}. Orphans: {orphans}. Replies of 500: {soak.statuses[500]}."
    )
    print(f"Slots lost: {lost}. Requests stuck: {stuck}.")
    return not (soak.wrong.total() or orphans or stuck or lost or growth > _MOST_GROWTH)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    options = parser.parse_args()
    veizik("pull", _EMBEDDER)
    files = (tiny_qwen.dense().gguf(), tiny_qwen.moe().gguf())
    with ExitStack() as stack:
        for name, file in zip(_CHAT_MODELS, files, strict=True):
            stack.enter_context(imported(name, file))
        with running("--max-models", 2, "--threads", 1) as (process, connect):
            soak = Soak(process, connect, options.requests)
            results = uvloop.run(soak.run())
    passed = report(soak, *results)
    print("Passed." if passed else "FAILED.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
