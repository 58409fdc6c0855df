"""Reads the header of a GGUF file: its metadata and its list of tensors.

The `gguf` package makes an array of every vocabulary entry, which takes many seconds for a Qwen
model. This reader steps over the vocabulary instead.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

from veizik_base.errors import InputError
from veizik_base.schema import Schema

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 256
_FETCH_AGAIN = "Download or convert it again."
_MAX_PADDING = 4096
_LONG_ENTRY = 1 << 14
_MAX_ENTRIES = 1 << 16
_MAX_STRINGS = 1 << 22
_TOKENS, _TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_CONTROL_TOKENS = "veizik.control_tokens"
_CONTROL_TYPE = 3
_TEMPLATE, _LONGEST_TEMPLATE = "tokenizer.chat_template", 1 << 18
# llama.cpp finds the other parts of a split model by this name, beside the first.
PART_NAME = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")
# These are the values of llama.cpp's llama_ftype.
FILE_TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1", 10: "q2_k",
    11: "q3_k_s", 12: "q3_k_m", 13: "q3_k_l", 14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s",
    17: "q5_k_m", 18: "q6_k", 19: "iq2_xxs", 20: "iq2_xs", 21: "q2_k_s", 22: "iq3_xs",
    23: "iq3_xxs", 24: "iq1_s", 25: "iq4_nl", 26: "iq3_s", 27: "iq3_m", 28: "iq2_s", 29: "iq2_m",
    30: "iq4_xs", 31: "iq1_m", 32: "bf16",
}  # fmt: skip
# The engine runs these too, but veizik never makes them.
_READ_TYPES = FILE_TYPES | {
    36: "tq1_0", 37: "tq2_0", 38: "mxfp4_moe", 39: "nvfp4", 40: "q1_0", 41: "q2_0", 42: "f8_e4m3",
}  # fmt: skip


class Tensor(Schema, frozen=True, array_like=True):
    shape: tuple[int, ...]  # innermost dimension first, as in ggml
    type: int  # a ggml_type
    size: int  # bytes, with padding


class Header(Schema, frozen=True):
    metadata: Mapping[str, Any]  # without long lists, and long text other than the chat template
    tensors: Mapping[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def type(self) -> str:
        """The number format, such as "q4_k_m"."""
        number = self.metadata.get("general.file_type")
        return _READ_TYPES.get(number, "unknown") if isinstance(number, int) else "unknown"

    @property
    def parts(self) -> int:
        """The number of files that the engine opens for this model."""
        count = self.metadata.get("split.count")
        return max(count, 1) if isinstance(count, int) else 1

    @property
    def mtp(self) -> bool:
        return any(".nextn." in name for name in self.tensors)

    @property
    def control_tokens(self) -> dict[int, str]:
        """Tokens such as <|im_end|>, which steer the model and are no part of any text."""
        return dict(self.metadata.get(_CONTROL_TOKENS, ()))

    @property
    def chat_template(self) -> str:
        return str(self.metadata.get(_TEMPLATE, ""))

    def number(self, key: str) -> int:
        """Return a number under the architecture's prefix, such as "block_count", or else 0."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0


def read_header(path: Path) -> Header:
    with _explaining(path), path.open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(
                f"{path} is a Git LFS pointer, not the weights.",
                "Run `git lfs pull` in that repository.",
            )
        if not start.startswith(b"GGUF"):
            raise InputError(
                f"{path} is not a GGUF file.", "Name a GGUF file or a checkpoint folder."
            )
        # The file is not mapped, since a mapped file that shrinks would kill this process.
        for length in (1 << 20, 16 << 20, 256 << 20):
            start += file.read(length - len(start))
            if header := header_from_start(start, path.stat().st_size, str(path)):
                return header
        raise EOFError


def header_from_start(start: bytes, size: int, name: str) -> Header | None:
    """Read the header from the first bytes of a file of `size` bytes. None asks for more bytes."""
    if not b"GGUF".startswith(start[:4]):
        raise InputError(f"{name} is not a GGUF file.", "Choose another file.")
    with _explaining(name):
        try:
            return _Reader(start, size).header()
        except struct.error:
            if len(start) >= size:
                raise
    return None


def boundaries(path: Path) -> list[int]:
    """Return where a file's tensors start, and where its header's long entries start and end."""
    size, sizes = path.stat().st_size, [it.size for it in read_header(path).tensors.values()]
    tensors = list(accumulate(sizes, initial=size - sum(sizes)))
    with _explaining(path), path.open("rb") as file:
        (reader := _Reader(file.read(tensors[0]), size)).header()
    long = (span for span in pairwise(reader.entries) if span[1] - span[0] >= _LONG_ENTRY)
    return [*chain.from_iterable(long), *tensors]


def part_paths(first: Path, count: int) -> list[Path]:
    """Return the files that the engine opens when it is given the first of `count` parts."""
    if count == 1:
        return [first]
    stem = first.name.removesuffix(f"-00001-of-{count:05}.gguf")
    return [first.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]


def read_parts(path: Path) -> dict[Path, Header]:
    """Read a GGUF file's header, or those of all the parts if the file is one of several."""
    header, named = read_header(path), PART_NAME.fullmatch(path.name)
    if header.parts == 1:
        return {path: header}
    if not named or int(named["count"]) != header.parts:
        raise InputError(
            f"{path} is one of {header.parts} parts, but its name does not say so.",
            f"Give the parts their names back, as in NAME-00001-of-{header.parts:05}.gguf.",
        )
    first = path.with_name(f"{named['stem']}-00001-of-{named['count']}.gguf")
    headers = {}
    for number, part in enumerate(part_paths(first, header.parts)):
        if not part.exists():
            raise InputError(f"The part {part} is missing.", "Put all the parts in one folder.")
        headers[part] = found = header if part == path else read_header(part)
        if (found.metadata.get("split.no"), found.parts) != (number, header.parts):
            raise InputError(f"{part} is not part {number + 1} of {header.parts}.", _FETCH_AGAIN)
    return headers


