"""The `bench` command."""

from typing import Annotated, Any

import typer

from veizik.cli import console
from veizik.cli.shared.options import GpuOption, ModelName, ThreadsOption, WeightsOption
from veizik.model.modes import MODES
from veizik.site import Site
from veizik_base.report import format_size, plural

_MAX_SPREAD = 1.2  # the quickest run's speed divided by the slowest's


def bench(
    model: ModelName,
    mode: Annotated[
        list[str] | None, typer.Option(help="Measure this mode; repeat for more. Default: all.")
    ] = None,
    weights: WeightsOption = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt.")] = 512,
    tokens: Annotated[
        int, typer.Option(min=1, help="How many tokens to generate, or sentences to embed.")
    ] = 128,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each mode.")] = 3,
    threads: ThreadsOption = None,
    gpu: GpuOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Measure a model's speed and memory on this machine, in each mode.

    If a mode's weights can be made from those here, they are made first, as `run` would do.

    Example: `veizik bench smollm2_135m --mode balanced --mode ultrafast`
    """
    from veizik.tools.measure import bench as measuring
    from veizik.tools.measure.workload import Workload

    workload = Workload(prompt_tokens, tokens)
    options = measuring.BenchOptions(
        model, mode or list(MODES), workload, repeats, weights=weights, threads=threads, gpu=gpu
    )
    result = measuring.bench(Site.locate(), options, console.REPORTER)
    if as_json:
        console.say_json(result)
    else:
        _show(result)


def _show(result: dict[str, Any]) -> None:
    device, repeats = result["device"], result["repeats"]
    ran = [row for row in result["modes"] if not row["error"]]
    driver = f" (CUDA {device['cuda_driver']})" if device["cuda_driver"] else ""
    gpu = f"{device['gpu']}{driver}; " if device["gpu"] else ""
    build = f"{result['backend']} pack {result['engine_version']}, {result['engine']}"
    if "texts" in result:
        work = f"a text of {result['prompt_tokens']} tokens, and {result['texts']} sentences"
        speeds: tuple[str, ...] = ("Tokens/s", "Sentences/s")
    else:
        work = f"{result['prompt_tokens']} tokens read and {result['generated_tokens']} written"
        speeds = ("Read/s", "Write/s", "First token")
    console.table(
        [
            ("Model", result["model"]),
            ("Device", f"{gpu}{device['cpu']}, {plural(device['cores'], 'core')}"),
            ("Build", f"veizik {result['version']}, {build} ({result['engine_sha256'][:12]})"),
            ("Date", result["date"]),
            ("Work", f"{work}; {f'medians of {repeats} runs' if repeats > 1 else 'one run'}"),
        ]
    )
    console.say()
    headings = ("Mode", "Weights", *speeds, "Start", "Memory", "Runs on")
    console.table([_cells(row) for row in ran], headings)
    for row in result["modes"]:
        if row["error"]:
            console.warn(f"Mode {row['mode']} could not run. {row['error']}")
    ranges = {row["mode"]: row["ranges"]["tokens_per_second"] for row in ran}
    if unsteady := [mode for mode, (least, most) in ranges.items() if most > least * _MAX_SPREAD]:
        console.note(
            f"Runs differed by more than a fifth in: {', '.join(unsteady)}. "
            "Close other programs and measure again."
        )


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    on_gpu = f" + {format_size(row['gpu_memory_bytes'])} GPU" if row["gpu_memory_bytes"] else ""
    if "texts_per_second" in row:
        speeds = [f"{row['tokens_per_second']:.0f}", f"{row['texts_per_second']:.1f}"]
    else:
        speeds = [
            f"{row['prompt_tokens_per_second']:.0f}",
            f"{row['tokens_per_second']:.1f}",
            f"{row['first_token_seconds']:.2f} s",
        ]
    return (
        row["mode"],
        row["weights_type"],
        *speeds,
        f"{row['start_seconds']:.2f} s",
        format_size(row["peak_memory_bytes"]) + on_gpu,
        row["runs_on"],
    )
