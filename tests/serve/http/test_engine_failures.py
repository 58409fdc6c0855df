"""What a client of each API hears when the engine answers with an error."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.dialects import anthropic_error
from tests.support.failing_engine import TEMPLATE_ERROR, error_body, failing_engine
from tests.support.serving import QWEN, error_of, serving


@pytest.fixture(scope="module")
def served(reader):
    with serving(reader, *QWEN) as served:
        yield served


@contextmanager
def engine_answers(served, status, message):
    address = Path(served.engine.cwd(), "engine.sock")
    real = address.rename(address.with_suffix(".real"))
    try:
        with failing_engine(address, status, error_body(status, message)):
            yield
    finally:
        real.rename(address)


@pytest.mark.parametrize(
    ("sent", "message", "status", "code", "kind"),
    [
        (400, "Prompt contains invalid tokens", 400, "invalid_value", "invalid_request_error"),
        (500, TEMPLATE_ERROR, 400, "invalid_value", "invalid_request_error"),
        (503, "Loading model", 503, "engine_unavailable", "overloaded_error"),
        (500, "Compute error.", 500, "engine_error", "api_error"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_the_status_says_whether_to_try_again(served, stream, sent, message, status, code, kind):
    fields = {"stream": stream, "temperature": 0, "prompt": "a"}
    with engine_answers(served, sent, message):
        for path in ("/v1/chat/completions", "/v1/completions"):
            error_of(served.post(path, **fields), status, code)
        for path in ("/v1/responses", "/v1/responses/input_tokens"):
            error_of(served.post(path, input="a", stream=stream), status, code)
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            anthropic_error(served.post(path, **fields), status, kind)


def test_the_real_template_s_rejection_is_the_request_s_fault(served):
    alone = [{"role": "system", "content": "Be brief."}]
    assert "role 'user'" in error_of(served.post(messages=alone), 400, "invalid_value")


@pytest.mark.parametrize(
    "part",
    [
        {"$ref": "#/$defs/missing"},
        {"$ref": "elsewhere.json"},
        {"type": "no_such_type"},
        {"type": "array", "items": 7},
        {"type": "object", "properties": 7},
        {"anyOf": []},
        {"enum": []},
        {"type": "array", "items": {"type": "string", "pattern": "^(a$"}},
        {"type": "integer", "minimum": "one"},
    ],
)
def test_a_malformed_schema_is_never_the_server_s_fault(served, part):
    schema = {"type": "object", "properties": {"a": part}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for fields in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": tools},
        {"tools": tools, "tool_choice": "required"},
    ):
        reply = served.post(**fields)
        assert reply.status_code in (200, 400), reply.text
