"""Conversations as real clients send them, and what the model is shown of them."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.support import tiny_qwen
from tests.support.serving import HELLO, error_of, serving

# The engine's source has no template of Qwen3.6. This small one has the same switch.
PRESERVING_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.role == 'assistant' and preserve_thinking -%}
{{ '<think>' + message.reasoning_content | default('') + '</think>' }}
{%- endif -%}
{{ message.content + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif -%}"""
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LAMP = [{"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}]


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def text_of(reply):
    return reply.choices[0].message.content


def test_past_turns_get_no_thinking_block(user, tmp_path):
    dense = tiny_qwen.dense()
    model = replace(dense, checkpoint=shutil.copytree(dense.checkpoint, tmp_path / "checkpoint"))
    (model.checkpoint / "chat_template.jinja").write_text(PRESERVING_TEMPLATE)
    user("import", "mine", model.gguf())
    turn = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    with serving(user, "mine") as served:
        plain = served.complete(f"{turn}Hi<|im_end|>\n{turn}").usage.prompt_tokens
        for answer in (said("Hi"), said("Hi", reasoning_content="A thought.")):
            assert served.chat([*HELLO, answer, *HELLO]).usage.prompt_tokens == plain


def test_thinking_leaves_part_of_the_limit_for_the_answer(qwen):
    for prompt, limit in (("Hello", 20), ("1" * 4050, None)):
        message = qwen.chat(prompt, reasoning_effort="high", max_tokens=limit).choices[0].message
        assert message.reasoning_content and message.content


def test_penalties_see_more_than_the_last_64_tokens(qwen, ids):
    once = {"logit_bias": {ids["Z"]: 100}, "extra_body": {"repeat_penalty": 100}}
    choice = qwen.complete("1", max_tokens=150, logprobs=0, **once).choices[0]
    assert choice.logprobs.tokens.count("Z") == 1


@pytest.mark.parametrize("repeat", [1, 1.5])
def test_the_frequency_penalty_counts_the_answer_and_not_the_prompt(qwen, ids, repeat):
    fields = {"logit_bias": {ids["1"]: 100}, "frequency_penalty": 2, "max_tokens": 70}
    fields["extra_body"] = {"repeat_penalty": repeat}
    prompt = "1" * 200
    for text in (
        text_of(qwen.chat(prompt, **fields)),
        qwen.complete(prompt, **fields).choices[0].text,
    ):
        assert text.startswith("1" * 20) and text != "1" * 70


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_the_presence_penalty_spares_the_prompt_and_not_the_answer(qwen, ids, path):
    def choices(length, penalty):
        prompt = {"prompt": "1Z1", "messages": [{"role": "user", "content": "1Z1"}]}
        coin = {"logit_bias": {ids["Z"]: 100, ids["Q"]: 100}, "temperature": 2, "top_p": 1}
        fields = {"max_tokens": length, "presence_penalty": penalty, "n": 16, "seed": 1}
        return qwen.post(path, **prompt, **coin, **fields).json()["choices"]

    assert choices(1, 2) == choices(1, 0)
    assert choices(4, 2) != choices(4, 0)


def test_logprobs_have_the_refusal_that_the_api_requires(qwen):
    assert qwen.post(logprobs=True).json()["choices"][0]["logprobs"]["refusal"] is None
    first = qwen.post(logprobs=True, stream=True).text.split("\n\n")[0].removeprefix("data: ")
    assert json.loads(first)["choices"][0]["logprobs"]["refusal"] is None


def test_a_call_that_was_cut_short_can_be_sent_back(qwen):
    fields = {
        "list": {"items": {"const": 'é"'}, "minItems": 2, "maxItems": 2},
        "words": {"type": "string"},
    }
    parameters = {"properties": fields, "required": list(fields)}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    cut = set()
    for limit in range(1, 60, 2):
        message = (
            qwen.chat(tools=tools, tool_choice="required", max_tokens=limit).choices[0].message
        )
        calls = message.tool_calls or []
        cut |= {call.function.arguments for call in calls}
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "Bad JSON"} for call in calls
        ]
        assert text_of(qwen.chat([*HELLO, message, *results], max_tokens=1))
    assert len(cut) > 5


