"""Where a model lies on a raw drive, and whether it really does.

The copy is the file's own bytes, as `dd` would write them, and each further shard follows at the
next multiple of 4,096 bytes. The drive holds nothing of ours.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ntransformer.errors import StorageError
from ntransformer.progress import Progress, silent
from ntransformer.storage.nvme.bus import PAGE
from ntransformer.stored import atomic_write, digest

log = logging.getLogger(__name__)

PIECE = 8 << 20
SAMPLES = 64
RECORD_FOLDER = "raw-copies-v1"

Fetch = Callable[[int, int], bytes]
"""Gives so many bytes of the drive, from a block on."""


class Drive(NamedTuple):
    serial: str
    block_bytes: int
    blocks: int


class Piece(NamedTuple):
    shard: int
    offset: int
    data: bytes


class RawCopy:
    def __init__(self, paths: Sequence[Path], lba: int, drive: Drive) -> None:
        self._paths, self.lba, self._drive = paths, lba, drive
        try:
            self._stats = [path.stat() for path in paths]
        except OSError as error:
            raise StorageError(f"Cannot open {error.filename}: {error.strerror}.") from error
        self.nbytes = sum(stat.st_size for stat in self._stats)
        spans = (-(-stat.st_size // PAGE) * PAGE // drive.block_bytes for stat in self._stats)
        *self._starts, self.end = accumulate(spans, initial=lba)
        if self.end > drive.blocks:
            raise StorageError(
                f"The model needs blocks {lba:,} to {self.end - 1:,}, and the drive has only "
                f"{drive.blocks:,} of {drive.block_bytes} bytes. Start lower, or use another."
            )

    def block(self, shard: int, offset: int) -> int:
        return self._starts[shard] + offset // self._drive.block_bytes

    def pieces(self) -> Iterator[Piece]:
        return self._read(lambda size: range(0, size, PIECE), PIECE)

    def check(self, fetch: Fetch, cache: Path, progress: Progress) -> None:
        """Every byte, unless these very files have been compared before: then a sample."""
        self._compare(fetch, self._read(_sample, PAGE), silent)
        with contextlib.suppress(OSError):
            if self._record(cache).read_bytes() == self._identity():
                return
        log.info("Comparing the drive with the model, once.")
        self.verify(fetch, cache, progress)

    def verify(self, fetch: Fetch, cache: Path, progress: Progress) -> None:
        self._compare(fetch, self.pieces(), progress)
        # The record only saves time, so a read-only or full disk is no reason to stop.
        with contextlib.suppress(OSError), atomic_write(self._record(cache)) as file:
            file.write(self._identity())

    def forget(self, cache: Path) -> None:
        """All that was known of this drive, which is about to be written to."""
        for record in (cache / RECORD_FOLDER).glob(f"{digest(self._drive)}-*"):
            record.unlink(missing_ok=True)

    def _record(self, cache: Path) -> Path:
        return cache / RECORD_FOLDER / f"{digest(self._drive)}-{self.lba}"

    def _identity(self) -> bytes:
        return digest([(s.st_ino, s.st_size, s.st_mtime_ns) for s in self._stats]).encode()

    def _compare(self, fetch: Fetch, pieces: Iterable[Piece], progress: Progress) -> None:
        done = 0
        for shard, offset, data in pieces:
            progress("verify", done, self.nbytes)
            if fetch(self.block(shard, offset), len(data)) != data:
                raise StorageError(
                    f"The drive's copy at block {self.lba:,} does not match {self._paths[shard]}. "
                    "Check GPUNVME_GGUF_LBA, or copy it again with 'ntransformer nvme write'."
                )
            done += len(data)
        progress("verify", self.nbytes, self.nbytes)

    def _read(self, offsets: Callable[[int], Iterable[int]], nbytes: int) -> Iterator[Piece]:
        for shard, (path, stat) in enumerate(zip(self._paths, self._stats, strict=True)):
            try:
                with path.open("rb") as file:
                    for offset in offsets(stat.st_size):
                        file.seek(offset)
                        yield Piece(shard, offset, file.read(min(nbytes, stat.st_size - offset)))
                        os.posix_fadvise(file.fileno(), offset, nbytes, os.POSIX_FADV_DONTNEED)
            except OSError as error:
                raise StorageError(f"Reading {path} failed: {error.strerror}.") from error


def _sample(size: int) -> list[int]:
    """The first page, the last, and others evenly between."""
    last = (size - 1) // PAGE
    return sorted({last * index // SAMPLES * PAGE for index in range(SAMPLES + 1)})
