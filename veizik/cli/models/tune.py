"""The `tune` command."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veizik.cli import console
from veizik.cli.shared.options import GpuOption, ModelName, ModeOption, WeightsOption
from veizik.model.context import CHAT_CONTEXT
from veizik.site import Site
from veizik_base.errors import UsageError
from veizik_base.times import parse_duration

if TYPE_CHECKING:
    from veizik.tools.measure.search import Trial


_WORDS = {
    "threads": "threads {}",
    "micro_batch": "micro-batch {}",
    "cpu_expert_layers": "the experts of {} layers on the CPU",
    "gpu": "GPU {}",
}
_NOTHING_KEPT = {
    "no_gain": "No setting was quicker than the usual one.",
    "within_noise": "One setting looked quicker, but not beyond the noise when measured again.",
    "out_of_time": "The time ran out before a quicker setting was proved. Give a larger --budget.",
}


def tune(
    model: ModelName,
    budget: Annotated[
        str, typer.Option(metavar="DURATION", help="The most time to take, such as 90s or 10m.")
    ] = "10m",
    reset: Annotated[
        bool, typer.Option("--reset", help="Remove the stored tuning of every mode, or of --mode.")
    ] = False,
    mode: ModeOption = None,
    weights: WeightsOption = None,
    context: Annotated[
        int | None,
        typer.Option(min=512, help=f"Tokens to leave room for. Default: {CHAT_CONTEXT}."),
    ] = None,
    gpu: GpuOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Search for quicker settings on this machine, and keep them if the gain is confirmed.

    It tries threads, micro-batch and, on a GPU, how many layers' experts stay on the CPU.
    It compares an integrated GPU with the CPU. Leave the machine idle meanwhile.

    Example: `veizik tune smollm2_135m --budget 2m`
    """
    from veizik.tools.measure import tune as tuning

    options = tuning.TuneOptions(
        model, _seconds(budget), mode=mode, weights=weights, context=context, gpu=gpu
    )
    if reset:
        result = tuning.reset(Site.locate(), model, mode)
        removed = ", ".join(result["removed"])
        summary = f"{result['model']} has no tuning here."
        summary = f"Removed the tuning of {result['model']} ({removed})." if removed else summary
    else:
        result = tuning.tune(Site.locate(), options, _show_trial, console.REPORTER)
        summary = _summary(result)
    if as_json:
        console.say_json(result)
    else:
        console.say(summary)


def _seconds(budget: str) -> int:
    seconds = parse_duration(f"{budget}s" if budget.strip().isdecimal() else budget, "--budget")
    if not seconds:
        raise UsageError("--budget is no time at all.", "Write 90s, 10m or 1h.")
    return seconds


def _describe(setting: dict[str, int | None]) -> str:
    return ", ".join(_WORDS[name].format(n) for name, n in setting.items() if n is not None)


def _show_trial(trial: "Trial") -> None:
    found = trial.failure.partition("\n")[0]
    if sample := trial.sample:
        found = (
            f"reads {sample.prompt_rate:.0f} and writes {sample.decode_rate:.1f} tokens a second"
        )
    console.note(f"{_describe(asdict(trial.setting))}: {found}", "dim")


def _summary(result: dict[str, Any]) -> str:
    stored, subject = result["stored"], f"{result['model']} in mode {result['mode']}"
    undo = f"`veizik tune {result['model']} --reset` removes it."
    if result["verdict"] != "quicker":
        earlier = f"The earlier tuning stays: {_describe(stored)}. {undo}" if stored else ""
        return f"{_NOTHING_KEPT[result['verdict']]} {earlier or 'Nothing is stored.'}"
    speedup = result["speedup"]
    gain = f"is {speedup:.2f} times as quick" if speedup else "runs, as it otherwise does not,"
    more = "" if result["complete"] else " A larger --budget may find more."
    return (
        f"{subject} {gain} with {_describe(stored)}.\n"
        f"That is stored for this machine; {undo}{more}\n"
        "It rounds differently, so even a greedy text can differ from one made without it."
    )
