"""Keeps private models' weights in a folder or an S3 bucket. A publisher writes, a service reads.

    MODEL_KEY/SHA256    a weights file, so that an address for one model never gives another's
    _NAME               a small named file. No model's key starts with an underscore

A blob appears only when it is whole and has the digest in its name.
"""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from veizik_base import disk
from veizik_base.errors import (
    InputError,
    IntegrityError,
    UnavailableError,
    UsageError,
    explaining,
    reading,
)
from veizik_base.files import write_atomically
from veizik_base.platform.files import replacing
from veizik_base.report import SILENT, Reporter
from veizik_base.schema import DIGEST, MODEL_KEY

MAX_NOTE_BYTES = 1 << 20
_CHUNK_BYTES = 4 << 20
_MIN_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000  # S3's limit
_AMAZON = re.compile(r"https://[^/]+\.amazonaws\.com(\.cn)?/?")
_CHECK_S3 = (
    "Check that the bucket exists, and check AWS_ENDPOINT_URL, AWS_DEFAULT_REGION, "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)


class CheckedReader:
    """Reads a file, and raises IntegrityError in place of its last bytes if its digest is wrong."""

    def __init__(self, file: BinaryIO, sha256: str, progress: Callable[[int], None]) -> None:
        self.size = os.fstat(file.fileno()).st_size
        self._file, self._sha256, self._progress = file, sha256, progress
        self._hasher, self._done = hashlib.sha256(), 0

    def read(self, size: int = -1) -> bytes:
        with reading(self._file.name):
            data = self._file.read(size)
        self._hasher.update(data)
        self._done += len(data)
        ended = self._done >= self.size or (size != 0 and not data)
        if ended and self._hasher.hexdigest() != self._sha256:
            raise IntegrityError(
                f"{self._file.name} has changed since its digest was taken.",
                "Put the original back, or add the model again as a new version.",
            )
        self._progress(self._done)
        return data


class BlobStore(ABC):
    location: str  # a folder's absolute path, or s3://BUCKET/PREFIX

    def put(self, model: str, sha256: str, path: Path, reporter: Reporter = SILENT) -> bool:
        """Store a file, and return True, unless it is there already.

        Raises IntegrityError, and stores nothing, if the file does not have that digest.
        """
        with reading(path):
            file, size = path.open("rb"), path.stat().st_size
        with file:
            if self.size(model, sha256) == size:
                return False
            with reporter.task(f"Storing {model} in {self.location}", size) as progress:
                self._store(blob_name(model, sha256), CheckedReader(file, sha256, progress))
        return True

    @abstractmethod
    def size(self, model: str, sha256: str) -> int | None:
        """Return a blob's size, or None if the store lacks it."""

    @abstractmethod
    def models(self) -> list[str]:
        """Return the models' keys in order. Raises an error if the store can't be read."""

    @abstractmethod
    def write_note(self, name: str, data: bytes) -> None:
        """Write or replace a small named file."""

    @abstractmethod
    def read_note(self, name: str) -> bytes | None:
        """Return a small named file, cut at `MAX_NOTE_BYTES`, or None if there is none."""

    @abstractmethod
    def _store(self, name: str, source: CheckedReader) -> None: ...


