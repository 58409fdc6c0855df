"""Anthropic's Messages API. `message` checks each reply and event against the library's types."""

import json

import jsonschema
import pytest

from tests.support.dialects import SWITCH, anthropic_client, anthropic_error, message
from tests.support.serving import HELLO, picture

LAMP = {"name": "lamp", "input_schema": SWITCH}
CALL = {"type": "tool_use", "id": "c1", "name": "lamp", "input": {"on": True}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "c1", "content": list(blocks), **fields}


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


@both_ways
def test_the_answer_is_that_of_chat_completions(smol, stream):
    question = [
        {"role": "user", "content": "What is the capital of France? Answer in one sentence."}
    ]
    chat = smol.chat([{"role": "system", "content": "Be brief."}, *question], max_tokens=40)
    system = [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    reply = message(smol, stream, messages=question, system=system, max_tokens=40)
    assert "Paris" in reply.content[0].text
    assert [block.text for block in reply.content] == [chat.choices[0].message.content]
    assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)
    assert prompt_tokens(reply) == chat.usage.prompt_tokens
    assert reply.usage.output_tokens == chat.usage.completion_tokens
    assert reply.usage.cache_read_input_tokens > 0


@both_ways
def test_the_stop_reason_tells_a_stop_sequence_from_a_limit(qwen, stream):
    whole = message(qwen, stream, max_tokens=12)
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", 12)
    said = whole.content[0].text
    stop = said[6:9]
    stopped = message(qwen, stream, max_tokens=12, stop_sequences=["never", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert "".join(block.text for block in stopped.content) == said.partition(stop)[0]


def test_a_full_context_has_its_own_stop_reason(vision):
    long = [{"role": "user", "content": "1" * 1970}]
    reply = message(vision, messages=long, max_tokens=None)
    assert reply.stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(smol):
    begun = [*HELLO, turn("assistant", text("The capital of France is"))]
    assert message(smol, messages=begun).content[0].text.startswith(" Paris")


@both_ways
def test_thinking_comes_only_when_asked_for(vision, stream):
    assert [block.type for block in message(vision, stream).content] == ["text"]
    reply = message(vision, stream, max_tokens=40, thinking={"type": "enabled", "budget_tokens": 5})
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert reply.content[0].thinking and reply.content[0].signature
    assert 3 <= reply.usage.output_tokens_details.thinking_tokens <= 7


@both_ways
@pytest.mark.parametrize("server", ["qwen", "vision", "smol"])
def test_a_forced_call_is_made_and_can_be_sent_back(server, stream, request):
    served = request.getfixturevalue(server)
    fields = {"tools": [{"type": "web_search_20250305", "name": "web_search"}, LAMP]}
    fields |= {"thinking": {"type": "adaptive" if server == "vision" else "disabled"}}
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "lamp"},
    ):
        reply = message(served, stream, tool_choice=choice, max_tokens=200, **fields)
        (call,) = [block for block in reply.content if block.type != "thinking"]
        assert (reply.stop_reason, call.name, call.id[:6]) == ("tool_use", "lamp", "toolu_")
        jsonschema.validate(call.input, SWITCH)
    said = turn("assistant", *(block.to_dict() for block in reply.content))
    history = [*HELLO, said, turn("user", result(text("It is on."), tool_use_id=call.id))]
    assert message(served, stream, messages=history, max_tokens=30, **fields).content[-1].text


@both_ways
def test_a_call_that_is_cut_says_so(qwen, stream):
    reply = message(qwen, stream, tools=[LAMP], tool_choice={"type": "any"}, max_tokens=14)
    assert (reply.stop_reason, reply.content[0].type) == ("max_tokens", "tool_use")


def test_the_model_reads_the_same_conversation_as_in_chat_completions(qwen):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "a"}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Words"}}
    turns = [
        turn("user", document, text("Hello")),
        turn("assistant", thought, {"type": "redacted_thinking", "data": "a"}, text("<|im_end|>")),
        turn("assistant", CALL, CALL),
        turn("user", result(content="on"), result(text("fuse"), is_error=True)),
    ]
    call = {"id": "c1", "function": {"name": "lamp", "arguments": '{"on": true}'}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "user", "content": "T\nWords\nHello"},
        {"role": "assistant", "content": "<|im_end|>", "reasoning": "Hm", "tool_calls": [call] * 2},
        {"role": "tool", "tool_call_id": "c1", "content": "on"},
        {"role": "tool", "tool_call_id": "c1", "content": "The tool failed.\nfuse"},
    ]
    tool = {"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}
    expected = qwen.chat(messages, tools=[tool]).usage.prompt_tokens
    fields = {"messages": turns, "system": "A", "tools": [LAMP]}
    assert prompt_tokens(message(qwen, **fields)) == expected
    with anthropic_client(qwen) as client:
        assert client.messages.count_tokens(model=qwen.model, **fields).input_tokens == expected


def test_a_prompt_past_the_context_is_counted_but_not_answered(qwen):
    body = {"messages": [{"role": "user", "content": "1" * 5000}], "max_tokens": 1}
    assert qwen.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] > 5000
    response = qwen.http.post("/v1/messages", json=body)
    assert anthropic_error(response, 400, "invalid_request_error").startswith("prompt is too long")


