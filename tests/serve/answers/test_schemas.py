"""What the manual calls enforced is enforced. A random model at a high temperature tries it all."""

import datetime
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from tests.support.serving import error_of
from tests.support.synthetic import BYTE_LETTERS

BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
SAFE = 2**53 - 1


def record(*optional, **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def text(pattern, **rules):
    return {"type": "string", "pattern": pattern, **rules}


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    puppy: "Dog | None" = None


class Owner(BaseModel, extra="forbid"):
    pet: Cat | Dog = Field(discriminator="kind")
    colour: Colour = Field(Colour.RED, description="Of the coat")
    pattern: str = Field(pattern=r"^\w+$", min_length=2, max_length=4)
    pair: tuple[bool, Annotated[int, Field(ge=100)]]
    votes: dict[Colour, bool]


PYDANTIC = [Owner, tuple[()], tuple[datetime.date, uuid.UUID], Annotated[int, Field(le=-5)]]
# The forms that zod 4 writes, for JSON Schema 2020-12 and for draft 7.
ZOD = {
    "tuple": {"type": "array", "prefixItems": [BOOLEAN, NULL], "items": False},
    "tuple with a rest": {"type": "array", "prefixItems": [BOOLEAN], "items": NULL, "minItems": 3},
    "older tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [BOOLEAN],
        "additionalItems": NULL,
    },
    "never and any": record("a", a={"not": {}}, b={}),
    "positive": {"type": "integer", "exclusiveMinimum": 0, "maximum": SAFE},
    "lowercase": record(a=text("^[^A-Z]*$", minLength=2, maxLength=9), b=BOOLEAN),
    "starts with": text(r"^a\/.*", maxLength=6),
    "record": {
        "propertyNames": {"enum": ["a", "b"]},
        "additionalProperties": BOOLEAN,
        "required": ["a", "b"],
    },
    "intersection": {"allOf": [record("b", a=BOOLEAN, b=NULL), record(c={"enum": [1, 2]})]},
    "recursion": record(kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
}
OTHERS = {
    "true": record("no", extra=True, no=False, list={"items": True, "maxItems": 1}),
    "data": record(a={"const": {"pattern": "*.py"}}, b={"enum": [{"$ref": "#/a", "items": True}]}),
    "beside anyOf": record("a", "b", a=NULL, b=NULL) | {"anyOf": [{"required": ["a", "b"]}]},
    "beside $ref": {
        "$ref": "#/$defs/a~1b%20c",
        "maximum": 3,
        "$defs": {"a/b c": {"type": "integer", "minimum": 2}},
    },
    "like names": record(a={"$ref": "#/$defs/é"}, b={"$ref": "#/$defs/è"})
    | {"$defs": {"é": NULL, "è": BOOLEAN}},
    "beside oneOf": {
        "oneOf": [{"$ref": "#/$defs/child"}],
        "$defs": {"child": record(a=NULL)},
        **record(b=BOOLEAN),
    },
    "typed enum": {"type": "string", "enum": [1, "a", None]},
    "nullable": {"type": ["integer", "null"], "minimum": 1000, "exclusiveMinimum": 1005},
    "huge bounds": {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
    "lengths": {"type": "string", "minLength": 3, "maxLength": 4},
    "odd names": record(**{"a]": NULL, "b-": NULL}) | {"additionalProperties": True},
    "slash": text(r"^[a-z]{2}\/[a-z]{2}$"),
    "escapes": text(r'^"\\[\n\t"]\-\:\x41\u00e9+?$'),
    "classes": text(r"^[^\d\s]\W\S[\w\-.].\D$"),
    "anchored branches": text(r"^a$|^(b|c{2})$"),
    "empty repeat": text(r"^([a-c]*-?)*x$"),
    "nested counts": text(r"^(a{1,60}b){1,60}$"),
    "any case": text(r"(?i)^[^a-z]{8}$"),
    "tail": text(r"\.py$", minLength=5, maxLength=6),
}
SCHEMAS = {f"pydantic {n}": TypeAdapter(kind).json_schema() for n, kind in enumerate(PYDANTIC)}
SCHEMAS |= ZOD | OTHERS


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def as_tool(schema, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def samples(served, ids, count=4, **fields):
    """The messages that were not cut short."""
    closers = {ids[token]: 40 for token in '"]},'} | {ids["\\"]: 35}
    # Bytes that are not UTF-8 come back as several U+FFFD, which no length could allow for.
    closers |= {ids[letter]: -100 for byte, letter in BYTE_LETTERS.items() if byte > 0x7E}
    wild = {"temperature": 8, "top_k": 0, "top_p": 1, "presence_penalty": 0, "seed": 1}
    response = served.post(**wild, **fields, n=count, logit_bias=closers, max_tokens=300)
    assert response.status_code == 200, response.text
    choices = response.json()["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
    assert messages, choices[0]
    return messages


@pytest.mark.parametrize("name", SCHEMAS)
def test_answers_keep_to_the_schema(qwen, ids, name):
    for message in samples(qwen, ids, **as_format(SCHEMAS[name])):
        jsonschema.validate(json.loads(message["content"]), SCHEMAS[name])


@pytest.mark.parametrize(
    "schema",
    [
        SCHEMAS["pydantic 0"],
        OTHERS["data"],
        ZOD["intersection"],
        record(a=ZOD["lowercase"], b=ZOD["tuple"]),
        {"anyOf": [record(a=NULL), record(b=BOOLEAN)]},
        {"$ref": "#/$defs/a", "$defs": {"a": record(a=BOOLEAN)}},
    ],
)
def test_a_named_call_keeps_to_its_schema(qwen, ids, schema):
    named = {"type": "function", "function": {"name": "f"}}
    for message in samples(qwen, ids, tools=[as_tool(schema)], tool_choice=named):
        jsonschema.validate(json.loads(message["tool_calls"][0]["function"]["arguments"]), schema)


def test_two_tools_may_give_one_name_to_different_definitions(qwen, ids):
    schemas = {
        name: record(a={"$ref": "#/$defs/Item"}) | {"$defs": {"Item": item}}
        for name, item in (("f", record(b=NULL)), ("g", BOOLEAN))
    }
    tools = [as_tool(schema, name) for name, schema in schemas.items()]
    found = samples(qwen, ids, 8, tools=tools, tool_choice="required", parallel_tool_calls=False)
    calls = [message["tool_calls"][0]["function"] for message in found]
    assert {call["name"] for call in calls} == {"f", "g"}
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])


def test_every_schema_is_accepted_in_a_tool_that_is_not_called(qwen):
    unenforced = [text(r"^\p{L}+$"), text(r"^(a)\1$"), text("*.py"), {"multipleOf": 2}]
    for schema in [*SCHEMAS.values(), *unenforced]:
        own = {key: schema[key] for key in ("$defs",) if key in schema}
        response = qwen.post(tools=[as_tool(record(a=schema) | own), as_tool(True, "g")])
        assert response.status_code == 200, response.text


def test_either_spelling_of_the_text_s_end_is_enforced(qwen, ids):
    for pattern in (r"^ab\Z", r"^ab\z"):
        answers = samples(qwen, ids, **as_format(text(pattern)))
        assert {json.loads(message["content"]) for message in answers} == {"ab"}


def test_the_model_reads_a_tool_s_schema_as_it_was_written(qwen):
    def length(schema):
        return qwen.chat(tools=[as_tool(record(a=schema))], max_tokens=1).usage.prompt_tokens

    assert length(text("1", description="1234")) == length(text("1", description="1")) + 3
    assert length({"const": "<|im_end|>"}) > length({"const": "1"}) + 4


def optional(count):
    return {"properties": {f"p{number}": NULL for number in range(count)}}


@pytest.mark.parametrize(
    "schema",
    [
        optional(250) | {"additionalProperties": True},
        *({"items": NULL, "maxItems": count} for count in (1999, 2000, 2001, 2002, 10**30)),
        {"items": NULL, "minItems": 2000},
        *({"minLength": 2000, "maxLength": count} for count in (2000, 2001)),
        {"maxLength": 2000},
        record(**{"p" * 200: NULL}) | {"additionalProperties": True},
    ],
)
def test_a_schema_at_a_limit_works(qwen, schema):
    response = qwen.post(**as_format(schema))
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("schema", "field", "limit"),
    [
        ({"properties": {str(name): {} for name in range(300)}}, "properties.a:", "250"),
        ({"type": "array", "minItems": 3000}, "properties.a.minItems:", "2,000"),
        (record(b={"minLength": 3000}), "properties.b.minLength:", "2,000"),
        (record(b=text("^a{3000}$")), "properties.b.pattern:", "2,000"),
        ({"allOf": [{"anyOf": [True, {}]} for _ in range(25)]}, ":", "100,000"),
        (False, ":", "no value"),
    ],
)
def test_past_a_limit_the_error_names_the_field_and_the_limit(qwen, schema, field, limit):
    for fields, start in (
        (as_format(record(a=schema)), "response_format.json_schema.schema"),
        ({"tools": [as_tool(record(a=schema))]}, "tools[0].function.parameters"),
    ):
        message = error_of(qwen.post(**fields), 400, "invalid_value")
        assert message.startswith(start) and field in message and limit in message


@pytest.mark.parametrize(
    ("slip", "possible"),
    [
        ({"type": "STRING", "enum": ["a"]}, True),
        ({"type": None}, True),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": None}, True),
        ({"type": "object", "$ref": "#/$defs/Switch"}, False),
        ({"properties": {}, "required": ["unlisted"], "additionalProperties": False}, False),
    ],
)
def test_a_faulty_schema_that_the_engine_takes_is_not_refused(qwen, ids, slip, possible):
    schema = record(on={"$ref": "#/$defs/Switch"}, a=slip) | {"$defs": {"Switch": BOOLEAN}}
    assert qwen.post(tools=[as_tool(schema)]).status_code == 200
    named = {"tools": [as_tool(schema)], "tool_choice": as_tool({})}
    texts = [m["tool_calls"][0]["function"]["arguments"] for m in samples(qwen, ids, **named)]
    if possible:
        texts += [message["content"] for message in samples(qwen, ids, **as_format(schema))]
    assert all(isinstance(json.loads(each)["on"], bool) for each in texts)


def test_an_enum_outweighs_a_type_that_none_of_its_values_has(qwen, ids):
    schema = {"properties": {"a": {"type": "integer", "enum": ["1"]}}}
    answers = samples(qwen, ids, 8, tools=[as_tool(schema)], tool_choice=as_tool({}))
    assert {"a": "1"} in [json.loads(m["tool_calls"][0]["function"]["arguments"]) for m in answers]


STARTS_AND_ENDS = {"type": "string", "allOf": [{"pattern": r"^a\.txt$"}, {"pattern": ".*z$"}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_finished_answer_that_breaks_its_schema_is_an_error(qwen, path, stream):
    wanted = {"format": {"type": "json_schema", "schema": STARTS_AND_ENDS}}
    fields = as_format(STARTS_AND_ENDS) | {"text": wanted, "output_config": wanted, "input": "a"}
    response = qwen.post(path, **fields, stream=stream, max_tokens=60)
    assert response.status_code == (200 if stream else 500)
    assert "The answer breaks the schema: at $, 'a.txt' does not match '.*z$'" in response.text
    assert not re.search(r'"stop"|end_turn|response\.completed', response.text)


def test_a_cut_answer_and_a_call_are_passed_on_unchecked(qwen):
    (cut,) = qwen.post(**as_format(STARTS_AND_ENDS), max_tokens=2).json()["choices"]
    assert cut["finish_reason"] == "length"
    tools = [as_tool(record(a=STARTS_AND_ENDS))]
    (call,) = (
        qwen.chat(tools=tools, tool_choice=as_tool({}), max_tokens=200)
        .choices[0]
        .message.tool_calls
    )
    assert json.loads(call.function.arguments) == {"a": "a.txt"}


def test_a_tool_may_have_300_optional_parameters(qwen):
    response = qwen.post(
        "/v1/chat/completions",
        tools=[as_tool({"properties": dict.fromkeys(map(str, range(300)), True)})],
    )
    assert response.status_code == 200, response.text
