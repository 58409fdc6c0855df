import base64
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from securesystemslib.dsse import Envelope

from veizik_base.errors import InputError, IntegrityError, UnavailableError
from veizik_base.files import decode_text
from veizik_base.platform.files import replacing
from veizik_base.records import RecordFormat
from veizik_base.schema import JsonReader, Schema
from veizik_manifests.digests import blake3_file, digest_file
from veizik_manifests.envelope import EnvelopeType
from veizik_manifests.keys import PrivateKey, PublicKey, load_private_key, save_private_key
from veizik_manifests.manifest import Manifest, PackId, Requirements
from veizik_manifests.tree import TreeFile, compare_tree, describe_tree

KEY = PrivateKey.generate()
PUBLIC = PublicKey.of(KEY)


class Note(Schema, frozen=True):
    a: int = 0


NOTE = EnvelopeType("note", Note, JsonReader("The note"))
MANIFEST = EnvelopeType("manifest", Manifest, JsonReader("The manifest"))
PACK = PackId("qwen", "cpu", "1.0.0", "linux-x86_64")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)


def listing(*paths):
    files = tuple(TreeFile(path, 1, "0" * 64, "0" * 64, False) for path in paths)
    return Manifest(PACK, "engine 1", Requirements(("avx2",), "2.36"), files)


def test_signature_is_over_the_bytes_that_another_dsse_library_signs():
    envelope = Envelope.from_dict(json.loads(NOTE.sign({"a": 1}, KEY)))
    (signature,) = envelope.signatures.values()
    assert PUBLIC.verifies(bytes.fromhex(signature.signature), envelope.pae())


def test_another_key_or_type_is_refused():
    signed = NOTE.sign({"a": 1}, KEY)
    assert NOTE.open(signed, [PUBLIC])[0].a == 1
    with pytest.raises(IntegrityError, match="not signed by a trusted key"):
        NOTE.open(signed, [PublicKey.of(PrivateKey.generate())])
    relabelled = json.loads(signed) | {"payloadType": MANIFEST.payload_type}
    with pytest.raises(IntegrityError, match="not signed by a trusted key"):
        MANIFEST.open(json.dumps(relabelled).encode(), [PUBLIC])


def test_an_envelope_may_hold_sixteen_signatures_and_no_more():
    def with_signatures(count):
        envelope = json.loads(NOTE.sign({}, KEY))
        return json.dumps(envelope | {"signatures": envelope["signatures"] * count}).encode()

    assert NOTE.open(with_signatures(16), [PUBLIC])[1] == PUBLIC
    with pytest.raises(IntegrityError, match="'signatures' is not a list of at most 16"):
        NOTE.open(with_signatures(17), [PUBLIC])


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UnavailableError, match="Upgrade veizik"):
        NOTE.open(NOTE.sign({"format": 2}, KEY), [PUBLIC])


@given(st.data())
def test_a_changed_manifest_byte_never_changes_what_is_read(data):
    manifest = listing("bin/a")
    signed = bytearray(manifest.sign(KEY))
    signed[data.draw(st.integers(0, len(signed) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        assert Manifest.open(bytes(signed), [PUBLIC])[0] == manifest
    except IntegrityError as error:
        assert "manifest" in error.message


@given(st.data())
def test_any_signed_value_is_read_or_refused_cleanly(data):
    values = json.loads(base64.b64decode(json.loads(listing("a").sign(KEY))["payload"]))
    place = data.draw(
        st.sampled_from([values, values["pack"], values["requires"], *values["files"]])
    )
    place[data.draw(st.sampled_from(sorted(place)))] = data.draw(JSON)
    try:
        manifest, _ = Manifest.open(MANIFEST.sign(values, KEY), [PUBLIC])
    except (IntegrityError, UnavailableError) as error:
        assert "manifest" in error.message
    else:
        assert "/" not in manifest.pack.file_name
        assert all(".." not in file.path.split("/") for file in manifest.files)


@pytest.mark.parametrize(
    "paths",
    [
        ["../a"],
        ["/a"],
        ["a//b"],
        ["a/./b"],
        ["a\n"],
        ["a" * 201],
        ["a", "a"],
        ["a", "a/b"],
        ["manifest.dsse.json"],
    ],
)
def test_a_manifest_cannot_list(paths):
    with pytest.raises(IntegrityError):
        Manifest.open(listing(*paths).sign(KEY), [PUBLIC])


@pytest.mark.parametrize("sha256", [False, True])
def test_every_difference_in_a_tree_is_listed(tmp_path, sha256):
    root = tmp_path / "pack"
    for name in ("bin/flipped", "bin/gone", "bin/linked", "bin/pipe", "bin/same", "lib/moved"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"content")
    files = describe_tree(root)
    assert compare_tree(root, files, sha256=sha256) == []

    (root / "bin/flipped").write_bytes(b"contenu")
    for name in ("gone", "linked", "pipe"):
        (root / "bin" / name).unlink()
    (root / "bin/linked").symlink_to("same")
    os.mkfifo(root / "bin/pipe")
    (root / "bin/empty").mkdir()
    (root / "lib").rename(tmp_path / "lib")
    (root / "lib").symlink_to(tmp_path / "lib")
    assert list(map(str, compare_tree(root, files, sha256=sha256))) == [
        "added: bin/empty",
        "changed: bin/flipped",
        "missing: bin/gone",
        "replaced by a link: bin/linked",
        "no longer a regular file: bin/pipe",
        "added: lib",
        "missing: lib/moved",
    ]


def test_a_program_that_has_lost_its_execute_bit_is_a_difference(tmp_path):
    (tmp_path / "program").touch(0o700)
    files = describe_tree(tmp_path)
    (tmp_path / "program").chmod(0o600)
    assert list(map(str, compare_tree(tmp_path, files))) == ["no longer executable: program"]


@pytest.mark.parametrize("size", [0, 1, 256 << 10, (64 << 20) + 1])
def test_both_ways_of_taking_blake3_agree(tmp_path, size):
    path = tmp_path / "file"
    path.write_bytes(os.urandom(size))
    assert blake3_file(path) == digest_file(path).blake3


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "record.json"
    RecordFormat(Note).write(path, Note(1))
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert RecordFormat(Note).read(path) == Note(1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(encoding):
    """This pins `json.detect_encoding`, which Python does not document."""
    french = "L'élève a reçu un œuf à Noël."
    assert decode_text(french.encode(encoding), "file", 200) == french
    assert decode_text("café\r\n猫\n".encode(encoding), "file", 100) == "café\n猫\n"


@pytest.mark.parametrize(
    ("data", "reason"), [(b"caf\xe9", "not UTF-8"), (b"text\0", "NUL"), (b"x" * 101, "limit")]
)
def test_unreadable_text_is_explained(data, reason):
    with pytest.raises(InputError, match=reason):
        decode_text(data, "file", 100)


def test_a_key_file_is_private_and_can_be_encrypted(tmp_path):
    path = tmp_path / "key.pem"
    save_private_key(path, KEY, b"phrase")
    assert path.stat().st_mode & 0o777 == 0o600
    assert PublicKey.of(load_private_key(path, b"phrase")) == PUBLIC
    with pytest.raises(InputError, match="passphrase"):
        load_private_key(path)