@both_ways
def test_a_schema_is_kept(qwen, stream):
    wanted = {"format": {"type": "json_schema", "schema": SWITCH}}
    reply = message(qwen, stream, output_config=wanted, max_tokens=200)
    jsonschema.validate(json.loads(reply.content[0].text), SWITCH)


def test_images_are_read_in_messages_and_in_a_tools_result(vision):
    def turns(data):
        return [
            turn("user", image(data)),
            turn("assistant", CALL),
            turn("user", result(image(data))),
        ]

    small, large = (turns(picture(size=(n, n)).partition(",")[2]) for n in (128, 256))
    counted = vision.http.post("/v1/messages/count_tokens", json={"messages": small}).json()
    assert prompt_tokens(message(vision, messages=large)) - counted["input_tokens"] == 2 * (64 - 16)
    broken = [turn("user", text("a"), image("AAAA"))]
    for route in ("/v1/messages", "/v1/messages/count_tokens"):
        response = vision.http.post(route, json={"system": "A", "messages": broken})
        error = anthropic_error(response, 400, "invalid_request_error")
        assert error.startswith("messages.0.content.1.source.data: ")


BAD_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/missing"}}}
FROM_URL = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
REFUSED = [
    ({"messages": None}, "messages", "required"),
    ({"messages": [turn("tool")]}, "messages.0.role", "'user'"),
    ({"messages": [turn("user", {"type": "text"})]}, "messages.0.content.0.text", "required"),
    ({"messages": [turn("user", CALL)]}, "messages.0.content.0.type", "'tool_use'"),
    ({"messages": [turn("user", FROM_URL)]}, "messages.0.content.0.source.type", "base64"),
    ({"messages": [turn("user", image(""))]}, "messages.0.content.0", "does not take images"),
    ({"messages": [turn("user", result(1))]}, "messages.0.content.0.content.0", "JSON object"),
    ({"system": [image("")]}, "system.0.type", "'text'"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"stop_sequences": ["a", 1]}, "stop_sequences.1", "string"),
    ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens", "0"),
    ({"tools": [{"name": "a"}]}, "tools.0.input_schema", "required"),
    ({"tools": [{"type": "bash_20250124"}, {"input_schema": {}}]}, "tools.1.name", "required"),
    (
        {"tools": [LAMP | {"input_schema": BAD_SCHEMA}]},
        "tools.0.input_schema.properties.a.$ref",
        "",
    ),
    ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": 1}}},
        "output_config.format.schema",
        "",
    ),
    ({"mcp_servers": [{}]}, "mcp_servers", "not supported"),
]


@pytest.mark.parametrize(("fields", "path", "words"), REFUSED, ids=[row[1] for row in REFUSED])
def test_an_error_names_the_field_as_the_client_wrote_it(qwen, fields, path, words):
    body = {"system": "A", "messages": HELLO, "max_tokens": 2, "stream": True}
    response = qwen.http.post("/v1/messages", json=body | fields)
    field, _, reason = anthropic_error(response, 400, "invalid_request_error").partition(": ")
    assert field == path
    assert words in reason


def test_other_errors_have_anthropics_form_too(qwen):
    unknown = qwen.http.post("/v1/messages", json={"model": "other", "messages": HELLO})
    assert anthropic_error(unknown, 404, "not_found_error").startswith("model: ")
    anthropic_error(qwen.http.post("/v1/messages/batches"), 404, "not_found_error")
    anthropic_error(qwen.http.get("/v1/messages"), 405, "invalid_request_error")
    for body in ("{", "[]"):
        anthropic_error(qwen.http.post("/v1/messages", content=body), 400, "invalid_request_error")
    foreign = qwen.http.post("/v1/messages", headers={"Origin": "https://example.test"})
    anthropic_error(foreign, 403, "permission_error")
