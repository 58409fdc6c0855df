import hashlib
import os
import random
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import requests
from botocore.awsrequest import AWSResponse

from tests.support.needs import wait_for
from veizik_base.blobs import open_store
from veizik_base.errors import InputError, IntegrityError, UnavailableError, UsageError


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return open_store(request.getfixturevalue("s3").new_location())
    (tmp_path / "mes poids").mkdir()
    return open_store(str(tmp_path / "mes poids"))


def weights(folder, size):
    data = random.Random(size).randbytes(size)
    (folder / "model.gguf").write_bytes(data)
    return hashlib.sha256(data).hexdigest(), folder / "model.gguf"


def get(url, **headers):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, headers=headers)


@pytest.mark.parametrize("size", [1000, 17 << 20])
def test_blob_is_stored_once_and_only_under_its_model(store, tmp_path, size):
    digest, path = weights(tmp_path, size)
    assert store.put("acme", digest, path)
    assert not store.put("acme", digest, path)
    assert (store.size("acme", digest), store.size("other", digest)) == (size, None)
    assert store.models() == ["acme"]


@pytest.mark.parametrize("size", [1000, 16 << 20])
def test_file_with_another_digest_is_not_stored(store, tmp_path, size):
    with pytest.raises(IntegrityError, match="has changed"):
        store.put("acme", "0" * 64, weights(tmp_path, size)[1])
    assert store.size("acme", "0" * 64) is None
    assert not list(tmp_path.rglob("*.partial"))


def test_note_is_replaced_and_is_no_model(store):
    assert store.read_note("index.json") is None
    store.write_note("index.json", b"1")
    store.write_note("index.json", b"2")
    assert (store.read_note("index.json"), store.models()) == (b"2", [])


@pytest.mark.parametrize("model", ["..", "a/../b", "", "_index.json"])
def test_key_cannot_leave_its_folder(store, model):
    with pytest.raises(UsageError):
        store.size(model, "0" * 64)


def test_cut_copy_is_replaced_and_what_a_kill_left_is_removed(tmp_path):
    digest, path = weights(tmp_path, 1000)
    (tmp_path / "acme").mkdir()
    for name in (digest, f".{digest[:50]}.0badf00d.partial"):
        (tmp_path / "acme" / name).write_bytes(b"cut")
    assert open_store(str(tmp_path)).put("acme", digest, path)
    assert [each.read_bytes() for each in (tmp_path / "acme").iterdir()] == [path.read_bytes()]


@pytest.mark.parametrize("location", ["", "s3://", "s3:/weights", "https://host/weights", "gs://w"])
def test_other_locations_are_refused(location):
    with pytest.raises(UsageError, match="s3://BUCKET/PREFIX"):
        open_store(location)


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="nowhere"):
        open_store(str(tmp_path / "nowhere")).models()


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UsageError, match=r"veizik\[s3\]"):
        open_store("s3://weights")


def test_presigned_address_gives_one_blob_until_it_expires(s3, tmp_path):
    store, (digest, path) = open_store(s3.new_location()), weights(tmp_path, 1000)
    for model in ("acme", "other"):
        store.put(model, digest, path)
    address = store.presign("acme", digest, 300)
    assert get(address, Range="bytes=900-").content == path.read_bytes()[900:]
    unsigned, longer = address.partition("?")[0], address.replace("Expires=300", "Expires=900")
    for changed in (unsigned, longer, address.replace("/acme/", "/other/")):
        assert get(changed).status_code == 403
    brief = store.presign("acme", digest, 1)
    wait_for(lambda: get(brief).status_code == 403, "the address to expire")


def test_wrong_bucket_or_secret_is_explained(s3, monkeypatch):
    with pytest.raises(UnavailableError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket").models()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UnavailableError, match="SignatureDoesNotMatch"):
        open_store(s3.new_location()).models()


@pytest.mark.parametrize("configured", ["eu-south-2", "us-east-1"])
def test_amazons_addresses_are_signed_for_the_buckets_region(monkeypatch, tmp_path, configured):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_DEFAULT_REGION", configured)
    host = "weights.s3.eu-south-2.amazonaws.com"

    def amazon(session, request):
        here = urlsplit(request.url).hostname == host
        headers = {"content-length": "7"} if here else {"x-amz-bucket-region": "eu-south-2"}
        body = SimpleNamespace(stream=lambda: [b""])
        return AWSResponse(request.url, 200 if here else 301, headers, body)

    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", amazon)
    store = open_store("s3://weights")
    assert store.size("acme", "0" * 64) == 7
    address = urlsplit(store.presign("acme", "0" * 64, 300))
    assert (address.hostname, "%2Feu-south-2%2Fs3%2F" in address.query) == (host, True)
