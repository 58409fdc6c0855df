"""Downloads over several connections, and the reuse of signed pieces."""

import hashlib
import json
import random
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.installer.test_download import cut_after
from tests.support.damage import flip_a_bit
from tests.support.github import Reply, Server, serve_bytes
from tests.support.needs import wait_for
from veizik_base import pace
from veizik_base.errors import IntegrityError, UnavailableError
from veizik_installer import transfer, web
from veizik_installer.download import LocalFile, WebFile, download
from veizik_installer.partial import Spans, bytes_held, partial_path, record_path
from veizik_installer.parts import Joined
from veizik_installer.reuse import Reusable
from veizik_manifests.pieces import describe_pieces, parse_pieces

DATA = random.Random(2).randbytes(4_000_000)
DIGEST = hashlib.sha256(DATA).hexdigest()
RANGE = 50_000
PIECE = 100_000


class Host(Server):
    """Redirects /file to a signed address. `serve(request, data)` answers there."""

    def __init__(self):
        super().__init__(self._answer)
        self.serve, self.signature, self.sent = serve_bytes, 0, []

    def _answer(self, request):
        if request.path == "/file":
            return Reply(302, headers={"Location": f"/signed?by={self.signature}"})
        if request.query["by"] != str(self.signature):
            return Reply(403)
        reply = self.serve(request, DATA)
        self.sent.append(len(reply.body) if isinstance(reply.body, bytes) else 0)
        return reply

    def asked(self, path="/signed"):
        return [request for request in self.requests if request.path == path]


class Counting:
    """Takes a moment over each answer, and refuses a request beyond `limit` at once."""

    def __init__(self, limit=99, refuse=None):
        self.limit, self.refuse, self.lock = limit, refuse, threading.Lock()
        self.running = self.most = self.refused = 0

    def __call__(self, request, data):
        with self.lock:
            refused = self.running >= self.limit
            self.running, self.refused = self.running + (not refused), self.refused + refused
            self.most = max(self.most, self.running)
        if refused:
            return self.refuse(request, data)
        time.sleep(0.02)
        with self.lock:
            self.running -= 1
        return serve_bytes(request, data)


@pytest.fixture(autouse=True)
def _small_ranges(monkeypatch):
    monkeypatch.setattr(transfer, "_MIN_RANGE_BYTES", RANGE)
    monkeypatch.setattr(transfer, "_MOST_IDLE_SECONDS", 0)  # Such ranges come too quickly.


@pytest.fixture
def host():
    with closing(Host()) as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "here" / "model.gguf"


@pytest.fixture
def fetch(host, path):
    def run(remote=None, **options):
        with closing(web.Client()) as client:
            remote = remote or WebFile(client, f"{host.url}/file")
            download(remote, path, len(DATA), DIGEST, **options)
        assert path.read_bytes() == DATA
        assert list(path.parent.iterdir()) == [path]

    return run


@contextmanager
def limited(**limits):
    token = pace.FIND_LIMITS.set(lambda: pace.Limits(**limits))
    try:
        yield
    finally:
        pace.FIND_LIMITS.reset(token)


def start_of(request):
    return int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])


def test_sixteen_connections_share_one_redirect_and_fetch_each_byte_once(host, fetch, monkeypatch):
    monkeypatch.setattr(transfer, "_SILENT_SECONDS", 60)
    met = []
    together = threading.Barrier(16, lambda: met.append(True))

    def wait_for_the_others(request, data):
        if start_of(request) and not met:
            together.wait(60)
        return serve_bytes(request, data)

    host.serve = wait_for_the_others
    fetch()
    assert (met, len(host.asked("/file")), sum(host.sent)) == ([True], 1, len(DATA))


@pytest.mark.parametrize(("patience", "several"), [(0.08, True), (3600, False)])
def test_connections_are_added_once_the_hashing_has_waited(
    host, fetch, monkeypatch, patience, several
):
    monkeypatch.setattr(transfer, "_MOST_IDLE_SECONDS", patience)
    host.serve = counting = Counting()
    fetch()
    assert (counting.most > 1) == several


def test_one_refusal_does_not_fail_a_download_on_one_fast_connection(host, fetch, monkeypatch):
    monkeypatch.setattr(transfer, "_MOST_IDLE_SECONDS", 3600)

    def refuse_the_third(request, data):
        if len(host.sent) == 2 and not refused:
            refused.append(request)
            return Reply(429, headers={"Retry-After": 600})
        return serve_bytes(request, data)

    host.serve, refused = refuse_the_third, []
    fetch()
    assert refused


