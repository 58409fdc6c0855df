"""Writes and unpacks a pack: a compressed tar of regular files, its signed manifest first.

An engine is compressed with zstd. A client is compressed with gzip, which `install.sh` can unpack,
and for Windows it is a zip. Every path, size and mode comes from the manifest. A header only says
which file comes next, so nothing else in an archive can choose where, or how much, to write.
"""

from __future__ import annotations

import gzip
import hashlib
import os
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import zstandard
from blake3 import blake3

from veizik_base import disk
from veizik_base.errors import InputError, IntegrityError
from veizik_base.hints import ask_vendor
from veizik_base.platform.files import create_read_only, sync
from veizik_base.report import SILENT, Reporter
from veizik_installer.store import AcceptedPack
from veizik_manifests.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, Manifest, PackId
from veizik_manifests.tree import TreeFile, folders_of

_BLOCK = tarfile.BLOCKSIZE
_CHUNK_BYTES = 256 << 10
_ZSTD_LEVEL = 9
_GZIP_LEVEL = 6  # Level 9 takes several times as long, and saves about 1%.
_MAX_WINDOW_BYTES = 32 << 20
_MAX_THREADS = 8
_HINT = ask_vendor("Nothing was installed. Tell the publisher.")
_Member = tuple[str, int, bool, Iterable[bytes]]  # a path, a size, whether it is a program, content


def write_archive(
    path: Path, folder: Path, manifest: Manifest, signed: bytes, progress: Callable[[int], None]
) -> None:
    """Write a reproducible archive: file times, owners and the number of cores don't affect it."""
    done = 0

    def content(member: TreeFile) -> Iterator[bytes]:
        nonlocal done
        hasher = blake3()
        with (folder / member.path).open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                hasher.update(chunk)
                progress(done := done + len(chunk))
        if hasher.hexdigest() != member.blake3:
            raise InputError(f"{folder / member.path} changed while being packed.", "Pack again.")

    members: list[_Member] = [(MANIFEST_NAME, len(signed), False, [signed])]
    members += [(it.path, it.size, it.executable, content(it)) for it in manifest.files]
    with path.open("wb") as file:
        if _is_zip(manifest.pack):
            _write_zip(file, members)
        else:
            _write_tar(file, manifest.pack, members)


def _is_zip(pack: PackId) -> bool:
    return pack.file_name.endswith(".zip")


def _write_tar(file: BinaryIO, pack: PackId, members: list[_Member]) -> None:
    with _compressing(file, pack) as stream:
        for name, size, executable, chunks in members:
            for chunk in chain([_header(name, size, executable)], chunks, [_padding(size)]):
                stream.write(chunk)
        stream.write(bytes(2 * _BLOCK))


