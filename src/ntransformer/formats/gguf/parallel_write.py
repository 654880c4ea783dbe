"""Fills one file from many threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np

_MAX_THREADS = 32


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
    done = 0

    def write(piece: _Piece) -> int:
        data = np.ascontiguousarray(make(piece)).reshape(-1).view(np.uint8)
        written = 0
        while written < len(data):
            written += os.pwrite(descriptor, data[written:].data, piece.offset + written)
        return written

    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
    try:
        report(0)
        for nbytes in threads.map(write, pieces):
            done += nbytes
            report(done)
    finally:
        threads.shutdown(cancel_futures=True)
