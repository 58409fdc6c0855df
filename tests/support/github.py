"""Local servers that answer as GitHub's releases do: the site, the REST API and the file store.

Downloads redirect to a signed address on another origin. Drafts are hidden, asset names can't be
reused, listings come in pages, and a published release is immutable.
"""

import hashlib
import itertools
import json
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes


@dataclass
class Reply:
    """`body` may be an iterator of bytes, which is sent with no length unless one is given."""

    status: int
    body: object = b""
    headers: dict = field(default_factory=dict)


def serve_bytes(request, data):
    """Answer a GET for a file, honouring Range."""
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not wanted:
        return Reply(200, data)
    first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
    if first > last:
        return Reply(416)
    headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
    return Reply(206, data[first : last + 1], headers)


class Server:
    """Calls `answer(request) -> Reply` for each request, and keeps them all in `requests`."""

    def __init__(self, answer, tls=None):
        self.requests = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                parts = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                query = dict(parse_qsl(parts.query))
                request = Request(self.command, parts.path, query, self.headers, body)
                outer.requests.append(request)
                reply = answer(request)
                whole = isinstance(reply.body, bytes)
                length = {"Content-Length": len(reply.body)} if whole else {}
                with suppress(OSError):
                    self.send_response(reply.status)
                    for name, value in (length | reply.headers).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    for chunk in [reply.body] if whole else reply.body:
                        self.wfile.write(chunk)

            do_GET = do_POST = do_PATCH = do_DELETE = respond

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(64)  # A download opens many connections at once.
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@dataclass
class Asset:
    id: int
    data: bytes
    state: str = "uploaded"


@dataclass
class Release:
    id: int
    tag: str
    draft: bool
    assets: dict = field(default_factory=dict)


def _json(status, value, headers=None):
    return Reply(status, json.dumps(value).encode(), headers or {})


def _error(status, message):
    return _json(status, {"message": message})


def _already_exists(resource, field):
    problem = {"resource": resource, "code": "already_exists", "field": field}
    return _json(422, {"message": "Validation Failed", "errors": [problem]})


def secondary_rate_limit(status):
    """Only the message tells this from a refused token, since Retry-After may be absent."""
    message = "You have exceeded a secondary rate limit."
    return _json(status, {"message": message}, {"X-RateLimit-Remaining": 4999})


