"""Choosing files by their names, in the layouts that GGUF repositories are published in."""

import pytest

from veizik.library.layout import choose_offer, offers, projector_for
from veizik.model.modes import MODES
from veizik_base.errors import UsageError

UNSLOTH = """BF16/M-BF16-00001-of-00002.gguf BF16/M-BF16-00002-of-00002.gguf M-Q4_0.gguf
    M-UD-Q4_K_M.gguf M-UD-Q4_K_XL.gguf M-Q8_0.gguf MTP/M-Q8_0-MTP.gguf MTP/mtp-M-Q4_0.gguf
    mtp-M.gguf imatrix_unsloth.gguf mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf config.json"""
BARTOWSKI = """M-Q6_K.gguf M-Q6_K_L.gguf M-IQ4_XS.gguf M-Q4_0.gguf M-Q4_0_4_4.gguf M-imatrix.gguf
    M-Q8_0/M-Q8_0-00001-of-00002.gguf M-Q8_0/M-Q8_0-00002-of-00002.gguf M.imatrix"""
MRADERMACHER = """M.i1-IQ3_M.gguf M.i1-Q4_K_S.gguf M.i1-Q5_K_M.gguf M.imatrix.gguf
    M.i1-Q6_K.gguf.part1of2 M.i1-Q6_K.gguf.part2of2"""
QWEN = """m-fp16.gguf m-q4_k_m.gguf m-q4_k_m-00001-of-00002.gguf m-q4_k_m-00002-of-00002.gguf
    m-q8_0-00001-of-00003.gguf m-q8_0-00003-of-00003.gguf"""
NO_QUANTS = "M-APEX-Compact.gguf M-APEX-I-Compact.gguf M-APEX-Quality.gguf"
TWO_SIZES = "M-2B-Q4_K_M.gguf M-7B-Q4_K_M.gguf mmproj-M-2B-f16.gguf mmproj-M-7B-Q8_0.gguf"


def choose(listing, wanted, mode="balanced"):
    return choose_offer(offers(listing.split()), wanted, MODES[mode], "a/b")


@pytest.mark.parametrize(
    ("listing", "wanted", "first", "count"),
    [
        (UNSLOTH, "", "M-UD-Q4_K_M.gguf", 1),
        (UNSLOTH, "Q8_0", "M-Q8_0.gguf", 1),
        (UNSLOTH, "q4_k_xl", "M-UD-Q4_K_XL.gguf", 1),
        (UNSLOTH, "bf16", "BF16/M-BF16-00001-of-00002.gguf", 2),
        (BARTOWSKI, "Q6_K", "M-Q6_K.gguf", 1),
        (BARTOWSKI, "Q4_0", "M-Q4_0.gguf", 1),
        (BARTOWSKI, "Q8_0", "M-Q8_0/M-Q8_0-00001-of-00002.gguf", 2),
        (MRADERMACHER, "", "M.i1-Q4_K_S.gguf", 1),
        (MRADERMACHER, "i1-IQ3_M", "M.i1-IQ3_M.gguf", 1),
        (QWEN, "", "m-q4_k_m.gguf", 1),
        (QWEN, "F16", "m-fp16.gguf", 1),
        (QWEN, "fp16", "m-fp16.gguf", 1),
        (NO_QUANTS, "I-Compact", "M-APEX-I-Compact.gguf", 1),
        (NO_QUANTS, "M-APEX-Compact.gguf", "M-APEX-Compact.gguf", 1),
        ("Q4_K_M/model.gguf Q8_0/model.gguf", "Q8_0", "Q8_0/model.gguf", 1),
        ("M-Q4_K_M.gguf imatrix/M-Q4_K_M.gguf", "", "M-Q4_K_M.gguf", 1),
        ("M-Q4_K_M.gguf M-Q4_K_M-imat.gguf", "Q4_K_M", "M-Q4_K_M.gguf", 1),
        ("M-MTP-IMATRIX-Q4_K_M.GGUF", "", "M-MTP-IMATRIX-Q4_K_M.GGUF", 1),
        ("model.gguf", "", "model.gguf", 1),
    ],
)
def test_file_is_chosen(listing, wanted, first, count):
    chosen = choose(listing, wanted)
    assert (chosen.files[0], len(chosen.files)) == (first, count)
    for each in offers(listing.split()):
        assert choose(listing, each.tag) == each


def test_mode_chooses_its_own_type():
    assert choose(UNSLOTH, "", "quality").files == ("M-Q8_0.gguf",)


@pytest.mark.parametrize(
    ("listing", "wanted", "choices"),
    [
        (QWEN, "Q8_0", "f16, q4_k_m"),
        (MRADERMACHER, "Q6_K", "iq3_m, q4_k_s, q5_k_m"),
        (NO_QUANTS, "Compact", "m-apex-compact, m-apex-i-compact"),
        (TWO_SIZES, "", "m-2b-q4_k_m, m-7b-q4_k_m"),
        ("M-Q8_0.gguf M-Q2_K-00001-of-99999.gguf M-Q2_K-00001-of-00000.gguf", "Q2_K", "q8_0"),
    ],
)
def test_name_that_means_no_whole_model_or_several_lists_the_choices(listing, wanted, choices):
    with pytest.raises(UsageError) as refusal:
        choose(listing, wanted)
    assert refusal.value.hint.endswith(f": {choices}")


@pytest.mark.parametrize(
    ("listing", "wanted", "projector"),
    [
        (UNSLOTH, "bf16", "mmproj-F16.gguf"),
        (TWO_SIZES, "7B-Q4_K_M", "mmproj-M-7B-Q8_0.gguf"),
        ("M.Q8_0.gguf M.mmproj-Q8_0.gguf M.mmproj-f16.gguf", "", "M.mmproj-f16.gguf"),
        (BARTOWSKI, "", None),
    ],
)
def test_projector_is_chosen(listing, wanted, projector):
    assert projector_for(choose(listing, wanted), listing.split()) == projector
