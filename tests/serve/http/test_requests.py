"""What is refused, what is ignored, and what can't be reached."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.serving import HELLO, error_of, picture

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def showing(*urls, role="user"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": role, "content": [*parts, {"type": "text", "text": "Hello"}]}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": "system", "content": "a"}]}, "'user'"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "content[0].type"),
        ({"messages": showing(picture())}, "does not take images"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 10**30}, "--context"),
        ({"temperature": -1}, "temperature"),
        ({"n": 17}, "n:"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [1]}, "stop[0]"),
        ({"logprobs": True, "top_logprobs": 100_000}, "top_logprobs"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": "a>\nb"}}]}, "tools[0].function.name"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g'"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": schema({"type": "colour"})}, "colour"),
        ({"response_format": schema({"$ref": "other.json"})}, "$ref"),
        ({"response_format": schema({"$ref": "#"})}, "can't take"),
        ({"response_format": schema(nested(100))}, "nested"),
        ({"grammar": 'root ::= "a"'}, "response_format"),
        ({"functions": [TOOL["function"]]}, "tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_chat_request_is_a_400_that_names_the_fault(qwen, fields, named, stream):
    response = qwen.post(**{"stream": stream, **fields})
    assert named in error_of(response, 400, response.json().get("error", {}).get("code"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prompt": ""},
        {"prompt": [[]]},
        {"prompt": [-1]},
        {"prompt": [99_999]},
        {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}},
        {"prompt": ["a"] * 9, "n": 2},
        {"prompt": [1], "suffix": "b"},
        {"prompt": "a", "best_of": 3},
        {"prompt": "a", "logprobs": 100_000},
        {"prompt": "a", "logprobs": 1, "echo": True},
    ],
)
def test_a_bad_completion_request_is_a_400(qwen, fields):
    response = qwen.post(TEXT, **fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        b'{"seed": NaN}',
        b'{"top_p": 1e999}',
        b"9" * 9000,
    ],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_not_json_is_a_400(qwen, body):
    error_of(qwen.http.post(CHAT, content=body), 400, "invalid_json")


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages/count_tokens"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_body_of_too_many_objects_is_a_413(qwen, path, encoding):
    parts = [{"type": "text", "text": '\\"\\'}, *[{"type": "text", "text": ""}] * 100_000]
    messages = [{"role": "user", "content": parts}]
    body = {"input" if "responses" in path else "messages": messages}
    response = qwen.http.post(path, content=json.dumps(body).encode(encoding))
    assert response.status_code == 413
    assert "100,000 objects and lists" in response.json()["error"]["message"]


def test_brackets_in_a_text_are_not_counted_as_objects(qwen):
    assert qwen.post(ignored=["\\", '"{[' * 100_000]).status_code == 200


def test_an_oversized_body_is_a_413(qwen):
    error_of(qwen.http.post(CHAT, content=b" " * 8_000_001), 413, "request_too_large")
    unannounced = (b" " * 1_000_000 for _ in range(9))
    error_of(qwen.http.post(CHAT, content=unannounced), 413, "request_too_large")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_works_however_its_file_was_saved(qwen, encoding):
    messages = [{"role": "user", "content": "Café 😀"}]
    body = json.dumps({"messages": messages, "max_tokens": 1}, ensure_ascii=False)
    usage = qwen.http.post(CHAT, content=body.encode(encoding)).json()["usage"]
    assert usage["prompt_tokens"] == qwen.chat(messages).usage.prompt_tokens


def test_half_an_emoji_and_a_nul_are_no_error(qwen):
    odd = "a\ud83d\0b"
    messages = [{"role": "user", "content": odd}]
    assert qwen.post(messages=messages).status_code == 200
    assert qwen.post(TEXT, prompt=odd, echo=True).status_code == 200
    error_of(qwen.post(model=odd), 404, "model_not_found")


_ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "\ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)
_FULL = {
    "messages": [*called("{}"), {"role": "user", "content": [{"type": "text", "text": "a"}]}],
    "prompt": ["a", [1]],
    "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1]}}}}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": schema({"type": "object"}),
    "stream_options": {"include_usage": True},
    "logit_bias": {"1": 1},
    "stop": ["a"],
    **dict.fromkeys(("seed", "top_k", "top_p", "n", "logprobs", "model", "reasoning_effort")),
}


@given(st.data(), _ANY, st.sampled_from([CHAT, CHAT, TEXT]))
def test_no_wrong_value_anywhere_gives_a_500(qwen, data, value, path):
    holder = body = json.loads(json.dumps(_FULL))
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if type(holder) is dict else range(len(holder)))
        )
        if not (isinstance(holder[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        holder = holder[key]
    holder[key] = value
    response = qwen.post(path, **body)
    assert response.status_code in (200, 400, 404), response.text


def test_other_fields_and_headers_are_ignored(qwen):
    extra = {
        "user": "a",
        "store": False,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "n_predict": 50,
        "n_cmpl": 3,
        "id_slot": 99,
        "lora": [{"id": 9}],
        "verbose": True,
        "response_fields": ["prompt"],
        "chat_template_kwargs": {"messages": []},
    }
    plain = qwen.chat(max_tokens=3)
    reply = qwen.chat(
        max_tokens=3,
        max_completion_tokens=50,
        extra_body=extra,
        extra_headers={"X-Conversation-Id": "1"},
    )
    assert reply.choices == plain.choices
    assert not reply.model_extra


def test_the_model_is_known_by_its_names_and_no_other(qwen):
    assert qwen.chat(model="qwen/QWEN3.5-0.8B").model == "qwen35_0p8b"
    assert "qwen35_0p8b" in error_of(qwen.post(model="gpt-4"), 404, "model_not_found")
    assert [(model.id, model.max_model_len) for model in qwen.client.models.list()] == [
        ("qwen35_0p8b", 4096)
    ]
    assert qwen.client.models.retrieve("Qwen/Qwen3.5-0.8B").id == "qwen35_0p8b"
    error_of(qwen.http.get("/v1/models/gpt-4"), 404, "model_not_found")


@pytest.mark.parametrize(
    "path",
    [
        *("/index.html", "/slots", "/slots/0?action=save", "/props", "/tools", "/tokenize"),
        *("/completion", "/lora-adapters", "/responses", f"{CHAT}/input_tokens"),
        "/health/%2e%2e/slots",
    ],
)
def test_nothing_else_of_the_engine_is_reachable(qwen, path):
    error_of(qwen.http.get(path), 404, "unknown_url")
    error_of(qwen.post(path), 404, "unknown_url")


def test_a_404_lists_the_routes(qwen):
    assert error_of(qwen.http.get("/made-up/"), 404, "unknown_url") == (
        f"There is no '/made-up'. The routes are {CHAT}, {TEXT}, /v1/responses, "
        "/v1/responses/input_tokens, /v1/messages, /v1/messages/count_tokens, /v1/embeddings, "
        "/v1/rerank, /api/chat, /api/generate, "
        "/api/embed, /api/embeddings, /api/show, /api/tags, /api/ps, /api/version, /v1/models, "
        "/metrics, /health, /healthz, /readyz."
    )


@pytest.mark.parametrize(
    ("method", "path", "route", "allowed"),
    [
        ("GET", CHAT, CHAT, "POST"),
        ("OPTIONS", TEXT, TEXT, "POST"),
        ("POST", "/health", "/health", "GET"),
        ("DELETE", "/v1/models/a/b", "/v1/models", "GET"),
    ],
)
def test_a_wrong_method_is_a_405(qwen, method, path, route, allowed):
    response = qwen.http.request(method, path)
    assert error_of(response, 405, "method_not_allowed") == f"{route} takes {allowed} requests."
    assert response.headers["Allow"] == allowed


def test_trailing_slashes_are_ignored_without_a_redirect(qwen):
    assert qwen.post(f"{CHAT}/").status_code == 200
    assert qwen.http.get("/v1/models//").json()["object"] == "list"
    assert qwen.http.head("/health/").status_code == 200


def test_the_host_is_checked_before_the_route_and_the_method(qwen):
    before = qwen.metric("requests_total", route=CHAT, status="403")
    for path in ("/made-up", CHAT):
        error_of(qwen.http.get(path, headers={"Host": "example.test"}), 403, "host_not_allowed")
    assert qwen.metric("requests_total", route=CHAT, status="403") == before + 1


@pytest.mark.parametrize("host", ["example.test", "localhost.example.test", "127.0.0.1@x.test"])
def test_foreign_hosts_and_origins_are_refused(qwen, host):
    response = qwen.http.get("/health", headers={"Host": host})
    assert "--allow-host" in error_of(response, 403, "host_not_allowed")
    for origin in (f"https://{host}", "null"):
        response = qwen.http.post(CHAT, headers={"Origin": origin})
        error_of(response, 403, "origin_not_allowed")


def test_local_names_are_admitted_without_opening_cors(qwen):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000"):
        response = qwen.http.get("/v1/models", headers={"Host": host, "Origin": f"http://{host}"})
        assert response.status_code == 200
        assert "access-control-allow-origin" not in response.headers


def test_metrics_count_requests_and_tokens(qwen):
    def counts():
        return (
            qwen.metric("requests_total", route=CHAT, status="200"),
            qwen.metric("requests_total", route="other", status="404"),
            qwen.metric("completion_tokens_total"),
            qwen.metric("first_token_seconds_count"),
        )

    before = counts()
    qwen.post(max_tokens=5, stream=True)
    qwen.http.get("/made-up")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 5, 1]


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
def test_an_inline_image_reaches_the_model(vision, form):
    small, large = (vision.chat(showing(picture(form, (side, 64)))) for side in (64, 128))
    assert large.usage.prompt_tokens == small.usage.prompt_tokens + 4
    other = vision.chat(
        showing(picture(form, colour="blue")), logprobs=True, reasoning_effort="none"
    )
    same = vision.chat(showing(picture(form)), logprobs=True, reasoning_effort="none")
    assert (
        abs(
            other.choices[0].logprobs.content[0].logprob
            - same.choices[0].logprobs.content[0].logprob
        )
        > 1e-3
    )


def test_no_image_is_fetched_or_read_from_a_file(vision, tmp_path):
    Image.new("RGB", (32, 32)).save(file := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in (address, file.as_uri(), str(file)):
            error_of(vision.post(messages=showing(url)), 400, "invalid_image_url")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_bad_image_is_a_400(vision):
    for url in ("data:image/png;base64,AAAA", "data:image/png;base64,é", picture()[:-60]):
        error_of(vision.post(messages=showing(url)), 400, "invalid_image")
    in_system = showing(picture(), role="system") + HELLO
    error_of(vision.post(messages=in_system), 400, "invalid_value")
    many = showing(*[picture(size=(1024, 1024))] * 3)
    error_of(vision.post(messages=many), 400, "context_length_exceeded")
