"""Archives that the index vouches for, and that are still not what their manifest says."""

import hashlib
import io
import itertools
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.installer.vendor import pack_id, refused, running_version, stage
from tests.support.cli import EXECUTABLE
from veizik_base.errors import InputError, IntegrityError, UnavailableError
from veizik_installer import archive
from veizik_installer import install as installer
from veizik_installer.index import Index
from veizik_installer.store import AcceptedPack
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.manifest import MANIFEST_NAME, Manifest, Requirements
from veizik_manifests.tree import TreeFile, compare_tree, describe_tree

END = bytes(1024)


def header(name, size=0, kind=tarfile.REGTYPE, link=""):
    info = tarfile.TarInfo(name)
    info.size, info.type, info.linkname = size, kind, link
    return info.tobuf(tarfile.GNU_FORMAT)


def member(name, data):
    return header(name, len(data)) + data + bytes(-len(data) % 512)


def members_of(path):
    plain = zstandard.ZstdDecompressor().stream_reader(path.read_bytes()).read()
    with tarfile.open(fileobj=io.BytesIO(plain)) as tar:
        return [member(info.name, tar.extractfile(info).read()) for info in tar]


# Each takes the sound members, of which the last is notes.txt.
HOSTILE = {
    "dot-dot": (lambda m: [*m, member("../../escaped", b"x"), END], "does not list it"),
    "absolute": (lambda m: [*m[:-1], member("/notes.txt", b"made up\n"), END], "does not list it"),
    "unlisted": (lambda m: [*m, member("bin/extra.so", b"x"), END], "does not list it"),
    "symbolic link": (
        lambda m: [*m[:-1], header("notes.txt", 0, tarfile.SYMTYPE, "../../escaped"), END],
        "not a regular file",
    ),
    "hard link": (
        lambda m: [*m[:-1], header("notes.txt", 0, tarfile.LNKTYPE, "bin/engine"), END],
        "not a regular file",
    ),
    "pipe": (lambda m: [*m[:-1], header("notes.txt", 0, tarfile.FIFOTYPE), END], "not a regular"),
    "duplicate": (lambda m: [*m, m[-1], END], "'notes.txt' twice"),
    "second manifest": (lambda m: [*m, m[0], END], "twice"),
    "manifest last": (lambda m: [*m[1:], m[0], END], "does not start with its manifest"),
    "missing": (lambda m: [*m[:-1], END], "lists notes.txt but does not hold it"),
    "longer": (lambda m: [*m[:-1], member("notes.txt", b"made up\n+"), END], "9 bytes, not the 8"),
    "changed": (lambda m: [*m[:-1], member("notes.txt", b"made UP\n"), END], "digest"),
    "bytes in the padding": (lambda m: [*m[:-1], m[-1][:-1] + b"x", END], "more bytes"),
    "after the end": (lambda m: [*m, END, member("later", b"x")], "more after its end"),
    "cut": (lambda m: [*m[:2], m[2][:2000]], "ends too soon"),
    "no tar": (lambda m: [b"x" * 512], "not a tar archive"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_archive_is_refused(customer, vendor, tmp_path, name):
    build, message = HOSTILE[name]
    entry = vendor.pack("1.1.0")
    sound = members_of(vendor.publisher.packs.path(entry.pack))
    vendor.release_archive(entry, zstandard.compress(b"".join(build(sound))))
    with refused(customer, IntegrityError, message):
        installer.update(customer)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("path", ["../escaped", "/escaped", "bin/../../escaped", "bin//x", "."])
def test_even_a_signed_manifest_cannot_name_a_path_outside_the_pack(customer, vendor, path):
    entry, empty = vendor.pack("1.1.0"), "0" * 64
    files = (TreeFile(path, 0, empty, empty, False),)
    signed = Manifest(entry.pack, "", Requirements(), files).sign(vendor.keys("pack")[0])
    data = zstandard.compress(member(MANIFEST_NAME, signed) + member(path, b"") + END)
    vendor.release_archive(entry, data, manifest_sha256=hashlib.sha256(signed).hexdigest())
    with refused(customer, IntegrityError, "not a plain relative path"):
        installer.update(customer)


HUGE = 64 << 30
BOMBS = {
    "a member": lambda m: [*m[:-1], header("notes.txt", HUGE)],
    "the manifest": lambda m: [header(MANIFEST_NAME, HUGE)],
    "an extended header": lambda m: [m[0], header("pax", HUGE, tarfile.XHDTYPE)],
    "the tail": lambda m: m,
}
# Runs the command with its memory and its files capped.
CAPPED = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (200 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10,) * 2)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("name", BOMBS)
def test_64_gigabytes_of_zeros_are_refused_under_a_memory_cap(customer, vendor, cli, name):
    entry = vendor.pack("1.1.0")
    start = b"".join(BOMBS[name](members_of(vendor.publisher.packs.path(entry.pack))))
    zeros = zstandard.compress(bytes(16 << 20))
    vendor.release_archive(entry, zstandard.compress(start) + zeros * (HUGE >> 24))
    command = [sys.executable, "-c", CAPPED, EXECUTABLE, "update"]
    done = subprocess.run(command, env=cli.env, capture_output=True, text=True)
    assert (done.returncode, "is refused" in done.stderr) == (4, True), done.stderr
    assert running_version(customer) == "1.0.0"


def test_a_frame_that_asks_for_a_huge_window_is_refused(customer, vendor):
    entry = vendor.pack("1.1.0")
    settings = zstandard.ZstdCompressionParameters(window_log=27, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    plain = b"".join([*members_of(vendor.publisher.packs.path(entry.pack)), END])
    vendor.release_archive(entry, stream.compress(plain) + stream.flush())
    with refused(customer, IntegrityError, "can't be decompressed"):
        installer.update(customer)


def test_the_same_files_give_the_same_archive_on_any_number_of_cores(vendor, monkeypatch, tmp_path):
    digests = set()
    for cores, mode in ((1, 0o644), (8, 0o600)):
        monkeypatch.setattr(archive.os, "cpu_count", lambda cores=cores: cores)
        folder = stage(tmp_path / str(cores), "1.0.0")
        (folder / "large").write_bytes(b"several jobs' worth " * 2_000_000)
        (folder / "large").chmod(mode)
        digests.add(vendor.publisher.pack(folder, pack_id("1.0.0"), "", Requirements()).sha256)
    assert len(digests) == 1


@pytest.mark.parametrize("name", ["x" * 101, "with space", MANIFEST_NAME])
def test_a_file_that_no_client_would_take_is_not_signed(vendor, tmp_path, name):
    folder = stage(tmp_path / "staged", "1.0.0")
    (folder / name).touch()
    with pytest.raises((InputError, IntegrityError), match=name):
        vendor.publisher.pack(folder, pack_id("1.0.0"), "", Requirements())
    assert not list(vendor.state.glob("packs/*"))


KEY = PrivateKey.from_private_bytes(hashlib.sha256(b"repeatable examples").digest())
PATHS = ["a", "b/c", "b/d/e", "f" * 90 + "/" + "g" * 90]
TREES = st.dictionaries(
    st.sampled_from(PATHS),
    st.tuples(st.sampled_from([0, 1, 511, 512, 513]), st.booleans()),
    min_size=1,
)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 600), st.binary(max_size=8)), max_size=3)


