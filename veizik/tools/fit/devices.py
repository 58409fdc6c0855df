"""Finds the device that `fit` is asked about: this machine, or a GPU by name."""

import logging
from dataclasses import replace

from veizik.engine import devices
from veizik.guard.engine import CheckedEngine, check_engine
from veizik.model.catalogue import BUNDLED_CATALOGUE, Catalogue, read_catalogue
from veizik.site import Site
from veizik.tools.fit.estimate import Hardware
from veizik.tools.fit.gpus import GIB, Card, bare_size, find_card, known_card, label
from veizik_base.errors import UnavailableError, UsageError
from veizik_base.platform.machine import cpu_name
from veizik_installer.backends import CUDA
from veizik_installer.machine import gpus

_LOG = logging.getLogger(__name__)
_GIGABYTE = 1e9


def catalogue_and_engine(site: Site) -> tuple[Catalogue, CheckedEngine | None]:
    """Return the installed engine and its catalogue, or with no engine the bundled catalogue."""
    try:
        engine = check_engine(site)
    except UnavailableError:
        _LOG.debug("No engine is installed, so the bundled catalogue is used.")
        return read_catalogue(BUNDLED_CATALOGUE), None
    return engine.catalogue, engine


def find_device(name: str | None, count: int, engine: CheckedEngine | None, site: Site) -> Hardware:
    """Find a device by "cpu", a GPU's index, a size or a card's name.

    With no name, return the device that a start would use. With no engine to ask, the GPUs are
    those of NVIDIA's driver.
    """
    typed = (name or "").strip().casefold()
    typed = "cpu" if typed == "none" else typed  # This is what `run --gpu` calls it.
    index = int(typed) if typed.isdecimal() and len(typed) <= 2 else None
    if name is not None and typed != "cpu" and index is None:
        if size := bare_size(name):
            return Hardware(f"{size} GiB GPU", size * GIB, None, count=count)
        return card_device(find_card(name), count)
    choice = "none" if typed == "cpu" else index
    if choice is None and site.config.gpu == "none":  # This holds with no engine too.
        choice = "none"
    machine = devices.probe(engine, site, choice) if engine else devices.host_only()
    # A GPU that is named by its number is looked for even if the installed engine is for the CPU.
    if choice != "none" and not machine.backend.uses_gpu and (index is not None or not engine):
        machine = replace(machine, backend=CUDA, gpus=[gpu for gpu in gpus() if gpu.memory_total])
    if chosen := machine.choose_gpus(choice):  # config.toml can name several.
        card, free = known_card(chosen[0].name), machine.free_memory(chosen)
        bandwidth = card.bandwidth * _GIGABYTE if card else None
        return Hardware(
            " and ".join(gpu.name for gpu in chosen),
            free.gpu or 0,
            bandwidth,
            count=count,
            host_memory=machine.memory,
            shares_memory=all(gpu.shares_memory for gpu in chosen),
            set_aside=free.set_aside,
        )
    if count > 1:
        raise UsageError("--gpu-count needs a GPU.", "Name one, as in `--gpu 4090`.")
    from veizik.tools.fit.bandwidth import measure_bandwidth

    bandwidth = measure_bandwidth(machine.threads, machine.memory)
    return Hardware(
        cpu_name(), machine.memory, bandwidth, is_gpu=False, cpu_flags=machine.cpu_flags
    )


def card_device(card: Card, count: int) -> Hardware:
    return Hardware(label(card), card.gibibytes * GIB, card.bandwidth * _GIGABYTE, count=count)
