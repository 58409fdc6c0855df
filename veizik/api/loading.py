"""Provides `veizik.load`, which runs the guard and returns a `Llama` from the checked pack."""

from __future__ import annotations

import ctypes
import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from veizik.api.calls import attach
from veizik.api.reporting import LoggingReporter, documented_errors
from veizik.engine import devices
from veizik.engine.memory.placement import LoadOptions, Machine, Placement, place
from veizik.engine.server import apply_settings, longest_context
from veizik.engine.start import verified_model
from veizik.guard.bindings import import_from
from veizik.guard.verify import ModelRequest, VerifiedModel
from veizik.guard.weights import Weights, by_name
from veizik.model.context import DEFAULT_CONTEXT
from veizik.model.kinds import CHAT, EMBEDDING, POOLING_TYPES, pooling_of, require_kind
from veizik.model.model import Model
from veizik.site import Site
from veizik.site.config import MAX_THREADS
from veizik_base.errors import MachineError, UsageError
from veizik_base.platform.layouts import HERE
from veizik_base.platform.open_files import hold_against_writing, link_all
from veizik_base.report import Reporter
from veizik_installer.machine import Gpu
from veizik_installer.store import hold

if TYPE_CHECKING:
    from veizik.api.calls import Llama

_UNCHECKED_FILES = ("model_path", "lora_path", "lora_base")
_NEED_EVERY_ROW = ("logits_all", "embedding", "draft_model")
_DEVICE_OPTIONS = ("main_gpu", "split_mode", "tensor_split")
_LIMITS = {"n_ctx": 1 << 24, "n_threads": MAX_THREADS, "n_batch": 1 << 24, "n_ubatch": 1 << 24}
_LOG = logging.getLogger("veizik")
_LOADING = threading.Lock()
# The bindings import parts of themselves late, so their pack is kept until the process ends.
_HELD: dict[Path, object] = {}


def load(
    model: str,
    *,
    weights: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    **options: Any,
) -> Llama:
    """Check the engine, the licence and the weights, and return a `llama_cpp.Llama`.

    `model`, `weights` and `mode` are those of `veizik run`. Any other keyword goes to `Llama`, in
    place of the value chosen for this machine. Every failure is a `VeizikError`. An embedding
    model is loaded ready for `Llama.embed`.

    Call it before anything imports `llama_cpp`; from then on, that name is the pack's copy.
    """
    site = Site.locate()
    return load_at(site, LoggingReporter(site, log=_LOG.log), model, weights, mode, options)


def load_at(
    site: Site,
    reporter: Reporter,
    model: str,
    weights: str | os.PathLike[str] | None,
    mode: str | None,
    options: dict[str, Any],
) -> Llama:
    if options.get("n_threads") == -1:  # This is a common way to ask for the default.
        del options["n_threads"]
    _check_arguments(model, weights, mode, options)
    path = None if weights is None else Path(weights)
    request = ModelRequest(
        model, path, mode, kind=None, use_settings=True, check_options=_refuse_reranker
    )
    with documented_errors(site, f"load {model}"), _LOADING:
        verified = verified_model(site, request, reporter)
        installed = verified.engine.installed
        if installed.path not in _HELD:
            _HELD[installed.path] = hold(installed), hold_against_writing(installed.path)
        layers = options.get("n_gpu_layers")  # It overrides `gpu` in config.toml.
        choice = None if layers is None else "all" if layers else "none"
        machine = devices.probe(verified.engine, verified.site, choice)
        requested = _load_options(verified, options, machine)
        placement = place(verified.weights.header, verified.mode, requested, machine)
        if machine.gpus and _asks_for_more_layers(options, placement):
            # The caller overrules the plan, and gets all the room that the engine can use.
            placement = replace(placement, gpus=machine.choose_gpus("all"), notes=())
        for note in placement.notes:
            reporter.note(note)
        return _construct(verified, requested, placement, options)


def _refuse_reranker(model: Model) -> None:
    if model.kind not in (CHAT, EMBEDDING):  # Llama has no method that scores a pair of texts.
        require_kind(model.key, model.kind, EMBEDDING)


def _check_arguments(
    model: object, weights: object, mode: object, options: Mapping[str, Any]
) -> None:
    example = 'For example: veizik.load("qwen35_9b", weights="model.gguf", mode="fast", n_ctx=8192)'
    if not (
        isinstance(model, str)
        and isinstance(mode, str | None)
        and isinstance(weights, str | os.PathLike | None)
    ):
        raise UsageError("The model and the mode must be text, and the weights a path.", example)
    for name in _UNCHECKED_FILES:
        if options.get(name) is not None:
            raise UsageError(
                f"{name} would load weights that have not been checked.",
                "Pass weights=PATH. For an adapter: veizik import NAME PATH --base MODEL",
            )
    for name, most in _LIMITS.items():
        value = options.get(name)
        if value is not None and not (isinstance(value, int) and 0 <= value <= most):
            raise UsageError(f"{name} must be a whole number from 0 to {most}.", example)


def _load_options(
    verified: VerifiedModel, options: Mapping[str, Any], machine: Machine
) -> LoadOptions:
    longest, context = longest_context(verified), options.get("n_ctx")
    usual = min(verified.settings.context or DEFAULT_CONTEXT, longest)
    wanted = LoadOptions(
        context=usual if context is None else context or longest,
        threads=options.get("n_threads"),
        micro_batch=options.get("n_ubatch"),
        gpu="none" if options.get("n_gpu_layers") == 0 else None,
        cpu_expert_layers=0,  # Llama can move only whole layers to the CPU.
    )
    return replace(apply_settings(verified, wanted, machine), unified_memory=False)


