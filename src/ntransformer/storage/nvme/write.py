"""Copies a model to a spare drive, through the kernel's own driver, and reads it back."""

import contextlib
import fcntl
import os
import stat
from pathlib import Path

from ntransformer.errors import StorageError
from ntransformer.progress import Progress
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.bus import PAGE
from ntransformer.storage.nvme.guards import Disk, spare_disk
from ntransformer.storage.nvme.raw_copy import PIECE, RawCopy

REREAD_PARTITIONS = 0x125F


def write_copy(disk: Disk, copy: RawCopy, cache: Path, progress: Progress) -> None:
    """`disk` is what the user agreed to, perhaps a while ago, so it is checked once more."""
    if spare_disk(disk.device) != disk:
        raise StorageError("The drive changed while you were asked. Nothing was written.")
    target = disk.volumes[0]
    try:
        # Exclusive, so that nothing can mount it meanwhile. Direct, so that no cache is compared.
        descriptor = os.open(target.node, os.O_RDWR | os.O_EXCL | os.O_DIRECT)
        try:
            node = os.fstat(descriptor)
            number = f"{os.major(node.st_rdev)}:{os.minor(node.st_rdev)}"
            if not stat.S_ISBLK(node.st_mode) or number != target.number:
                raise StorageError(f"{target.node} is not that drive's disk. Nothing was written.")
            copy.forget(cache)
            _transfer(descriptor, disk.drive.block_bytes, copy, cache, progress)
            with contextlib.suppress(OSError):
                fcntl.ioctl(descriptor, REREAD_PARTITIONS)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise StorageError(
            f"Copying to {target.node} failed: {error.strerror}. Check the drive, and write again."
        ) from error


def _transfer(
    descriptor: int, block_bytes: int, copy: RawCopy, cache: Path, progress: Progress
) -> None:
    buffer = HostBuffer(PIECE).array

    def pages(nbytes: int) -> memoryview:
        return buffer[: -(-nbytes // PAGE) * PAGE].data

    def fetch(block: int, nbytes: int) -> bytes:
        count = os.preadv(descriptor, [pages(nbytes)], block * block_bytes)
        return buffer[: min(count, nbytes)].tobytes()

    done = 0
    for shard, offset, data in copy.pieces():
        progress("write", done, copy.nbytes)
        padded = pages(len(data))
        padded[:] = data.ljust(len(padded), b"\0")
        os.pwrite(descriptor, padded, copy.block(shard, offset) * block_bytes)
        done += len(data)
    os.fsync(descriptor)
    progress("write", copy.nbytes, copy.nbytes)
    copy.verify(fetch, cache, progress)
