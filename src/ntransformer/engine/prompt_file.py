"""The file of one saved prompt. All of it is little-endian.

It is a header, the tokens, the checkpoints' lengths, the pages and the checkpoints. Each page and
checkpoint follows its CRC-32. Version 1 has no checkpoints, and its header ends before their count.
"""

import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.cache.snapshots import Snapshot
from ntransformer.program.batch import PAGE_SIZE

VERSION = 2

_MAGIC = b"NTPROMPT"
_HEADER = struct.Struct("<8sI32sIQ")
"""The magic, the version, the model's key, the number of pages and the bytes in each."""
_CHECKPOINTS = struct.Struct("<IQ")
"""Their number, and the bytes in each."""


class Sizes(NamedTuple):
    page: int
    checkpoint: int


@dataclass(frozen=True, slots=True, eq=False)
class PromptFile:
    tokens: NDArray[np.uint32]
    checkpoints: list[int]
    sizes: Sizes
    first_page: int
    """Its offset."""

    @classmethod
    def read(cls, path: Path, key: bytes) -> "PromptFile":
        with path.open("rb") as file:
            magic, version, own, pages, page_bytes = _HEADER.unpack(file.read(_HEADER.size))
            if (magic, own) != (_MAGIC, key) or not 1 <= version <= VERSION:
                raise ValueError("it is for another model or version")
            count, checkpoint_bytes = 0, 0
            if version > 1:
                count, checkpoint_bytes = _CHECKPOINTS.unpack(file.read(_CHECKPOINTS.size))
            first = file.tell() + 4 * (PAGE_SIZE * pages + count)
            size = first + pages * (4 + page_bytes) + count * (4 + checkpoint_bytes)
            if os.fstat(file.fileno()).st_size != size:
                raise ValueError("it is damaged")
            tokens = np.frombuffer(file.read(4 * PAGE_SIZE * pages), "<u4")
            lengths = np.frombuffer(file.read(4 * count), "<u4").tolist()
        return cls(tokens, lengths, Sizes(page_bytes, checkpoint_bytes), first)

    def resumable(self, prompt: NDArray[np.uint32]) -> int:
        """How many of the prompt's tokens it would spare."""
        length = min(len(self.tokens), len(prompt))
        unlike = np.flatnonzero(self.tokens[:length] != prompt[:length])
        shared = int(unlike[0] if unlike.size else length) // PAGE_SIZE * PAGE_SIZE
        return max((n for n in self.checkpoints or [shared] if n <= shared), default=0)

    def snapshot(self, file: BinaryIO, pages: int, wanted: Sizes) -> Snapshot:
        """Of the first pages. A draft head's state comes last in each part, so a file that was
        saved without the head, or with it, serves both ways: it is padded with zeros, or cut."""

        def part(offset: int, nbytes: int, tokens: NDArray[np.uint32], size: int) -> bytes:
            data = os.pread(file.fileno(), nbytes, offset + 4)
            if os.pread(file.fileno(), 4, offset) != _checksum(tokens, data):
                raise ValueError("it is damaged")
            return data[:size].ljust(size, b"\0")

        def page(number: int) -> bytes:
            offset = self.first_page + number * (4 + self.sizes.page)
            return part(offset, self.sizes.page, _own(self.tokens, number), wanted.page)

        def checkpoint(length: int) -> bytes:
            offset = self.first_page + len(self.tokens) // PAGE_SIZE * (4 + self.sizes.page)
            offset += self.checkpoints.index(length) * (4 + self.sizes.checkpoint)
            return part(offset, self.sizes.checkpoint, self.tokens[:length], wanted.checkpoint)

        return Snapshot(pages, self.checkpoints, page, checkpoint)


def write_prompt(
    file: BinaryIO, key: bytes, tokens: NDArray[np.uint32], snapshot: Snapshot, sizes: Sizes
) -> None:
    file.write(_HEADER.pack(_MAGIC, VERSION, key, snapshot.pages, sizes.page))
    file.write(_CHECKPOINTS.pack(len(snapshot.checkpoints), sizes.checkpoint))
    file.write(tokens.tobytes() + np.array(snapshot.checkpoints, "<u4").tobytes())
    for number in range(snapshot.pages):
        data = snapshot.read_page(number)
        file.writelines((_checksum(_own(tokens, number), data), data))
    for length in snapshot.checkpoints:
        data = snapshot.read_checkpoint(length).ljust(sizes.checkpoint, b"\0")
        file.writelines((_checksum(tokens[:length], data), data))


def _own(tokens: NDArray[np.uint32], page: int) -> NDArray[np.uint32]:
    return tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]


def _checksum(tokens: NDArray[np.uint32], data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(tokens.tobytes())).to_bytes(4, "little")
