"""Asks the licence service and `serve` for every route, so that two versions can be compared.

To find the routes, the released server is asked for every path that its source code spells out.
"""

import json
import re

from tests.promises.compare import lost_keys, lost_values
from tests.promises.tour import MODEL
from tests.support.daemon import PASSWORD
from tests.support.serving import HELLO

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")


def spelt_paths(released):
    text = "".join(file.read_text() for file in released.source.glob("**/veizik*/**/*.py"))
    return sorted(set(re.findall(r'"(/(?:[\w.][\w./{}-]*)?)"', text)))


def ask(client, requests):
    """Return the status, content type and parsed body of each request that reaches a route."""
    answers = {}
    for name, (method, url, body) in requests.items():
        response = client.request(method, url, json=body)
        kind, found = response.headers.get("content-type", "").partition(";")[0], None
        if kind == "application/json" and response.content:
            found = response.json()
        elif kind == "text/event-stream":
            found = [json.loads(event) for event in re.findall(r"(?m)^data: (\{.*)", response.text)]
        elif url == "/metrics":
            found = dict(re.findall(r"(?m)^# TYPE (\S+) (\S+)", response.text))
        if response.status_code not in (404, 405):
            answers[name] = {"status": response.status_code, "type": kind, "body": found}
    return answers


def assert_kept(old, new):
    heads = {name: {"status": it["status"], "type": it["type"]} for name, it in old.items()}
    assert not (lost := lost_values(heads, new)), lost
    assert lost_keys(old, new) == []


def openapi_names(document):
    """The names that a generated client would take from an OpenAPI document."""
    operations = {
        f"{method.upper()} {path}": {
            "id": it["operationId"],
            "parameters": sorted(p["name"] for p in it.get("parameters", ())),
        }
        for path, methods in document["paths"].items()
        for method, it in methods.items()
    }
    schemas = document["components"]["schemas"].items()
    return operations, {name: sorted(it.get("properties", ())) for name, it in schemas}


def service_requests(site, paths):
    order = {"owner": "Shop", "password": PASSWORD}
    requests = {"an order": ("POST", "/admin/v1/licences", order)}
    # The tour's licence has devices, so the replies about it have every key.
    parts = {
        "licence": site.reports["customer"]["status"]["licence_id"],
        "device": site.values["other"],
        "name": "style.css",
        "model": "acme",
        "sha256": min((site.folder / "weights" / "acme").iterdir()).name,
    }
    for path in paths:
        url = re.sub("{(.*?)}", lambda found: parts.get(found[1], ""), path)
        body = {"password": PASSWORD} if path.endswith("password") else {}
        requests |= {f"{method} {path}": (method, url, body) for method in METHODS}
    return requests


def serve_requests(paths):
    requests = {
        f"{method} {url}": (method, url, None)
        for path in paths
        for url in (path, f"{path.rstrip('/')}/", f"{path.rstrip('/')}/{MODEL}")
        for method in METHODS
    }
    short, usage = {"max_tokens": 4}, {"stream_options": {"include_usage": True}}
    for url, question, streaming in (
        (
            "chat/completions",
            {"messages": HELLO, "logprobs": True, "top_logprobs": 1, **short},
            usage,
        ),
        ("completions", {"prompt": "Hello", "logprobs": 1, **short}, usage),
        ("responses", {"input": "Hello", "max_output_tokens": 16}, {}),
        ("responses/input_tokens", {"input": "Hello"}, {}),
        ("messages", {"messages": HELLO, **short}, {}),
        ("messages/count_tokens", {"messages": HELLO}, {}),
    ):
        body = {**question, "temperature": 0}
        requests[f"an answer from {url}"] = ("POST", f"/v1/{url}", body)
        requests[f"a stream from {url}"] = (
            "POST",
            f"/v1/{url}",
            body | streaming | {"stream": True},
        )
    return requests
