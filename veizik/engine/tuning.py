"""Stores and applies the settings that `tune` found. Every start imports this module."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field

from veizik.engine.memory.placement import LoadOptions, Machine, Placement, place
from veizik.guard.verify import VerifiedModel
from veizik.site import Site
from veizik.site.config import MAX_THREADS
from veizik_base.errors import MachineError, VeizikError
from veizik_base.platform.layouts import HERE
from veizik_base.platform.machine import cpu_name
from veizik_base.records import RecordFormat
from veizik_base.report import list_values
from veizik_base.schema import Schema

_LOG = logging.getLogger(__name__)
_Count = Annotated[int, Meta(ge=0, le=1 << 16)]


@dataclass(frozen=True)
class TunedValues:
    """The values that tuning can change. None leaves that choice to the placement."""

    threads: Annotated[int, Meta(ge=0, le=MAX_THREADS)] | None = None
    micro_batch: _Count | None = None
    cpu_expert_layers: _Count | None = None
    gpu: _Count | None = None  # the number of an integrated GPU that beat the CPU

    def fill(self, load: LoadOptions) -> LoadOptions:
        """Return `load` with these values wherever it has none of its own."""
        # The experts were placed to leave room for that micro-batch, so the two go together.
        if load.micro_batch is None:
            load = replace(load, micro_batch=self.micro_batch)
            if load.cpu_expert_layers is None:
                load = replace(load, cpu_expert_layers=self.cpu_expert_layers)
        gpu = self.gpu if load.gpu is None else load.gpu
        return replace(load, threads=load.threads or self.threads, gpu=gpu)


class _Conditions(Schema, frozen=True, kw_only=True):
    engine_sha256: str
    weights_sha256: str
    gpu: str | None = None
    unified_memory: bool


class _Tuning(Schema, frozen=True):
    conditions: _Conditions = field(name="for")
    setting: TunedValues = TunedValues()
    evidence: dict[str, Any] = field(default_factory=dict)


_FORMAT = RecordFormat(_Tuning)


def apply(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> LoadOptions:
    """Fill in config.toml's GPU, and the stored tuning. `gpu` stays None only if nobody chose."""
    load = replace(load, gpu=machine.or_configured(load.gpu))
    filled = _with_tuning(verified, load, machine)
    return load if filled == load else replace(filled, tuned=True)


def _with_tuning(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> LoadOptions:
    """Fill `load` from the stored tuning, as far as this job and today's free memory allow.

    A tuning is only ever an improvement, so one that is damaged or out of date is passed over.
    """
    if not _folder(verified.site, verified.model.key).is_dir():
        return load
    with suppress(VeizikError):
        usual = try_place(verified, load, machine)
        if usual and (setting := stored(verified, machine, usual)):
            for part in (setting, replace(setting, cpu_expert_layers=None)):
                if fits_without_loss(try_place(verified, part.fill(load), machine), usual):
                    _LOG.debug("Using the stored tuning: %s.", list_values(vars(part)))
                    return part.fill(load)
            _LOG.debug("Only the tuned thread count is used, since the rest does not fit now.")
            return TunedValues(setting.threads).fill(load)
    return load


def try_place(verified: VerifiedModel, load: LoadOptions, machine: Machine) -> Placement | None:
    try:
        return place(verified.weights.header, verified.mode, load, machine)
    except MachineError:
        return None


def fits_without_loss(tuned: Placement | None, usual: Placement) -> bool:
    """Return whether `tuned` fits without giving up anything that `usual` has."""
    return (
        tuned is not None
        and tuned.gpu_layers >= usual.gpu_layers
        and tuned.repack >= usual.repack
        and len(tuned.notes) <= len(usual.notes)
    )


def store(
    verified: VerifiedModel,
    machine: Machine,
    usual: Placement,
    setting: TunedValues,
    evidence: Mapping[str, object],
) -> Path:
    path = _path(verified, machine)
    _FORMAT.write(path, _Tuning(_conditions(verified, usual), setting, dict(evidence)))
    return path


def stored(verified: VerifiedModel, machine: Machine, usual: Placement) -> TunedValues | None:
    try:
        tuning = _FORMAT.read(_path(verified, machine))
    except VeizikError as error:
        _LOG.debug("The stored tuning is not used: %s", error.message)
        return None
    if tuning and tuning.conditions != _conditions(verified, usual):
        _LOG.debug("The stored tuning is for another engine, weights file or GPU.")
        return None
    return tuning.setting if tuning else None


def reset(site: Site, model: str, machine: Machine, mode: str | None) -> list[str]:
    """Remove this machine's tunings of a model, and return their modes."""
    prefix = f"{_machine_id(machine)}-"
    paths = sorted(_folder(site, model).glob(f"{prefix}{mode or '*'}.json"))
    for path in paths:
        path.unlink(missing_ok=True)
    return [path.stem.removeprefix(prefix) for path in paths]


def _conditions(verified: VerifiedModel, usual: Placement) -> _Conditions:
    return _Conditions(
        engine_sha256=verified.engine.sha256,
        weights_sha256=verified.weights.sha256,
        gpu=",".join(gpu.identity for gpu in usual.gpus) or None,
        unified_memory=verified.config.unified_memory,
    )


def _machine_id(machine: Machine) -> str:
    """Identify the hardware, since machines can share a home and a container's cores can vary."""
    gpus = sorted(gpu.identity for gpu in (*machine.gpus, *machine.unusable))
    parts = [cpu_name(), str(machine.threads), *gpus]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _folder(site: Site, model: str) -> Path:
    return site.state / "tuning" / HERE.file_name(model)


def _path(verified: VerifiedModel, machine: Machine) -> Path:
    name = f"{_machine_id(machine)}-{verified.mode.name}.json"
    return _folder(verified.site, verified.model.key) / name
