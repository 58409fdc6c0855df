"""Chooses which of the available weights a mode runs on, or downloads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from veizik.library.originals import CHECKPOINT, PinnedWeights
from veizik.library.store import Derived
from veizik.model.modes import Mode

# Quantising weights that already have few bits loses far more than the new type alone would.
MIN_SOURCE_BITS = 8


@dataclass(frozen=True)
class Choice:
    original: PinnedWeights
    derived: Derived | None = None  # made from `original` earlier
    derive: str | None = None  # the type still to make from `original`
    exact: bool = True  # false when the mode falls back to another type


def bits(kind: str) -> int:
    """Return the bits per weight that a type's name states. A checkpoint ranks above every type."""
    found = re.search(r"\d+", kind)
    return 33 if kind == CHECKPOINT else int(found.group()) if found else 0


def choose(
    mode: Mode, originals: Sequence[PinnedWeights], derived: Sequence[Derived]
) -> Choice | None:
    """Choose the mode's own type, or else a source to derive it from, or else the nearest type.

    `originals` may include absent ones, since the files derived from them can still run.
    """
    models = {original.id: original for original in originals if original.role == "model"}
    ready = [(o, Choice(o)) for o in models.values() if o.present and o.type != CHECKPOINT]
    ready += [
        (made.file, Choice(models[made.source], made))
        for made in _current(derived, originals)
        if made.source in models and made.file.role == "model"
    ]
    if own := [pair for pair in ready if pair[0].type in mode.types]:
        return min(own, key=lambda pair: preference(mode, pair[0]))[1]
    source = finest([o for o in models.values() if o.present])
    if source and bits(source.type) >= bits(mode.types[0]):  # More bits would bring nothing back.
        return Choice(source, derive=mode.types[0])
    if not ready:
        return None
    _, closest = min(ready, key=lambda pair: _distance(mode, pair[0]))
    return Choice(closest.original, closest.derived, exact=False)


def as_given(originals: Sequence[PinnedWeights]) -> Choice | None:
    """Choose the user's own weights if they are one GGUF file, which then runs as it is."""
    models = [original for original in originals if original.role == "model"]
    single = len(models) == 1 and models[0].type != CHECKPOINT and models[0].present
    return Choice(models[0]) if single else None


def nearest(mode: Mode, originals: Sequence[PinnedWeights]) -> PinnedWeights | None:
    """Choose the mode's own type, or else the nearest."""
    models = [original for original in originals if original.role == "model"]
    return min(models, key=lambda o: (o.type not in mode.types, _distance(mode, o)), default=None)


def as_published(mode: Mode, originals: Sequence[PinnedWeights]) -> Choice | None:
    """Choose among a publisher's own files. With no mode named, they run as they were signed."""
    found = nearest(mode, [each for each in originals if each.packaged and each.present])
    return Choice(found) if found else None


def choose_download(mode: Mode, originals: Sequence[PinnedWeights]) -> PinnedWeights | None:
    """Choose the mode's own type, or else the smallest source for it, or else the nearest type."""
    models = [original for original in originals if original.role == "model"]
    if own := [original for original in models if original.type in mode.types]:
        return min(own, key=lambda original: preference(mode, original))
    if sources := [original for original in models if derivable(original)]:
        return min(sources, key=lambda original: original.size)
    return min(models, key=lambda original: _distance(mode, original), default=None)


def choose_projector(
    originals: Sequence[PinnedWeights], derived: Sequence[Derived]
) -> Choice | None:
    """Choose a ready projector, or else one derived earlier, or else a checkpoint to convert."""
    for original in originals:
        if original.role == "projector" and original.present:
            return Choice(original)
    for original in originals:
        for made in _current(derived, originals):
            if made.source == original.id and made.file.role == "projector":
                return Choice(original, made)
    for original in originals:
        if original.type == CHECKPOINT and original.present:
            return Choice(original, derive="f16")
    return None


def _current(derived: Sequence[Derived], originals: Sequence[PinnedWeights]) -> list[Derived]:
    """Leave out the files of an older converter, if their source is here to make them again."""
    return [
        made
        for made in derived
        if not any(o.id == made.source and made.outdated(o) and o.present for o in originals)
    ]


def preference(mode: Mode, file: PinnedWeights) -> tuple[bool, int]:
    """Return a sort key: files with an MTP layer only if the mode uses it, then its type order."""
    rank = mode.types.index(file.type) if file.type in mode.types else len(mode.types)
    return file.mtp != mode.speculate, rank


def _distance(mode: Mode, file: PinnedWeights) -> tuple[int, tuple[bool, int]]:
    return abs(bits(file.type) - bits(mode.types[0])), preference(mode, file)


def derivable(original: PinnedWeights) -> bool:
    return original.role == "model" and bits(original.type) >= MIN_SOURCE_BITS


def finest(originals: Sequence[PinnedWeights]) -> PinnedWeights | None:
    return max(filter(derivable, originals), key=lambda o: bits(o.type), default=None)
