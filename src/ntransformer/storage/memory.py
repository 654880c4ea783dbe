"""Large page-aligned host buffers."""

import contextlib
import ctypes
import mmap

import numpy as np
from numpy.typing import NDArray

from ntransformer.errors import BudgetError

THREAD_PREFIX = "ntransformer-"
"""Starts the name of every thread of ours that works on such memory."""

HUGE_PAGE = 2 << 20


class HostBuffer:
    """Zeroed anonymous memory, returned to the system when the last view of it is dropped.

    Huge pages make it about 15 times quicker to pin, and spare the CPU's kernels TLB misses.
    """

    def __init__(self, nbytes: int) -> None:
        try:
            pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise BudgetError(
                f"The system refused {nbytes / 2**30:.1f} GiB of RAM ({error}). Pass a lower --ram."
            ) from error
        with contextlib.suppress(OSError, AttributeError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(pages, np.uint8)
        skip = -whole.ctypes.data % HUGE_PAGE
        self.array: NDArray[np.uint8] = whole[skip : skip + nbytes]
        self.address: int = whole.ctypes.data + skip
        self.nbytes = nbytes


def view(address: int, nbytes: int) -> memoryview:
    """Writable access to host memory that the caller keeps alive."""
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")
