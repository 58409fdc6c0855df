"""Runs one fixed job on each device, and records whether its results and its memory are right.

The record is for sharing, so it holds no path, host name, serial number or text of the user's.
"""

import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from veizik import __version__
from veizik.embed.embedder import Embedder, floats, run
from veizik.engine import devices, drivers
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.footprint import GPU_LIBRARIES, MIB
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server, longest_context
from veizik.guard.engine import known_models
from veizik.guard.verify import VerifiedModel
from veizik.model.kinds import CHAT, RERANK
from veizik.site import Site
from veizik.tools.measure.conditions import gpu_memory_taken
from veizik.tools.measure.workload import Workload, time_requests, time_texts
from veizik_base.errors import MachineError
from veizik_base.platform.machine import cpu_name, platform_name
from veizik_base.report import Reporter, format_size
from veizik_base.times import iso_time
from veizik_installer.backends import CUDA, VULKAN, Backend, find_backend
from veizik_installer.machine import Gpu

_LOG = logging.getLogger(__name__)
RECORD_FORMAT = 1
# The most probability that may move to other tokens, on average over the job's positions.
# For an embedding model it is the distance between vectors, and for a reranker between scores.
TOLERANCE = 0.1
# The plan for the host is good to about a tenth. That for a GPU includes its own allowance.
_HOST_MARGIN = 1.1
_VULKAN_MODULE = 32 * MIB  # about the size of its file
_SMALLEST_MODEL = "smollm2_135m"
_TEXT = (
    "A lighthouse keeper on the northern coast wrote the weather in a book every evening for "
    "thirty years. She noted the wind, the height of the waves and the names of the ships that "
    "passed, and when the light was made automatic she gave all of the books to the library in "
    "the nearest town, where anyone may still read them."
)
_POSITIONS = 8
_LIKELIEST = 100  # the tokens that are compared at each position
_WORKLOAD = Workload(prompt_tokens=64, tokens=16)
_LOAD = LoadOptions(context=512, micro_batch=128)
_BUFFER = re.compile(r"(\S+) +(\w+) buffer size = +([0-9.]+) MiB")

Probabilities = dict[int, float]  # by token


@dataclass(kw_only=True)
class _Result:
    """What one device did. Each problem is in fixed words, since it goes into the record."""

    problems: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)


def default_model(site: Site) -> str:
    """Return the smallest model here, or else one to fetch. A chat model tests the most."""
    known = known_models(site)
    sizes = [
        (model.kind != CHAT, weights.size, model.key)
        for model in (known.get(each.key) for each in known.named)
        for weights in known.store.here(model)
        if weights.role == "model" and not model.adapter
    ]
    return min(sizes, default=(False, 0, _SMALLEST_MODEL))[2]


def selftest(verified: VerifiedModel, reporter: Reporter) -> dict[str, Any]:
    """Test the CPU and each GPU. Raises MachineError if the CPU can't even run the model."""
    engine, weights = verified.engine, verified.weights.model
    here = devices.probe(engine)
    for gpu, reason in here.unusable.items():
        reporter.note(f"{gpu.name} is not tested: it {reason}.")
    if here.backend.uses_gpu and not here.gpus and not here.unusable:
        reporter.note(f"Only the CPU is tested, because {here.why_no_gpu}.")
    with (
        reporter.task("Working out the expected results"),
        Server(verified, _load_options(verified, "none")) as server,
    ):
        expected = _results(server, quick_path=False)
    rows = []
    for device in (None, *here.gpus):
        with reporter.task(f"Testing {device.name if device else 'the CPU'}"):
            rows.append(_row(device, _test(verified, device, expected, reporter)))
    return {
        "passed": all(row["passed"] for row in rows),
        "date": iso_time(time.time()),
        "version": __version__,
        "platform": platform_name(),
        "backend": here.backend.name,
        "engine_version": engine.installed.pack.version,
        "engine": engine.manifest.engine,
        "engine_sha256": engine.sha256,
        # The name of an import is the user's own text.
        "model": None if verified.model.imported else verified.model.key,
        "weights_type": weights.type,
        "weights_sha256": weights.sha256,
        "sandbox": list(server.child.sandbox),
        "tolerance": TOLERANCE,
        "devices": rows,
    }


def _load_options(verified: VerifiedModel, gpu: int | str) -> LoadOptions:
    return replace(_LOAD, context=min(_LOAD.context, longest_context(verified)), gpu=gpu)


def _row(gpu: Gpu | None, result: _Result) -> dict[str, Any]:
    kind = (
        "software" if gpu and gpu.software else "integrated" if gpu and gpu.shares_memory else "gpu"
    )
    return {
        "name": gpu.name if gpu else "CPU",
        "kind": kind if gpu else "cpu",
        "processor": None if gpu else cpu_name(),
        "driver": gpu.driver if gpu else None,
        "passed": not result.problems,
        "problems": result.problems,
        "tokens_per_second": None,
        **result.figures,
    }


