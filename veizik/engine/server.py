"""Runs llama-server, whose address is in its private folder."""

import logging
import os
import shutil
import threading
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from veizik.engine import devices, launch, tuning
from veizik.engine.client import Client, LoadedEngine
from veizik.engine.launch import LaunchOptions
from veizik.engine.loading import start_and_load
from veizik.engine.memory.placement import LoadOptions, Machine, place
from veizik.guard.verify import VerifiedModel
from veizik.model.context import require_trained_context, trained_context
from veizik.model.templates import template_digest
from veizik.site.confinement import confinement
from veizik_base.errors import MachineError, VeizikError
from veizik_base.hints import sentences
from veizik_base.platform.accounts import ADMINISTRATORS_ROOT
from veizik_base.platform.child import Child
from veizik_base.platform.contention import is_contended, keep_on_free_cpus, unbind_other_threads
from veizik_base.platform.open_files import engine_can_open
from veizik_base.report import SILENT, Reporter
from veizik_installer.backends import CUDA
from veizik_installer.store import hold

_LOG = logging.getLogger(__name__)
# The one place that llama-server reads settings from, whatever its environment says.
SYSTEM_CONFIG = ADMINISTRATORS_ROOT / "etc/llama.cpp/config.ini"
_SECONDS_BETWEEN_PINGS = 2
_FROZEN_SECONDS = 10
_NO_OPTIONS = LaunchOptions()
_MAY_BE_THE_SANDBOX = (
    "The GPU's driver may need more than the sandbox allows. "
    "If you trust the weights, try `sandbox = false` in config.toml."
)


def check_system_config() -> None:
    if SYSTEM_CONFIG.exists():
        raise MachineError(
            f"{SYSTEM_CONFIG} exists, and would change the engine's settings unchecked.",
            "Move or delete that file.",
        )


def machine_for(verified: VerifiedModel, load: LoadOptions) -> Machine:
    """Describe this machine as it is at this moment, with the GPUs that the engine can use."""
    return devices.probe(verified.engine, verified.site, load.gpu)


