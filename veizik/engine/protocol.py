"""What is said on the engine's socket: requests, replies, streams and errors. It does no I/O.

`engine.client` carries it with blocking calls, and `serve.upstream` on an event loop. It uses a
bare parser, because importing even `http.client` takes a tenth of a warm answer's time.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from httptools import HttpParserError, HttpResponseParser

Json = dict[str, Any]
Fault = Literal["rejected", "too_long", "unavailable", "failed"]
_FAULTS: dict[object, Fault] = {400: "rejected", 413: "rejected", 503: "unavailable"}
# The engine answers 500 when the chat template or the schema's reader rejects a request.
_REJECTION = re.compile(
    r"[\s-]*(While executing|Error executing|JSON schema error|Failed to parse (messages|tool))"
)
_LONGEST_REASON = 500
LONGEST_PROMPT_TEXT = 2 << 20


class EngineError(Exception):
    """The engine answered with an error. Each client words it for its own callers."""

    def __init__(self, fault: Fault, reason: str) -> None:
        super().__init__(reason)
        self.fault, self.reason = fault, reason


def encode(body: object) -> bytes:
    # Half a surrogate pair, which JavaScript leaves when it cuts a string, becomes "?".
    return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def prompt_text(body: Json) -> bytes:
    """Return a request's prompt as one line, by which requests that start alike are found."""
    # The prompt may list other tools than those that can be called.
    listed = body.get("chat_template_kwargs", {}).get("tools", body.get("tools"))
    parts = [listed, *(body[it] for it in ("messages", "input_prefix", "prompt") if it in body)]
    return encode(parts)[:LONGEST_PROMPT_TEXT]


def request(path: str, body: object, key: str = "") -> bytes:
    """Return a POST of `body`, or a GET if that is None. Closing its connection cancels it."""
    method, data = ("GET", b"") if body is None else ("POST", encode(body))
    authorisation = f"Authorization: Bearer {key}\r\n" if key else ""
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: engine\r\nConnection: close\r\n{authorisation}"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    return head.encode() + data


class Response:
    """Collects a reply as it is fed. `whole` and `events` raise any error in it as EngineError."""

    def __init__(self) -> None:
        self.status = 0  # until the head has come
        self.complete = False
        self.answered = False  # A stream has had its last event.
        self._body = bytearray()
        self._parser: Any = HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except HttpParserError as cause:
            raise ConnectionError("the reply is not HTTP") from cause

    def whole(self) -> Any:
        return _parse(self._body, self.status)

    def events(self) -> Iterator[Json]:
        """Yield the events that have come since the last call, and {} for each keep-alive."""
        if self.status != 200:
            if self.complete:
                self.whole()
            return
        *texts, self._body = self._body.split(b"\n\n")
        for text in texts:
            event = _parse(text[6:]) if text.startswith(b"data: {") else {}
            self.answered |= text == b"data: [DONE]" or bool(event.get("stop"))
            yield event

    def close(self) -> None:
        self._parser = None  # The parser and this object refer to each other.

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        self.complete = True


def _parse(data: bytearray, status: int = 200) -> Any:
    try:
        value = json.loads(data.decode(errors="replace"))
    except ValueError:
        value = {"error": {"message": f"Its reply, of status {status}, is not JSON."}}
    error = value.get("error", {}) if isinstance(value, dict) else {}
    if status == 200 and not error:
        return value
    message = str(error.get("message", f"Its reply has the status {status}."))
    fault = _FAULTS.get(error.get("code", status), "failed")
    if error.get("type") == "exceed_context_size_error":
        fault = "too_long"
    elif _REJECTION.match(message):
        fault = "rejected"
    # Only the last line is kept, since a template's error starts with the template's text.
    raise EngineError(fault, message.strip().rpartition("\n")[2][:_LONGEST_REASON])