def _test(
    verified: VerifiedModel, gpu: Gpu | None, expected: Sequence[Any], reporter: Reporter
) -> _Result:
    log: list[str] = []
    launch = LaunchOptions(arguments=("--verbosity", "4"), on_line=log.append)
    load = _load_options(verified, gpu.index if gpu else "none")
    try:
        with Server(verified, load, launch, reporter) as server:
            if gpu and not server.placement.gpus:
                return _Result(problems=["it has too little memory free for this model"])
            found = _results(server, quick_path=True)
            read_rate, rate = _speeds(server)
            result = _check_gpu_memory(server, log) if gpu else _check_host_memory(server)
    except MachineError as error:
        reporter.warn(str(error))
        return _Result(problems=["the engine failed on it"])
    chats = verified.model.kind == CHAT
    measure: Callable[[Any, Any], float] = difference if chats else math.dist
    differences = list(map(measure, expected, found))
    shown = ", ".join(f"{value:.3g}" for value in differences)
    _LOG.debug("The differences at each position are %s.", shown)
    mean = sum(differences) / len(differences)
    if mean > TOLERANCE:
        what = "probabilities" if chats else "results"
        result.problems.append(f"its {what} differ from the expected ones by {mean:.2f}")
    result.figures |= {
        "threads": server.placement.threads,
        "difference": round(mean, 4),
        "prompt_tokens_per_second": round(read_rate, 1),
        "tokens_per_second": round(rate, 1),
    }
    return result


def difference(one: Probabilities, other: Probabilities) -> float:
    """Return the share of probability that is on different tokens: 0 is none, and 1 is all."""
    if not one or not other:
        return 1
    # A token that is missing from a list may be only just short of it.
    floor, other_floor = min(one.values()), min(other.values())
    moved = sum(abs(one[token] - other[token]) for token in one.keys() & other.keys())
    moved += sum(max(0, one[token] - other_floor) for token in one.keys() - other.keys())
    moved += sum(max(0, other[token] - floor) for token in other.keys() - one.keys())
    return moved / (sum(one.values()) + sum(other.values()))


def _speeds(server: Server) -> tuple[float, float]:
    """Return the tokens a second that are read, and those of the model's own job."""
    if server.verified.model.kind != CHAT:
        rate, _ = time_texts(server, _WORKLOAD)
        return rate, rate
    time_requests(server, replace(_WORKLOAD, tokens=1))  # A driver compiles on first use.
    sample = time_requests(server, _WORKLOAD)
    return sample.prompt_rate, sample.decode_rate


def _results(server: Server, *, quick_path: bool) -> Sequence[Any]:
    """Do the fixed job: with the cache or in one batch on the quick path, and else text by text."""
    if server.verified.model.kind == CHAT:
        return _next_tokens(server, reuse_cache=quick_path)
    embedder, texts, found = Embedder(server), re.split(r"[,.] ", _TEXT), []
    for batch in [texts] if quick_path else [[text] for text in texts]:
        if embedder.kind == RERANK:
            scores = run(embedder.rerank("Who wrote down the weather?", batch), server.call)
            found += [[value] for value in scores.values]
        else:
            found += map(floats, run(embedder.embed(batch), server.call).vectors)
    return found


def _next_tokens(server: Server, *, reuse_cache: bool) -> list[Probabilities]:
    """Return the next token's probabilities after each of the text's last few tokens.

    With the cache, the engine reads one batch and then single tokens, as it does when generating.
    Without it, it reads each text whole. So even the CPU is compared with other code than its own.
    """
    tokens = server.call("/tokenize", {"content": _TEXT, "add_special": True})["tokens"]
    request = {"n_predict": 1, "n_probs": _LIKELIEST, "temperature": 0, "cache_prompt": reuse_cache}
    found = []
    for length in range(len(tokens) - _POSITIONS, len(tokens)):
        answer = server.call("/completion", request | {"prompt": tokens[:length]})
        positions = answer.get("completion_probabilities") or [{"top_logprobs": []}]
        # Arithmetic that goes wrong can give NaN, which arrives as null.
        likeliest = [it for it in positions[0]["top_logprobs"] if it["logprob"] is not None]
        found.append({it["id"]: math.exp(it["logprob"]) for it in likeliest})
    return found


def _check_host_memory(server: Server) -> _Result:
    # An engine loads its GPU libraries even to run on the CPU.
    libraries = {CUDA.name: GPU_LIBRARIES, VULKAN.name: _VULKAN_MODULE}.get(
        _backend(server).name, 0
    )
    peak = server.child.peak_memory() or 0
    return _memory_result(server.placement.host_bytes + libraries, peak, _HOST_MARGIN)


def _backend(server: Server) -> Backend:
    return find_backend(server.verified.engine.installed.pack.backend)


def _check_gpu_memory(server: Server, log: Sequence[str]) -> _Result:
    """Take the larger of what the engine says that it holds and what the driver has given it."""
    (name,) = drivers.device_names(_backend(server), server.placement.gpus)
    buffers = [found for found in map(_BUFFER.search, log) if found and found[1] == name]
    # The compute buffer is logged again whenever it is replaced.
    compute = max((float(found[3]) for found in buffers if found[2] == "compute"), default=0)
    held = compute + sum(float(found[3]) for found in buffers if found[2] != "compute")
    taken = max(int(held * MIB), gpu_memory_taken(server))
    result = _memory_result(server.placement.gpu_bytes, taken, 1)
    if not any(found[2] == "model" for found in buffers):
        result.problems.append("it holds none of the weights")
    return result


def _memory_result(planned: int, taken: int, margin: float) -> _Result:
    over = f"it took {format_size(taken)} of memory, and the plan was {format_size(planned)}"
    return _Result(
        problems=[over] if taken > planned * margin else [],
        figures={"planned_bytes": planned, "memory_bytes": taken},
    )