def _write_zip(file: BinaryIO, members: list[_Member]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, _, executable, chunks in members:
            header = zipfile.ZipInfo(name)
            header.external_attr = (0o100755 if executable else 0o100644) << 16
            archive.writestr(header, b"".join(chunks), zipfile.ZIP_DEFLATED)


def _compressing(file: BinaryIO, pack: PackId) -> gzip.GzipFile | BinaryIO:
    if pack.is_client:
        return gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    return zstandard.ZstdCompressor(level=_ZSTD_LEVEL, threads=threads).stream_writer(file)


def _decompressing(file: BinaryIO, pack: PackId) -> gzip.GzipFile | BinaryIO:
    if pack.is_client:
        return gzip.GzipFile(fileobj=file)
    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
    return decompressor.stream_reader(file, _CHUNK_BYTES, read_across_frames=True)


def _header(name: str, size: int, executable: bool) -> bytes:
    header = tarfile.TarInfo(name)
    header.size, header.mode = size, 0o755 if executable else 0o644
    try:
        return header.tobuf(tarfile.USTAR_FORMAT)
    except ValueError as cause:
        raise InputError(
            f"{name} can't go in a pack: {cause}.",
            "A file's name may have 100 characters, its folder's path 155, and its content 8 GiB.",
        ) from cause


def _padding(size: int) -> bytes:
    return bytes(-size % _BLOCK)


def unpack(
    archive: Path, accepted: AcceptedPack, folder: Path, reporter: Reporter = SILENT
) -> None:
    """Create `folder` and unpack the archive into it, as read-only files synced to the disk.

    Raises IntegrityError if the archive is not as signed. The caller must then remove `folder`.
    """
    with archive.open("rb") as file:
        reader = (_ZipReader if _is_zip(accepted.pack) else _TarReader)(file, accepted.pack)
        signed, manifest = _read_manifest(reader, accepted)
        total = sum(member.size for member in manifest.files)
        disk.require_space(folder.parent, total)
        with disk.needing(folder.parent, total), reporter.task("Unpacking", total) as progress:
            folders = [folder, *(folder / name for name in sorted(folders_of(manifest.files)))]
            for each in folders:
                each.mkdir()
            with create_read_only(folder / MANIFEST_NAME, False) as copy:
                copy.write(signed)
            files = _extract(reader, manifest, folder, progress)
            # Waiting for the disk overlaps with unpacking the next file.
            with ThreadPoolExecutor(1) as pool:
                list(pool.map(sync, chain(files, [folder / MANIFEST_NAME], folders)))


def _read_manifest(reader: _Reader, accepted: AcceptedPack) -> tuple[bytes, Manifest]:
    first = reader.next_member()
    if first is None or first.name != MANIFEST_NAME:
        raise reader.refuse("it does not start with its manifest")
    if not 0 <= first.size <= MAX_MANIFEST_BYTES:
        raise reader.refuse(f"its manifest is over {MAX_MANIFEST_BYTES:,} bytes")
    signed = b"".join(reader.content(first.size))
    try:
        manifest, _ = Manifest.open(signed, [accepted.signer])
    except IntegrityError as cause:
        raise IntegrityError(cause.message, _HINT) from cause
    if hashlib.sha256(signed).hexdigest() != accepted.manifest_sha256:
        raise reader.refuse("its manifest is not the one that the index names")
    if manifest.pack != accepted.pack:
        raise reader.refuse(f"it holds {manifest.pack.file_name}")
    return signed, manifest


def _extract(
    reader: _Reader, manifest: Manifest, folder: Path, progress: Callable[[int], None]
) -> Iterator[Path]:
    listed = {member.path: member for member in manifest.files}
    remaining: dict[str, TreeFile] = dict(listed)
    done = 0
    while header := reader.next_member():
        member = remaining.pop(header.name, None)
        if member is None:
            again = header.name in listed or header.name == MANIFEST_NAME
            raise reader.refuse(
                f"it holds {header.name!r} " + ("twice" if again else "but does not list it")
            )
        if header.size != member.size:
            raise reader.refuse(
                f"{member.path} has {header.size:,} bytes, not the {member.size:,} listed"
            )
        hasher = blake3()
        with create_read_only(folder / member.path, member.executable) as file:
            for chunk in reader.content(member.size):
                file.write(chunk)
                hasher.update(chunk)
                progress(done := done + len(chunk))
        if hasher.hexdigest() != member.blake3:
            raise reader.refuse(f"{member.path} does not have the digest that is listed")
        yield folder / member.path
    if remaining:
        raise reader.refuse(f"it lists {min(remaining)} but does not hold it")


class _Reader(ABC):
    def __init__(self, pack: PackId) -> None:
        self._name = pack.file_name

    def refuse(self, reason: str) -> IntegrityError:
        return IntegrityError(f"{self._name} is refused: {reason}.", _HINT)

    @abstractmethod
    def next_member(self) -> tarfile.TarInfo | None: ...

    @abstractmethod
    def content(self, size: int) -> Iterator[bytes]: ...


class _ZipReader(_Reader):
    def __init__(self, file: BinaryIO, pack: PackId) -> None:
        super().__init__(pack)
        with self._explaining():
            self._zip = zipfile.ZipFile(file)
        self._left = iter(self._zip.infolist())

    def next_member(self) -> tarfile.TarInfo | None:
        if (found := next(self._left, None)) is None:
            return None
        self._member, header = found, tarfile.TarInfo(found.filename)
        header.size = found.file_size
        return header

    def content(self, size: int) -> Iterator[bytes]:
        with self._explaining(), self._zip.open(self._member) as file:  # It stops at `size`.
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as cause:
            raise self.refuse(f"it is not a sound zip archive ({cause})") from cause


class _TarReader(_Reader):
    """Reads a tar stream by hand, since `tarfile.open` would load extended headers of any size."""

    def __init__(self, file: BinaryIO, pack: PackId) -> None:
        super().__init__(pack)
        self._stream = _decompressing(file, pack)

    def next_member(self) -> tarfile.TarInfo | None:
        block = b"".join(self.content(_BLOCK))
        if not any(block):
            # A tar writer pads its last record with zeros.
            rest = self._read(2 * tarfile.RECORDSIZE)
            if any(rest) or self._read(1):
                raise self.refuse("there is more after its end")
            return None
        try:
            header = tarfile.TarInfo.frombuf(block, "ascii", "replace")
        except tarfile.HeaderError as cause:
            raise self.refuse(f"it is not a tar archive ({cause})") from cause
        if header.type != tarfile.REGTYPE:
            raise self.refuse(f"{header.name!r} is not a regular file")
        return header

    def content(self, size: int) -> Iterator[bytes]:
        padding = len(_padding(size))
        while size:
            chunk = self._read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise self.refuse("it ends too soon")
            size -= len(chunk)
            yield chunk
        if padding and self._read(padding) != bytes(padding):
            raise self.refuse("a file is followed by more bytes than are listed, or by too few")

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as cause:
            raise self.refuse(f"it can't be decompressed ({cause})") from cause
