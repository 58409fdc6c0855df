"""Searches for quicker settings with real engines, and stores a setting that proves quicker."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from veizik.engine import devices, tuning
from veizik.engine.launch import LaunchOptions
from veizik.engine.memory.placement import LoadOptions, Machine, Placement, largest_context, place
from veizik.engine.memory.plan import GpuChoice
from veizik.engine.memory.sizes import read_sizes
from veizik.engine.server import Server, configured, require_context
from veizik.engine.start import verified_model
from veizik.engine.tuning import TunedValues
from veizik.guard.engine import check_engine
from veizik.guard.verify import ModelRequest, VerifiedModel
from veizik.model.context import CHAT_CONTEXT
from veizik.model.kinds import CHAT
from veizik.model.lookup import KnownModels
from veizik.model.model import Model
from veizik.model.modes import find_mode
from veizik.site import Site
from veizik.tools.measure.conditions import conditions
from veizik.tools.measure.search import Outcome, Search, Trial
from veizik.tools.measure.space import SearchSpace
from veizik.tools.measure.workload import OPENING_TOKENS, Sample, Workload, time_requests, warm_up
from veizik_base.errors import MachineError, UsageError
from veizik_base.platform.hardware import usable_processors
from veizik_base.report import Reporter

_LOG = logging.getLogger(__name__)
_PROBE = Workload(prompt_tokens=32, tokens=4)
_TRIALS_PLANNED = 20
_LARGEST_ON_CPU = 1024  # micro-batch
_LONGEST_DECODE_SECONDS = 2


@dataclass(frozen=True)
class TuneOptions:
    model: str
    budget: float
    mode: str | None = None
    weights: Path | None = None
    context: int | None = None
    gpu: GpuChoice = None


def tune(
    site: Site, options: TuneOptions, on_trial: Callable[[Trial], None], reporter: Reporter
) -> dict[str, Any]:
    verified = verified_model(
        site,
        ModelRequest(
            options.model,
            weights=options.weights,
            mode=options.mode,
            kind=None,
            check_options=_require_tunable,
        ),
        reporter,
    )
    machine = devices.probe(verified.engine, site, options.gpu)
    return search_and_store(
        verified, options, machine, partial(run_trial, verified), on_trial, reporter
    )


def _require_tunable(model: Model) -> None:
    if model.kind != CHAT:
        raise UsageError(
            f"{model.key} generates no text, and that is what `tune` speeds up.",
            f"`veizik bench {model.key} --threads N` compares its modes and numbers of threads.",
        )


def search_and_store(
    verified: VerifiedModel,
    options: TuneOptions,
    machine: Machine,
    trial: Callable[[LoadOptions, Workload, float], Sample],
    on_trial: Callable[[Trial], None],
    reporter: Reporter,
) -> dict[str, Any]:
    deadline = time.monotonic() + options.budget
    header, context = verified.weights.header, options.context
    load = configured(verified, LoadOptions(context or CHAT_CONTEXT, gpu=options.gpu))
    if context:
        require_context(verified, context)
    else:
        most = largest_context(header, verified.mode, load, machine)
        load = replace(load, context=min(CHAT_CONTEXT, most))
    usual = place(header, verified.mode, load, machine)
    for note in usual.notes:
        reporter.note(note)
    space = _space(verified, load, usual, machine)

    def measure(workload: Workload, setting: TunedValues, seconds: float) -> Sample:
        filled = setting.fill(load)
        if space.gpus and filled.gpu is None:  # Otherwise an earlier tuning would choose its GPU.
            filled = replace(filled, gpu="none")
        return trial(filled, workload, seconds)

    # The probe keeps every expert on the CPU, so that it runs even if the usual placement fails.
    safest = replace(space.start, cpu_expert_layers=space.expert_layers or None)
    try:
        probe = measure(_PROBE, safest, options.budget)
    except OutOfTimeError:
        workload, outcome = _PROBE, Outcome("out_of_time", complete=False)
    else:
        for number in space.gpus:  # A driver compiles code at first, which must not be timed.
            with suppress(MachineError):
                measure(_PROBE, replace(safest, gpu=number), (deadline - time.monotonic()) / 2)
        workload = _size_workload(probe, options.budget, space.largest_micro_batch, load.context)
        # A micro-batch that is longer than the prompt can't be measured.
        space = replace(
            space, largest_micro_batch=min(space.largest_micro_batch, workload.prompt_tokens)
        )
        sizes = workload.prompt_tokens, workload.tokens, load.context
        _LOG.debug("Each trial reads %d tokens and writes %d, in a context of %d.", *sizes)
        search = Search(partial(measure, workload), deadline - time.monotonic(), on_trial)
        outcome = search.run(space.start, space.directions())
    measured_on = conditions(verified, usual)
    if outcome.verdict == "quicker" and outcome.candidate:
        evidence = {
            "date": measured_on["date"],
            "device": measured_on["device"],
            "speedup": outcome.speedup,
        }
        tuning.store(verified, machine, usual, _changes(outcome.candidate, space.start), evidence)
    in_force = tuning.stored(verified, machine, usual)
    return measured_on | {
        "mode": verified.mode.name,
        "context": load.context,
        "prompt_tokens": workload.prompt_tokens,
        "generated_tokens": workload.tokens,
        "verdict": outcome.verdict,
        "complete": outcome.complete,
        "speedup": outcome.speedup and round(outcome.speedup, 3),
        "stored": asdict(in_force) if in_force else None,
        "trials": [_describe(trial) for trial in outcome.trials],
    }


def reset(site: Site, model: str, mode: str | None) -> dict[str, Any]:
    """Remove a model's stored tuning. It runs no model, so it needs no lease and no weights."""
    mode = find_mode(mode).name if mode else None
    engine = check_engine(site)
    key = KnownModels(engine.catalogue, site).find(model).key
    machines = (devices.probe(engine, site, "all"), devices.host_only())  # for `--gpu none` too
    removed = {name for machine in machines for name in tuning.reset(site, key, machine, mode)}
    return {"model": key, "removed": sorted(removed)}


