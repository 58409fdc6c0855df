"""Client libraries, unchanged. None of them sends telemetry unless a program asks it to."""

import os
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel
from pydantic_ai import Agent

from tests.support.dialects import SWITCH, anthropic_client, anthropic_error, conforming, events_of
from tests.support.serving import HELLO, QWEN, error_of, serving


class Switch(BaseModel):
    on: bool


def test_openai_streams_a_call_and_parses_an_answer(vision):
    fields = {"model": vision.model, "temperature": 0, "max_output_tokens": 200}
    tools = [openai.pydantic_function_tool(Switch)]
    with vision.client.responses.stream(
        input=HELLO, tools=tools, tool_choice={"type": "function", "name": "Switch"}, **fields
    ) as stream:
        thought, call = stream.get_final_response().output
    assert thought.content[0].text
    assert isinstance(call.parsed_arguments, Switch)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    history = [*HELLO, thought, call, result]
    response = vision.client.responses.parse(input=history, text_format=Switch, **fields)
    assert isinstance(response.output_parsed, Switch)


def test_anthropic_streams_a_call_and_parses_an_answer(vision):
    fields = {"model": vision.model, "max_tokens": 200, "thinking": {"type": "adaptive"}}
    fields["extra_body"] = {"temperature": 0}
    tools = [{"name": "lamp", "input_schema": SWITCH}]
    with anthropic_client(vision) as client:
        with client.messages.stream(
            messages=HELLO, tools=tools, tool_choice={"type": "tool", "name": "lamp"}, **fields
        ) as stream:
            reply = stream.get_final_message()
        thought, call = reply.content
        assert thought.thinking and thought.signature and reply.usage.input_tokens
        Switch.model_validate(call.input, strict=True)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done."}
        history = [
            *HELLO,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        reply = client.messages.parse(messages=history, output_format=Switch, **fields)
    assert isinstance(reply.parsed_output, Switch)


@pytest.mark.parametrize("streamed", [False, True])
def test_pydantic_ai_runs_a_tool_and_returns_an_object(qwen, monkeypatch, streamed):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", qwen.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    switched = []

    def lamp(on: bool) -> str:
        switched.append(on)
        return "Done."

    def settings(context):
        # Random weights can't choose, so each step has one tool: first `lamp`, then the result.
        choice = "none" if switched else ["lamp"]
        return {"temperature": 0, "parallel_tool_calls": False, "tool_choice": choice}

    async def drain(context, events):
        async for _ in events:
            pass

    agent = Agent(f"openai:{qwen.model}", tools=[lamp], output_type=Switch, model_settings=settings)
    before = qwen.metric("requests_total", route="/v1/responses", status="200")
    # The agent leaves its event loop set, so it gets a thread of its own.
    with ThreadPoolExecutor(1) as thread:
        handler = drain if streamed else None
        run = thread.submit(agent.run_sync, "Hello", event_stream_handler=handler).result()
    assert len(switched) == 1
    assert isinstance(run.output, Switch)
    assert qwen.metric("requests_total", route="/v1/responses", status="200") == before + 2


def test_a_wrong_key_a_full_queue_and_a_dead_engine_raise_each_librarys_errors(reader, tmp_path):
    (keys := tmp_path / "keys").write_text("the-key\n")
    options = ("--require-auth", "--keyfile", keys, "--context", "32k", "--slots", 4, "--queue", 0)
    with serving(reader, *QWEN, *options, key="the-key") as served:
        fields = {"model": served.model, "extra_body": {"ignore_eos": True}, "stream": True}
        ask = {"messages": HELLO, "max_tokens": 30_000, **fields}
        with anthropic_client(served, api_key="wrong") as client:
            with pytest.raises(anthropic.AuthenticationError) as refusal:
                client.messages.create(**ask)
            anthropic_error(refusal.value.response, 401, "authentication_error")
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="wrong").responses.create(input="a", **fields)

        with (
            anthropic_client(served, api_key="the-key") as client,
            client.messages.create(**ask) as messages,
            client.messages.with_streaming_response.create(**ask) as raw_messages,
            served.client.responses.create(input="a", **fields) as responses,
            served.client.responses.with_streaming_response.create(input="a", **fields) as raw,
        ):
            anthropic_error(served.post("/v1/messages"), 503, "overloaded_error")
            error_of(served.post("/v1/responses", input="a"), 503, "server_busy")
            served.engine.kill()
            with pytest.raises(anthropic.APIStatusError, match="engine has stopped"):
                list(messages)
            with pytest.raises(openai.APIError, match="engine has stopped"):
                list(responses)
            last = events_of(raw_messages.text())[-1]
            assert conforming(ErrorResponse, last).error.type == "overloaded_error"
            *_, error, failed = events = events_of(raw.text())
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert error.pop("error")["code"] == "engine_unavailable"
        assert conforming(ResponseStreamEvent, error).code == "engine_unavailable"
        assert conforming(ResponseStreamEvent, failed).response.status == "failed"
