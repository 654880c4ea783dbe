"""Fills one file from many threads."""

import ctypes
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

_MAX_THREADS = 32
_MADV_POPULATE_WRITE = 23


class Piece(Protocol):
    @property
    def offset(self) -> int: ...


_Piece = TypeVar("_Piece", bound=Piece)


def write_pieces(
    descriptor: int,
    pieces: Sequence[_Piece],
    make: Callable[[_Piece], np.ndarray],
    report: Callable[[int], None],
) -> None:
    """Writes `make(piece)` at each piece's offset, in a file that has its full size already.

    `report` is called on this thread, with the bytes written so far.
    """
    sink, done = _Sink(descriptor), 0

    def write(piece: _Piece) -> int:
        data = np.ascontiguousarray(make(piece)).reshape(-1).view(np.uint8)
        sink.write(data, piece.offset)
        return len(data)

    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
    try:
        report(0)
        for nbytes in threads.map(write, pieces):
            done += nbytes
            report(done)
    finally:
        threads.shutdown(cancel_futures=True)


class _Sink:
    """Linux runs the writes to a file one at a time, which holds tmpfs to one core's speed.

    Copying into a mapping costs more but scales, so a thread that would wait does that instead.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._turn = threading.Lock()
        self._mapped = _map_if_in_memory(descriptor)
        self._advise = ctypes.CDLL(None).madvise
        self._advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def write(self, data: NDArray[np.uint8], offset: int) -> None:
        if self._turn.locked() and self._copy(data, offset):
            return
        with self._turn:
            while len(data):
                written = os.pwrite(self._descriptor, data.data, offset)
                data, offset = data[written:], offset + written

    def _copy(self, data: NDArray[np.uint8], offset: int) -> bool:
        if self._mapped is None:
            return False
        lead = offset % mmap.PAGESIZE
        pages = self._mapped.ctypes.data + offset - lead, lead + len(data)
        # Asking for the pages first makes a full tmpfs an error here, not a bus error in the copy.
        if self._advise(*pages, _MADV_POPULATE_WRITE):
            return False
        self._mapped[offset : offset + len(data)] = data
        self._advise(*pages, mmap.MADV_DONTNEED)
        return True


def _map_if_in_memory(descriptor: int) -> NDArray[np.uint8] | None:
    try:
        # Only files in memory have seals.
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    except OSError:
        return None
