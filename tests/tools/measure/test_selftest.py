"""How `selftest` compares two lists of likely tokens."""

import pytest

from veizik.tools.measure.selftest import difference

LIKELY = {1: 0.7, 2: 0.299, 3: 0.001}


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        pytest.param(LIKELY, 0, id="the same"),
        pytest.param({1: 0.5, 2: 0.499, 3: 0.001}, 0.2, id="a fifth has moved"),
        pytest.param({4: 0.7, 5: 0.299, 6: 0.001}, 1, id="other tokens"),
        pytest.param({4: 0.001, 5: 0.001, 6: 0.001}, 1, id="noise"),
        pytest.param({}, 1, id="no numbers"),
    ],
)
def test_the_difference_is_the_share_of_probability_that_has_moved(other, expected):
    both_ways = [difference(LIKELY, other), difference(other, LIKELY)]
    assert both_ways == pytest.approx([expected] * 2, abs=0.01)


def test_tokens_that_change_places_at_the_end_of_the_list_do_not_count():
    assert difference({1: 0.3, 2: 0.2}, {1: 0.3, 3: 0.2}) == 0