def test_a_system_message_alone_is_answered_where_the_template_allows(smol):
    assert text_of(smol.chat([{"role": "system", "content": "Greet the user."}]))


@pytest.mark.parametrize("stream", [False, True])
def test_a_last_message_of_the_assistant_s_is_continued(smol, stream):
    messages = [{"role": "user", "content": "Count to ten."}, said("1, 2, 3, 4,")]
    reply = smol.chat(messages, stream=stream, max_tokens=5)
    text = "".join(c.choices[0].delta.content or "" for c in reply) if stream else text_of(reply)
    assert text == " 5, 6"


def test_a_thinking_model_continues_its_answer_or_its_thinking(vision):
    opening = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n"
    message = vision.chat([*HELLO, said("Well")]).choices[0].message
    assert message.content == vision.complete(f"{opening}\n</think>\n\nWell").choices[0].text
    assert not hasattr(message, "reasoning_content")
    message = (
        vision.chat([*HELLO, said("", reasoning_content="Well")], max_tokens=20).choices[0].message
    )
    assert message.reasoning_content.startswith(
        vision.complete(f"{opening}Well", max_tokens=2).choices[0].text
    )
    assert message.content


def test_an_empty_last_message_or_a_refusal_to_continue_starts_a_new_turn(vision):
    assert vision.chat([*HELLO, said("")]).choices == vision.chat().choices
    reply = vision.chat([*HELLO, said("Well")], extra_body={"continue_final_message": False})
    assert reply.choices[0].message.reasoning_content


@pytest.mark.parametrize(("server", "tools"), [("qwen", []), ("qwen", LAMP), ("smol", [])])
def test_a_continued_answer_keeps_to_its_schema(server, tools, request):
    served = request.getfixturevalue(server)
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SWITCH}}
    reply = served.chat(
        [*HELLO, said('{"on":')], response_format=wanted, tools=tools, max_tokens=60
    )
    assert json.loads('{"on":' + text_of(reply))["on"] in (True, False)


def test_with_a_schema_only_unfinished_json_is_continued(qwen):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SWITCH}}
    for last in ("It is on.", '{"on": true}', "[1] It is on.", "[On](lamp.html)", '{"off":', "["):
        reply = qwen.chat([*HELLO, said(last)], response_format=wanted, max_tokens=90)
        assert json.loads(text_of(reply))["on"] in (True, False)
    fields = {"response_format": wanted, "tools": LAMP, "max_tokens": 90, "stream": True}
    chunks = qwen.chat([*HELLO, said('{"off":')], **fields)
    assert "on" in json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks))


def test_thinking_to_be_continued_may_stand_between_its_tags(vision):
    def after(message, **fields):
        return vision.chat([*HELLO, *message], **fields).choices[0].message

    assert after([said("<think>\n")]) == after([])
    assert after([said("<think>\nWell")]) == after([said("", reasoning_content="Well")])
    assert after([said("<think>\n\n</think>\n\n")]) == after([], reasoning_effort="none")


def test_a_continued_answer_may_go_on_to_a_call(qwen, ids):
    eager = {"logit_bias": {ids["<tool_call>"]: 100}, "parallel_tool_calls": False}
    for choice in ("auto", "required"):
        reply = qwen.chat(
            [*HELLO, said("Well")], tools=LAMP, tool_choice=choice, max_tokens=60, **eager
        )
        assert reply.choices[0].message.tool_calls[0].function.name == "lamp"
        assert not text_of(reply)


def test_tools_are_refused_where_the_template_has_none(smol):
    refusal = error_of(smol.post(tools=LAMP), 400, "tools_not_supported")
    assert refusal.startswith("tools: the chat template of smollm2_135m has no tools")
    assert smol.post(tools=LAMP, tool_choice="none").status_code == 200
