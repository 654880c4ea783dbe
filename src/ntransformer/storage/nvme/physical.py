"""Physical addresses of our memory, for a drive that no IOMMU stands in front of.

`mlock` is not enough: the kernel may still move a locked page, and frees it before it closes a
killed process's device. A buffer registered with io_uring stays put until that file is closed.
"""

import ctypes
import os
import struct

import numpy as np

from ntransformer.errors import StorageError
from ntransformer.storage.nvme.bus import PAGE, Pages

IO_URING_SETUP, IO_URING_REGISTER, REGISTER_BUFFERS = 425, 427, 0
PARAMETER_BYTES = 120
MOST_BUFFER_BYTES = 1 << 30
PRESENT_BIT, FRAME_MASK = 63, (1 << 55) - 1


class PinnedPages:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._holders: dict[int, int] = {}

    def pin(self, address: int, nbytes: int) -> Pages:
        holder = self._call(IO_URING_SETUP, 1, ctypes.create_string_buffer(PARAMETER_BYTES))
        self._holders[address] = holder
        pieces = [
            struct.pack("2Q", address + skip, min(MOST_BUFFER_BYTES, nbytes - skip))
            for skip in range(0, nbytes, MOST_BUFFER_BYTES)
        ]
        self._call(IO_URING_REGISTER, holder, REGISTER_BUFFERS, b"".join(pieces), len(pieces))
        return _frames(address, nbytes)

    def unpin(self, address: int) -> None:
        os.close(self._holders.pop(address))

    def close(self) -> None:
        for address in list(self._holders):
            self.unpin(address)

    def _call(self, *arguments: object) -> int:
        wide = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
        result = int(self._libc.syscall(*wide))
        if result < 0:
            raise StorageError(
                f"Cannot pin memory through io_uring: {os.strerror(ctypes.get_errno())}. Without "
                "an IOMMU that is needed: run as root, with kernel.io_uring_disabled below 2."
            )
        return result


def _frames(address: int, nbytes: int) -> Pages:
    descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
    try:
        table = os.pread(descriptor, nbytes // PAGE * 8, address // PAGE * 8)
    finally:
        os.close(descriptor)
    entries = np.frombuffer(table, np.uint64)
    frames = entries & np.uint64(FRAME_MASK)
    # The kernel shows zeros to anyone but root, and the drive would write to page 0.
    if len(frames) != nbytes // PAGE or not (frames.all() and (entries >> PRESENT_BIT).all()):
        raise StorageError("The kernel hides physical addresses from this user. Run as root.")
    return frames * np.uint64(PAGE)