def _asks_for_more_layers(options: Mapping[str, Any], placement: Placement) -> bool:
    """Return True if `n_gpu_layers` takes in layers that the plan leaves on the CPU. -1 is all."""
    asked = options.get("n_gpu_layers")
    if "CPU" not in placement.devices or not isinstance(asked, int):
        return False
    return asked < 0 or asked > placement.gpu_layers


def _construct(
    verified: VerifiedModel,
    requested: LoadOptions,
    placement: Placement,
    options: Mapping[str, Any],
) -> Llama:
    if placement.gpus:
        # The engine must number the GPUs here as it did when it was asked for them.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    switches = dict(each for gpu in placement.gpus for each in dict(gpu.variables).items())
    bindings = import_from(verified.engine.bindings, verified.engine.binaries, switches)
    cache_type = getattr(bindings, f"GGML_TYPE_{verified.mode.kv_type.upper()}")
    chosen = {
        "n_ctx": requested.context,
        "n_threads": placement.threads,
        "n_threads_batch": placement.threads,
        "n_batch": placement.micro_batch,
        "n_ubatch": placement.micro_batch,
        "n_gpu_layers": placement.gpu_layers,
        "type_k": cache_type,
        "type_v": cache_type,
        # A mapped file that is cut short would kill the caller's process with SIGBUS.
        "use_mmap": placement.mapped and requested.allow_paging,
        "flash_attn": True,
        "verbose": False,
    }
    if pooling := pooling_of(verified.weights.header):
        # Llama cuts a text to n_batch, which must not be more than the model's positions.
        batch = min(placement.micro_batch, requested.context)
        chosen |= {"n_batch": batch, "n_ubatch": batch, "embedding": True}
        chosen["pooling_type"] = POOLING_TYPES[pooling]
    for adapter in verified.weights.adapter_files:
        chosen["lora_path"] = str(adapter.open_path)
    for_model: dict[str, object] = {"use_extra_bufts": placement.repack}
    # Left to itself, the engine takes every GPU, even one that is hidden or that it can't run on.
    if all(options.get(name) is None for name in _DEVICE_OPTIONS):
        named = _device_list(verified.engine.binaries, placement.gpus)
        for_model["devices"] = ctypes.addressof(named)
    chosen |= {name: value for name, value in options.items() if value is not None}
    # Left at 0, the engine reserves a row of logits for each token of a batch, and not one in all.
    rows = 0 if any(chosen.get(name) for name in _NEED_EVERY_ROW) else 1
    try:
        with (
            _defaults(bindings, "llama_model_default_params", **for_model),
            _defaults(bindings, "llama_context_default_params", n_outputs_max=rows),
            verified.weights.unchanged(),
            _path_to(verified.weights) as path,
        ):
            llama: Llama = bindings.Llama(str(path), **chosen)
    except (TypeError, ctypes.ArgumentError) as cause:
        raise UsageError(f"Llama refused an option: {cause}.", "Check their types.") from cause
    except (ValueError, RuntimeError, MemoryError) as cause:
        raise MachineError(
            f"The engine could not load {verified.model.key}: {cause}.",
            "Pass verbose=True to see why. A smaller n_ctx needs less memory.",
        ) from cause
    own_format = bool(options.get("chat_format") or options.get("chat_handler"))
    attach(llama, verified, bindings, own_format=own_format)
    llama.model_path = str(verified.weights.model.path)  # Each completion names it.
    llama._stack.callback(verified.weights.close)  # `Llama.close` unwinds this stack.
    return llama


@contextmanager
def _path_to(weights: Weights) -> Iterator[Path]:
    """Yield a path to the checked files. Only a split model needs a folder to write in."""
    if weights.model.split:
        with tempfile.TemporaryDirectory(prefix="veizik-") as folder:
            yield link_all(Path(folder), by_name(weights.model_files))
    else:
        yield weights.model_files[0].open_path


@contextmanager
def _defaults(bindings: ModuleType, function: str, **values: object) -> Iterator[None]:
    """Change the engine's default parameters, for those that Llama has no option for."""
    usual = getattr(bindings.llama_cpp, function)

    def changed() -> Any:
        parameters = usual()
        for name, value in values.items():
            setattr(parameters, name, value)
        return parameters

    setattr(bindings.llama_cpp, function, changed)
    try:
        yield
    finally:
        setattr(bindings.llama_cpp, function, usual)


def _device_list(binaries: Path, gpus: Sequence[Gpu]) -> ctypes.Array[ctypes.c_void_p]:
    """Return these GPUs as the engine takes them, once `import_from` has loaded it.

    This process may number them differently from the engine that listed them, as when a Vulkan
    layer puts a laptop's integrated GPU first. So a GPU's name counts for more than its number.
    """
    ggml, base = (
        ctypes.CDLL(str(next(binaries.glob(f"{HERE.library(name)}*"))))
        for name in ("ggml", "ggml-base")
    )
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    base.ggml_backend_dev_name.restype = base.ggml_backend_dev_description.restype = ctypes.c_char_p
    left = {}
    for number in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(number)))
        name = base.ggml_backend_dev_description(device).decode(errors="replace")
        left[base.ggml_backend_dev_name(device).decode()] = name, device
    found = []
    for gpu in gpus:
        alike = [handle for handle, (name, _) in left.items() if name == gpu.name]
        handle = alike[0] if alike and gpu.handle not in alike else gpu.handle
        if handle not in left:
            raise MachineError(
                f"In this process the engine does not find {gpu.name}.",
                "Set the GPU's variables before Python starts, or pass n_gpu_layers=0.",
            )
        found.append(left.pop(handle)[1])
    return (ctypes.c_void_p * (len(found) + 1))(*found)
