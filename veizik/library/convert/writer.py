"""Writes a GGUF file in small batches of rows, so that memory does not grow with the model."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from veizik.library.convert.formats import STORAGE, Floats, decode, encode
from veizik.library.convert.inputs import FETCH_AGAIN
from veizik.library.convert.layout import Tensor
from veizik.library.convert.metadata import Metadata
from veizik.library.convert.shards import StoredTensor
from veizik.model.gguf_header import FILE_TYPES
from veizik_base.disk import require_space
from veizik_base.errors import InputError, explaining, reading
from veizik_base.platform.files import read_into_at, replacing, write_at
from veizik_base.platform.hardware import default_threads

# A batch has few enough numbers to stay in the processor's cache from reading to writing.
_BATCH = 1 << 18
# With more threads, the disk is the limit.
_MAX_THREADS = 8
_SIGNED_KEYS = ("general.sampling.top_k",)


@dataclass(frozen=True)
class _Batch:
    source: StoredTensor
    runs: list[range]  # rows of the source
    first_row: int  # of the output tensor
    addend: Floats | None


def write_gguf(
    output: Path,
    metadata: Metadata,
    tensors: Sequence[Tensor],
    stored: Mapping[str, StoredTensor],
    type: str,
    progress: Callable[[int], None],
) -> None:
    """Write the file atomically, and call `progress` with the bytes of tensor data written."""
    kinds = [type_of(tensor, type) for tensor in tensors]
    with explaining(f"write {output}"), replacing(output) as partial_file:
        require_space(output.parent, data_size(tensors, type))
        write_header(partial_file, metadata, type, list(zip(tensors, kinds, strict=True)))
        _write_data(partial_file, tensors, kinds, stored, progress)


def type_of(tensor: Tensor, type: str) -> Type:
    if tensor.precise or len(tensor.shape) == 1:
        return Type.F32
    kind = Type[type.upper()]
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def byte_size(count: int, kind: Type) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return count // block * block_bytes


def padded(size: int) -> int:
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def data_size(tensors: Sequence[Tensor], type: str) -> int:
    return sum(padded(byte_size(tensor.count, type_of(tensor, type))) for tensor in tensors)


def write_header(
    path: Path, metadata: Metadata, type: str, tensors: Sequence[tuple[Tensor, Type]]
) -> None:
    """Write everything that comes before the first tensor's data."""
    values = metadata | {
        "general.file_type": {name: number for number, name in FILE_TYPES.items()}[type],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    with closing(gguf.GGUFWriter(path, str(values.pop("general.architecture")))) as header:
        for tensor, kind in tensors:
            size = byte_size(tensor.count, kind)
            header.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size, kind)
        header.add_size_label(gguf.size_label(*header.get_total_parameter_count()))
        for key, value in values.items():
            value_type = gguf.GGUFValueType.get_type(value)
            if value_type == gguf.GGUFValueType.INT32 and key not in _SIGNED_KEYS:
                value_type = gguf.GGUFValueType.UINT32
            item_type = gguf.GGUFValueType.get_type(value[0]) if isinstance(value, list) else None
            header.add_key_value(key, value, value_type, item_type)
        header.write_header_to_file()
        try:
            header.write_kv_data_to_file()
        except UnicodeEncodeError as cause:
            raise InputError(
                "The checkpoint's tokenizer holds text that is not valid Unicode.",
                "Download its tokenizer files again.",
            ) from cause
        header.write_ti_data_to_file()
    os.truncate(path, padded(path.stat().st_size))


def _write_data(
    path: Path,
    tensors: Sequence[Tensor],
    kinds: Sequence[Type],
    stored: Mapping[str, StoredTensor],
    progress: Callable[[int], None],
) -> None:
    start = offset = path.stat().st_size
    threads = min(default_threads(), _MAX_THREADS)
    with path.open("r+b", buffering=0) as file:
        pool = ThreadPoolExecutor(threads)
        try:
            for tensor, kind in zip(tensors, kinds, strict=True):
                write = partial(_write_batch, file.fileno(), offset, tensor, kind)
                for end in pool.map(write, _batches(tensor, stored)):
                    progress(end - start)
                offset += padded(byte_size(tensor.count, kind))
        finally:
            pool.shutdown(cancel_futures=True)
        file.truncate(offset)
    progress(offset - start)


def _batches(tensor: Tensor, stored: Mapping[str, StoredTensor]) -> Iterator[_Batch]:
    width, first_row = tensor.shape[-1], 0
    most = max(_BATCH // width, 1)
    for part in tensor.parts:
        runs: list[range] = []
        rows, addend = 0, None
        if part.plus_difference:
            first, second = decode(read_rows(stored[part.plus_difference], [range(2)], width))
            addend = second - first
        for whole in part.rows or [range(prod(part.shape) // width)]:
            for run in (whole[at : at + most] for at in range(0, len(whole), most)):
                if rows + len(run) > most:
                    yield _Batch(stored[part.source], runs, first_row, addend)
                    first_row, runs, rows = first_row + rows, [], 0
                runs.append(run)
                rows += len(run)
        yield _Batch(stored[part.source], runs, first_row, addend)
        first_row += rows


def _write_batch(descriptor: int, start: int, tensor: Tensor, kind: Type, batch: _Batch) -> int:
    """Convert and write one batch, and return the file offset at which it ends."""
    data = _convert(tensor, kind, batch).reshape(-1).view(np.uint8).data
    at = start + byte_size(batch.first_row * tensor.shape[-1], kind)
    while data:
        written = write_at(descriptor, data, at)
        data, at = data[written:], at + written
    return at


def _convert(tensor: Tensor, kind: Type, batch: _Batch) -> NDArray[Any]:
    rows = read_rows(batch.source, batch.runs, tensor.shape[-1])
    if tensor.columns:
        rows = np.concatenate([rows[:, run.start : run.stop] for run in tensor.columns], axis=1)
    if batch.source.type == kind.name and not tensor.change and batch.addend is None:
        return rows
    values = decode(rows)
    if batch.addend is not None:
        values += batch.addend
    if tensor.change == "plus one":
        values += 1
    elif tensor.change == "minus exp":
        # In 32 bits, NumPy's result depends on the processor's instructions.
        values = -np.exp(values.astype(np.float64)).astype(np.float32)
    try:
        return encode(values, kind)
    except FloatingPointError as cause:
        raise InputError(
            f"{batch.source.path} has numbers for {tensor.name} that "
            f"{kind.name.lower()} can't hold: too large, or not numbers at all.",
            "The checkpoint may be damaged. If it is sound, convert it to bf16.",
        ) from cause


def read_rows(source: StoredTensor, runs: Sequence[range], width: int) -> NDArray[Any]:
    # mmap is avoided: its pages count against the process, and a file that shrinks would kill it.
    rows = np.empty((sum(map(len, runs)), width), STORAGE[source.type])
    filled = 0
    with reading(source.path), source.path.open("rb", buffering=0) as file:
        for run in runs:
            target = rows[filled : filled + len(run)]
            at = source.offset + run.start * width * source.item_size
            if read_into_at(file.fileno(), [target.data], at) < target.nbytes:
                raise InputError(f"{source.path} was cut short while it was read.", FETCH_AGAIN)
            filled += len(run)
    return rows
