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
        version = entry.pack.version
        others = {name for it in index.packs if it.pack.version == version for name in it.channels}
        if STABLE in entry.channels and others and STABLE not in others:
            raise UsageError(
                f"Engine {version} is in the channel {min(others)}, and not yet stable.",
                f"Add --channel {min(others)}, or run `veizik publish promote {version}` first.",
            )
    tagged = [replace(entry, tag=_free_tag(entry.tag, taken_tags)) for entry in packs]
    added = [replace(entry, channels=(channel,)) for entry in models]
    return replace(index, packs=(*index.packs, *tagged), models=(*index.models, *added))


def with_promoted(index: Index, key: str | None, version: str, channel: str) -> Index:
    packs = [it for it in index.offered if key is None and it.pack.version == version]
    models = [it for it in index.offered_models if (it.key, it.version) == (key, version)]
    if not packs and not models:
        raise UsageError(
            f"{key or 'Engine'} {version} has not been released, or has been withdrawn.",
            "`veizik publish status` lists the versions.",
        )
    return replace(
        index,
        packs=tuple(with_channels(it, channel) if it in packs else it for it in index.packs),
        models=tuple(with_channels(it, channel) if it in models else it for it in index.models),
    )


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