def join_headers(parts: Sequence[Header]) -> Header:
    return Header(parts[0].metadata, {n: t for part in parts for n, t in part.tensors.items()})


def read_model_header(path: Path) -> Header:
    """Read a model's header, with the tensors of all its parts."""
    return join_headers(list(read_parts(path).values()))


@contextmanager
def _explaining(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise InputError(f"Could not read {path}: {cause.strerror}.", "Check the path.") from cause
    except (struct.error, EOFError, OverflowError) as cause:
        raise InputError(f"{path} is cut short.", _FETCH_AGAIN) from cause
    except ValueError as cause:
        raise InputError(f"{path} is damaged: {cause}.", _FETCH_AGAIN) from cause


def require_exact_tensors(path: Path, header: Header) -> None:
    """Raise InputError if tensors overlap, or if the file has more bytes than padding explains."""
    padding = max(header.metadata.get("general.alignment", 0), _MAX_PADDING)
    for name, tensor in header.tensors.items():
        needed = _least_size(tensor.shape, tensor.type)
        if tensor.size < needed or (needed > 1 and tensor.size > needed + padding):
            raise InputError(
                f"{path} is damaged: {name} has {tensor.size:,} bytes, and needs {needed:,}.",
                _FETCH_AGAIN,
            )


class _Reader:
    def __init__(self, data: bytes, size: int) -> None:
        self._data, self._size = data, size
        self._at = 4
        self.entries: list[int] = []  # where each entry of the metadata ends

    def header(self) -> Header:
        version, tensor_count, key_count = self._take("IQQ")
        if version not in (2, 3):
            raise ValueError(f"GGUF version {version} is unknown")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise ValueError(f"it lists more than {_MAX_ENTRIES} entries")
        metadata, starts = {}, {}
        for _ in range(key_count):
            key = self._string()
            starts[key] = self._at
            longest = _LONGEST_TEMPLATE if key == _TEMPLATE else _LONGEST_KEPT
            value = self._value(self._take("I")[0], longest)
            self.entries.append(self._at)
            if key and value is not None:
                metadata[key] = value
        placed = sorted(self._tensor() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is not a positive number")
        data_size = self._size - -(-self._at // alignment) * alignment
        if placed and placed[-1][0] + _least_size(*placed[-1][2:]) > data_size:
            raise EOFError
        ends = [offset for offset, *_ in placed[1:]] + [data_size]
        tensors = {
            name: Tensor(shape, kind, end - offset)
            for (offset, name, shape, kind), end in zip(placed, ends, strict=False)
        }
        metadata[_CONTROL_TOKENS] = (
            self._control_tokens(starts[_TOKENS], starts[_TOKEN_TYPES])
            if _TOKENS in starts and _TOKEN_TYPES in starts
            else []
        )
        return Header(metadata, tensors)

    def _control_tokens(self, tokens_at: int, types_at: int) -> list[list[int | str]]:
        self._at = types_at
        _, kind, count = self._take("IIQ")
        types = self._take(f"{min(count, _MAX_STRINGS)}{self._code(kind)}")
        self._at = tokens_at
        self._take("IIQ")
        found: list[list[int | str]] = []
        passed = 0
        for token in (token for token, kind in enumerate(types) if kind == _CONTROL_TYPE):
            self._skip_strings(token - passed)
            found.append([token, self._string() or ""])
            passed = token + 1
        return found

    def _tensor(self) -> tuple[int, str, tuple[int, ...], int]:
        name, rank = self._string() or "", self._take("I")[0]
        if rank > 4:
            raise ValueError(f"a tensor has {rank} dimensions")
        shape = self._take(f"{rank}Q")
        kind, offset = self._take("IQ")
        return offset, name, shape, kind

    def _value(self, kind: int, longest: int) -> Any:
        if kind == _STRING:
            return self._string(longest)
        if kind != _ARRAY:
            return self._take(self._code(kind))[0]
        kind, count = self._take("IQ")
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _LONGEST_KEPT:
            return list(self._take(f"{count}{self._code(kind)}"))
        else:
            self._at += count * struct.calcsize(self._code(kind))
        return None

    def _skip_strings(self, count: int) -> None:
        if count > _MAX_STRINGS:
            raise ValueError(f"a list has more than {_MAX_STRINGS} entries")
        length, data, at = struct.Struct("<Q").unpack_from, self._data, self._at
        for _ in range(count):
            at += 8 + length(data, at)[0]
        self._at = at

    def _string(self, longest: int = _LONGEST_KEPT) -> str | None:
        length = self._take("Q")[0]
        start, self._at = self._at, self._at + length
        if length > longest:
            return None
        return self._data[start : self._at].decode(errors="replace")

    def _take(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._at)
        self._at += struct.calcsize(f"<{codes}")
        return values

    @staticmethod
    def _code(kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return _SCALARS[kind]


def _least_size(shape: tuple[int, ...], kind: int) -> int:
    """Return the bytes that a tensor needs, or 1 for a type newer than the `gguf` package."""
    from math import prod

    from gguf.constants import GGML_QUANT_SIZES

    sizes = {int(known): size for known, size in GGML_QUANT_SIZES.items()}
    if kind not in sizes:
        return 1
    block, block_bytes = sizes[kind]
    return prod(shape) // block * block_bytes