class FolderStore(BlobStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.location = str(self._folder)

    def open(self, model: str, sha256: str) -> BinaryIO | None:
        path = self._folder / blob_name(model, sha256)
        with reading(path):
            return path.open("rb", buffering=0) if path.is_file() else None

    def size(self, model: str, sha256: str) -> int | None:
        path = self._folder / blob_name(model, sha256)
        with reading(path):
            return path.stat().st_size if path.is_file() else None

    def models(self) -> list[str]:
        hint = "Name the folder that `veizik publish release --weights-to` writes."
        with explaining(f"read {self._folder}", hint, InputError):
            folders = [entry.name for entry in self._folder.iterdir() if entry.is_dir()]
        return sorted(filter(MODEL_KEY.fullmatch, folders))

    def write_note(self, name: str, data: bytes) -> None:
        write_atomically(self._folder / note_name(name), data)

    def read_note(self, name: str) -> bytes | None:
        path = self._folder / note_name(name)
        with reading(path):
            if not path.is_file():
                return None
            with path.open("rb") as file:
                return file.read(MAX_NOTE_BYTES)

    def _store(self, name: str, source: CheckedReader) -> None:
        path = self._folder / name
        with explaining(f"write {path}"), disk.needing(path.parent, source.size):
            path.parent.mkdir(parents=True, exist_ok=True)
            for left_by_a_kill in path.parent.glob(f".{path.name[:40]}*.partial"):
                left_by_a_kill.unlink(missing_ok=True)
            disk.require_space(path.parent, source.size)
            with replacing(path) as partial, partial.open("wb") as file:
                while chunk := source.read(_CHUNK_BYTES):
                    file.write(chunk)


class S3Store(BlobStore):
    """A bucket, reached with boto3's usual settings: AWS_ENDPOINT_URL, credentials and region."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self.location = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket, self._prefix = bucket, f"{prefix}/" if prefix else ""
        try:
            import boto3
            from botocore.config import Config
        except ImportError as cause:
            raise UsageError(
                "An S3 store needs the boto3 library.", "Run `pip install 'veizik[s3]'`."
            ) from cause
        # Without the version, boto3 presigns with an older one that many stores refuse.
        config = Config(
            signature_version="s3v4",
            connect_timeout=5,
            read_timeout=60,
            retries={"mode": "standard"},
        )
        with self._explaining():
            session = boto3.Session()
            self._client = self._signer = session.client("s3", config=config)
            self.endpoint: str = self._client.meta.endpoint_url
            if _AMAZON.fullmatch(self.endpoint):
                # In any other style, boto3 presigns for the global host, which newer regions lack.
                virtual = config.merge(Config(s3={"addressing_style": "virtual"}))
                self._signer_for = cache(
                    lambda region: session.client("s3", region, config=virtual)
                )
                self._signer = self._signer_for(self._client.meta.region_name)
                self._client.meta.events.register("response-received.s3", self._follow_region)

    def _follow_region(self, response_dict: dict[str, Any] | None, **_: object) -> None:
        """Sign for the region that Amazon names. boto3 follows it there, but a device can't."""
        if response_dict and (region := response_dict["headers"].get("x-amz-bucket-region")):
            self._signer = self._signer_for(region)

    def presign(self, model: str, sha256: str, seconds: int) -> str:
        """Return an address from which anyone can start to fetch the blob, for `seconds`.

        Ask for the blob's `size` first, since Amazon's answer corrects a wrong region.
        """
        blob = self._object(blob_name(model, sha256))
        with self._explaining():
            return str(self._signer.generate_presigned_url("get_object", blob, seconds))

    def size(self, model: str, sha256: str) -> int | None:
        blob = self._object(blob_name(model, sha256))
        with self._explaining(absent_is_fine=True):
            return int(self._client.head_object(**blob)["ContentLength"])
        return None

    def models(self) -> list[str]:
        listing = self._client.get_paginator("list_objects_v2")
        with self._explaining():
            pages = listing.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
            folders = [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", ())]
        keys = (folder.removeprefix(self._prefix).rstrip("/") for folder in folders)
        return sorted(filter(MODEL_KEY.fullmatch, keys))

    def write_note(self, name: str, data: bytes) -> None:
        note = self._object(note_name(name))
        with self._explaining():
            self._client.put_object(**note, Body=data)

    def read_note(self, name: str) -> bytes | None:
        note = self._object(note_name(name))
        with (
            self._explaining(absent_is_fine=True),
            closing(self._client.get_object(**note)["Body"]) as body,
        ):
            return bytes(body.read(MAX_NOTE_BYTES))
        return None

    def _store(self, name: str, source: CheckedReader) -> None:
        from boto3.s3.transfer import TransferConfig

        # The parts are held in memory, so that what is sent is what was hashed.
        part_bytes = max(_MIN_PART_BYTES, source.size // _MAX_PARTS + 1)
        config = TransferConfig(
            multipart_chunksize=part_bytes, max_concurrency=4, preferred_transfer_client="classic"
        )
        config.max_in_memory_upload_chunks = 4
        with self._explaining():
            self._client.upload_fileobj(source, **self._object(name), Config=config)

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextmanager
    def _explaining(self, *, absent_is_fine: bool = False) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
            return
        except ClientError as cause:
            # The store's own text is left out, since it can quote credentials.
            code = str(cause.response.get("Error", {}).get("Code"))
            if absent_is_fine and code in ("404", "NoSuchKey"):
                return
            reason = f"it answered {code[:60]!a}"
        except BotoCoreError as cause:
            reason = str(cause).partition("\n")[0].rstrip(".:")
        except ValueError:
            reason = "its endpoint or a credential is malformed"
        raise UnavailableError(f"Could not use {self.location}: {reason}.", _CHECK_S3)


def open_store(location: str) -> BlobStore:
    """Return the store at `s3://BUCKET/PREFIX` or in a folder. Nothing is read or made yet."""
    if found := re.fullmatch(r"(?i:s3)://([\w.-]{3,255})(/[^?#\0-\x1f]*)?", location):
        return S3Store(found[1], "/".join(filter(None, (found[2] or "").split("/"))))
    if not location.strip() or re.match(r"(?i)s3:|[a-z0-9+]+://", location):
        raise UsageError(
            "Weights are kept in a folder or at s3://BUCKET/PREFIX.",
            "Give one of those. A store other than Amazon's is named in AWS_ENDPOINT_URL.",
        )
    return FolderStore(Path(location))


def blob_name(model: str, sha256: str) -> str:
    if not MODEL_KEY.fullmatch(model) or not DIGEST.fullmatch(sha256):
        raise UsageError("That is not a model's key and a SHA-256 digest.", "Check both.")
    return f"{model}/{sha256}"


def note_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9.-]+", name):
        raise ValueError(f"{name!r} is not a plain name.")
    return f"_{name}"