class GitHub:
    """One repository. `intercept(request, answer)` may stand between a request and its answer."""

    def __init__(self, repository="acme/engine", *, private=False, digests=True):
        self.repository, self.private, self.digests = repository, private, digests
        self.source = f"github:{repository}"
        self.token = f"test-{os.urandom(8).hex()}"
        self.signature = os.urandom(8).hex()
        self.releases, self.latest = [], None
        self.page_size = 2
        self.intercept = lambda request, answer: answer(request)
        self._ids = itertools.count(1)
        self.site, self.api, self.files = (
            Server(lambda request, answer=answer: self.intercept(request, answer))
            for answer in (self._site, self._api, self._files)
        )

    @property
    def env(self):
        """Without the token."""
        return {"VEIZIK_GITHUB_URL": self.site.url, "VEIZIK_GITHUB_API_URL": self.api.url}

    def close(self):
        for server in (self.site, self.api, self.files):
            server.close()

    def published(self, tag):
        return next((it for it in self.releases if it.tag == tag and not it.draft), None)

    def add_release(self, tag, *, draft=False):
        release = Release(next(self._ids), tag, draft)
        self.releases.append(release)
        self.latest = self.latest if draft else release
        return release

    def add_asset(self, release, name, data, state="uploaded"):
        release.assets[name] = Asset(next(self._ids), data, state)

    def _site(self, request):
        pattern = rf"/{self.repository}/releases/(?:latest/download|download/([^/]+))/([^/]+)"
        found = re.fullmatch(pattern, request.path)
        if self.private or not found:
            return Reply(404)
        tag, name = found.groups()
        if not tag and self.latest:
            path = f"/{self.repository}/releases/download/{self.latest.tag}/{name}"
            return Reply(302, headers={"Location": self.site.url + path})
        release = self.published(tag)
        if not release or name not in release.assets:
            return Reply(404)
        return self._redirect(release.assets[name])

    def _redirect(self, asset):
        return Reply(302, headers={"Location": f"{self.files.url}/{asset.id}?sig={self.signature}"})

    def _files(self, request):
        if "Authorization" in request.headers:
            return Reply(400)
        if request.query.get("sig") != self.signature:
            return Reply(618)
        _, _, asset = self._find_asset(int(request.path[1:]))
        return serve_bytes(request, asset.data)

    def _find_asset(self, number):
        return next(
            (release, name, asset)
            for release in self.releases
            for name, asset in release.assets.items()
            if asset.id == number
        )

    def _api(self, request):
        given = request.headers.get("Authorization")
        if given not in (None, f"Bearer {self.token}"):
            return _error(401, "Bad credentials")
        found = re.fullmatch(rf"/repos/{self.repository}/releases/?(.*)", request.path)
        if not found or (not given and (self.private or request.method != "GET")):
            return _error(404, "Not Found")
        match request.method, *found[1].split("/"):
            case "GET", "":
                return self._list(request, drafts=bool(given))
            case "GET", "latest":
                return self._show(self.latest)
            case "GET", "tags", tag:
                return self._show(self.published(tag))
            case "GET", "assets", number:
                _, name, asset = self._find_asset(int(number))
                if request.headers.get("Accept") == "application/octet-stream":
                    return self._redirect(asset)
                return _json(200, self._describe_asset(name, asset))
            case "DELETE", "assets", number:
                release, name, _ = self._find_asset(int(number))
                if not release.draft:
                    return _error(422, "Cannot delete asset from an immutable release")
                del release.assets[name]
                return Reply(204)
            case "POST", "":
                values = json.loads(request.body)
                if self.published(values["tag_name"]):
                    return _already_exists("Release", "tag_name")
                release = self.add_release(values["tag_name"], draft=values.get("draft", False))
                return _json(201, self._describe(release))
            case method, number, *rest if number.isdigit():
                release = next(it for it in self.releases if it.id == int(number))
                return self._change(method, release, rest, request)
        return _error(404, "Not Found")

    def _change(self, method, release, rest, request):
        if not release.draft:
            return _error(422, "Cannot change an immutable release")
        if method == "DELETE":
            self.releases.remove(release)
            return Reply(204)
        if method == "PATCH":
            values = json.loads(request.body)
            release.draft = values.get("draft", True)
            if not release.draft and values.get("make_latest", "true") == "true":
                self.latest = release
            return self._show(release)
        name = request.query["name"]
        if rest != ["assets"] or "Content-Length" not in request.headers:
            return _error(400, "Bad Content-Length")
        if name in release.assets:
            return _already_exists("ReleaseAsset", "name")
        self.add_asset(release, name, request.body)
        return _json(201, self._describe_asset(name, release.assets[name]))

    def _list(self, request, drafts):
        shown = [it for it in reversed(self.releases) if drafts or not it.draft]
        page = int(request.query.get("page", 1))
        start, end = (page - 1) * self.page_size, page * self.page_size
        link = {"Link": f'<{self.api.url}{request.path}?page={page + 1}>; rel="next"'}
        values = [self._describe(release) for release in shown[start:end]]
        return _json(200, values, link if end < len(shown) else {})

    def _show(self, release):
        return _json(200, self._describe(release)) if release else _error(404, "Not Found")

    def _describe(self, release):
        url = f"{self.api.url}/repos/{self.repository}/releases/{release.id}"
        return {
            "id": release.id,
            "tag_name": release.tag,
            "draft": release.draft,
            "immutable": not release.draft,
            "upload_url": f"{url}/assets{{?name,label}}",
            "assets": [self._describe_asset(*item) for item in release.assets.items()],
        }

    def _describe_asset(self, name, asset):
        digest = f"sha256:{hashlib.sha256(asset.data).hexdigest()}"
        return {
            "id": asset.id,
            "name": name,
            "state": asset.state,
            "size": len(asset.data),
            "digest": digest if self.digests and asset.state == "uploaded" else None,
        }
