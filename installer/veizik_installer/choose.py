"""Chooses the pack that suits this machine, and says why."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from veizik_base.errors import MachineError, UnavailableError, UsageError
from veizik_base.hints import Hint, InstallCommand, NotInClient, ask_vendor
from veizik_base.platform import libraries
from veizik_base.platform.machine import platform_name
from veizik_installer import machine
from veizik_installer.backends import BACKENDS, idle_nvidia
from veizik_installer.index import Index, IndexEntry
from veizik_installer.slots import VersionId, Withdrawals
from veizik_manifests.manifest import PackId

_LOG = logging.getLogger(__name__)
_MAX_LISTED = 8
_ASK_FOR_CUDA = ask_vendor("ask the publisher for a CUDA pack that suits it.")


@dataclass(frozen=True)
class Choice:
    entry: IndexEntry
    reason: str
    warnings: tuple[str, ...]


def label(pack: PackId) -> str:
    return f"{pack.version} ({pack.backend})"


def choose(
    index: Index, *, version: str | None = None, backend: str | None = None, prefer: str = ""
) -> Choice:
    """Choose the newest pack that runs here, of the back end `prefer` if there is one.

    Otherwise a GPU pack wins if it would use the GPU, and CUDA before Vulkan. Raises MachineError
    if no pack can run.
    """
    wanted = _matching(index, version, backend)
    blocked = {entry: _obstacles(entry) for entry in wanted}
    runnable = [entry for entry in wanted if not blocked[entry]]
    if not runnable:
        lines = [f"\n  {label(it.pack)}: {'; '.join(blocked[it])}" for it in wanted[:_MAX_LISTED]]
        raise MachineError(
            f"No pack can run on this machine, so none was downloaded:{''.join(lines)}",
            _library_advice(wanted)
            or ask_vendor(
                "Ask the publisher for one that suits it",
                NotInClient(" (`veizik publish pack --portable` runs on any x86-64 CPU)"),
                ".",
            ),
        )
    for entry in filter(blocked.get, wanted):
        _LOG.debug("Skipped engine %s, because %s.", label(entry.pack), "; ".join(blocked[entry]))
    kinds = {(entry.pack.backend, entry.requires) for entry in runnable}
    surveys = {(name, requires): BACKENDS[name].survey(requires) for name, requires in kinds}
    found = {entry: surveys[entry.pack.backend, entry.requires] for entry in runnable}

    def rank(entry: IndexEntry) -> tuple[bool, int]:
        fit = 0 if found[entry].obstacle else BACKENDS[entry.pack.backend].rank
        return entry.pack.backend == prefer, fit

    best = max(runnable, key=rank)  # A tie goes to the first, which is the newest.
    warnings = [
        f"{label(entry.pack)} is newer but does not suit this machine: "
        f"{'; '.join(blocked[entry]) or found[entry].obstacle}."
        for entry in wanted[: wanted.index(best)]
        if (entry.pack.backend, entry.pack.platform) == (best.pack.backend, best.pack.platform)
    ][:1]
    newer = wanted[: wanted.index(best)]
    if advice := _library_advice([it for it in newer if it.pack.backend == best.pack.backend]):
        warnings.append(advice)
    other = ""
    reason = "the version asked for" if version else "the newest that runs here"
    if not BACKENDS[best.pack.backend].uses_gpu:
        if unused := max(
            (it for it in runnable if BACKENDS[it.pack.backend].uses_gpu), key=rank, default=None
        ):
            why = found[unused].obstacle or "the installed one is for the CPU; see --backend"
            reason += f"; not the {unused.pack.backend} pack, because {why}"
        elif advice := _library_advice(
            [it for it in wanted if it.pack.backend != best.pack.backend]
        ):
            other = f" {advice}"
    elif found[best].obstacle:
        warnings.append(f"This pack will run on the CPU: {found[best].obstacle}.")
    else:
        reason += f", with code for the {' and '.join(dict.fromkeys(found[best].gpus))}"
    if not backend and not prefer and (idle := idle_nvidia(found[best].gpus, _ASK_FOR_CUDA)):
        warnings.append(idle)
    return Choice(
        best, f"Chose {label(best.pack)} for {best.pack.platform}: {reason}.{other}", (*warnings,)
    )


def newest_client(index: Index) -> IndexEntry | None:
    """Return the newest client on offer that runs here."""
    runnable = [
        entry
        for entry in index.offered_clients
        if entry.pack.platform == platform_name() and not machine.obstacles(entry.requires)
    ]
    return max(runnable, key=lambda it: machine.version_key(it.pack.version), default=None)


def replaces(offered: VersionId, current: VersionId, withdrawals: Withdrawals) -> bool:
    """Return whether `update` would install `offered`: it is newer, or `current` is withdrawn."""
    newer = machine.version_key(offered.version) > machine.version_key(current.version)
    return newer or bool(withdrawals.reason(current))


def _matching(index: Index, version: str | None, backend: str | None) -> list[IndexEntry]:
    """Return the packs on offer that match, newest first. Raises an error if there are none."""
    if version in index.withdrawn:
        raise UnavailableError(
            f"The publisher has withdrawn engine {version}.", "Leave out --version for the newest."
        )
    offered = sorted(
        index.offered, key=lambda it: machine.version_key(it.pack.version), reverse=True
    )
    if not offered:
        raise UnavailableError(
            "The publisher offers no engine at present.", ask_vendor("Ask the publisher.")
        )
    wanted = [
        entry
        for entry in offered
        if version in (None, entry.pack.version) and backend in (None, entry.pack.backend)
    ]
    if not wanted:
        names = list(dict.fromkeys(label(entry.pack) for entry in offered))
        raise UsageError(
            f"The publisher offers no engine {' '.join(filter(None, (version, backend)))}.",
            Hint(
                InstallCommand("install --version"),
                f" can choose: {', '.join(names[:_MAX_LISTED])}.",
            ),
        )
    return wanted


def _library_advice(entries: list[IndexEntry]) -> str:
    """Say what to install for a pack that lacks nothing but libraries, if there is one."""
    fixable = [
        (entry.pack, lacking)
        for entry in entries
        if (lacking := libraries.missing(entry.requires.libraries))
        and not _obstacles(replace(entry, requires=replace(entry.requires, libraries=())))
    ]
    if not fixable:
        return ""
    pack, lacking = min(fixable, key=lambda it: len(it[1]))
    how = libraries.how_to_install(lacking)
    return f"To use {label(pack)}, install {' and '.join(lacking)}.\n{how}"


def _obstacles(entry: IndexEntry) -> list[str]:
    if entry.pack.platform != platform_name():
        return [f"it is for {entry.pack.platform}, and this is {platform_name()}"]
    if entry.pack.backend not in BACKENDS:
        return ["its back end needs a newer veizik"]
    return machine.obstacles(entry.requires)
