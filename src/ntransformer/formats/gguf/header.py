"""Parses the header of one GGUF file, version 2 or 3.

The file is read, never mapped, so a truncated one cannot raise a bus error. Every count is checked
against a limit and against the file's size before anything is allocated for it.
"""

import os
import stat
import struct
from array import array
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO

import numpy as np

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import diagnosis

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32

# Llama 3 has 408,000 strings in 8 MB. At these limits a process stays under 200 MB, even though
# Python spends four bytes on every character of a string that holds an emoji.
MAX_HEADER_BYTES = 24 << 20
MAX_STRING_BYTES = 8 << 20
MAX_STRINGS = 850_000
MAX_KEYS = 4096
MAX_TENSORS = 16384
MAX_NAME_BYTES = 512
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = 1 << 30

_READ_AHEAD = 1 << 18

_BOOL, _STRING, _ARRAY = 7, 8, 9
_NUMBER_FORMATS = MappingProxyType(
    {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", _BOOL: "?", 10: "Q", 11: "q", 12: "d"}
)

_SEAM = "\0\1\2\3\4\5\6\7"
"""Its characters all differ, so no two occurrences can overlap."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A line of the tensor table, not yet judged. `offset` counts from the start of the data."""

    name: str
    code: int
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class _Undecoded:
    """An array of strings, each with its length before it, between two of the edges."""

    data: bytearray
    edges: "array[int]"

    def decode(self) -> list[str]:
        """All in one go, with a seam in place of each length, unless a string holds the seam."""
        data, starts = self.data, np.frombuffer(self.edges, np.uint32)[:-1]
        np.ndarray(max(0, len(data) - 7), "S8", data, strides=(1,))[starts] = _SEAM.encode()
        strings = data.decode("utf-8", "replace").split(_SEAM, len(starts) + 1)[1:]
        if len(strings) == len(starts):
            return strings
        return [data[a + 8 : b].decode("utf-8", "replace") for a, b in pairwise(self.edges)]


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    file_bytes: int
    metadata: dict[str, object]
    entries: tuple[Entry, ...]
    alignment: int
    end: int

    def whole_metadata(self) -> dict[str, object]:
        """With its arrays of strings, whose time and memory a damaged file is not worth."""
        for key, value in self.metadata.items():
            if isinstance(value, _Undecoded):
                self.metadata[key] = value.decode()
        return self.metadata

    @property
    def data_start(self) -> int:
        return align(self.end, self.alignment)


def align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(status.st_mode):
            raise diagnosis.not_a_file(path)
        with path.open("rb", buffering=_READ_AHEAD) as file:
            return parse_header(path, file, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise diagnosis.unreadable(path, error) from error


def parse_header(path: Path, file: BinaryIO, file_bytes: int) -> Header:
    """`file` need hold only the header, and little is read past it. `path` is for messages."""
    start = file.read(diagnosis.SNIFF_BYTES)
    if not start.startswith(MAGIC):
        raise diagnosis.not_gguf(path, start)
    file.seek(len(MAGIC))
    return _Parser(path, file, file_bytes).header()


class _Parser:
    def __init__(self, path: Path, file: BinaryIO, file_bytes: int) -> None:
        self._path = path
        self._file = file
        self._file_bytes = file_bytes
        self._position = file.tell()
        self._strings = 0

    def header(self) -> Header:
        version = self._number("I")
        if version not in VERSIONS:
            raise diagnosis.wrong_version(self._path, version)
        tensors = self._within(self._number("Q"), MAX_TENSORS, "tensors")
        keys = self._within(self._number("Q"), MAX_KEYS, "metadata keys")
        metadata: dict[str, object] = {}
        for _ in range(keys):
            key = self._string(MAX_NAME_BYTES, "bytes in a key")
            if key in metadata:
                raise diagnosis.damaged(self._path, f"the key {key!r:.80} appears twice")
            metadata[key] = self._value()
        entries = tuple(self._entry() for _ in range(tensors))
        alignment = self._alignment(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
        return Header(self._path, self._file_bytes, metadata, entries, alignment, self._position)

    def _alignment(self, value: object) -> int:
        if not isinstance(value, int) or not 0 < value <= MAX_ALIGNMENT or value % 8:
            raise diagnosis.damaged(
                self._path, f"general.alignment is {value!r:.40}, not a multiple of 8 up to 2^30"
            )
        return value

    def _entry(self) -> Entry:
        name = self._string(MAX_NAME_BYTES, "bytes in a tensor's name")
        rank = self._within(self._number("I"), MAX_DIMENSIONS, "dimensions in a tensor")
        *sizes, code, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        return Entry(name, code, tuple(reversed(sizes)) or (1,), offset)

    def _value(self) -> object:
        kind = self._number("I")
        if kind == _STRING:
            return self._string(MAX_STRING_BYTES, "bytes in a string")
        if kind == _ARRAY:
            return self._array()
        return self._number(self._format(kind))

    def _array(self) -> object:
        kind, count = self._number("I"), self._number("Q")
        if kind == _ARRAY:
            raise diagnosis.over_limit(self._path, "2 or more levels of arrays", 1)
        if kind == _STRING:
            return self._string_array(count)
        item = np.dtype("<" + self._format(kind))
        data = self._take(count * item.itemsize)
        return np.frombuffer(data, np.uint8) != 0 if kind == _BOOL else np.frombuffer(data, item)

    def _string_array(self, count: int) -> _Undecoded:
        """Vocabularies make this loop nearly all of the parser's time."""
        self._strings = self._within(self._strings + count, MAX_STRINGS, "strings in its arrays")
        first, length_at = self._position, struct.Struct("<Q").unpack_from
        room = min(self._file_bytes, MAX_HEADER_BYTES) - first
        data, edges, end, held = bytearray(), array("I", [0]), 0, 0

        def hold(nbytes: int) -> int:
            self._check_end(first + nbytes)
            data.extend(self._file.read(min(nbytes + min(nbytes, _READ_AHEAD), room) - len(data)))
            if len(data) < nbytes:
                raise self._cut_short()
            return len(data)

        for _ in range(count):
            if end + 8 > held:
                held = hold(end + 8)
            (length,) = length_at(data, end)
            end += 8 + length
            if end > held or length > MAX_STRING_BYTES:
                self._within(length, MAX_STRING_BYTES, "bytes in a string")
                held = hold(end)
            edges.append(end)
        del data[end:]
        self._position = self._file.seek(first + end)
        return _Undecoded(data, edges)

    def _string(self, limit: int, what: str) -> str:
        return self._take(self._within(self._number("Q"), limit, what)).decode("utf-8", "replace")

    def _format(self, kind: int) -> str:
        if kind not in _NUMBER_FORMATS:
            raise diagnosis.damaged(self._path, f"a metadata value has the unknown type {kind}")
        return _NUMBER_FORMATS[kind]

    def _number(self, format: str) -> Any:
        return struct.unpack("<" + format, self._take(struct.calcsize("<" + format)))[0]

    def _take(self, nbytes: int) -> bytes:
        self._position += nbytes
        self._check_end(self._position)
        data = self._file.read(nbytes)
        if len(data) != nbytes:
            raise self._cut_short()
        return data

    def _check_end(self, position: int) -> None:
        self._within(position, MAX_HEADER_BYTES, "bytes of header")
        if position > self._file_bytes:
            raise self._cut_short()

    def _within(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise diagnosis.over_limit(self._path, f"{count:,} {what}", limit)
        return count

    def _cut_short(self) -> ModelError:
        return diagnosis.cut_short(self._path, self._file_bytes, None)