def edit(data, edits):
    for place, dropped, added in edits:
        at = int(place * len(data))
        data = data[:at] + added + data[at + (dropped if dropped > 300 else len(added)) :]
    return data


@given(tree=TREES, edits=EDITS, inside=st.booleans())
def test_an_edited_archive_is_refused_or_gives_exactly_the_signed_files(tree, edits, inside):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, (size, executable) in tree.items():
            (folder / "in" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "in" / path).write_bytes(
                bytes(itertools.islice(itertools.cycle(b"xyz"), size))
            )
            (folder / "in" / path).chmod(0o755 if executable else 0o644)
        manifest = Manifest(pack_id("1.0.0"), "", Requirements(), describe_tree(folder / "in"))
        signed, path = manifest.sign(KEY), folder / "pack"
        archive.write_archive(path, folder / "in", manifest, signed, lambda done: None)
        if inside:
            plain = zstandard.ZstdDecompressor().stream_reader(path.read_bytes()).read()
            path.write_bytes(zstandard.compress(edit(plain, edits)))
        else:
            path.write_bytes(edit(path.read_bytes(), edits))
        accepted = AcceptedPack(
            manifest.pack, "", hashlib.sha256(signed).hexdigest(), PublicKey.of(KEY)
        )
        try:
            archive.unpack(path, accepted, folder / "out")
        except IntegrityError:
            assert edits
        else:
            assert not compare_tree(folder / "out", manifest.files, ignore=[MANIFEST_NAME])
        assert {entry.name for entry in folder.iterdir()} <= {"in", "pack", "out"}


FILE = TreeFile("bin/engine", 1, "1" * 64, "2" * 64, True)
MANIFEST = Manifest(pack_id("1.0.0"), "made up", Requirements(("avx2",), "2.36"), (FILE,))


@given(edits=EDITS)
def test_an_edited_manifest_is_refused_or_reads_the_same(edits):
    with suppress(IntegrityError):
        assert Manifest.open(edit(MANIFEST.sign(KEY), edits), [PublicKey.of(KEY)])[0] == MANIFEST


@given(paths=st.lists(st.text("ab./\\\n é", max_size=6), max_size=3))
def test_a_signed_manifest_yields_only_distinct_paths_inside_the_pack(paths):
    signed = replace(MANIFEST, files=tuple(replace(FILE, path=path) for path in paths)).sign(KEY)
    with suppress(IntegrityError):
        manifest, _ = Manifest.open(signed, [PublicKey.of(KEY)])
        found = [Path("/pack", file.path) for file in manifest.files]
        assert all(Path("/pack") in path.parents and ".." not in path.parts for path in found)
        assert not any(a.is_relative_to(b) for a, b in itertools.permutations(found, 2))


def test_an_index_in_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UnavailableError, match="Upgrade veizik"):
        Index.parse(b'{"format": 2}')
