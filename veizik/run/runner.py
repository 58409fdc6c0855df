"""Carries out one run, from the guard to run.json.

Earlier output is replaced only after every check has passed.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from veizik import __version__
from veizik.engine.launch import DEFAULT_IMAGE_PIXELS, LaunchOptions
from veizik.engine.memory.footprint import round_context
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server, longest_context, require_context
from veizik.engine.start import verified_model
from veizik.guard.verify import ModelRequest, VerifiedModel
from veizik.guard.weights import WeightsChangedError
from veizik.model.model import Model
from veizik.run import saved_run
from veizik.run.folders import (
    RECORD_NAME,
    TEXT_NAME,
    Folders,
    claim,
    keep_unchanged,
    new_folder,
    remove_if_empty,
    text_file,
    writing,
)
from veizik.run.generate import Totals, generate_in_segments, generate_streamed
from veizik.run.prompt import Prompt, PromptInput
from veizik.run.saved_run import SavedRun
from veizik.run.settings import RunSettings
from veizik.site import Site
from veizik_base.errors import InputError, UsageError
from veizik_base.records import write_versioned
from veizik_base.report import Reporter

_LOG = logging.getLogger(__name__)
_RECORD_FORMAT = 1


def run(
    site: Site,
    model: str,
    settings: RunSettings,
    folders: Folders,
    on_text: Callable[[str], None],
    reporter: Reporter,
) -> dict[str, Any]:
    """Generate text, passing each piece to `on_text`, and return the contents of run.json."""
    with ExitStack() as stack, ExitStack() as origin_lock:
        folder = earlier = None
        if folders.resume:
            # The locks come first, or another run could replace the checkpoint after it is read.
            folder = _lock_for_resuming(folders, stack, origin_lock)
            earlier = _load_earlier(folders, reporter)
        if earlier:
            settings = settings.resumed_from(earlier.settings, earlier.mode)
        verified = _verify(site, model, settings, earlier, reporter)
        settings = settings.with_defaults(verified.model)
        if earlier:
            earlier = _check_earlier(earlier, verified, reporter)
        prompt_input = PromptInput.load(settings)
        folder = folder or stack.enter_context(
            claim(folders.output or new_folder(verified.model.key))
        )
        stack.callback(remove_if_empty, folder / saved_run.FOLDER)
        server, prompt = _start(stack, verified, settings, prompt_input, folder, earlier, reporter)
        saved = _prepare_folder(server, settings, folder, earlier, folders.resume)
        origin_lock.close()
        first_token: list[float] = []
        with text_file(folder / TEXT_NAME) as append:

            def write(text: str) -> None:
                if not first_token:
                    first_token.append(verified.stopwatch.elapsed)
                    verified.stopwatch.lap("first_token")
                append(text)
                on_text(text)

            try:
                if saved and not settings.has_media:
                    totals = generate_in_segments(server, prompt, saved, folder, write)
                else:
                    totals = generate_streamed(server, prompt, settings, write)
            except WeightsChangedError:
                saved_run.discard(folder)
                raise
        verified.stopwatch.lap("generate")
        record = _record(server, settings, prompt, totals, first_token[0], folder)
        record["resumed_tokens"] = len(earlier.tokens) if earlier else 0
        write_versioned(folder / RECORD_NAME, _RECORD_FORMAT, record)
    return {"format": _RECORD_FORMAT, **record}


def _verify(
    site: Site, model: str, settings: RunSettings, earlier: SavedRun | None, reporter: Reporter
) -> VerifiedModel:
    if settings.prompt is None:
        raise UsageError(
            "There is no prompt.", "Give it in quotes after the model, or use --prompt-file."
        )

    def check_options(found: Model) -> None:
        settings.check_applies(found)
        if earlier and earlier.model != found.key:
            raise UsageError(
                f"The checkpoint is of {earlier.model}, not {found.key}.", "Name that model."
            )

    return verified_model(
        site,
        ModelRequest(
            model,
            weights=Path(settings.weights) if settings.weights else None,
            mode=settings.mode,
            vision="required" if settings.has_media else "no",
            check_options=check_options,
        ),
        reporter,
    )


def _lock_for_resuming(folders: Folders, stack: ExitStack, origin_lock: ExitStack) -> Path:
    """Lock the output folder and return it. Lock the checkpoint's folder too, if it is another."""
    assert folders.resume and folders.output
    if folders.must_resume and not os.path.isdir(folders.resume):  # noqa: PTH112 (never raises)
        raise _no_checkpoint(folders.resume)
    folder = stack.enter_context(claim(folders.output))
    if not folder.samefile(folders.resume):
        origin_lock.enter_context(keep_unchanged(folders.resume))
    return folder


