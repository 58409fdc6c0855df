"""Tells from file names alone which models a GGUF repository holds, and chooses among them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from veizik.model.choice import bits
from veizik.model.gguf_header import PART_NAME, part_paths
from veizik.model.modes import Mode
from veizik_base.errors import UsageError
from veizik_base.hints import Hint, InstallCommand

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q[1-8](?:_(?:[0-9]|k|nl|x{0,2}[sl]|m))*|bf16|fp?(?:16|32)"
    r"|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])"
)
_DRAFT_PREFIXES = ("mtp-", "dflash-", "eagle3-", "dspark-")
_PROJECTOR_TYPES = ("f16", "bf16", "f32", "q8_0")  # best first
_MAX_LISTED = 40


@dataclass(frozen=True)
class Offer:
    """One quantisation of a model: a file, or the parts of a split one."""

    files: tuple[str, ...]
    place: str  # its path without the ending or a part's number, in lower case
    quant: str  # such as "ud-q4_k_xl"; empty if the name has none
    tag: str = ""  # the first of `quant`, `stem` and `place` that tells it from the others

    @property
    def stem(self) -> str:
        return self.place.rpartition("/")[2]

    @property
    def type(self) -> str:
        return self.quant.removeprefix("ud-")


def is_companion(path: str) -> bool:
    """Return whether a file is a draft model or an importance matrix, neither of which runs."""
    *folders, name = path.casefold().split("/")
    draft = "mtp" in folders or name.startswith(_DRAFT_PREFIXES)
    return draft or ("imatrix" in name and not _quant(name))


def offers(names: Iterable[str]) -> list[Offer]:
    """Group a repository's files into models. A split model that lacks a part is left out."""
    files = set(_gguf_files(names))
    found: dict[str, Offer] = {}
    # Where a model is there both whole and in parts, the whole file wins.
    for name in sorted(files, key=lambda name: (bool(PART_NAME.fullmatch(name)), name)):
        part = PART_NAME.fullmatch(name)
        if _is_projector(name) or is_companion(name) or (part and int(part["number"]) != 1):
            continue
        count = int(part["count"]) if part else 1
        parts = tuple(map(str, part_paths(Path(name), count))) if count <= len(files) else ()
        place = (part["stem"] if part else name[: -len(".gguf")]).casefold()
        if parts and files.issuperset(parts):
            found.setdefault(place, Offer(parts, place, _quant(name)))
    sharing = Counter(name for each in found.values() for name in {each.quant, each.stem})
    return [
        replace(v, tag=next((n for n in (v.quant, v.stem) if n and sharing[n] == 1), v.place))
        for v in found.values()
    ]


def choose_offer(offered: Sequence[Offer], wanted: str, mode: Mode, repo: str) -> Offer:
    """Return the quantisation or file called `wanted`, or with none the nearest to the mode's."""
    wanted = wanted.casefold() or min(offered, key=lambda each: _distance(mode, each)).quant
    ending = re.compile(rf"[-._]{re.escape(wanted)}\Z")
    found = (
        [each for each in offered if wanted in (each.tag, *map(str.casefold, each.files))]
        or [each for each in offered if wanted in (each.quant, each.stem)]
        or [each for each in offered if wanted == each.type or ending.search(each.stem)]
    )
    # A copy in a subfolder, or one with a word added to its name, is not the usual choice.
    if plain := [v for v in found if all(each.stem.startswith(v.stem) for each in found)]:
        top = min(each.place.count("/") for each in plain)
        found = [each for each in plain if each.place.count("/") == top]
    if len(found) == 1:
        return found[0]
    tags = sorted(each.tag for each in found or offered)
    raise UsageError(
        f"{repo} has several such models." if found else f"{repo} has no {wanted[:100]!r}.",
        Hint(
            "Add one of these, as in ",
            InstallCommand(f"pull {repo}:{tags[0]}"),
            f": {', '.join(tags[:_MAX_LISTED])}",
        ),
    )


def projector_for(offer: Offer, names: Iterable[str]) -> str | None:
    """Choose a projector: one that is named after the model if there is any, in the best type."""
    model = _QUANT.sub("", offer.stem).strip("-._")

    def rank(name: str) -> tuple[bool, bool, int, str]:
        elsewhere = Path(name).parent not in (Path(offer.files[0]).parent, Path())
        return elsewhere, model not in name.casefold(), projector_rank(name), name

    return min(filter(_is_projector, _gguf_files(names)), key=rank, default=None)


def projector_rank(name: str) -> int:
    """Rank a projector's file by the type in its name. The best is 0."""
    return (*_PROJECTOR_TYPES, _quant(name)).index(_quant(name))


def _gguf_files(names: Iterable[str]) -> list[str]:
    return [n for n in names if n.casefold().endswith(".gguf") and "/." not in f"/{n}"]


def _is_projector(name: str) -> bool:
    return "mmproj" in name.casefold()


def _quant(name: str) -> str:
    """Return the last quantisation in a path, so that a file's name counts before its folder's."""
    found: list[str] = _QUANT.findall(name.casefold())
    return re.sub(r"\Afp", "f", found[-1]) if found else ""


def _distance(mode: Mode, offer: Offer) -> tuple[int, int, bool, bool, str]:
    rank = (*mode.types, offer.type).index(offer.type)
    gap = abs(bits(offer.type) - bits(mode.types[0])) if offer.type else 100
    return rank, gap, not offer.type.endswith("_k_m"), offer.type[:1] != "q", offer.quant
