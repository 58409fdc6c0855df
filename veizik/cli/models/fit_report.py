"""Renders the result of `veizik fit`: the chart, the verdict, the formulas and the JSON."""

import shutil
import sys
import textwrap
from collections.abc import Sequence

from veizik.cli import console
from veizik.engine.memory.footprint import Group, Part, total
from veizik.engine.memory.placement import describe_offload
from veizik.tools.fit.estimate import OWN_RUNTIME, Estimate
from veizik.tools.fit.other_runtimes import UTILISATION
from veizik_base.report import format_size, plural

_GROUPS: dict[Group, tuple[str, str]] = {
    "weights": ("Weights", "cyan"),
    "kv_cache": ("KV cache", "green"),
    "linear_state": ("Linear state", "green"),
    "overhead": ("Overhead", "yellow"),
}
_RUNTIMES = {"vllm": "vLLM", "transformers": "Transformers"}
_LABELS = 24  # columns before the bars
_ASCII = str.maketrans({"█": "#", "▏": "|", "░": ".", "▒": "!", "×": "x", "÷": "/"})


def to_json(estimate: Estimate, others: Sequence[Estimate]) -> dict[str, object]:
    scenario, need, moved = estimate.scenario, estimate.need, estimate.offloaded
    own = scenario.runtime == OWN_RUNTIME
    return {
        "model": scenario.model_info.name,
        "runtime": scenario.runtime,
        "mode": scenario.mode.name if own else None,
        "weights_type": scenario.model_info.header.type if own else "bf16",
        "kv_type": scenario.mode.kv_type,
        "context": scenario.load.context,
        "concurrency": scenario.load.slots,
        "gpu_count": estimate.device.count if estimate.device.is_gpu else 0,
        **_outcome(estimate),
        **{group: total(need.parts, group) for group in _GROUPS},
        "host_required": total(need.host) if need.host else None,
        "offload": moved
        and {
            "gpu_layers": moved.settings.gpu_layers,
            "cpu_expert_layers": moved.settings.cpu_expert_layers,
            "gpu_required": moved.footprint.gpu_bytes,
            "host_required": moved.footprint.host_bytes,
        },
        "parts": [part._asdict() for part in need.parts],
        **({"compare": [_outcome(other) for other in _fitting(others)]} if others else {}),
    }


def _outcome(estimate: Estimate) -> dict[str, object]:
    return {
        "device": estimate.device.name,
        "fits": estimate.need.fits,
        "required": estimate.need.required,
        "available": estimate.available,
        "max_context": estimate.max_context,
        "max_concurrency": estimate.max_concurrency,
        "max_tokens_per_second": estimate.max_speed and round(estimate.max_speed, 1),
    }


def show(estimate: Estimate, others: Sequence[Estimate], *, explain: bool) -> None:
    _heading(estimate)
    _say()
    _draw(estimate)
    _say()
    _verdict(estimate)
    if explain:
        _say()
        _explain(estimate)
    if others:
        _say()
        _compare(others)


def _heading(estimate: Estimate) -> None:
    scenario, device = estimate.scenario, estimate.device
    count = f"{device.count} × " if device.count > 1 else ""
    _say(f"{scenario.model_info.name} on {count}{device.name}", "bold")
    info = scenario.model_info
    how = f"{scenario.mode.name} mode, {info.header.type} weights ({info.source})"
    if scenario.runtime != OWN_RUNTIME:
        how = f"{_RUNTIMES[scenario.runtime]} by its published formulas, bf16 weights"
    requests = plural(scenario.load.slots, "request")
    cache = "no" if estimate.model.encoder else scenario.mode.kv_type
    _wrap(f"{requests} of {scenario.load.context:,} tokens, {cache} cache, {how}", "dim")


def _draw(estimate: Estimate) -> None:
    """Draw a waterfall chart of the parts, above bars for the required and available memory."""
    need, available = estimate.need, estimate.available
    width = max(10, _columns() - _LABELS)
    scale = width / max(need.required, available, 1)

    def row(label: str, size: int, bar: str, style: str) -> None:
        _say(f"{label:<12}{format_size(size):>10}  {bar}", style)

    steps = [(label, total(need.parts, group), style) for group, (label, style) in _GROUPS.items()]
    steps.append(("Kept free", need.required - total(need.parts), "dim"))
    reached = 0
    for label, size, style in steps:
        if size:
            start = round(reached * scale)
            reached += size
            bar = "█" * (round(reached * scale) - start) or "▏"
            row(label, size, " " * min(start, width - 1) + bar, style)
    needed, held = round(need.required * scale), round(available * scale)
    over = max(1, needed - held) if need.required > available else 0
    row("Required", need.required, "█" * (needed - over) + "▒" * over or "▏", "bold")
    row("Available", available, "░" * held or "▏", "")


