"""OpenAI's Responses API. `respond` checks each reply and event against the library's types."""

import json

import jsonschema
import openai
import pytest

from tests.support.dialects import SWITCH, events_of, respond
from tests.support.serving import HELLO, error_of, picture

LAMP = {"type": "function", "name": "lamp", "parameters": SWITCH}
ROOM = {"type": "namespace", "name": "room", "description": "Its devices.", "tools": [LAMP]}
CALL = {"type": "function_call", "call_id": "c1", "name": "lamp", "arguments": '{"on": true}'}
both_ways = pytest.mark.parametrize("stream", [False, True])


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(url):
    return {"type": "input_image", "image_url": url}


@both_ways
def test_the_answer_is_that_of_chat_completions(smol, stream):
    question = "What is the capital of France? Answer in one sentence."
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    chat = smol.chat(messages, max_tokens=40)
    response = respond(smol, stream, input=question, instructions="Be brief.", max_output_tokens=40)
    assert "Paris" in response.output_text
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.output[0].status) == ("completed", "completed")
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.usage.output_tokens == chat.usage.completion_tokens
    assert response.usage.input_tokens_details.cached_tokens > 0


@both_ways
def test_an_answer_or_a_call_that_is_cut_is_incomplete(qwen, stream):
    for fields in ({}, {"tools": [LAMP], "tool_choice": {"type": "function", "name": "lamp"}}):
        response = respond(qwen, stream, max_output_tokens=3, **fields)
        assert response.incomplete_details.reason == "max_output_tokens"
        assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")
        assert response.usage.output_tokens == 3


@both_ways
def test_thinking_is_an_item_and_is_counted(vision, stream):
    response = respond(vision, stream, max_output_tokens=40)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert 10 <= response.usage.output_tokens_details.reasoning_tokens <= 14  # Its budget is 12.
    response = respond(vision, stream, reasoning={"effort": "none"})
    assert [item.type for item in response.output] == ["message"]
    assert response.usage.output_tokens_details.reasoning_tokens == 0


@both_ways
@pytest.mark.parametrize("server", ["qwen", "vision", "smol"])
def test_a_forced_call_is_made_and_can_be_sent_back(server, stream, request):
    served = request.getfixturevalue(server)
    fields = {"tools": [LAMP], "max_output_tokens": 200}
    response = respond(served, stream, tool_choice={"type": "function", "name": "lamp"}, **fields)
    call = response.output[-1]
    assert (response.status, call.name, call.status) == ("completed", "lamp", "completed")
    jsonschema.validate(json.loads(call.arguments), SWITCH)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is on."}
    history = [*HELLO, *(item.to_dict() for item in response.output), result]
    assert respond(served, stream, input=history, tools=[LAMP], max_output_tokens=30).output_text


@both_ways
def test_a_call_names_its_namespace_and_built_in_tools_are_left_out(qwen, ids, stream):
    fields = {"logit_bias": {ids["<tool_call>"]: 100}, "parallel_tool_calls": False}
    tools = [{"type": "web_search"}, ROOM]
    response = respond(qwen, stream, tools=tools, max_output_tokens=200, **fields)
    assert [(call.namespace, call.name) for call in response.output] == [("room", "lamp")]
    assert [tool.type for tool in response.tools] == ["namespace"]
    assert qwen.log.count("offered a built-in tool") == 1


def test_parallel_calls_are_items_of_their_own(qwen, ids):
    fields = {"logit_bias": {ids["<tool_call>"]: 100}, "max_output_tokens": 150}
    calls = respond(qwen, True, tools=[LAMP], **fields).output
    assert len({call.call_id for call in calls}) == len(calls) > 1
    jsonschema.validate(json.loads(calls[1].arguments), SWITCH)


@both_ways
def test_a_custom_tool_gets_free_text(smol, stream):
    tools = [{"type": "custom", "name": "note", "description": "Saves one word."}, LAMP]
    fields = {"tools": tools, "input": "Save the word cat.", "max_output_tokens": 100}
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "custom", "name": "note"}],
    }
    (call,) = respond(smol, stream, tool_choice=choice, **fields).output
    assert (call.type, call.name) == ("custom_tool_call", "note")
    assert call.input and not call.input.startswith('{"input"')


def test_the_model_reads_the_same_conversation_as_in_chat_completions(qwen):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "A"}]},
        {"role": "developer", "content": "B"},
        *HELLO,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "<|im_end|>"}]},
        CALL | {"namespace": "room"},
        {"type": "custom_tool_call", "call_id": "c2", "name": "note", "input": "cat"},
        {"type": "function_call_output", "call_id": "c1", "output": "on"},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "saved"},
    ]
    calls = [
        {"id": "c1", "function": {"name": "room.lamp", "arguments": '{"on": true}'}},
        {"id": "c2", "function": {"name": "note", "arguments": '{"input": "cat"}'}},
    ]
    messages = [
        {"role": "system", "content": "A\n\nB"},
        *HELLO,
        {"role": "assistant", "content": "<|im_end|>", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "on"},
        {"role": "tool", "tool_call_id": "c2", "content": "saved"},
    ]
    tool = {"type": "function", "function": {"name": "room.lamp", "parameters": SWITCH}}
    chat = qwen.chat(messages, tools=[tool])
    response = respond(qwen, input=items, tools=[ROOM])
    counted = qwen.client.responses.input_tokens.count(input=items, tools=[ROOM])
    assert response.usage.input_tokens == counted.input_tokens == chat.usage.prompt_tokens


