from pathlib import Path

import pytest

from veizik.model.choice import choose, downloads
from veizik.model.model import Model, Variant
from veizik.model.modes import MODES
from veizik_manifests.catalogue import File

SIZES = {"q3_k_m": 3, "q4_k_m": 4, "q8_0": 8, "bf16": 16}


def originals(*names, path=Path(__file__)):
    """A trailing + stands for the MTP layer."""
    kinds = [(name, name.rstrip("+")) for name in names]
    return [
        Variant((File(name, SIZES[kind], name),), kind, mtp=name != kind, path=path)
        for name, kind in kinds
    ]


@pytest.mark.parametrize(
    ("mode", "here", "file", "derive", "exact"),
    [
        ("balanced", ("q8_0", "q4_k_m"), "q4_k_m", None, True),
        ("balanced", ("q4_k_m+", "q4_k_m"), "q4_k_m", None, True),
        ("fast", ("q4_k_m", "q4_k_m+"), "q4_k_m+", None, True),
        ("low-memory", ("q4_k_m", "q8_0", "bf16"), "bf16", "q3_k_m", True),
        ("low-memory", ("q4_k_m",), "q4_k_m", None, False),
        ("quality", ("q3_k_m", "q4_k_m"), "q4_k_m", None, False),
    ],
)
def test_mode_uses_its_own_file_or_derives_it_or_falls_back(mode, here, file, derive, exact):
    choice = choose(MODES[mode], originals(*here), [])
    assert (choice.original.sha256, choice.convert_to, choice.exact) == (file, derive, exact)


def test_absent_files_are_never_chosen():
    assert choose(MODES["balanced"], originals("q4_k_m", path=Path("absent")), []) is None


@pytest.mark.parametrize(
    ("mode", "listed", "fetched"),
    [
        ("balanced", ("bf16", "q4_k_m+", "q4_k_m"), "q4_k_m"),
        ("fast", ("q4_k_m", "q4_k_m+"), "q4_k_m+"),
        ("ultrafast", ("bf16", "q8_0", "q4_k_m"), "q8_0"),
        ("quality", ("q3_k_m", "q4_k_m"), "q4_k_m"),
    ],
)
def test_pull_fetches_the_least_that_serves_the_mode(mode, listed, fetched):
    model = Model("any", "Any", variants=tuple(originals(*listed)))
    assert [each.sha256 for each in downloads(model, MODES[mode])] == [fetched]