def _verdict(estimate: Estimate) -> None:
    need, load = estimate.need, estimate.scenario.load
    spare = estimate.available - need.required
    if need.fits:
        _say(f"It fits, with {format_size(spare)} to spare.", "green")
    elif spare < 0:
        _say(f"It does not fit: {format_size(-spare)} short.", "red")
    else:
        _say(f"It does not fit: it also needs {format_size(total(need.host))} of RAM.", "red")
    if moved := estimate.offloaded:
        on_host, on_gpu = moved.footprint.host_bytes, moved.footprint.gpu_bytes
        where = describe_offload(estimate.model, moved.settings)
        how = (
            f"with {where}, in {format_size(on_gpu)} of the GPU and" if on_gpu else "on the CPU, in"
        )
        _wrap(
            f"veizik would still run it, more slowly, {how} {format_size(on_host)} of RAM.",
            "yellow",
        )
    context, trained = estimate.max_context, estimate.model.trained_context
    largest = f"{context:,} tokens for {plural(load.slots, 'request')}"
    largest += ", the model's own limit" if context == trained else ""
    most = f"{plural(estimate.max_concurrency, 'request')} of {load.context:,} tokens"
    rows = [
        ("Largest context", largest if context else "none"),
        ("Most at once", most if estimate.max_concurrency else "none"),
    ]
    if estimate.max_speed:
        rows.append(("Speed ceiling", f"{_speed(estimate)} tokens a second, from memory bandwidth"))
    if need.fits and need.host:
        rows.append(("RAM as well", format_size(total(need.host))))
    _say()
    console.table(rows)
    if estimate.scenario.runtime == OWN_RUNTIME and estimate.device.count > 1:
        _wrap(
            "Here each GPU holds the whole model and takes some requests. To split one model "
            "over them instead, start it with `--gpu all`.",
            "dim",
        )


def _explain(estimate: Estimate) -> None:
    need, device = estimate.need, estimate.device
    _formulas("On the GPU" if device.is_gpu else "In memory", need.parts)
    share = UTILISATION.get(estimate.scenario.runtime, 1)
    if share < 1:
        used = format_size(total(need.parts))
        _formula("Required", format_size(need.required), f"{used} ÷ {share} utilisation")
    if need.host:
        _say()
        _formulas("In RAM", need.host)
    if estimate.max_speed and device.bandwidth:
        _say()
        parallel_gpus = f"{estimate.parallel_gpus} × " if estimate.parallel_gpus > 1 else ""
        read = f"{format_size(estimate.bytes_per_token)} of weights read for each token"
        measured = "" if device.is_gpu else " (measured just now)"
        rate = f"{parallel_gpus}{device.bandwidth / 1e9:,.0f} GB/s{measured}"
        _formula("Speed ceiling", f"{_speed(estimate)}/s", f"{rate} ÷ {read}")


def _formulas(title: str, parts: tuple[Part, ...]) -> None:
    _say(title, "bold")
    for group in _GROUPS:
        for part in parts:
            if part.group == group:
                _formula(part.name, format_size(part.size), part.formula)
    _formula("Together", format_size(total(parts)), f"{total(parts):,} bytes")


def _formula(name: str, amount: str, formula: str) -> None:
    _say(f"  {name:<22}{amount:>10}  = {formula}")


def _compare(others: Sequence[Estimate]) -> None:
    if fitting := _fitting(others):
        rows = [
            (
                other.device.name,
                f"{other.available >> 30:>4} GiB",
                f"{format_size(other.available - other.need.required):>8}",
                f"{other.max_context:>9,}",
                f"{other.max_concurrency:>7,}",
                f"{_speed(other):>8}",
            )
            for other in fitting
        ]
        headings = ("GPUs that fit", "  Memory", "   Spare", "  Context", "At once", "Tokens/s")
        console.table(rows, headings)
    else:
        _say("It fits none of the GPUs in the table.", "bold")
    if small := [other.device.name for other in others if not other.need.fits]:
        _say()
        # Non-breaking spaces keep each name on one line.
        names = ", ".join(name.replace(" ", "\xa0") for name in small)
        for line in textwrap.wrap(f"Too small to hold it all: {names}.", _columns()):
            _say(line.replace("\xa0", " "), "dim")


def _fitting(others: Sequence[Estimate]) -> list[Estimate]:
    fitting = [other for other in others if other.need.fits]
    return sorted(fitting, key=lambda other: (other.available, other.max_speed or 0))


def _speed(estimate: Estimate) -> str:
    ceiling = estimate.max_speed or 0
    return f"{ceiling:,.{1 if ceiling < 10 else 0}f}"


def _columns() -> int:
    return min(88, shutil.get_terminal_size().columns - 1)


def _wrap(text: str, style: str) -> None:
    for line in textwrap.wrap(text, max(20, _columns())):
        _say(line, style)


def _say(text: str = "", style: str = "") -> None:
    unicode = (sys.stdout.encoding or "").casefold().startswith("utf")
    console.say(text if unicode else text.translate(_ASCII), style)
