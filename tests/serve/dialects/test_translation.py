"""Whatever a client sends, a translation gives a chat request or a 400 about the client's body."""

import json
import re

import pytest

from tests.support.dialects import SWITCH
from veizik.serve.dialects import messages, responses
from veizik.serve.errors import ApiError

TEXT = {"type": "text", "text": "a"}
LAMP = {
    "type": "function",
    "name": "lamp",
    "description": "a",
    "parameters": SWITCH,
    "strict": True,
}
RESPONSES = {
    "model": "a",
    "instructions": "a",
    "input": [
        {
            "role": "user",
            "content": [TEXT, {"type": "input_image", "image_url": "a", "detail": "low"}],
        },
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "a", "namespace": "a", "name": "a", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "a", "name": "a", "input": "a"},
        {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
    ],
    "tools": [
        {"type": "web_search"},
        {"type": "custom", "name": "a", "format": {"definition": "a"}},
        {"type": "namespace", "name": "a", "tools": [LAMP]},
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "custom", "name": "a"}],
    },
    "parallel_tool_calls": True,
    "text": {"format": {"type": "json_schema", "schema": SWITCH}},
    "reasoning": {"effort": "low"},
    "include": ["message.output_text.logprobs"],
    "top_logprobs": 1,
    "max_output_tokens": 1,
}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "a"}}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": "a"}}],
        },
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, TEXT]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "a", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}, TEXT]},
    ],
    "tools": [{"name": "a", "description": "a", "input_schema": SWITCH, "strict": True}],
    "tool_choice": {"type": "tool", "name": "a", "disable_parallel_tool_use": True},
    "output_config": {"format": {"type": "json_schema", "schema": SWITCH}},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "stop_sequences": ["a"],
    "max_tokens": 1,
}


def paths(value, above=()):
    steps = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for step in steps:
        yield (*above, step)
        yield from paths(value[step], (*above, step))


def at(value, path):
    for step in path:
        value = value[step]
    return value


@pytest.mark.parametrize(("dialect", "valid"), [(responses, RESPONSES), (messages, MESSAGES)])
def test_any_field_may_hold_any_kind_of_value(dialect, valid):
    dialect.translate(json.dumps(valid).encode())
    refused = 0
    for path in paths(valid):
        for value in (None, True, -7, 1.5, "", "a b", [], [1], [{}], {}):
            body = json.loads(json.dumps(valid))
            at(body, path[:-1])[path[-1]] = value
            try:
                dialect.translate(json.dumps(body).encode())
            except ApiError as error:
                refused += 1
                assert error.status == 400
                # The field is the changed one, one inside it, or a neighbour that is now needed.
                named = [int(s) if s.isdigit() else s for s in re.findall(r"\w+", error.param)]
                assert named[: len(path) - 1] == list(path[:-1]), (path, value, error.message)
                assert named[0] == path[0], (path, value, error.message)
    assert refused > 200
