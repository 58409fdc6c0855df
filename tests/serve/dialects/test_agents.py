"""Sessions shaped as Claude Code 2.1, Codex and OpenCode 1.19 send them.

Each is a list of turns. A turn adds to the history, and the agent then sends all of it again.
"""

import base64
import json

import pytest

from tests.support.dialects import SWITCH, message, respond
from tests.support.serving import HELLO, error_of, picture, serving

RULES = "Keep to the rules. " * 20
OUTPUT = "1234567890" * 15
PNG = picture()
PDF = base64.b64encode(b"%PDF-1.4").decode()
ARGUMENTS = {"on": True}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def says(role, *parts):
    return {"role": role, "content": list(parts)}


def claude_code():
    def call(*result, name="Read", **fields):
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"}
        use = {"type": "tool_use", "id": "toolu_1", "name": name, "input": ARGUMENTS}
        answer = {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(result)}
        return [says("assistant", thought, use), says("user", answer | fields)]

    def attached(kind, data):
        return {"type": kind, "source": {"type": "base64", "data": data}}

    done, png = says("assistant", text("Done.")), attached("image", PNG.partition(",")[2])
    found = {"type": "tool_reference", "tool_name": "Notebook"}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Mail"}}
    turns = [
        [says("user", text("A reminder."), text("Look.")), says("system", text("The folder."))],
        call(text(OUTPUT)),
        call(png),
        call(text("A PDF."), attached("document", PDF)),
        call(attached("image", "AAAA"), is_error=True),
        call(found, name="ToolSearch"),
        [done, says("user", text("Plan.")), says("system", text("Plan mode is on."))],
        [*call(text("ok")), says("system", added), {"role": "system", "output_config": {}}],
        [done, says("user", text("A reminder.")), says("user", png, text("And this."))],
    ]
    history, tools = [], [{"name": name, "input_schema": SWITCH} for name in ("Read", "ToolSearch")]
    for number, turn in enumerate(turns):
        history += turn
        for name in ("Notebook", "Mail"):
            if name in json.dumps(turn):
                tools.insert(0, {"name": name, "input_schema": SWITCH, "defer_loading": True})
        yield {
            "system": [text(f"x-anthropic-billing-header: cc_version=2.1.{number};"), text(RULES)],
            "messages": history,
            "tools": tools,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "low" if number > 5 else "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }


def codex():
    def call(output, arguments='{"on": true}'):
        return [
            {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]},
            {"type": "function_call", "call_id": "c", "name": "view", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c", "output": output},
        ]

    def typed(role, words):
        return says(role, text(words, "input_text"))

    done = says("assistant", text("Done.", "output_text"))
    png = {"type": "input_image", "image_url": PNG, "detail": "high"}
    foreign = [
        {"type": "web_search_call", "action": {"query": "a"}},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot"}},
        {"type": "compaction", "encrypted_content": "a"},
    ]
    turns = [
        [typed("developer", RULES), typed("user", "The folder."), typed("user", "Look.")],
        call(OUTPUT),
        call([png]),
        call([{"type": "input_file", "file_data": PDF}]),
        call("Bad arguments.", arguments="{on"),
        [done, typed("developer", "You may now write."), typed("user", "Edit.")],
        [*foreign, done, says("user", png, text("And this.", "input_text"))],
    ]
    history = []
    for turn in turns:
        history += turn
        yield {
            "input": history,
            "tools": [{"type": "function", "name": "view", "parameters": SWITCH}],
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "reasoning": {"summary": "auto"},
        }


def opencode():
    def call(output):
        use = {"id": "c", "function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}}
        return [
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [use]},
            {"role": "tool", "tool_call_id": "c", "content": output},
        ]

    png = {"type": "image_url", "image_url": {"url": PNG}}
    pdf = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}}
    read, write = ({"function": {"name": name, "parameters": SWITCH}} for name in ("read", "write"))
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [read]}}
    turns = [
        ([says("system", text(RULES)), *HELLO], "auto"),
        (call(OUTPUT), "auto"),
        ([*call("A picture."), says("user", text("It is attached."), png)], "auto"),
        ([*call("A PDF."), says("user", text("It is attached."), pdf)], only),
        (call(None), "none"),
    ]
    history, tools = [], [read, write]
    for turn, choice in turns:
        history += turn
        tools.reverse()
        yield {"messages": history, "tools": tools, "tool_choice": choice}


def by_messages(served, body):
    usage = message(served, True, max_tokens=2, model=served.model, **body).usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def by_responses(served, body):
    usage = respond(served, True, max_output_tokens=2, model=served.model, **body).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def by_chat(served, body):
    usage = served.chat(max_tokens=2, **body).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def seeing(reader):
    with serving(reader, "qwen36_35b_a3b", "--mode", "quality", "--slots", 1) as served:
        yield served


@pytest.mark.parametrize("server", ["qwen", "seeing"])
@pytest.mark.parametrize(
    ("session", "send"), [(claude_code, by_messages), (codex, by_responses), (opencode, by_chat)]
)
def test_every_turn_is_answered_and_reuses_the_last(server, session, send, request):
    served, last = request.getfixturevalue(server), 0
    for number, body in enumerate(session()):
        length, cached = send(served, body)
        # The engine's last snapshot of a hybrid model is a few tokens before the prompt's end.
        assert length > last and cached >= last - 8, (number, last, length, cached)
        last = length


def test_a_picture_is_refused_only_while_its_sender_can_take_it_back(qwen):
    shown = says("user", {"type": "image_url", "image_url": {"url": PNG}})
    error_of(qwen.post(messages=[shown]), 400, "images_not_supported")
    line = "[An attachment (image) is left out, because this model can't be shown it.]"
    stood_in, written = (qwen.chat([first, *HELLO]) for first in (shown, says("user", text(line))))
    assert stood_in.usage.prompt_tokens == written.usage.prompt_tokens


def test_a_tool_that_was_found_later_is_described_there_and_can_be_called(qwen):
    def length(description, *history):
        tools = [{"name": "a", "input_schema": SWITCH}]
        tools += [tools[0] | {"name": "late", "description": description, "defer_loading": True}]
        body = {"messages": [*HELLO, *history], "tools": tools}
        return qwen.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    found = says("user", {"type": "tool_reference", "tool_name": "late"})
    assert length("1234") == length("1")
    assert length("1234", found) == length("1", found) + 3
    late = {"type": "tool_definition", "definition": {"name": "late", "input_schema": SWITCH}}
    history = [*HELLO, says("system", {"type": "tool_addition", "tool": late})]
    reply = message(qwen, messages=history, tool_choice={"type": "any"}, max_tokens=60)
    assert reply.content[0].name == "late"


def test_qwen_reads_calls_together_and_a_late_system_message_in_its_place(qwen):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": "ok"}
    calling = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call, call]}
    reply = qwen.chat([*HELLO, calling, result, result, says("developer", text("Stop."))])
    called = "\n<tool_call>\n<function=f>\n</function>\n</tool_call>"
    answered = "\n<tool_response>\nok\n</tool_response>"
    turns = [
        "user\nHello",
        f"assistant\n<think>\nHm.\n</think>\n{called * 2}",
        f"user{answered * 2}",
        "user\n<system>\nStop.\n</system>",
    ]
    prompt = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    plain = qwen.complete(f"{prompt}<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert reply.usage.prompt_tokens == plain.usage.prompt_tokens
    assert reply.choices[0].message.content == plain.choices[0].text
