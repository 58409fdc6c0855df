"""Measures speed and memory in each mode, with the settings that `run` would use."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from veizik.engine.memory.placement import LoadOptions, Placement
from veizik.engine.memory.plan import GpuChoice
from veizik.engine.server import Server, longest_context
from veizik.engine.start import verified_model
from veizik.guard.verify import ModelRequest, VerifiedModel
from veizik.model.kinds import CHAT
from veizik.model.modes import find_mode
from veizik.site import Site
from veizik.tools.measure.conditions import conditions, gpu_memory_taken
from veizik.tools.measure.workload import (
    OPENING_TOKENS,
    Workload,
    time_requests,
    time_texts,
    warm_up,
)
from veizik_base.errors import MachineError, UsageError
from veizik_base.report import Reporter


@dataclass(frozen=True)
class BenchOptions:
    model: str
    modes: Sequence[str]
    workload: Workload
    repeats: int
    weights: Path | None = None
    threads: int | None = None
    gpu: GpuChoice = None


def bench(site: Site, options: BenchOptions, reporter: Reporter) -> dict[str, Any]:
    """Measure each mode. One that can't run gets an error row; if none can, raise MachineError."""
    modes = list(dict.fromkeys(find_mode(name).name for name in options.modes))
    request = partial(ModelRequest, options.model, weights=options.weights, kind=None)
    rows: dict[str, dict[str, Any]] = {}
    trials: dict[str, list[dict[str, float]]] = {}
    failures: dict[str, MachineError] = {}
    measured_on: dict[str, Any] = {}
    for mode in modes:
        try:
            # Converting weights happens once, so it is done before any clock starts.
            verified = verified_model(site, request(mode=mode), reporter)
            context, kind = _load_options(verified, options).context, verified.model.kind
        except MachineError as error:
            failures[mode] = error
    # Modes take turns, so that a machine that heats up or gets busy affects them all equally.
    turns = [mode for _ in range(options.repeats) for mode in modes]
    with reporter.task("Measuring", len(turns), "runs") as progress:
        for done, mode in enumerate(turns):
            progress(done)
            if mode in failures:
                continue
            try:
                began = time.perf_counter()
                verified = verified_model(site, request(mode=mode))
                placement, figures = _trial(verified, options, began)
            except MachineError as error:
                failures[mode] = error
                continue
            trials.setdefault(mode, []).append(figures)
            rows[mode] = _describe(verified, placement) | _summary(trials[mode])
            if placement.gpus or not measured_on:
                measured_on = conditions(verified, placement)
    if len(failures) == len(modes):
        raise failures[modes[0]]
    work = options.workload
    return measured_on | {
        "kind": kind,
        "prompt_tokens": min(work.prompt_tokens, context),
        "generated_tokens" if kind == CHAT else "texts": work.tokens,
        "repeats": options.repeats,
        "modes": [
            {"mode": mode, "error": str(failures[mode])} if mode in failures else rows[mode]
            for mode in modes
        ],
    }


def _load_options(verified: VerifiedModel, options: BenchOptions) -> LoadOptions:
    if verified.model.kind != CHAT:
        context = min(
            max(options.workload.prompt_tokens, OPENING_TOKENS), longest_context(verified)
        )
        return LoadOptions(context, threads=options.threads, gpu=options.gpu)
    needed = max(options.workload.prompt_tokens, OPENING_TOKENS + options.workload.tokens) + 2
    if needed > (longest := longest_context(verified)):
        raise UsageError(
            f"That needs a context of {needed:,} tokens, and this model's most is {longest:,}.",
            "Lower --prompt-tokens or --tokens.",
        )
    return LoadOptions(needed, threads=options.threads, gpu=options.gpu)


def _trial(
    verified: VerifiedModel, options: BenchOptions, began: float
) -> tuple[Placement, dict[str, float]]:
    with Server(verified, _load_options(verified, options)) as server:
        if verified.model.kind == CHAT:
            warm_up(server)
            start = time.perf_counter() - began
            sample = time_requests(server, options.workload)
            speeds = {
                "prompt_tokens_per_second": sample.prompt_rate,
                "tokens_per_second": sample.decode_rate,
                "first_token_seconds": sample.first_token_seconds,
            }
        else:
            start = time.perf_counter() - began
            tokens, texts = time_texts(server, options.workload)
            speeds = {"tokens_per_second": tokens, "texts_per_second": texts}
        return server.placement, {
            **speeds,
            "start_seconds": start,
            "peak_memory_bytes": server.child.peak_memory() or 0,
            "gpu_memory_bytes": gpu_memory_taken(server),
        }


def _describe(verified: VerifiedModel, placement: Placement) -> dict[str, Any]:
    return {
        "mode": verified.mode.name,
        "error": None,
        "weights_type": verified.weights.model.type,
        "weights_sha256": verified.weights.model.sha256,
        "runs_on": placement.description,
        "threads": placement.threads,
        "micro_batch": placement.micro_batch,
        "cpu_expert_layers": placement.cpu_expert_layers,
    }


def _summary(trials: Sequence[dict[str, float]]) -> dict[str, Any]:
    """Return the medians and ranges of the times and speeds, and the most memory of any run."""
    columns = {name: [round(trial[name], 4) for trial in trials] for name in trials[0]}
    memory = {name: max(columns.pop(name)) for name in list(columns) if name.endswith("_bytes")}
    return {
        **{name: round(median(values), 4) for name, values in columns.items()},
        **memory,
        "ranges": {name: [min(values), max(values)] for name, values in columns.items()},
    }
