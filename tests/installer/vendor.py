"""A publisher of small made-up packs, and a customer's store."""

import hashlib
import json
import random
import shutil
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from tests.support.github import Reply, Server, serve_bytes
from veizik_base.platform.layouts import layout_of
from veizik_base.platform.machine import platform_name
from veizik_base.records import RecordFormat
from veizik_base.report import Reporter
from veizik_installer import install as installer
from veizik_installer.index import IndexEntry
from veizik_installer.publish import Publisher
from veizik_installer.verify import verify_pack
from veizik_manifests.keys import PrivateKey, PublicKey, load_private_key
from veizik_manifests.manifest import PackId, Requirements
from veizik_manifests.model_package import ModelPackage, PackagedFile, PackagedWeights

SERVICE = "https://licence.example.com"
# All that `install.sh` may need for a folder: a shell, tar, gzip and coreutils.
SCRIPT_TOOLS = ["sh", "tar", "gzip", "sha256sum", "mktemp", "dirname", "uname"]
SCRIPT_TOOLS += ["cat", "chmod", "cp", "df", "id", "mkdir", "rm", "tr"]


def new_public_key():
    return PublicKey.of(PrivateKey.generate())


def pack_id(version, backend="cpu"):
    return PackId("qwen", backend, version, platform_name())


def stage(folder, version):
    """Each version has a library of its own name, and 100 kB that can't be compressed."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/engine").write_text(f"#!/bin/sh\necho {version}\n")
    (folder / "bin/engine").chmod(0o755)
    (folder / f"bin/lib-{version}.so").write_bytes(random.Random(version).randbytes(100_000))
    (folder / "notes.txt").write_text("made up\n")
    return folder


class RecordingReporter(Reporter):
    def __init__(self):
        self.notes, self.warnings = [], []

    def note(self, message):
        self.notes.append(message)

    def warn(self, message):
        self.warnings.append(message)


class Vendor:
    """`age` sets the publisher's clock back by that many days."""

    def __init__(self, folder, *, age=0, **options):
        self.folder, self.age, self.heard = folder, age, RecordingReporter()
        self.state, self.release_folder = folder / "state", folder / "release"
        self.publisher = self.open(self.state)
        self.publisher.init(SERVICE, new_public_key(), **options)
        self.root = self.publisher.root_sha256

    def open(self, state, **options):
        def clock():
            return datetime.now(UTC) - timedelta(days=self.age)

        return Publisher(state, clock=clock, reporter=self.heard, **options)

    def online_copy(self):
        """What a scheduled job holds: no offline key and no pack."""
        copy = self.folder / "online"
        shutil.copytree(self.state, copy, ignore=shutil.ignore_patterns("offline", "packs"))
        return self.open(copy)

    def pack(self, version, backend="cpu", **requires):
        folder = stage(self.folder / "staged", version)
        name = pack_id(version, backend)
        return self.publisher.pack(folder, name, "made up", Requirements(**requires))

    def pack_client(self, version, platform=None, publisher=None):
        """Sign a client whose command prints its version and then its arguments, one to a line."""
        folder = stage(self.folder / "staged", version)
        (folder / "client.json").write_text(json.dumps({"root_sha256": self.root}))
        name = PackId("qwen", "client", version, platform or platform_name())
        command = folder / layout_of(name.platform).client
        command.write_text(f'#!/bin/sh\nprintf "%s\\n" {version} "$@"\n')
        command.chmod(0o755)
        return (publisher or self.publisher).pack(folder, name, "made up", Requirements())

    def release(self, *versions, to=None):
        for version in versions:
            self.pack(version)
        self.publisher.release(to or self.release_folder)

    def add_model(self, version, key="acme", *, private=False, min_engine="1.0.0", publisher=None):
        """Sign 5 kB of made-up weights, and return them."""
        data = random.Random(f"{key} {version}").randbytes(5000)
        path = self.folder / "made-up.gguf"
        path.write_bytes(data)
        file = PackagedFile(f"{key}.gguf", len(data), hashlib.sha256(data).hexdigest())
        package = ModelPackage(
            key=key,
            version=version,
            name=key,
            kind="chat",
            private=private,
            min_engine=min_engine,
            architecture="llama",
            weights=(PackagedWeights((file,), "model", "q4_0"),),
        )
        (publisher or self.publisher).add_model(package, [path])
        return data

    def release_archive(self, entry, data, **accepted):
        """Have the index vouch for `data`, so that only the checks after the download stand."""
        path = self.publisher.packs.path(entry.pack)
        path.write_bytes(data)
        entry = replace(entry, sha256=hashlib.sha256(data).hexdigest(), size=len(data), **accepted)
        RecordFormat(IndexEntry).write(path.with_name(f"{path.name}.json"), entry)
        self.release()

    def released(self, version):
        return self.release_folder / pack_id(version).file_name

    def keys(self, role):
        return [load_private_key(path) for path in sorted(self.state.glob(f"keys/*/{role}-*.pem"))]

    def install(self, store, source=None, **options):
        return installer.install(store, source or self.release_folder, self.root, **options)


class Mirror(Server):
    """Serves a folder. `for_packs(request, data)` answers for the packs."""

    def __init__(self, folder, tls=None):
        super().__init__(self._answer, tls)
        self.folder, self.for_packs = folder, serve_bytes

    def _answer(self, request):
        path = self.folder / request.path.lstrip("/")
        if not path.is_file():
            return Reply(404)
        serve = self.for_packs if path.suffix == ".vzpack" else serve_bytes
        return serve(request, path.read_bytes())

    @property
    def ranges(self):
        """The Range header of each request for a pack."""
        return [it.headers.get("Range") for it in self.requests if it.path.endswith(".vzpack")]


def running_version(store):
    """The version that a start would accept."""
    return verify_pack(store.require()).pack.version


def contents(store):
    """The names of the unpacked folders and of the archives."""
    folders = [
        folder
        for publisher in store.publishers()
        for folder in (publisher.packs, publisher.archives)
    ]
    return sorted(path.name for folder in folders for path in folder.glob("*"))


@contextmanager
def refused(store, error, match):
    """The block fails in that way, with advice, and leaves the installed engine as it was."""
    before = store.installed(), contents(store)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert caught.value.hint
    assert (store.installed(), contents(store)) == before
    if before[0]:
        verify_pack(before[0])
