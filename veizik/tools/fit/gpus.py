"""Looks up NVIDIA GPUs by name. The docs on memory say where the figures come from."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

from veizik_base.errors import UsageError

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    name: str
    gibibytes: int
    bandwidth: int  # GB a second


# Where a name could mean several, the first is taken.
CARDS = tuple(
    Card(*row)
    for row in (
        ("GTX 1080 Ti", 11, 484), ("RTX 2060", 6, 336), ("RTX 2070", 8, 448), ("RTX 2080", 8, 448),
        ("RTX 2080 Ti", 11, 616),
        ("RTX 3060", 12, 360), ("RTX 3060", 8, 240), ("RTX 3060 Ti", 8, 448), ("RTX 3070", 8, 448),
        ("RTX 3070 Ti", 8, 608), ("RTX 3080", 10, 760), ("RTX 3080", 12, 912),
        ("RTX 3080 Ti", 12, 912), ("RTX 3090", 24, 936), ("RTX 3090 Ti", 24, 1008),
        ("RTX 3060 Laptop", 6, 336), ("RTX 3070 Laptop", 8, 448), ("RTX 3070 Ti Laptop", 8, 448),
        ("RTX 4060", 8, 272), ("RTX 4060 Ti", 8, 288), ("RTX 4060 Ti", 16, 288),
        ("RTX 4070", 12, 504), ("RTX 4070 Super", 12, 504), ("RTX 4070 Ti", 12, 504),
        ("RTX 4070 Ti Super", 16, 672), ("RTX 4080", 16, 717), ("RTX 4080 Super", 16, 736),
        ("RTX 4090", 24, 1008),
        ("RTX 4060 Laptop", 8, 256), ("RTX 4070 Laptop", 8, 256), ("RTX 4080 Laptop", 12, 432),
        ("RTX 4090 Laptop", 16, 576),
        ("RTX 5060", 8, 448), ("RTX 5060 Ti", 8, 448), ("RTX 5060 Ti", 16, 448),
        ("RTX 5070", 12, 672), ("RTX 5070 Ti", 16, 896), ("RTX 5080", 16, 960),
        ("RTX 5090", 32, 1790), ("RTX 5090 Laptop", 24, 896),
        ("RTX A4000", 16, 448), ("RTX A5000", 24, 768), ("RTX A6000", 48, 768),
        ("RTX 6000 Ada", 48, 960), ("RTX PRO 6000", 96, 1790),
        ("T4", 16, 320), ("P40", 24, 347), ("V100", 16, 897), ("V100", 32, 897),
        ("A10", 24, 600), ("A10G", 24, 600), ("A40", 48, 696),
        ("L4", 24, 300), ("L40", 48, 864), ("L40S", 48, 864),
        ("A100", 80, 2039), ("A100", 40, 1555), ("A100 PCIe", 80, 1940), ("A100 PCIe", 40, 1555),
        ("H100", 80, 3350), ("H100 PCIe", 80, 2040), ("H100 NVL", 94, 3940),
        ("H200", 141, 4800), ("B200", 180, 8000),
    )
)  # fmt: skip

_SIZE = re.compile(r"(?<![a-z0-9])(\d{1,3}) ?g(?:i?b)?\b")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|[rg]tx|gpu|generation|blackwell|workstation|edition"
    r"|sxm\d?|hbm\d?e?|[^a-z0-9]"
)


def label(card: Card) -> str:
    """Return a name for which `find_card` gives exactly this card."""
    shared = sum(other.name == card.name for other in CARDS) > 1
    return f"{card.name} {card.gibibytes}GB" if shared else card.name


def known_card(name: str) -> Card | None:
    """Find a card by a name such as "4090", "rtx3070ti mobile" or "NVIDIA A100-SXM4-40GB"."""
    key, size = _parse(name)
    for wanted in (key, key.replace("pcie", "")):
        for card in CARDS:
            if _parse(card.name)[0] == wanted and size in (None, card.gibibytes):
                return card
    return None


def find_card(name: str) -> Card:
    if card := known_card(name):
        return card
    keys = {_parse(card.name)[0] for card in CARDS}
    close = get_close_matches(_parse(name)[0], sorted(keys), n=2)
    guesses = [label(card) for key in close for card in CARDS if _parse(card.name)[0] == key]
    guess = f"Did you mean {' or '.join(guesses[:3])}? " if guesses else ""
    raise UsageError(
        f"There is no GPU {name[:100]!r} in the table.",
        f"{guess}--compare lists them, and a size such as `--gpu 20GB` stands for any other.",
    )


def bare_size(name: str) -> int | None:
    """Return the gibibytes of a name that is only a size, such as "20GB", or else None."""
    key, size = _parse(name)
    return None if key else size


def _parse(name: str) -> tuple[str, int | None]:
    text = re.sub(r"mobile|notebook", "laptop", name[:100].casefold().replace("_", " "))
    size = _SIZE.search(text)
    return _FILLER.sub("", _SIZE.sub("", text)), int(size[1]) if size else None
