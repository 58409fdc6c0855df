"""Which of a publisher's packs suits this machine, and why."""

from __future__ import annotations

from dataclasses import dataclass

from veizik_installer import machine
from veizik_installer.index import Entry, Index
from veizik_manifests.errors import MachineError, UnavailableError, UsageError
from veizik_manifests.manifest import PackId

_CPU = "cpu"
_MOST_LISTED = 8


@dataclass(frozen=True)
class Choice:
    entry: Entry
    reason: str
    warnings: tuple[str, ...]


def label(pack: PackId) -> str:
    return f"{pack.version} ({pack.backend})"


def choose(
    index: Index, *, version: str | None = None, backend: str | None = None, prefer: str = ""
) -> Choice:
    """The newest pack that runs here, of the back end `prefer` or else of the one that is best."""
    wanted = _wanted(index, version, backend)
    blocked = {entry: _obstacles(entry) for entry in wanted}
    runnable = [entry for entry in wanted if not blocked[entry]]
    if not runnable:
        lines = [f"\n  {label(it.pack)}: {'; '.join(blocked[it])}" for it in wanted[:_MOST_LISTED]]
        raise MachineError(
            f"No pack can run on this machine, so none was downloaded:{''.join(lines)}",
            "Ask the publisher for one that suits it (`veizik publish pack --portable` runs on "
            "any x86-64 CPU).",
        )
    needs = {entry.requires for entry in runnable if entry.pack.backend != _CPU}
    idle = {requires: "; ".join(machine.gpu_obstacles(requires)) for requires in needs}

    def rank(entry: Entry) -> tuple[bool, int]:
        fit = 1 if entry.pack.backend == _CPU else 0 if idle[entry.requires] else 2
        return entry.pack.backend == prefer, fit

    best = max(runnable, key=rank)  # The first of equals, which is the newest.
    warnings = [
        f"{label(entry.pack)} is newer but does not suit this machine: "
        f"{'; '.join(blocked[entry]) or idle[entry.requires]}."
        for entry in wanted[: wanted.index(best)]
        if (entry.pack.backend, entry.pack.platform) == (best.pack.backend, best.pack.platform)
    ][:1]
    reason = "the version asked for" if version else "the newest that runs here"
    if best.pack.backend == _CPU:
        unused = next((it for it in runnable if it.pack.backend != _CPU), None)
        if unused:
            why = idle[unused.requires] or "the installed one is for the CPU; see --backend"
            reason += f"; not the {unused.pack.backend} pack, because {why}"
    elif idle[best.requires]:
        warnings.append(f"This pack will run on the CPU: {idle[best.requires]}.")
    else:
        cards = [gpu.name for gpu in machine.gpus() if machine.has_code_for(best.requires, gpu)]
        reason += f", with code for the {' and '.join(dict.fromkeys(cards))}"
    return Choice(
        best, f"Chose {label(best.pack)} for {best.pack.platform}: {reason}.", (*warnings,)
    )


def _wanted(index: Index, version: str | None, backend: str | None) -> list[Entry]:
    """Newest first."""
    if version in index.withdrawn:
        raise UnavailableError(
            f"The publisher has withdrawn engine {version}.", "Leave out --version for the newest."
        )
    offered = sorted(index.offered, key=lambda it: machine.numbers(it.pack.version), reverse=True)
    if not offered:
        raise UnavailableError("The publisher offers no engine at present.", "Ask the publisher.")
    wanted = [
        entry
        for entry in offered
        if version in (None, entry.pack.version) and backend in (None, entry.pack.backend)
    ]
    if not wanted:
        names = list(dict.fromkeys(label(entry.pack) for entry in offered))
        raise UsageError(
            f"The publisher offers no engine {' '.join(filter(None, (version, backend)))}.",
            f"`veizik install --version` can choose: {', '.join(names[:_MOST_LISTED])}.",
        )
    return wanted


def _obstacles(entry: Entry) -> list[str]:
    if entry.pack.platform != machine.platform():
        return [f"it is for {entry.pack.platform}, and this is {machine.platform()}"]
    return machine.obstacles(entry.requires)
