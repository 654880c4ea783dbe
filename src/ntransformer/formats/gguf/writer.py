"""Writes a GGUF file, which appears under its name only once it is whole."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ntransformer.errors import InputError, StorageError
from ntransformer.formats.gguf.header import DEFAULT_ALIGNMENT, align
from ntransformer.formats.tensor import Tensor
from ntransformer.stored import atomic_write


def lay_out(metadata: Mapping[str, object], tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The tensors at the offsets that they get in a file with this metadata."""
    tensors = list(tensors)
    end = 24 + sum(_size(key) + 4 + _size(value) for key, value in metadata.items())
    end += sum(_size(tensor.name) + 8 * len(tensor.shape) + 16 for tensor in tensors)
    placed = {}
    for tensor in tensors:
        offset = align(end, _alignment(metadata))
        placed[tensor.name] = replace(tensor, offset=offset)
        end = offset + tensor.nbytes
    return placed


def file_size(metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> int:
    end = max(tensor.offset + tensor.nbytes for tensor in tensors.values())
    return align(end, _alignment(metadata))


def check_target(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.exists() and not path.is_file():
        raise InputError(f"The output {path} is a folder or a device. Give the name of a file.")
    if not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or pass --force.")


@contextlib.contextmanager
def create(
    path: Path,
    metadata: Mapping[str, object],
    tensors: Mapping[str, Tensor],
    *,
    overwrite: bool = False,
    durable: bool = False,
) -> Iterator[int]:
    """Yields the descriptor of a file with its header written, for the caller to fill.

    `tensors` come from `lay_out`. With `durable`, the data reach the disk before the name does.
    """
    check_target(path, overwrite)
    size = file_size(metadata, tensors)
    try:
        with atomic_write(path, durable=durable) as file:
            if size > (free := shutil.disk_usage(path.parent).free):
                raise StorageError(
                    f"{path} needs {size / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB free. "
                    "Free some space or choose another place."
                )
            _write_header(Path(f"/dev/fd/{file.fileno()}"), metadata, tensors)
            file.truncate(size)
            yield file.fileno()
            check_target(path, overwrite)
    except OSError as error:
        raise write_failure(path, error) from error


def write_failure(path: Path, error: OSError) -> StorageError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space or choose another place." if full else "Choose another place."
    return StorageError(f"Cannot write {path}: {error.strerror or error}. {remedy}")


def _write_header(
    path: Path, metadata: Mapping[str, object], tensors: Mapping[str, Tensor]
) -> None:
    from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

    def kind(dtype: np.dtype[Any]) -> GGUFValueType:
        return GGUFValueType[dtype.name.upper()]

    writer = GGUFWriter(path, "")
    writer.data_alignment = _alignment(metadata)
    for key, value in metadata.items():
        if isinstance(value, str):
            writer.add_key_value(key, value, GGUFValueType.STRING)
        elif isinstance(value, list):
            writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.STRING)
        elif isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, kind(value.dtype))
        else:
            number = _typed(value)
            writer.add_key_value(key, number.item(), kind(number.dtype))
    for tensor in tensors.values():
        # With a raw type, any NumPy type but uint8 means that the shape counts values, not bytes.
        raw = cast("GGMLQuantizationType", tensor.type.code)  # `gguf` lacks the newest.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, raw)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _typed(number: object) -> np.generic:
    """Python's numbers get the widths that llama.cpp insists on; NumPy's keep their own."""
    match number:
        case np.generic():
            return number
        case bool():
            return np.bool_(number)
        case int():
            return np.uint32(number) if 0 <= number < 1 << 32 else np.int64(number)
        case float():
            return np.float32(number)
    raise TypeError(f"GGUF cannot store {number!r:.40}")


def _size(value: object) -> int:
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, list):
        return 12 + 8 * len(value) + len("".join(value).encode())
    if isinstance(value, np.ndarray):
        return 12 + value.nbytes
    return _typed(value).nbytes


def _alignment(metadata: Mapping[str, object]) -> int:
    alignment = metadata.get("general.alignment")
    return int(alignment) if isinstance(alignment, int | np.integer) else DEFAULT_ALIGNMENT
