"""Chooses the variant that a mode runs on, and the variants that it downloads.

Where a mode may be None, that means that the user named none. A vendor's model and a user's own
GGUF file then run as they are, and are not converted to the default mode's type.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from veizik.model.model import (
    ADAPTER,
    CHECKPOINT,
    Converted,
    Local,
    Model,
    Release,
    Variant,
    with_role,
)
from veizik.model.modes import MODES, Mode, mode_for

# Quantising weights that already have few bits loses far more than the new type alone would.
MIN_SOURCE_BITS = 8


class Choice(Struct, frozen=True):
    original: Variant
    converted: Converted | None = None  # made from `original` earlier
    convert_to: str | None = None  # the type still to make from `original`
    exact: bool = True  # false when the mode falls back to another type

    @property
    def variant(self) -> Variant:
        return self.converted or self.original


def bits(kind: str) -> int:
    """Return the bits per weight that a type's name states. A checkpoint ranks above every type."""
    found = re.search(r"\d+", kind)
    return 33 if kind == CHECKPOINT else int(found.group()) if found else 0


def choose_to_run(
    model: Model, converted: Sequence[Converted], mode: Mode | None, *, users_own: bool
) -> Choice | None:
    """Choose among the weights that are here. `users_own` says that the user chose the files."""
    originals, wanted = with_role("model", model.variants), mode_for(mode, model.kind)
    present = [each for each in originals if each.present]
    if mode is None and present:
        if users_own and len(originals) == 1 and originals[0].type != CHECKPOINT:
            return Choice(originals[0])
        if isinstance(model.source, Release) and present[0].type != CHECKPOINT:
            return Choice(_nearest(wanted, present))
    return choose(wanted, originals, converted)


def choose(
    mode: Mode, variants: Sequence[Variant], converted: Sequence[Converted]
) -> Choice | None:
    """Choose the mode's own type, or else a variant to convert to it, or else the nearest type.

    `variants` may include absent ones, since the files converted from them can still run.
    """
    originals = {each.sha256: each for each in with_role("model", variants)}
    ready = [Choice(it) for it in originals.values() if it.present and it.type != CHECKPOINT]
    ready += [
        Choice(originals[made.original], made)
        for made in converted
        if made.original in originals and made.role == "model"
    ]
    if own := [choice for choice in ready if choice.variant.type in mode.types]:
        return min(own, key=lambda choice: _preference(mode, choice.variant))
    sources = [each for each in originals.values() if each.present and convertible(each)]
    finest = max(sources, key=lambda each: bits(each.type), default=None)
    if finest and bits(finest.type) >= bits(mode.types[0]):  # More bits would bring nothing back.
        return Choice(finest, convert_to=mode.types[0])
    if not ready:
        return None
    closest = min(ready, key=lambda choice: _distance(mode, choice.variant))
    return Choice(closest.original, closest.converted, exact=False)


def choose_projector(variants: Sequence[Variant], converted: Sequence[Converted]) -> Choice | None:
    """Choose a ready projector, or else one converted earlier, or else a checkpoint to convert."""
    for original in with_role("projector", variants):
        if original.present:
            return Choice(original)
    for original in variants:
        for made in converted:
            if made.original == original.sha256 and made.role == "projector":
                return Choice(original, made)
    for original in variants:
        if original.type == CHECKPOINT and original.present:
            return Choice(original, convert_to="f16")
    return None


def downloads(model: Model, mode: Mode | None) -> list[Variant]:
    """Return what `pull` fetches on a machine that has none of the model's files.

    That is the mode's own type, or else the smallest variant to convert to it, or else the nearest
    type. A projector follows it, unless it is a checkpoint, which holds the projector too.
    An adapter comes last.
    """
    if model.imported:
        return [] if isinstance(model.source, Local) else list(model.variants)
    if not (offered := with_role("model", model.variants)):
        return []
    mode = mode or MODES.get(model.settings.get("mode", ""))
    wanted = mode_for(mode, model.kind)
    as_signed = mode is None and isinstance(model.source, Release)
    chosen = _nearest(wanted, offered)
    if own := [each for each in offered if each.type in wanted.types and not as_signed]:
        chosen = min(own, key=lambda each: _preference(wanted, each))
    elif sources := [each for each in offered if convertible(each) and not as_signed]:
        chosen = min(sources, key=lambda each: each.size)
    sees = model.sees and chosen.type != CHECKPOINT
    projector = with_role("projector", model.variants)[:1] if sees else []
    return [chosen, *projector, *with_role(ADAPTER, model.variants)]


def convertible(variant: Variant) -> bool:
    return bits(variant.type) >= MIN_SOURCE_BITS


def _nearest(mode: Mode, variants: Sequence[Variant]) -> Variant:
    return min(variants, key=lambda each: (each.type not in mode.types, _distance(mode, each)))


def _preference(mode: Mode, variant: Variant) -> tuple[bool, int]:
    """Return a sort key: files with an MTP layer only if the mode uses it, then its type order."""
    rank = mode.types.index(variant.type) if variant.type in mode.types else len(mode.types)
    return variant.mtp != mode.speculate, rank


def _distance(mode: Mode, variant: Variant) -> tuple[int, tuple[bool, int]]:
    return abs(bits(variant.type) - bits(mode.types[0])), _preference(mode, variant)