def test_an_address_that_expires_is_asked_for_once(host, fetch):
    def expire_halfway(request, data):
        if start_of(request) > len(DATA) // 2:
            host.signature = 1
        return serve_bytes(request, data)

    host.serve = expire_halfway
    fetch()
    assert (len(host.asked("/file")), sum(host.sent)) == (2, len(DATA))


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize(
    "refusal",
    [
        lambda *_: Reply(429, headers={"Retry-After": 600}),
        lambda *_: Reply(503),
        lambda *_: Reply(403),
        cut_after(0),
    ],
    ids=["429", "503", "403", "cut"],
)
def test_a_server_that_limits_connections_gets_fewer(host, fetch, limit, refusal):
    host.serve = counting = Counting(limit, refusal)
    fetch()
    assert counting.refused < 100  # Without fewer connections, there would be hundreds.
    assert sum(host.sent) < 1.5 * len(DATA)


def test_a_server_that_leaves_more_connections_waiting_gets_fewer(host, fetch, monkeypatch):
    monkeypatch.setattr(transfer, "_SILENT_SECONDS", 0.3)
    done, gave_up = threading.Event(), []
    host.serve = Counting(3, lambda *_: gave_up.append(not done.wait(25)) or Reply(503))
    fetch()
    done.set()
    assert not any(gave_up)


def test_more_connections_are_tried_again_later(host, fetch, monkeypatch):
    monkeypatch.setattr(transfer, "_SECONDS_BEFORE_MORE", 0.05)
    later, refusals = Counting(), iter([Reply(429)] * 16)
    host.serve = lambda request, data: (
        (start_of(request) and next(refusals, None)) or later(request, data)
    )
    fetch()
    assert later.most > 1


def test_a_server_that_ignores_ranges_is_asked_once(host, fetch):
    host.serve = lambda request, data: Reply(200, data)
    fetch()
    assert host.sent == [len(DATA)]


@pytest.mark.parametrize(
    "serve",
    [
        lambda request, data: Reply(400) if "Range" in request.headers else Reply(200, data),
        lambda request, data: Reply(200, serve_bytes(request, data).body),
        lambda request, data: Reply(200, data) if start_of(request) else serve_bytes(request, data),
        lambda request, data: serve_bytes(request, data[::-1] if start_of(request) else data),
        cut_after(30_000),
    ],
    ids=["refused", "called 200", "only the first", "wrong bytes", "always cut"],
)
def test_a_server_with_faulty_ranges_still_gives_the_file(host, fetch, serve):
    host.serve = serve
    fetch()


def test_a_file_that_is_wrong_on_the_server_leaves_nothing(host, fetch, path):
    host.serve = lambda request, data: serve_bytes(request, data[::-1])
    with pytest.raises(IntegrityError, match="received SHA-256"):
        fetch()
    assert not list(path.parent.iterdir())


def test_the_parts_of_a_release_come_in_ranges_too(fetch):
    cuts = {"/1": DATA[:1_500_001], "/2": DATA[1_500_001:3_000_000], "/3": DATA[3_000_000:]}
    server = Server(lambda request: serve_bytes(request, cuts[request.path]))
    with closing(server), closing(web.Client()) as client:
        fetch(Joined([(WebFile(client, server.url + it), len(cuts[it])) for it in cuts]))
    for name in cuts:
        assert sum(request.path == name for request in server.requests) > 3


def test_limits_cap_the_connections_and_the_rate(host, fetch, path):
    host.serve = counting = Counting()
    with limited(connections=2):
        fetch()
    assert counting.most <= 2
    host.serve, began = serve_bytes, time.monotonic()
    with limited(rate=8_000_000):
        fetch()
    assert time.monotonic() - began > 0.39


def test_a_copy_from_a_disk_is_not_held_to_the_rate(fetch, tmp_path, monkeypatch):
    (tmp_path / "drive").write_bytes(DATA)
    monkeypatch.setattr(pace.Throttle, "spend", lambda *_: 1 / 0)
    fetch(LocalFile(tmp_path / "drive"))


KILLED = """
import sys, pathlib
from veizik_installer import download, transfer, web
transfer._MIN_RANGE_BYTES, transfer._SILENT_SECONDS = 50_000, 600
url, path, size, digest = sys.argv[1:]
download.download(download.WebFile(web.Client(), url), pathlib.Path(path), int(size), digest)
"""