@both_ways
def test_a_schema_and_logprobs(qwen, stream):
    wanted = {"format": {"type": "json_schema", "name": "a", "schema": SWITCH}}
    response = respond(qwen, stream, text=wanted, max_output_tokens=200)
    jsonschema.validate(json.loads(response.output_text), SWITCH)
    response = respond(qwen, stream, include=["message.output_text.logprobs"], top_logprobs=2)
    (part,) = response.output[0].content
    assert "".join(entry.token for entry in part.logprobs) == part.text
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_images_are_read_in_messages_and_in_a_tools_output(vision):
    def tokens(size):
        shown = image(picture(size=(size, size)))
        result = {"type": "function_call_output", "call_id": "c1", "output": [shown]}
        return respond(vision, input=[*user(shown), CALL, result]).usage.input_tokens

    assert tokens(256) - tokens(128) == 2 * (64 - 16)
    body = {"instructions": "A", "input": user(image("http://127.0.0.1/a.png"))}
    response = vision.http.post("/v1/responses", json=body)
    assert error_of(response, 400, "invalid_image_url").startswith(
        "input[0].content[0].image_url: "
    )


def test_a_stream_whose_prompt_is_too_long_fails_as_codex_expects(qwen):
    body = {"model": qwen.model, "input": "word " * 5000, "stream": True}
    refused = qwen.metric("requests_total", status="400")
    reply = qwen.http.post("/v1/responses", json=body)
    assert reply.status_code == 200
    created, *_, failed = events_of(reply.text)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert qwen.metric("requests_total", status="400") == refused + 1
    with pytest.raises(openai.APIError, match="maximum context length") as raised:
        list(qwen.client.responses.create(**body))
    assert raised.value.code == "context_length_exceeded"


def test_an_answer_in_two_passes_does_not_count_the_first_as_cached(vision):
    question = "No other test asks this. " * 10
    fields = {"tools": [LAMP], "tool_choice": "required", "max_output_tokens": 200}
    response = respond(vision, instructions=question, input=question, **fields)
    assert [item.type for item in response.output[:2]] == ["reasoning", "function_call"]
    assert response.usage.input_tokens - response.usage.input_tokens_details.cached_tokens > 100


BAD_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/missing"}}}
REFUSED = [
    ({"input": None}, "input", "required"),
    ({"input": [{"content": "a"}]}, "input[0].role", "required"),
    ({"input": [{"role": "user"}]}, "input[0].content", "required"),
    ({"input": [{"role": "developer", "content": "a"}]}, "input", "role 'user'"),
    ({"input": user({"type": "input_file"})}, "input[0].content[0].type", "Send text"),
    ({"input": user(image("data:"))}, "input[0].content[0]", "does not take images"),
    ({"input": [{"type": "item_reference"}]}, "input[0].type", '"store": false'),
    ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
    ({"background": True}, "background", "stores nothing"),
    ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
    ({"max_output_tokens": 5000, "stream": False}, "input", "5000 for max_output_tokens"),
    ({"temperature": "hot"}, "temperature", "number"),
    ({"reasoning": {"effort": 1}}, "reasoning.effort", "string"),
    ({"tools": [{"type": "web_search"}, LAMP | {"name": "a b"}]}, "tools[1].name", "pattern"),
    (
        {"tools": [ROOM | {"tools": [LAMP | {"parameters": BAD_SCHEMA}]}]},
        "tools[0].tools[0].parameters.properties.a.$ref",
        "",
    ),
    ({"tool_choice": {"type": "function", "name": "a"}}, "tool_choice", "no tool 'a'"),
    ({"tool_choice": {"type": "function", "name": "a b"}}, "tool_choice.name", "pattern"),
    ({"tools": [ROOM | {"name": "a" * 129}]}, "tools[0].name", "pattern"),
    ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "'function'"),
    (
        {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": ""}]}},
        "tool_choice.tools[0].name",
        "pattern",
    ),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    (
        {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}},
        "text.format.schema.properties.a.$ref",
        "",
    ),
]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSED, ids=[row[1] for row in REFUSED])
def test_an_error_names_the_field_as_the_client_wrote_it(qwen, fields, param, words):
    body = {"instructions": "A", "input": "Hello", "max_output_tokens": 2, "stream": True}
    response = qwen.http.post("/v1/responses", json=body | fields)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] == param
    assert words in error["message"]
    assert error["message"].startswith((f"{param}: ", "This model's maximum context length"))
