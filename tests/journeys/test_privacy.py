"""After a vendor and a customer have worked under umask 022, other accounts can read nothing."""

import os
import stat
from types import SimpleNamespace

import pytest

from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.hub import FakeHub
from tests.support.needs import unavailable
from veizik.site import Site
from veizik_base.files import write_atomically

HELLO = ("Hello", "--tokens", 2, "--threads", 1)
DEFAULTS = dict.fromkeys(
    [
        *("VEIZIK_HOME", "VEIZIK_CACHE", "VEIZIK_OUT", "HF_HOME", "HF_HUB_CACHE"),
        *(f"XDG_{name}_HOME" for name in ("CONFIG", "DATA", "STATE", "CACHE")),
    ],
    "",
)


def readable(folder):
    """Return the files with any content that a stranger or the group reaches from `folder`."""
    found = []
    for path in folder.iterdir():
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o011:
            found += readable(path)
        elif stat.S_ISREG(status.st_mode) and status.st_mode & 0o044 and status.st_size:
            found.append(path)
    return found


@pytest.fixture(scope="module", autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def tour(tmp_path_factory, usual_umask):
    top, named = tmp_path_factory.mktemp("private"), tmp_path_factory.mktemp("named")
    for name in ("home", "tmp"):
        (top / name).mkdir()
    model, vendor = tiny_qwen.dense(any_token=True).gguf(), Cli(top / "vendor")
    licences, publisher = ("--state", top / "service"), ("--state", top / "publisher")
    vendor("licensing", "init", *licences)
    with daemon_process(top / "service", "--weights", top / "paid") as service, FakeHub() as hub:
        hub.add("Acme/Tiny-GGUF", {"Tiny-Q8_0.gguf": model.read_bytes() + bytes(64)})
        made = vendor("publish", "init", *publisher, "--licence-service", service.url, "--json")
        vendor("publish", "pack", *publisher, "--version", "1.0.0", env=hub.env(named))
        vendor("publish", "model", "add", "acme", model, *publisher, "--version", "1.0.0")
        release = ("publish", "release", *publisher, "--to", named / "release")
        assert "chgrp" in vendor(*release, "--weights-to", top / "paid").err
        terms = ("--owner", "Jo", "--models", "all,acme", "--password-stdin", "--json")
        key = vendor("licensing", "issue", *licences, *terms, stdin=PASSWORD).json()["key"]

        places = {"HOME": top / "home", "TMPDIR": top / "tmp"}
        user = Cli(top / "home", hub.env(named) | DEFAULTS | places)
        user("install", "--source", named / "release", "--root-sha256", made.json()["root_sha256"])
        user("activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=PASSWORD)
        user("pull", "acme")
        user("pull", "Acme/Tiny-GGUF")
        (named / "mine.gguf").write_bytes(model.read_bytes() + bytes(32))
        user("import", "mine", named / "mine.gguf")
        user("run", "mine", *HELLO, "--mode", "low-memory", "--checkpoint-every", 1)
        user("chat", "acme", "Hello", "--max-tokens", 2)
        user("run", "acme", *HELLO, "--out", named / "run")
        yield SimpleNamespace(top=top, named=named, user=user, vendor=vendor, release=release)


def test_nothing_in_veiziks_own_places_is_readable(tour):
    assert list((tour.top / "home/.cache/veizik").rglob("mine*.gguf"))
    public = {"authority.json", "service.log"}
    assert [path for path in readable(tour.top) if path.name not in public] == []


def test_named_places_keep_the_umask(tour):
    assert set(readable(tour.named)) >= {
        *(tour.named / "release").glob("[!.]*"),
        *(tour.named / "run" / name for name in ("gen.txt", "run.json")),
    }


def test_the_first_write_makes_a_private_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VEIZIK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("VEIZIK_CACHE", str(tmp_path / "cache"))
    site = Site.own()
    assert list(tmp_path.iterdir()) == []
    for folder in (site.state / "weights", site.converted):
        write_atomically(folder / "file", b"secret")
    assert readable(tmp_path) == []


def test_folders_made_earlier_are_closed(tour):
    home, publisher = tour.top / "home", tour.top / "publisher"
    own = (".local/state/veizik", ".local/share/veizik", ".cache/veizik", "veizik-out")
    opened = [*(home / name for name in own), *publisher.iterdir(), tour.top / "paid"]
    for path in opened:
        path.chmod(0o755)
    tour.user("models")
    tour.vendor(*tour.release)
    assert readable(home) + readable(publisher) == []
    assert stat.S_IMODE((tour.top / "paid").stat().st_mode) == 0o700


def test_a_store_that_holds_other_things_has_only_its_models_closed(tour, tmp_path):
    (tmp_path / "notes.txt").write_text("for everyone")
    tmp_path.chmod(0o755)
    tour.vendor(*tour.release, "--weights-to", tmp_path)
    tour.vendor(*tour.release, "--weights-to", tour.top / "paid")
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    assert list(tmp_path.glob("acme/*"))
    assert {path.name for path in readable(tmp_path)} == {"notes.txt", "_models.json"}


def test_a_services_group_and_a_shared_cache_keep_working(tour, tmp_path):
    if os.geteuid():
        unavailable("only root can give a folder to another account")
    paid, theirs = tour.top / "paid", tmp_path / "weights"
    os.chown(paid, -1, 4242)
    paid.chmod(0o755)
    tour.vendor(*tour.release)
    assert stat.S_IMODE(paid.stat().st_mode) == 0o750
    paid.chmod(0o700)

    theirs.mkdir(0o700)
    os.chown(theirs, 4242, 4242)
    tmp_path.chmod(0o777)
    tour.user("run", "mine", *HELLO, "--mode", "low-memory", env={"VEIZIK_CACHE": tmp_path})
    assert [path.parent.name for path in tmp_path.rglob("*.gguf")] == ["weights-0"]
    assert [path for path in readable(tmp_path) if path.suffix == ".gguf"] == []
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o777