def test_a_kill_loses_nothing_that_lay_beyond_a_hole(host, fetch, path):
    killed, hole = threading.Event(), []

    def hold_one_range(request, data):
        reply = serve_bytes(request, data)
        if start_of(request) <= 1_000_000 < start_of(request) + len(reply.body):
            hole.append(len(reply.body))
            killed.wait(60)
        return reply

    host.serve = hold_one_range
    command = [sys.executable, "-c", KILLED, f"{host.url}/file", path, str(len(DATA)), DIGEST]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: hole and bytes_held(path) == len(DATA) - hole[0], "the other ranges")
        finally:
            process.kill()
    with closing(Host()) as other, closing(web.Client()) as client:
        fetch(WebFile(client, f"{other.url}/file"))
    killed.set()
    assert sum(other.sent) == hole[0]


def test_a_partial_file_with_no_record_holds_the_first_bytes(host, fetch, path):
    path.parent.mkdir()
    partial_path(path).write_bytes(DATA[:1_234_567])
    fetch()
    assert sum(host.sent) == len(DATA) - 1_234_567


def test_after_a_restart_only_what_reached_the_disk_counts(host, fetch, path):
    path.parent.mkdir()
    partial_path(path).write_bytes(DATA[:1_000_000] + bytes(1_000_000))
    record = {"boot": "earlier", "written": [[0, 2_000_000]], "synced": [[0, 1_000_000]]}
    record_path(path).write_text(json.dumps({"format": 1, **record}))
    fetch()
    assert sum(host.sent) == len(DATA) - 1_000_000


@pytest.mark.parametrize("record", ["{", '{"format": 9}', '{"format": 1, "synced": [[9, 1]]}'])
def test_a_damaged_record_only_costs_the_download(host, fetch, path, record):
    path.parent.mkdir()
    partial_path(path).write_bytes(bytes(5_000_000))
    record_path(path).write_text(record)
    fetch()
    assert sum(host.sent) == len(DATA)


def test_a_download_that_gives_up_keeps_what_came(host, fetch, path):
    host.serve = lambda request, data: (
        Reply(503) if start_of(request) > 2_000_000 else serve_bytes(request, data)
    )
    with pytest.raises(UnavailableError, match="503"):
        fetch()
    host.serve = serve_bytes
    fetch()
    assert sum(host.sent) == len(DATA)


def pieces_of(file, data, shift=0):
    file.write_bytes(data)
    return parse_pieces(describe_pieces(file, range(PIECE + shift, len(data), PIECE)), len(data))


@pytest.mark.parametrize("listed", [True, False], ids=["with pieces", "signed without"])
def test_only_the_pieces_that_no_file_holds_are_fetched(host, fetch, tmp_path, listed):
    old = tmp_path / "old"
    held = pieces_of(old, b"longer" + DATA[:500_000] + bytes(PIECE) + DATA[600_000:], shift=6)
    flip_a_bit(old)
    fetch(reusable=Reusable(pieces_of(tmp_path / "new", DATA), {old: held if listed else []}))
    assert sum(host.sent) == (3 if listed else 2) * PIECE


def test_a_piece_that_arrives_wrong_is_fetched_again_alone(host, fetch, tmp_path):
    answers = iter([bytes(10) + DATA[10:]])
    host.serve = lambda request, data: serve_bytes(request, next(answers, data))
    fetch(reusable=Reusable(pieces_of(tmp_path / "new", DATA), {}))
    assert sum(host.sent) == len(DATA) + PIECE


def test_the_whole_digest_decides_even_if_every_piece_matches(host, fetch, tmp_path):
    pieces = pieces_of(tmp_path / "other", DATA[::-1])
    fetch(reusable=Reusable(pieces, {tmp_path / "other": pieces}))
    assert host.sent == [len(DATA)]


@pytest.mark.parametrize("text", ["", "junk", f"9:{'a' * 32}", f"{40 << 20}:{'a' * 32}"])
def test_a_list_that_does_not_make_up_the_file_counts_as_none(text):
    assert parse_pieces(text, 40 << 20) == []


OFFSETS = st.integers(0, 20)


@given(st.lists(st.tuples(st.booleans(), OFFSETS, OFFSETS)), OFFSETS, OFFSETS)
def test_spans_behave_as_a_set(changes, low, high):
    spans, model = Spans(), set()
    for adding, start, end in changes:
        (spans.add if adding else spans.remove)(start, end)
        (model.update if adding else model.difference_update)(range(start, end))
    assert [offset for span in spans for offset in range(*span)] == sorted(model)
    gaps = spans.gaps(low, high)
    assert [it for gap in gaps for it in range(*gap)] == sorted({*range(low, high)} - model)
    assert all(start < end for start, end in (*spans, *gaps))
