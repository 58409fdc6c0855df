"""An answer is held to every rule of its schema, as the schema's author means it."""

import pytest

from veizik.prompt import validation
from veizik.prompt.validation import Validator

LETTERS = {"patternProperties": {r"^\p{L}$": {"type": "null"}}, "additionalProperties": False}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}, "a.z", "a.txt"),
        ({"pattern": r"^(?<word>\p{L}+)$"}, "é", "1"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"exclusiveMaximum": 1.5}, 1.25, 1.5),
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, 3, 2),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ({"format": "date-time"}, "2016-12-31T23:59:59.5+01:00", "2016-12-31T23:59:59"),
        ({"items": [{"type": "null"}]}, [None, 1], [1]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (LETTERS, {"é": None}, {"é": 1}),
        (LETTERS, {}, {"1": None}),
        ({"$schema": DRAFT_7, "items": {"$ref": "#"}, "pattern": r"\p{L}"}, [["é"]], [["1"]]),
    ],
)
def test_each_rule_tells_a_good_answer_from_a_bad_one(schema, good, bad):
    validator = Validator(schema)
    assert (validator.fault, validator.breach(good)) == ("", "")
    assert validator.breach(bad).startswith("at $")


@pytest.mark.parametrize(
    "slip", [{"type": "STRING"}, {"pattern": "*.py"}, {"minLength": None}, {"$ref": "#/none"}]
)
def test_the_other_rules_hold_beside_a_malformed_one(slip):
    validator = Validator(slip | {"maxLength": 1})
    assert validator.breach("a") == ""
    assert "too long" in validator.breach("ab")


def test_a_schema_that_would_take_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr(validation, "_MAX_SECONDS", 0.05)
    doubling = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    for schema in (
        {"pattern": "^(a|aa)+$"},
        {"$ref": "#/$defs/0", "$defs": doubling | {"40": False}},
    ):
        assert "too complex" in Validator(schema).breach("a" * 80 + "b")
