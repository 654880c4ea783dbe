"""Reads a Hugging Face folder: its JSON files and its safetensors, whole or in shards.

The `safetensors` package maps its files and has no BF16 without PyTorch, so this reads them itself.
"""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import diagnosis

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    *(CONFIG, INDEX, "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
"""All that a conversion reads, apart from the weights."""

MAX_HEADER_BYTES = 16 << 20

PACKED = "U8"
"""The type of MXFP4's codes and scales."""

WHOLE = "I64"
"""The type of the constants that n-grams are hashed with."""

_STORAGE = MappingProxyType({"F32": "<f4", "F16": "<f2", "BF16": "<u2", PACKED: "u1", WHOLE: "<i8"})


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, rows: range) -> NDArray[np.float32]:
        """A vector counts as one row."""
        raw = self.read_raw(rows)
        if self.dtype == "BF16":
            return (raw.astype(np.uint32) << 16).view(np.float32)
        return raw.astype(np.float32, copy=False)

    def read_raw(self, rows: range) -> NDArray[np.generic]:
        raw = np.empty((len(rows), self.shape[-1]), _STORAGE[self.dtype])
        start = self.offset + rows.start * raw.strides[0]
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                if file.readinto(raw.data) != raw.nbytes:
                    raise ModelError(f"{self.path} shrank while it was being read. Try again.")
        except OSError as error:
            raise diagnosis.unreadable(self.path, error) from error
        return raw


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise diagnosis.unreadable(path, error) from error
    diagnosis.check_downloaded(path, data[: diagnosis.SNIFF_BYTES])
    return data


def read_json(path: Path) -> dict[str, Any]:
    """A file that is absent reads as empty."""
    return _parse(path, read_bytes(path)) if os.path.lexists(path) else {}


def weight_files(folder: Path) -> list[str]:
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        return [WEIGHTS]
    names = sorted({str(name) for name in shards.values()})
    if outside := [name for name in names if Path(name).name != name]:
        raise diagnosis.damaged(folder / INDEX, f"it names {outside[0]!r:.80}, outside its folder")
    return names


def read_tensors(folder: Path) -> Mapping[str, Stored]:
    names = weight_files(folder)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ModelError(
            f"{folder} lacks {diagnosis.listed(missing)}. Download the weights as safetensors; "
            "PyTorch's .bin and .pth files are not read."
        )
    return {name: stored for file in names for name, stored in _table(folder / file).items()}


def _table(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            diagnosis.check_downloaded(path, file.peek(diagnosis.SNIFF_BYTES))
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > MAX_HEADER_BYTES:
                raise diagnosis.over_limit(path, f"{length:,} bytes", MAX_HEADER_BYTES)
            if 8 + length > size:
                raise diagnosis.cut_short(path, size, None)
            entries = _parse(path, file.read(length))
    except OSError as error:
        raise diagnosis.unreadable(path, error) from error
    entries.pop("__metadata__", None)

    table, needed = {}, 0
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(at), int(end)]}:
                if dtype not in _STORAGE:
                    raise ModelError(
                        f"{path} stores {name!r:.80} as {dtype:.20}. Get the model's unquantized "
                        "weights, in F32, F16 or BF16."
                    )
                counted = all(isinstance(size, int) and size >= 0 for size in (at, *shape))
                if counted and math.prod(shape) * np.dtype(_STORAGE[dtype]).itemsize == end - at:
                    table[name] = Stored(path, dtype, tuple(shape), 8 + length + at)
                    needed = max(needed, 8 + length + end)
                    continue
        raise diagnosis.damaged(path, f"the entry of tensor {name!r:.80} makes no sense")
    if needed > size:
        raise diagnosis.cut_short(path, size, needed)
    return table


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise diagnosis.damaged(path, f"its JSON is not valid ({error})") from error
    if not isinstance(content, dict):
        raise diagnosis.damaged(path, "its JSON is not an object")
    return content
