"""`veizik fit`: will this model fit this machine, or that GPU?"""

from dataclasses import replace
from typing import Annotated, Literal

import typer

from veizik.cli import console
from veizik.model.context import DEFAULT_CONTEXT
from veizik.model.kinds import kind_of
from veizik.model.modes import DEFAULT_MODE, MODES, find_mode, mode_for
from veizik.site import Site
from veizik_base.errors import UsageError

_MAX_CONTEXT, _MAX_REQUESTS, _MAX_GPUS = 1 << 24, 1 << 16, 1024


def fit(
    model: Annotated[
        str, typer.Argument(help="A model's name, a GGUF file, a config.json or its folder.")
    ],
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A GPU such as `4090` or `A100 40GB`, a size such as `20GB`, the number of a GPU "
            "here, or `cpu`. Without it, this machine as it is now.",
        ),
    ] = None,
    gpu_count: Annotated[
        int, typer.Option(min=1, max=_MAX_GPUS, metavar="N", help="How many of that GPU.")
    ] = 1,
    context: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MAX_CONTEXT,
            metavar="N",
            help="Tokens for each request.",
            show_default=str(DEFAULT_CONTEXT),
        ),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=_MAX_REQUESTS, metavar="N", help="Requests at once.")
    ] = 1,
    mode: Annotated[
        str | None, typer.Option(metavar="M", help=", ".join(MODES), show_default=DEFAULT_MODE)
    ] = None,
    kv_type: Annotated[
        Literal["f16", "q8_0", "q4_0"] | None,
        typer.Option(case_sensitive=False, help="The cache's format, in place of the mode's."),
    ] = None,
    runtime: Annotated[
        Literal["veizik", "vllm", "transformers"],
        typer.Option(case_sensitive=False, help="vllm and transformers are estimated in BF16."),
    ] = "veizik",
    serve: Annotated[
        bool,
        typer.Option(
            "--serve",
            help="Count the caches of `chat` and `serve`. --concurrency above 1 does too.",
        ),
    ] = False,
    vision: Annotated[
        bool, typer.Option("--vision", help="Count the projector, for images and video.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show each formula with its numbers.")
    ] = False,
    compare: Annotated[bool, typer.Option("--compare", help="List the GPUs that fit.")] = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Work out whether a model fits in memory, with no install, activation or download.

    Shows where the memory goes, the largest context and concurrency, and an upper limit on speed.
    The exit code is 0 whether or not the model fits.

    Example: `veizik fit qwen35_9b --gpu "RTX 3060" --context 32768`
    """
    from veizik.cli.models import fit_report
    from veizik.engine.memory.plan import LoadOptions
    from veizik.tools.fit.devices import card_device, catalogue_and_engine, find_device
    from veizik.tools.fit.estimate import OWN_RUNTIME, Estimate, Scenario
    from veizik.tools.fit.gpus import CARDS
    from veizik.tools.fit.model_info import find_model_info

    for flag, given in (("--mode", mode), ("--serve", serve), ("--vision", vision)):
        if given and runtime != OWN_RUNTIME:
            raise UsageError(f"{flag} does not apply to --runtime {runtime}.", "Leave it out.")
    chosen = find_mode(mode or DEFAULT_MODE)
    chosen = replace(chosen, kv_type=kv_type or chosen.kv_type)
    site = Site.locate()
    catalogue, engine = catalogue_and_engine(site)
    model_info = find_model_info(model, chosen, catalogue, site, mode_named=bool(mode))
    if vision and not model_info.projector_bytes:
        raise UsageError("--vision does not apply to this model.", "It has no projector.")
    trained = model_info.header.number("context_length")
    if context and 0 < trained < context:
        console.warn(f"{model_info.name} was trained for at most {trained:,} tokens.")
    load = LoadOptions(
        context or min(DEFAULT_CONTEXT, trained or DEFAULT_CONTEXT),
        concurrency,
        conversation=serve,
        projector_bytes=model_info.projector_bytes if vision else 0,
    )
    scenario = Scenario(model_info, mode_for(chosen, kind_of(model_info.header)), load, runtime)
    estimate = Estimate(
        scenario, find_device(gpu, gpu_count, engine if runtime == OWN_RUNTIME else None, site)
    )
    others = [Estimate(scenario, card_device(card, gpu_count)) for card in CARDS] if compare else []
    if as_json:
        console.say_json(fit_report.to_json(estimate, others))
    else:
        fit_report.show(estimate, others, explain=explain)