def _no_checkpoint(folder: Path) -> InputError:
    return InputError(
        f"There is no checkpoint in {folder}.",
        "Name a run that was started with --checkpoint-every.",
    )


def _load_earlier(folders: Folders, reporter: Reporter) -> SavedRun | None:
    assert folders.resume
    earlier = SavedRun.load(folders.resume)
    if earlier is None and folders.must_resume:
        raise _no_checkpoint(folders.resume)
    if earlier is None:
        reporter.note(f"There is no checkpoint in {folders.resume}: starting from the beginning.")
    return earlier


def _check_earlier(earlier: SavedRun, verified: VerifiedModel, reporter: Reporter) -> SavedRun:
    """Return the saved run to continue, without its engine state if the engine has changed.

    Raise UsageError if it was made with other weights.
    """
    found = verified.weights
    if earlier.weights_sha256 != found.sha256:
        raise UsageError(
            f"The checkpoint was made with other weights: SHA-256 {earlier.weights_sha256[:16]}, "
            f"where {(found.adapter or found.model).path} has {found.sha256[:16]}.",
            "Name the first weights with --weights, or leave out --resume to start again.",
        )
    if earlier.settings.has_media:
        reporter.note(
            "A run with an image or video can't be continued: starting from the beginning."
        )
    elif earlier.finish:
        reporter.note("That run had finished; this is its text.")
    else:
        reporter.note(f"Continuing after {len(earlier.tokens)} tokens.")
    if earlier.state_blake3 and earlier.engine_sha256 != verified.engine.sha256:
        reporter.warn(
            "The engine has changed since the checkpoint. Its tokens are kept and read again, "
            "but what follows may differ from what the old engine would have written."
        )
        return structs.replace(earlier, state_blake3="")
    return earlier


def _start(
    stack: ExitStack,
    verified: VerifiedModel,
    settings: RunSettings,
    prompt_input: PromptInput,
    folder: Path,
    earlier: SavedRun | None,
    reporter: Reporter,
) -> tuple[Server, Prompt]:
    """Start the engine with a context that holds the request."""
    tokens, longest = settings.tokens or 0, longest_context(verified)
    require_context(verified, settings.context or 0)
    _check_room(None, tokens, settings.context, longest)
    load = LoadOptions(
        context=settings.context
        or min(round_context(prompt_input.likely_length() + tokens), longest),
        threads=earlier.threads if earlier else settings.threads,
        micro_batch=earlier.micro_batch if earlier else None,
        repack=earlier.repack if earlier else None,
        gpu=settings.gpu,
    )
    slot_folder = saved_run.make_slot_folder(folder) if settings.checkpoint_every else None
    largest = max(
        (p.width * p.height for _, p in prompt_input.pictures), default=DEFAULT_IMAGE_PIXELS
    )
    launch = LaunchOptions(slot_folder, largest)
    server = stack.enter_context(Server(verified, load, launch, reporter))
    prompt = prompt_input.prepare(server)
    _check_room(prompt.length, tokens, settings.context, longest)
    if prompt.length + tokens > load.context:
        _LOG.debug("The prompt has %s tokens, so the context must grow.", prompt.length)
        server.close()
        load = replace(load, context=min(round_context(prompt.length + tokens), longest))
        server = stack.enter_context(Server(verified, load, launch, reporter))
        prompt = prompt_input.prepare(server)
    if load.repack and verified.mode.repack and not server.placement.repack:
        reporter.warn(
            "Too little memory is free to load the weights as they were before the checkpoint, "
            "so what follows may differ from what an unbroken run would have written."
        )
    verified.stopwatch.lap("load")
    return server, prompt


