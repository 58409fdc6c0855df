"""Builds the command line and environment of llama-server, and lists the files that it may use."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from veizik.engine import drivers
from veizik.engine.memory.footprint import MTP_DRAFT, NGRAM_DRAFT
from veizik.engine.memory.placement import LoadOptions, Placement
from veizik.guard.verify import VerifiedModel
from veizik.guard.weights import Weights, by_name
from veizik.model.kinds import ENCODERS, pooling_of
from veizik.model.model import Model
from veizik.model.templates import chosen_template
from veizik.prompt.normalise import has_word_pieces
from veizik_base.errors import explaining
from veizik_base.platform.child import Child
from veizik_base.platform.contention import openmp_settings
from veizik_base.platform.open_files import engine_can_open
from veizik_base.platform.sandbox import Access
from veizik_installer.backends import NO_GPUS, find_backend

PIXELS_PER_TOKEN = 32 * 32
DEFAULT_IMAGE_PIXELS = 1 << 20
# Much of a start goes on page faults, for the vocabulary and the repacked weights. Huge pages spare
# most of them, for some 20 MB that a small model would notice.
_HUGE_PAGES_MIN_BYTES = 512 << 20
HUGE_PAGES = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={16 << 20}"}
# An encoder keeps no cache, so slots cost nothing, and short texts then share a micro-batch.
ENCODER_SLOTS = 16
# Draft from an earlier place in the text once six tokens match it.
_NGRAM = {
    "--spec-ngram-mod-n-match": 6,
    "--spec-ngram-mod-n-min": 2,
    "--spec-ngram-mod-n-max": NGRAM_DRAFT,
}


@dataclass(frozen=True)
class LaunchOptions:
    """Engine options that a command sets itself, since they don't depend on the machine."""

    slot_folder: Path | None = None  # where the engine saves its state
    image_pixels: int = DEFAULT_IMAGE_PIXELS
    arguments: tuple[str, ...] = ()
    suit_load: bool = True  # False for an engine that will outlast the other work at its start
    on_line: Callable[[str], None] = lambda line: None  # is given each line of the engine's log


