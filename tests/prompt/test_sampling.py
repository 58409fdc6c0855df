import pytest

from veizik.model.model import Model
from veizik.prompt.sampling import sampling_settings

ADVICE = {"temperature": 0.7, "presence_penalty": 1.5}
MODEL = Model("a", "a", sampling={"plain": ADVICE | {"n_predict": 1}, "thinking": {"top_k": 20}})


@pytest.mark.parametrize(
    ("chosen", "options", "expected"),
    [
        ({"temperature": None}, {}, ADVICE),
        ({"seed": 0}, {"thinking": True}, {"top_k": 20, "seed": 0}),
        ({}, {"prose": False}, {"temperature": 0.7}),
        ({"temperature": 0}, {}, {"temperature": 0}),
        ({"temperature": 0, "presence_penalty": 1}, {}, {"temperature": 0, "presence_penalty": 1}),
    ],
    ids=["advice", "thinking", "json", "greedy", "own penalty"],
)
def test_advice_fills_in_what_the_user_left_open(chosen, options, expected):
    assert sampling_settings(MODEL, chosen, **options) == expected