def _check_room(prompt: int | None, tokens: int, context: int | None, longest: int) -> None:
    limit = context or longest
    if (prompt or 1) + tokens > limit:
        asked = f"{prompt:,} tokens of prompt" if prompt else "the prompt"
        raise UsageError(
            f"A context of {limit:,} tokens can't hold {asked} and {tokens:,} more.",
            "Raise --context or leave it out."
            if limit < longest
            else "That is this model's most. Shorten the prompt, or lower --tokens.",
        )


def _prepare_folder(
    server: Server,
    settings: RunSettings,
    folder: Path,
    earlier: SavedRun | None,
    origin: Path | None,
) -> SavedRun | None:
    """Clear the folder's previous run. With --checkpoint-every, save this run and return it."""
    (folder / RECORD_NAME).unlink(missing_ok=True)
    if not (earlier and origin and origin.samefile(folder)):
        saved_run.discard(folder)
        if earlier and origin and earlier.state_blake3:
            state = Path(saved_run.FOLDER, earlier.state_name)
            with writing(folder / state):
                try:
                    shutil.copyfile(origin / state, folder / state)
                except OSError:
                    saved_run.discard(folder)  # Half a copy would only keep the disk full.
                    raise
            earlier = earlier.with_state(folder)
    if not settings.checkpoint_every:
        return None
    verified, placement = server.verified, server.placement
    saved = earlier or SavedRun(
        model=verified.model.key,
        mode=verified.mode.name,
        weights_sha256=verified.weights.sha256,
        engine_sha256=verified.engine.sha256,
        settings=settings,
        threads=placement.threads,
        micro_batch=placement.micro_batch,
        repack=placement.repack,
    )
    saved = structs.replace(saved, settings=settings, engine_sha256=verified.engine.sha256)
    saved.save(folder)
    return saved


def _record(
    server: Server,
    settings: RunSettings,
    prompt: Prompt,
    totals: Totals,
    first_token: float,
    folder: Path,
) -> dict[str, Any]:
    def rate(tokens: int, seconds: float) -> float:
        return round(tokens / seconds, 2) if seconds > 0 else 0.0

    verified, placement = server.verified, server.placement
    weights, pack = verified.weights, verified.engine.installed.pack
    used = structs.replace(
        settings,
        mode=verified.mode.name,
        context=server.load_options.context,
        threads=placement.threads,
    )
    return {
        "model": verified.model.key,
        "mode": verified.mode.name,
        "prompt_tokens": prompt.length,
        "generated_tokens": totals.tokens,
        "finish_reason": totals.finish,
        "first_token_seconds": first_token,
        "tokens_per_second": rate(totals.decoded_tokens, totals.decode_seconds),
        "prompt_tokens_per_second": rate(totals.read_tokens, totals.read_seconds),
        "read_tokens": totals.read_tokens,
        "phase_seconds": verified.stopwatch.laps,
        "settings": used.to_json(),
        "weights": {
            **weights.model.summary(),
            "projector_sha256": weights.projector.sha256 if weights.projector else None,
            "adapter_sha256": weights.adapter.sha256 if weights.adapter else None,
            "local": weights.local,
        },
        "weights_check": verified.config.weights_check,
        "sandbox": list(server.child.sandbox),
        "version": __version__,
        "engine_version": pack.version,
        "engine": verified.engine.manifest.engine,
        "engine_sha256": verified.engine.sha256,
        "backend": pack.backend,
        "device": placement.description,
        "devices": list(placement.devices),
        "threads": placement.threads,
        "memory": {
            "predicted_bytes": placement.host_bytes,
            "peak_bytes": server.child.peak_memory(),
        },
        "folder": str(folder),
    }