def arguments(
    verified: VerifiedModel, load: LoadOptions, placement: Placement, options: LaunchOptions
) -> list[str]:
    mode, weights = verified.mode, verified.weights
    backend = find_backend(verified.engine.installed.pack.backend)
    if weights.header.architecture in ENCODERS:
        load = replace(load, slots=max(load.slots, ENCODER_SLOTS))
    values: dict[str, object] = {
        "--alias": verified.model.key,
        "--threads": placement.threads,
        "--threads-http": load.slots + 4,
        "--parallel": load.slots,
        "--ctx-size": load.slots * load.context,
        "--batch-size": max(mode.batch, placement.micro_batch),
        "--ubatch-size": placement.micro_batch,
        "--cache-type-k": mode.kv_type,
        "--cache-type-v": mode.kv_type,
        "--ctx-checkpoints": placement.snapshots,
        "--cache-ram": placement.prompt_cache_mib,
        # An engine that lacks a named device stops, where it would otherwise use the CPU unseen.
        "--device": ",".join(drivers.device_names(backend, placement.gpus)) or "none",
        "--gpu-layers": placement.gpu_layers,
        "--repeat-last-n": load.context,  # By default, penalties see only the last 64 tokens.
        "--fit": "off",  # The placement has been made already.
        "--log-colors": "off",
    }
    switches = ["--no-ui", "--offline", "--no-warmup", "--no-log-prefix", "--no-log-timestamps"]
    # Otherwise Qwen3.6's template writes a thinking block, often empty, in every past turn.
    switches.append("--no-reasoning-preserve")
    if load.conversation and not placement.gpus:
        # The engine reports progress, and notices a cancellation, only between batches.
        values["--batch-size"] = max(placement.micro_batch, load.slots * (1 + NGRAM_DRAFT))
    if load.slots > 1:
        # One pool batches best, and a limit for each slot stops one request starving another.
        switches.append("--kv-unified")
        values["--kv-unified-per-slot"] = load.context
    if pooling := pooling_of(weights.header):
        switches.append("--embeddings")
        values |= {"--pooling": pooling, "--batch-size": placement.micro_batch}
    if has_word_pieces(weights.header):  # `normalise` does it instead.
        values["--override-kv"] = "tokenizer.ggml.normalizer.strip_accents=bool:false"
    if not placement.repack:
        switches.append("--no-repack")
    if not placement.mapped:
        values["--load-mode"] = "none"
    if len(placement.gpus) > 1:
        values["--tensor-split"] = ",".join(map(str, placement.split))
    if placement.cpu_expert_layers:
        values["--n-cpu-moe"] = placement.cpu_expert_layers
    if mode.speculate and weights.header.mtp:
        values |= {"--spec-type": "draft-mtp", "--spec-draft-n-max": MTP_DRAFT}
    elif mode.speculate:
        values |= {"--spec-type": "ngram-mod", **_NGRAM}
    if weights.projector:
        # Images arrive at their final size, which the engine must not change.
        values["--image-min-tokens"] = 1
        values["--image-max-tokens"] = max(1, options.image_pixels // PIXELS_PER_TOKEN)
    if options.slot_folder:
        reachable = engine_can_open(options.slot_folder)
        values["--slot-save-path"] = options.slot_folder if reachable else "."
    pairs = [word for name, value in values.items() for word in (name, str(value))]
    return [*pairs, *switches, *options.arguments]


def give_weights(child: Child, weights: Weights) -> list[str]:
    """Give the engine the very files that the guard checked, and return the flags for them."""
    flags = ["--model", str(child.give(by_name(weights.model_files)))]
    if weights.projector:
        flags += ["--mmproj", str(child.give(by_name(weights.projector_files)))]
    if weights.adapter:  # Without the quotes, the engine would split the path at a comma.
        given = child.give({"adapter.gguf": weights.adapter_files[0].open_path})
        flags += ["--lora", f'"{given}"']
    return flags


def give_template(child: Child, model: Model) -> list[str]:
    """Return the flags for a chat template that replaces the one in the weights."""
    if not (template := chosen_template(model)):
        return []
    with explaining("give the chat template to the engine"):
        (path := child.folder / "template.jinja").write_bytes(template.encode())
    return ["--chat-template-file", path.name]


def environment(
    verified: VerifiedModel, load: LoadOptions, placement: Placement, *, contended: bool
) -> dict[str, str]:
    settings = dict(NO_GPUS)
    if placement.gpus:
        backend = find_backend(verified.engine.installed.pack.backend)
        settings = drivers.environment(backend, placement.gpus)
        settings |= drivers.caches(verified.site, backend)
    if placement.host_bytes >= _HUGE_PAGES_MIN_BYTES:
        settings |= HUGE_PAGES
    settings |= openmp_settings(placement.threads, contended=contended, gpu=bool(placement.gpus))
    if load.unified_memory:
        settings["GGML_CUDA_ENABLE_UNIFIED_MEMORY"] = "1"
    return settings


def access(
    verified: VerifiedModel,
    placement: Placement,
    options: LaunchOptions,
    settings: Mapping[str, str],
) -> Access:
    """Return what an engine with the environment `settings` needs, apart from its weights."""
    pack, gpu = verified.engine.installed, bool(placement.gpus)
    caches = find_backend(pack.pack.backend).cache_variables
    writable = [options.slot_folder, *(settings.get(name) for name in caches)]
    readable = (pack.path, *(_driver_files(settings) if gpu else ()))
    return Access(readable, tuple(map(Path, filter(None, writable))), gpu=gpu)


def _driver_files(settings: Mapping[str, str]) -> Iterator[Path]:
    """Yield the drivers that the user's variables name, which may be anywhere."""

    def named(*variables: str) -> list[Path]:
        entries = (entry for name in variables for entry in settings.get(name, "").split(":"))
        return [Path(entry) for entry in entries if entry.startswith("/")]

    yield from named("LD_LIBRARY_PATH")
    places = named("VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES")
    for place in [*places, *(each / "vulkan/icd.d" for each in named("XDG_DATA_DIRS"))]:
        yield place
        with suppress(OSError):
            for manifest in place.glob("*.json") if place.is_dir() else [place]:
                with suppress(OSError, ValueError, LookupError, TypeError):
                    if "/" in (library := json.loads(manifest.read_bytes())["ICD"]["library_path"]):
                        yield (manifest.parent / library).parent