def apply_settings(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> LoadOptions:
    """Fill in what the command's flags left open: from config.toml, then from `tune`'s result."""
    return tuning.apply(verified, configured(verified, load), machine)


def configured(verified: VerifiedModel, load: LoadOptions) -> LoadOptions:
    """Fill in what the command left open, from the user's settings and the weights."""
    config, projector = verified.config, verified.weights.projector
    return replace(
        load,
        threads=load.threads or config.threads,
        projector_bytes=projector.size if projector else 0,
        unified_memory=config.unified_memory
        and verified.engine.installed.pack.backend == CUDA.name,
        allow_paging=config.weights_check == "quick",
    )


def longest_context(verified: VerifiedModel) -> int:
    return trained_context(verified.weights.header)


def require_context(verified: VerifiedModel, context: int) -> None:
    require_trained_context(verified.weights.header, context)


class Server(Client):
    """A llama-server that has loaded its model. Close it, or use it in a `with` block.

    Loading and every request raise WeightsChangedError once a weights file has changed.
    """

    def __init__(
        self,
        verified: VerifiedModel,
        load: LoadOptions,
        options: LaunchOptions = _NO_OPTIONS,
        reporter: Reporter = SILENT,
        reserved: int = 0,  # free bytes that other models have been promised
    ) -> None:
        check_system_config()
        self.verified, self._options, self._reporter = verified, options, reporter
        load = replace(load, image_pixels=options.image_pixels)
        self._place(load, reserved)
        try:
            self._start()
        except MachineError as failure:
            if not self.placement.gpus:
                raise
            devices.forget(verified.site)  # The remembered list of GPUs may be the cause.
            if verified.config.sandbox:
                failure.hint = sentences(failure.hint, _MAY_BE_THE_SANDBOX)
            chosen = self.load_options.gpu is not None or self.load_options.tuned
            # The user is told of a move to the CPU, so a measurement, which is silent, makes none.
            if chosen or reporter is SILENT:
                raise
            gpus = " and ".join(gpu.name for gpu in self.placement.gpus)
            try:
                self._place(replace(load, gpu="none"), reserved)
            except MachineError:
                raise failure from None
            moved = f"{gpus} failed to load the model, so it runs on the CPU."
            reporter.warn(sentences(moved, failure.message, failure.hint, separator="\n"))
            self._start()

    def _place(self, load: LoadOptions, reserved: int) -> None:
        verified = self.verified
        machine = machine_for(verified, load).without(reserved)
        self.load_options = load = apply_settings(verified, load, machine)
        self.placement = place(verified.weights.header, verified.mode, load, machine)
        for note in self.placement.notes:
            self._reporter.note(note)

    def _start(self) -> None:
        verified, placement, options = self.verified, self.placement, self._options
        # Fewer threads would round differently, and so change the text. On a busy machine the same
        # threads take turns on the free processors instead, and sleep while they wait.
        threads = placement.threads
        adapts = threads > 1 and "CPU" in placement.devices and options.suit_load
        contended = adapts and is_contended(threads)
        settings = launch.environment(verified, self.load_options, placement, contended=contended)
        access = launch.access(verified, placement, options, settings)
        self.child = Child(confinement(verified.site, access))
        super().__init__(self.child.folder / "engine.sock", self.child)
        self._descriptors = ExitStack()

        def meanwhile() -> None:
            if contended:
                _LOG.debug("Other programs are busy, so the engine's threads share processors.")
                arguments = (self.child.pid, threads, self.child.ended)
                threading.Thread(target=keep_on_free_cpus, args=arguments, daemon=True).start()

        try:
            self._descriptors.callback(os.close, hold(verified.engine.installed))
            with verified.weights.unchanged():
                command = [
                    str(verified.engine.server),
                    *launch.give_weights(self.child, verified.weights),
                    *launch.give_template(self.child, verified.model),
                    *launch.arguments(verified, self.load_options, placement, options),
                ]
                start_and_load(
                    self.child, self.socket, command, settings, meanwhile, options.on_line
                )
        except BaseException:
            self.close()
            raise
        if not contended:
            unbind_other_threads(self.child.pid)
        threading.Thread(target=self._ping, daemon=True).start()

    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        with self.verified.weights.unchanged():
            return super().call(path, body)

    def stream(self, path: str, body: Mapping[str, object]) -> Generator[Any, None, None]:
        weights = self.verified.weights
        with weights.unchanged(), closing(super().stream(path, body)) as events:
            for event in events:
                weights.require_unchanged()
                yield event

    def save_state(self, path: Path) -> int:
        """Write the state to a file in `slot_folder`, and return the size that it should have."""
        size = int(self.call("/slots/0?action=save", {"filename": path.name})["n_written"])
        if not engine_can_open(path.parent):
            shutil.move(self.child.folder / path.name, path)
        return size

    def restore_state(self, path: Path) -> None:
        if not engine_can_open(path.parent):
            shutil.copyfile(path, self.child.folder / path.name)
        self.call("/slots/0?action=restore", {"filename": path.name})

    def _ping(self) -> None:
        """Keep asking for an answer, which tells an idle engine from a frozen one."""
        while not self.child.ended.wait(_SECONDS_BETWEEN_PINGS):
            with suppress(VeizikError):
                super().call("/health")
                self.child.note_activity()

    @property
    def frozen(self) -> bool:
        """Whether the engine neither answers nor works. One that is only busy is not frozen."""
        return self.child.idle_seconds >= _FROZEN_SECONDS

    def describe(self) -> LoadedEngine:
        verified, weights = self.verified, self.verified.weights
        return LoadedEngine(
            socket=str(self.socket),
            model=verified.model.key,
            mode=verified.mode.name,
            context=self.load_options.context,
            placement=self.placement.description,
            vision=weights.projector is not None,
            weights_sha256=weights.model.sha256,
            adapter_sha256=weights.adapter.sha256 if weights.adapter else "",
            weights_type=weights.model.type,
            engine_sha256=verified.engine.sha256,
            template_sha256=template_digest(verified.model),
        )

    def close(self) -> None:
        self.child.close()
        self._descriptors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
