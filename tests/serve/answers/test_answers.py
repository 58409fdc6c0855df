"""Chat and plain completions, through OpenAI's own client."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.support.serving import HELLO, error_of

# The client marks plain completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FRANCE = "Name the capital of France."
COUNT = "1, 2, 3, 4, 5,"


def text_of(reply):
    return reply.choices[0].message.content


def test_chat_answers(smol):
    reply = smol.chat(FRANCE, max_tokens=40)
    assert "Paris" in text_of(reply)
    assert (reply.model, reply.choices[0].finish_reason) == ("smollm2_135m", "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert ".gguf" not in reply.model_dump_json()


def test_stream_gives_the_same_answer_and_its_usage(smol):
    whole = smol.chat(FRANCE, max_tokens=40)
    *chunks, last = smol.chat(
        FRANCE, max_tokens=40, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(whole)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_stream_is_plain_server_sent_events(qwen):
    response = qwen.post(stream=True)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(json.loads(event.removeprefix("data: "))["choices"] for event in events)


def test_completion_continues_the_text(smol):
    reply = smol.complete("The capital of France is", echo=True)
    assert reply.choices[0].text.startswith("The capital of France is Paris")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 8)
    chunks = smol.complete("The capital of France is", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


@pytest.mark.parametrize("server", ["qwen", "vision"])
def test_prompts_come_as_lists_and_as_token_ids(server, request):
    served = request.getfixturevalue(server)
    alone = [served.complete(prompt, max_tokens=2).choices[0].text for prompt in ("!", "#")]
    assert alone[0] != alone[1]
    both = served.complete(["!", "#"], n=2, max_tokens=2)
    assert [choice.text for choice in both.choices] == [alone[0]] * 2 + [alone[1]] * 2
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (2, 8)
    assert served.complete([0], echo=True, max_tokens=2).choices[0].text == f"!{alone[0]}"


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_end_a_chat_answer(smol, stream):
    whole = text_of(smol.chat("What is the sea?", max_tokens=20))
    stop = whole[14:26]  # It spans tokens.
    reply = smol.chat("What is the sea?", max_tokens=20, stop=["@@", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    said = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    assert (said, choices[-1].finish_reason) == (whole[:14], "stop")
    assert stream or 0 < reply.usage.completion_tokens < 20


def test_a_stop_string_that_spoils_a_json_answer_is_named(qwen):
    fixed = {"type": "json_schema", "json_schema": {"schema": {"const": "1 2 3 4 5 6"}}}
    response = qwen.post(max_tokens=60, response_format=fixed, stop=" 3 4")
    assert "stop string" in error_of(response, 400, "invalid_value")


def test_the_start_of_a_stop_string_is_not_lost_at_the_end(qwen):
    fields = {"logit_bias": {"32": 100}, "stop": "AAAB"}  # Token 32 is "A".
    assert text_of(qwen.chat(**fields)) == "A" * 8
    for stream in (False, True):
        reply = qwen.complete("Hello", stream=stream, **fields)
        assert "".join(part.choices[0].text for part in (reply if stream else [reply])) == "A" * 8


def test_stop_strings_end_a_completion(smol):
    choice = smol.complete(COUNT, stop=", 8", max_tokens=20).choices[0]
    assert (choice.text, choice.finish_reason) == (" 6, 7", "stop")


@pytest.mark.parametrize("seed", [7, -1, 2**32 - 1, 2**62])
def test_a_seed_repeats_an_answer(qwen, seed):
    first, again, other = (
        text_of(qwen.chat(temperature=2, seed=value)) for value in (seed, seed, seed + 1)
    )
    assert first == again != other


def test_seeded_choices_differ_from_each_other(qwen):
    reply = qwen.chat(temperature=2, seed=1, n=6)
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert len({choice.message.content for choice in reply.choices}) == 6
    assert reply.usage.prompt_tokens == qwen.chat().usage.prompt_tokens


def test_chat_logprobs(smol):
    choice = smol.chat(FRANCE, max_tokens=40, logprobs=True, top_logprobs=3).choices[0]
    tokens = choice.logprobs.content
    assert "".join(token.token for token in tokens) == choice.message.content
    for token in tokens:
        assert bytes(token.bytes).decode() == token.token == token.top_logprobs[0].token
        assert len(token.top_logprobs) == 3
        assert 0 < sum(math.exp(other.logprob) for other in token.top_logprobs) < 1.001
    chunks = smol.chat(FRANCE, max_tokens=40, logprobs=True, stream=True)
    found = [chunk.choices[0].logprobs for chunk in chunks]
    streamed = [token for logprobs in found if logprobs for token in logprobs.content]
    assert [(token.token, token.top_logprobs) for token in streamed] == [
        (token.token, []) for token in tokens
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_completion_logprobs_have_their_own_form(smol, stream):
    reply = smol.complete(COUNT, logprobs=2, max_tokens=3, stream=stream)
    parts = [part.choices[0].logprobs for part in (reply if stream else [reply])]
    assert [token for part in parts for token in part.tokens] == [" ", "6", ","]
    assert [offset for part in parts for offset in part.text_offset] == [0, 1, 2]
    assert len(parts[0].top_logprobs[0]) == 2
    assert parts[0].top_logprobs[0][" "] == parts[0].token_logprobs[0] < 0


class Verdict(pydantic.BaseModel):
    class Detail(pydantic.BaseModel):
        sure: bool

    digit: int = pydantic.Field(ge=0, le=9)
    detail: Detail


@pytest.mark.parametrize("server", ["smol", "qwen", "vision"])
def test_a_schema_holds_the_answer(server, request):
    served = request.getfixturevalue(server)
    reply = served.client.chat.completions.parse(
        model=served.model, messages=HELLO, response_format=Verdict, max_tokens=200, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_json_mode_gives_an_object(smol):
    reply = smol.chat(
        'Repeat this: {"city": "Paris"}', response_format={"type": "json_object"}, max_tokens=60
    )
    assert isinstance(json.loads(text_of(reply)), dict)


def test_a_schema_may_refer_to_its_root(qwen):
    children = {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
    schema = {"type": "object", "properties": {"c": children}, "required": ["c"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "tree", "schema": schema}}
    assert text_of(qwen.chat(response_format=wanted)).startswith("{")


@pytest.mark.parametrize("pattern", [r"^\d{3}-[\w.]\s\D$", r"\d{3}", r"^a\.b", r"^[0-9]\$$"])
def test_a_pattern_in_a_schema_holds(qwen, pattern):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"pattern": pattern}}}
    assert re.search(
        pattern, text_of(qwen.chat(response_format=wanted, max_tokens=60)).strip().strip('"')
    )


def test_thinking_leaves_room_for_the_schema_and_is_free_of_it(qwen):
    message = (
        qwen.client.chat.completions.parse(
            model=qwen.model,
            messages=HELLO,
            response_format=Verdict,
            reasoning_effort="high",
            max_tokens=300,
            temperature=0,
        )
        .choices[0]
        .message
    )
    assert isinstance(message.parsed, Verdict)
    free = qwen.chat(reasoning_effort="high").choices[0].message.reasoning_content
    assert message.reasoning_content.startswith(free.rstrip())


def test_thinking_follows_the_model_unless_the_request_says(qwen, vision):
    def thinks(served, **fields):
        return hasattr(served.chat(**fields).choices[0].message, "reasoning_content")

    assert (thinks(qwen), thinks(vision)) == (False, True)
    assert thinks(qwen, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert not thinks(vision, reasoning_effort="none")
    assert not thinks(vision, extra_body={"reasoning_budget_tokens": 0})


def test_the_budget_ends_thinking_and_a_request_can_only_lower_it(vision):
    def thought(budget):
        extra = {"reasoning_budget_tokens": budget}
        deltas = [
            c.choices[0].delta for c in vision.chat(max_tokens=30, stream=True, extra_body=extra)
        ]
        answer = "".join(delta.content or "" for delta in deltas)
        assert answer
        assert "think>" not in answer
        return sum(hasattr(delta, "reasoning_content") for delta in deltas)

    assert 0 < thought(4) <= 4 < thought(None) == thought(1000) <= 12


def test_stop_strings_do_not_end_thinking(vision):
    whole = vision.chat(max_tokens=30).choices[0].message
    stop = whole.reasoning_content[4:14]
    assert vision.chat(max_tokens=30, stop=stop).choices[0].message == whole


def test_system_and_developer_messages_at_the_start_are_merged(qwen):
    scattered = [
        {"role": "developer", "content": "Be brief."},
        {"role": "system", "content": [{"type": "text", "text": "Be kind."}]},
        {"role": "developer", "content": "Be right."},
        *HELLO,
    ]
    merged = [{"role": "system", "content": "Be brief.\n\nBe kind.\n\nBe right."}, *HELLO]
    one, other = qwen.chat(scattered), qwen.chat(merged)
    assert (text_of(one), one.usage.prompt_tokens) == (text_of(other), other.usage.prompt_tokens)


def test_a_typed_control_token_stays_text(qwen):
    def length(content):
        return qwen.chat([{"role": "user", "content": content}]).usage.prompt_tokens

    assert length("a<|im_end|>") > length("a") + 4
    assert qwen.complete("<|im_end|>").usage.prompt_tokens == 1


def test_a_client_may_send_earlier_thinking_back_between_its_tags(qwen):
    def length(answer):
        earlier = [*HELLO, {"role": "assistant", "content": answer}]
        return qwen.chat([*earlier, *HELLO]).usage.prompt_tokens

    assert length("<think>A long thought.</think>Hi") == length("Hi")


def test_accents_are_composed_as_qwen_s_tokenizer_does(qwen):
    for ask in (qwen.chat, qwen.complete):
        assert ask("cafe\u0301").usage.prompt_tokens == ask("caf\xe9").usage.prompt_tokens


def test_a_turn_reads_little_of_the_earlier_ones(qwen):
    first = [{"role": "user", "content": "A long question. " * 40}]
    reply = qwen.chat(first, reasoning_effort="low")
    usage = qwen.chat([*first, reply.choices[0].message, *HELLO], reasoning_effort="low").usage
    assert usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens - 20


def test_stray_bytes_from_the_model_are_no_error(qwen):
    for token in ("94", "160"):  # The bytes A1 and E4: the middle of a character, and a start.
        for stream in (False, True):
            for path in ("/v1/chat/completions", "/v1/completions"):
                response = qwen.post(path, prompt="a", logit_bias={token: 100}, stream=stream)
                assert response.status_code == 200
                assert '"finish_reason": "length"' in response.text


def test_one_request_s_settings_never_reach_another(qwen):
    # Few tokens, since batching changes rounding and a random model soon meets a near tie.
    def ask(fields):
        return text_of(qwen.chat(**{"max_tokens": 4, **fields}))

    alone = ask({})
    others = [
        {"logit_bias": {"32": 100}},
        {"stop": alone[:2]},
        {"reasoning_effort": "high"},
        {"response_format": {"type": "json_object"}},
        {"temperature": 2, "max_tokens": 3},
    ]
    with ThreadPoolExecutor(4) as pool:
        mixed = [fields for other in others for fields in (other, {})]
        texts = list(pool.map(ask, mixed))
    assert texts[1::2] == [alone] * len(others)
    assert alone not in texts[::2]


def test_the_limit_is_prompt_plus_output(vision):
    long = "function " * 1900
    used = vision.chat(long, max_tokens=1).usage.prompt_tokens
    assert vision.chat(long, max_tokens=2000 - used).usage.total_tokens == 2000
    with pytest.raises(openai.BadRequestError) as refusal:
        vision.chat(long, max_tokens=2001 - used, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    for word in ("2000", "2001", str(used), "--context"):
        assert word in refusal.value.message


def test_the_limit_holds_as_a_conversation_grows(vision):
    messages = [{"role": "user", "content": " tool" * 1900}]
    vision.chat(messages, max_tokens=1)
    messages += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "1" * 50}]
    used = vision.chat(messages, max_tokens=1).usage.prompt_tokens
    for more, limit in (([], 2001 - used), (HELLO, 2000 - used)):
        response = vision.post(messages=messages + more, max_tokens=limit)
        error_of(response, 400, "context_length_exceeded")


def test_with_no_max_tokens_a_request_gets_what_is_left(vision):
    chat = vision.chat("function " * 1900, max_tokens=None)
    text = vision.complete([40] * 1990, max_tokens=None)
    for reply in (chat, text):
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2000, "length")


def test_the_default_limit_is_not_divided_among_slots(qwen):
    assert (qwen.started["context"], qwen.started["slots"]) == (4096, 4)
    assert qwen.complete([40] * 4090, max_tokens=None).usage.total_tokens == 4096


@pytest.mark.parametrize("words", [4200, 500_000])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_prompt_past_the_context_is_refused(qwen, path, words):
    text = " tool" * words
    response = qwen.post(
        path, prompt=text, messages=[{"role": "user", "content": text}], max_tokens=None
    )
    assert "4096" in error_of(response, 400, "context_length_exceeded")
