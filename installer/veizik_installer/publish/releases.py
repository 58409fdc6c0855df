"""Decides how a release or a promotion changes the index. Nothing here reads or writes a file."""

from collections.abc import Sequence
from itertools import count
from typing import TypeVar

from msgspec.structs import replace

from veizik_base.errors import UsageError
from veizik_base.report import Reporter
from veizik_installer.index import Index, IndexEntry, ModelEntry
from veizik_installer.machine import version_key
from veizik_installer.store import STABLE

Entry = TypeVar("Entry", IndexEntry, ModelEntry)


def with_channels(entry: Entry, *more: str) -> Entry:
    return replace(entry, channels=tuple(sorted({*entry.channels, *more})))


def with_released(
    index: Index,
    packs: Sequence[IndexEntry],
    models: Sequence[ModelEntry],
    channel: str,
    taken_tags: set[str],
) -> Index:
    """Add packs and models to a channel. Raises UsageError if that would make a beta stable."""
    packs = [replace(entry, channels=(channel,)) for entry in packs]
    for entry in packs:
        version, client = entry.pack.version, entry.pack.is_client
        released = index.clients if client else index.packs
        others = {name for it in released if it.pack.version == version for name in it.channels}
        if STABLE in entry.channels and others and STABLE not in others:
            kind, promote = ("Client", "promote --client") if client else ("Engine", "promote")
            raise UsageError(
                f"{kind} {version} is in the channel {min(others)}, and not yet stable.",
                f"Add --channel {min(others)}, or run `veizik publish {promote} {version}` first.",
            )
    tagged = [replace(entry, tag=_free_tag(entry.tag, taken_tags)) for entry in packs]
    added = [replace(entry, channels=(channel,)) for entry in models]
    return replace(
        index,
        packs=(*index.packs, *(it for it in tagged if not it.pack.is_client)),
        clients=(*index.clients, *(it for it in tagged if it.pack.is_client)),
        models=(*index.models, *added),
    )


def refuse_unseen_privacy(ours: Index, merged: Index, waiting: Sequence[ModelEntry]) -> None:
    """Refuse public weights if another copy of the state has meanwhile made the model private."""
    public = {entry.key for entry in waiting if not entry.private}
    for it in merged.models:
        if it.private and it.key in public and not ours.find_model(it.key, it.version):
            raise UsageError(
                f"{it.label} is private, but this state has not seen it, and would go public.",
                "Run `veizik publish refresh`, then add it again with --private or --public.",
            )


def with_promoted(index: Index, key: str | None, version: str, channel: str) -> Index:
    """Add a version of the model `key`, or else of the engine, to a channel."""
    if key is None:
        packs = [it for it in index.offered if it.pack.version == version]
        return replace(index, packs=_promoted(index.packs, packs, f"Engine {version}", channel))
    models = [it for it in index.offered_models if (it.key, it.version) == (key, version)]
    return replace(index, models=_promoted(index.models, models, f"{key} {version}", channel))


def with_promoted_client(index: Index, version: str, channel: str) -> Index:
    clients = [it for it in index.offered_clients if it.pack.version == version]
    return replace(index, clients=_promoted(index.clients, clients, f"Client {version}", channel))


def _promoted(
    entries: Sequence[Entry], chosen: Sequence[Entry], label: str, channel: str
) -> tuple[Entry, ...]:
    if not chosen:
        raise UsageError(
            f"{label} has not been released, or has been withdrawn.",
            "`veizik publish status` lists the versions.",
        )
    return tuple(with_channels(it, channel) if it in chosen else it for it in entries)


def warn_of_missing_engines(index: Index, reporter: Reporter) -> None:
    for model in index.offered_models:
        for channel in model.channels:
            engines = (version_key(it.pack.version) for it in index.in_channel(channel).offered)
            if all(engine < version_key(model.min_engine) for engine in engines):
                reporter.warn(
                    f"{model.label} needs engine {model.min_engine} or later, and the channel "
                    f"{channel} has none."
                )


def _free_tag(tag: str, taken: set[str]) -> str:
    """Return `tag`, with a number added if it is taken, as by another back end of that version."""
    return next(it for n in count(1) if (it := tag if n == 1 else f"{tag}-{n}") not in taken)
