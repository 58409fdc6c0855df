"""The comparisons on which the other tests rest notice a loss, and allow a gain."""

import pytest

from tests.promises.compare import lost_keys, lost_values

ANN, BOB = {"name": "ann", "on": True}, {"name": "bob", "on": False}


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        (
            [ANN, BOB],
            [ANN | {"on": False}, BOB | {"on": True}],
            ["[0].on = True", "[1].name = 'bob'"],
        ),
        ([ANN, BOB], [BOB], ["[0].name = 'ann'", "[0].on = True"]),
        ([ANN, BOB], [ANN, {"name": "bob"}], ["[1].on = False"]),
        (["a", "a"], ["a"], ["[1] = 'a'"]),
        (["a", "b"], ["b", "a"], ["[1] = 'b'"]),
        ({"all": [[1], [2]]}, {"all": [[1, 2]]}, [".all[1] = [2]"]),
        ({"end": None}, {}, [".end = None"]),
        ({"models": []}, {"models": None}, [".models = []"]),
        ({"on": True}, {"on": 1}, [".on = True"]),
    ],
    ids=["swap", "item", "key", "repeat", "order", "nesting", "null", "empty", "type"],
)
def test_a_lost_value_is_named(old, new, lost):
    assert lost_values(old, new) == lost


def test_new_keys_and_items_lose_nothing():
    old = {"devices": [ANN, BOB], "models": []}
    new = {"devices": [BOB, ANN | {"age": 3}, {}, BOB], "models": ["acme"], "plan": "pro"}
    assert lost_values(old, new) == lost_keys(old, new) == []


def test_a_key_is_lost_if_it_is_gone_or_has_another_type():
    old = {"rate": 1, "end": None, "seats": 2, "devices": [ANN]}
    new = {"rate": 2.5, "end": "soon", "seats": "2", "devices": [{"name": "cy"}]}
    assert lost_keys(old, new) == [".devices[].on", ".devices[].on is bool", ".seats is number"]
