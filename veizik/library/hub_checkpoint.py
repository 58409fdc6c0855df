"""Finds out whether a checkpoint on the Hub can be converted, before its weights are downloaded.

The converter is shown a copy that has the small files, and of each shard only the header.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.convert.conversion import describe
from veizik.library.convert.inputs import TEXT_LIMIT
from veizik.library.convert.metadata import header_of
from veizik.library.convert.shards import HEADER_LIMIT
from veizik.library.importing import Found, read_checkpoint
from veizik.library.layout import Offer
from veizik_base import disk
from veizik_base.errors import InputError
from veizik_installer import web
from veizik_installer.download import read
from veizik_installer.remote import Remote
from veizik_installer.weights.cache import Snapshot
from veizik_manifests.catalogue import File

TAG = "safetensors"
_SHARD = re.compile(r"[^/]+\.safetensors")
_SMALL = re.compile(
    r"(\d+_Pooling/|(adapter|generation|(pre)?processor|sentence_bert|tokenizer)_)?config\.json"
    r"|(modules|tokenizer|model\.safetensors\.index)\.json|chat_template\.(json|jinja)"
)
_MAX_FILES = 1024


def checkpoint_offer(names: Iterable[str]) -> Offer | None:
    files = sorted(name for name in names if _SHARD.fullmatch(name) or _SMALL.fullmatch(name))
    usable = any(map(_SHARD.fullmatch, files)) and len(files) <= _MAX_FILES
    return Offer(tuple(files), TAG, "", TAG) if usable else None


def describe_checkpoint(
    offer: Offer, snapshot: Snapshot, pin: Callable[[str], File], remote: Callable[[str], Remote]
) -> Found:
    """Return the checkpoint with the files that a conversion reads, or raise InputError."""
    with tempfile.TemporaryDirectory(prefix="veizik-") as scratch:
        folder, pins = Path(scratch), {}
        for name in offer.files:
            if _SHARD.fullmatch(name):
                pins[name], data = pin(name), _header(remote(name))
            else:  # The Hub lists no SHA-256 for a small file.
                data = read(remote(name), TEXT_LIMIT)
                pins[name] = File(name, len(data), hashlib.sha256(data).hexdigest())
            disk.write_sparse(folder / name, data, pins[name].size)
        try:
            describe(checkpoint := open_checkpoint(folder))
        except InputError as error:
            reason = error.message.replace(scratch, snapshot.repo)
            raise InputError(
                f"{snapshot.repo} can't be converted. {reason}",
                "Name a GGUF repository of this model. For an adapter, download it and use "
                "`veizik import NAME PATH --base MODEL`.",
            ) from error
        found = read_checkpoint(folder)
    files = tuple(pins[path.relative_to(folder).as_posix()] for path in found.paths)
    variant = structs.replace(found.variant, files=files, snapshot=snapshot)
    variant = variant.with_first_file(snapshot.path(files[0]))
    return replace(found, variant=variant, header=header_of(checkpoint))


def _header(remote: Remote) -> bytes:
    """Download the start of a shard, whose first eight bytes give the length of its header."""

    def attempt() -> bytes:
        start = bytearray()
        with remote.open(0) as body:
            for chunk in body.chunks:
                start += chunk
                length = int.from_bytes(start[:8], "little")
                if len(start) >= 8 and not len(start) - 8 < length <= HEADER_LIMIT:
                    break
        return bytes(start)

    return web.retrying(attempt)
