"""A socket that fails as llama-server does, which the real engine can't be made to do at will."""

import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

TEMPLATE_ERROR = (
    "\n------------\nWhile executing CallExpression at line 79, column 24 in source:\n"
    "...{{- raise_exception('No user query found in messages.') }}...\n"
    "Error: Jinja Exception: No user query found in messages."
)


def error_body(status, message, kind="server_error"):
    return json.dumps({"error": {"code": status, "message": message, "type": kind}}).encode()


@contextmanager
def failing_engine(address, status, body):
    """Answer every request at `address` with that status and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            head = b"HTTP/1.1 %d Status\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
            self.wfile.write(head + body)

        def do_GET(self):
            self.do_POST()

    with socketserver.UnixStreamServer(str(address), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            address.unlink()