def _space(
    verified: VerifiedModel, load: LoadOptions, usual: Placement, machine: Machine
) -> SearchSpace:
    model = read_sizes(verified.weights.header, machine.cpu_flags)
    largest = (8192 if load.unified_memory else 4096) if usual.gpus else _LARGEST_ON_CPU
    if verified.mode.name == "low-memory":
        largest = usual.micro_batch
    open_choice = machine.or_configured(load.gpu) is None and not usual.gpus
    return SearchSpace(
        place=lambda setting: tuning.try_place(verified, setting.fill(load), machine),
        usual=usual,
        most_threads=None if load.threads else usable_processors(),
        largest_micro_batch=largest,
        expert_layers=len(model.layers) if usual.gpus and model.has_experts else 0,
        gpus=tuple(gpu.index for gpu in machine.on_request if open_choice),
    )


class OutOfTimeError(MachineError):
    """A trial was stopped for taking too long."""


def run_trial(
    verified: VerifiedModel, load: LoadOptions, workload: Workload, seconds: float
) -> Sample:
    """Time the workload on a new engine. Kill it and raise OutOfTimeError after `seconds`."""
    deadline, stopped = time.monotonic() + seconds, threading.Event()
    with Server(verified, load, LaunchOptions(suit_load=False)) as server:  # Keeps trials alike.

        def stop() -> None:
            stopped.set()
            server.child.kill()

        timer = threading.Timer(max(0, deadline - time.monotonic()), stop)
        timer.daemon = True
        timer.start()
        try:
            warm_up(server)
            return time_requests(server, workload)
        except MachineError as cause:
            if stopped.is_set():
                raise OutOfTimeError("It was stopped for being too slow.") from cause
            raise
        finally:
            timer.cancel()


def _size_workload(
    probe: Sample, budget: float, largest_micro_batch: int, context: int
) -> Workload:
    """Size the workload so that the planned trials fit the budget, with time left for loading."""
    seconds = budget / _TRIALS_PLANNED / 3
    # A GPU reads long prompts far more quickly than short ones, so there the probe is no guide.
    prompt = max(largest_micro_batch, _LARGEST_ON_CPU)
    if prompt == _LARGEST_ON_CPU:
        while prompt > max(_PROBE.prompt_tokens, probe.prompt_rate * seconds):
            prompt //= 2
    tokens = int(probe.decode_rate * min(seconds, _LONGEST_DECODE_SECONDS))
    return Workload(
        min(prompt, context - 2), min(max(tokens, _PROBE.tokens), 256, context - OPENING_TOKENS - 2)
    )


def _changes(best: TunedValues, usual: TunedValues) -> TunedValues:
    """Keep only the values that differ, so that a later release can choose the others better."""
    return TunedValues(
        None if best.threads == usual.threads else best.threads,
        None if best.micro_batch == usual.micro_batch else best.micro_batch,
        best.cpu_expert_layers,
        best.gpu,
    )


def _describe(trial: Trial) -> dict[str, Any]:
    sample = trial.sample
    return asdict(trial.setting) | {
        "prompt_tokens_per_second": sample and round(sample.prompt_rate, 2),
        "tokens_per_second": sample and round(sample.decode_rate, 2),
        "error": trial.failure or None,
    }
