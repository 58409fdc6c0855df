"""Tool calls. logit_bias makes a random model misbehave in the ways that a real one can."""

import json

import jsonschema
import pytest

from tests.support.serving import HELLO


def tool(name, /, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [
    tool("lamp", on={"type": "boolean"}),
    tool("f", digit={"type": "integer", "minimum": 0, "maximum": 9}, loud={"type": "boolean"}),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
YES_OR_NO = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS["lamp"]}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def spelling(ids, first, *rest):
    """Fields that make the model say these tokens, in order: each is penalised once said.

    The repeat penalty scales down all that are in the prompt, until the frequency penalty decides.
    """
    ranked = {ids[token]: 100 - 5 * place for place, token in enumerate(rest)}
    return {
        "messages": [{"role": "user", "content": "1".join(rest)}],
        "logit_bias": {ids[first]: 50, **ranked},
        "frequency_penalty": 2,
        "extra_body": {"repeat_penalty": 12},
    }


def ask(served, stream, **fields):
    """The choice and the usage, put together by OpenAI's client where it was streamed."""
    fields = {
        "model": served.model,
        "messages": HELLO,
        "tools": TOOLS,
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 200,
        **fields,
    }
    if not stream:
        reply = served.client.chat.completions.create(**fields)
        return reply.choices[0], reply.usage
    options = {"include_usage": True}
    with served.client.chat.completions.stream(**fields, stream_options=options) as events:
        reply = events.until_done().current_completion_snapshot
    return reply.choices[0], reply.usage


def only_call(choice):
    assert choice.finish_reason == "tool_calls"
    (call,) = choice.message.tool_calls
    assert (call.type, call.id[:5]) == ("function", "call_")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    assert "<" not in (choice.message.content or "")
    return call.function.name


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
@pytest.mark.parametrize("server", ["qwen", "vision", "smol"])
def test_a_forced_call_is_made(server, stream, request):
    served = request.getfixturevalue(server)
    for name in ["f"] if server == "smol" else SCHEMAS:
        choice, usage = ask(served, stream, tool_choice=named(name), parallel_tool_calls=True)
        assert only_call(choice) == name
        assert not choice.message.content
        assert hasattr(choice.message, "reasoning_content") == (server == "vision")
        assert 0 < usage.completion_tokens < 200
    assert only_call(ask(served, stream, tool_choice="required")[0])


@pytest.mark.parametrize("server", ["qwen", "vision"])
def test_a_named_or_strict_call_keeps_to_its_enum(server, request):
    served = request.getfixturevalue(server)
    unit = tool("unit", name={"type": "string", "enum": ["celsius", "kelvin"]})
    strict = unit | {"function": unit["function"] | {"strict": True}}
    for tools, choice in (([unit], named("unit")), ([strict], "required")):
        (call,) = ask(served, True, tools=tools, tool_choice=choice)[0].message.tool_calls
        assert json.loads(call.function.arguments)["name"] in ("celsius", "kelvin")


def test_allowed_tools_narrow_the_choice(qwen):
    for name in SCHEMAS:
        allowed = {"mode": "required", "tools": [named(name)]}
        wanted = {"type": "allowed_tools", "allowed_tools": allowed}
        assert only_call(ask(qwen, False, tool_choice=wanted)[0]) == name


@both_ways
def test_the_model_may_choose_to_call_or_not(qwen, ids, stream):
    choice, _ = ask(qwen, stream, max_tokens=8)
    assert choice.message.content
    assert not choice.message.tool_calls
    assert only_call(ask(qwen, stream, logit_bias={ids["<tool_call>"]: 100})[0])


def test_parallel_calls_have_their_own_ids(qwen, ids):
    choice, _ = ask(qwen, True, logit_bias={ids["<tool_call>"]: 100}, parallel_tool_calls=True)
    calls = choice.message.tool_calls
    assert len({call.id for call in calls}) == len(calls) > 1
    assert choice.finish_reason == "length"


@both_ways
def test_a_call_inside_the_thinking_block_is_returned(vision, ids, stream):
    choice, _ = ask(vision, stream, **spelling(ids, "Z", "<tool_call>"))
    assert only_call(choice)
    assert choice.message.reasoning_content == "Z"


def test_a_thinking_model_that_opens_the_wrong_tool_is_put_right(vision, ids):
    for name in SCHEMAS:
        choice, _ = ask(vision, True, tool_choice=named(name), **spelling(ids, "Z", "<tool_call>"))
        assert only_call(choice) == name


@both_ways
def test_a_call_without_its_opening_tag_is_still_a_call(qwen, ids, stream):
    choice, _ = ask(qwen, stream, **spelling(ids, "Z", "<", "function", "=", "f", ">"))
    assert (only_call(choice), choice.message.content) == ("f", "Z")


@both_ways
def test_tool_choice_none_gives_no_call_and_no_xml(qwen, ids, stream):
    eager = {"logit_bias": {ids["<tool_call>"]: 100}, "max_tokens": 8}
    for fields in (eager, spelling(ids, "Z", "<", "function", "=", "f", ">")):
        choice, _ = ask(qwen, stream, tool_choice="none", **fields)
        assert choice.message.content
        assert "<" not in choice.message.content
        assert not choice.message.tool_calls


@pytest.mark.parametrize("server", ["qwen", "vision"])
def test_with_tools_and_a_schema_it_calls_or_keeps_to_the_schema(server, ids, request):
    served = request.getfixturevalue(server)
    choice, _ = ask(served, False, response_format=YES_OR_NO)
    jsonschema.validate(json.loads(choice.message.content), SCHEMAS["lamp"])
    eager = {ids["<tool_call>"]: 100}
    assert only_call(ask(served, False, response_format=YES_OR_NO, logit_bias=eager)[0])


@pytest.mark.parametrize("server", ["qwen", "vision", "smol"])
@pytest.mark.parametrize("limit", [1, 2, 9])
def test_a_call_that_is_cut_short_says_so(server, limit, request):
    served = request.getfixturevalue(server)
    choice, usage = ask(served, False, tool_choice=named("f"), max_tokens=limit)
    assert (choice.finish_reason, usage.completion_tokens) == ("length", limit)
    assert not choice.message.content


def test_no_xml_leaks_wherever_a_chosen_call_is_cut(qwen, ids):
    for limit in range(1, 16):
        choice, _ = ask(qwen, False, logit_bias={ids["<tool_call>"]: 100}, max_tokens=limit)
        assert (choice.message.content or "", choice.finish_reason) == ("", "length")


@pytest.mark.parametrize("server", ["qwen", "smol"])
def test_a_result_goes_back_to_the_model(server, request):
    served = request.getfixturevalue(server)
    message = ask(served, False, tool_choice=named("lamp"))[0].message

    def after(result):
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
        return ask(served, False, messages=[*HELLO, message, answer], max_tokens=2)[1].prompt_tokens

    assert after("1234") == after("1") + 3


def test_a_tool_with_no_parameters_can_be_called(qwen):
    reply = qwen.chat(tools=[named("now")], tool_choice=named("now"), max_tokens=60)
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {}


def test_logprobs_work_beside_tools_in_a_stream(qwen):
    choice, _ = ask(qwen, True, logprobs=True, max_tokens=4)
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
