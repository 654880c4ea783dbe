"""Reads a model's files on a pool of threads, past the page cache or through it.

Threads that block reach a disk's limit, and work in containers that block io_uring.
"""

import errno
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from ntransformer.errors import StorageError
from ntransformer.storage.memory import view
from ntransformer.storage.read_queue import NOT_DIRECT, Chunk, Job, ReadQueue
from ntransformer.storage.reader import Extent

log = logging.getLogger(__name__)

BLOCK = 4096
CHUNK = 4 << 20
THREADS = 16
EARLY_THREADS = 6
"""Many reads at once all end together, and the disk then idles until the next are known."""

NO_DIRECT_IO = (errno.EINVAL, errno.EFAULT, errno.ENOTSUP, errno.ENOSYS)


class OpenFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.buffered = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise StorageError(f"Cannot open {path}: {error.strerror}.") from error
        self.direct: int | None = None
        self._identity = self._stat()
        # Our own reads are large and parallel; readahead would only cache what nobody asked for.
        self.advise(0, 0, "POSIX_FADV_RANDOM")

    def _stat(self) -> tuple[int, int]:
        status = os.fstat(self.buffered)
        return status.st_size, status.st_mtime_ns

    def advise(self, offset: int, nbytes: int, advice: str) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.buffered, offset, nbytes, getattr(os, advice))

    def check(self) -> None:
        """Bytes from a file that is being rewritten would give wrong text without any error."""
        try:
            if self._stat() != self._identity:
                raise self.changed()
        except OSError as error:
            raise self.failure(error) from error

    def changed(self) -> StorageError:
        return StorageError(
            f"{self.path} was cut short or changed while in use. Restore it and load it again."
        )

    def failure(self, error: OSError) -> StorageError:
        return StorageError(f"Reading {self.path} failed: {error.strerror}. Check the drive.")

    def close(self) -> None:
        os.close(self.buffered)
        if self.direct is not None:
            os.close(self.direct)


class FileReader:
    """`direct` asks for O_DIRECT, and falls back where that fails.

    Unless `keep_cached`, buffered reads drop their pages again, so that the page cache does not
    become a tier outside the RAM budget. `quiet` leaves out the warning on falling back.
    """

    def __init__(
        self, paths: Sequence[Path], *, direct: bool, keep_cached: bool = False, quiet: bool = False
    ) -> None:
        self.direct = direct
        self._keep_cached, self._quiet = keep_cached, quiet
        self._lock = threading.Lock()
        self._queue = ReadQueue(THREADS, EARLY_THREADS)
        self._files: list[OpenFile] = []
        try:
            for path in paths:
                self._files.append(OpenFile(path))
                if self.direct:
                    self._open_direct(self._files[-1])
        except BaseException:
            self.close()
            raise

    def read(self, extents: Sequence[Extent], *, early: bool = False) -> Job:
        files, chunks = [], []
        for extent in extents:
            file = self._files[extent.shard]
            descriptor = self._descriptor(file, extent.address)
            for skip in range(-(extent.offset % BLOCK), extent.nbytes, CHUNK):
                needed = min(CHUNK, extent.nbytes - skip)
                chunks.append(
                    Chunk(descriptor, extent.offset + skip, needed, extent.address + skip)
                )
                files.append(file)

        def check() -> None:
            for file in set(files):
                file.check()

        def rest(index: int, error: int) -> None:
            self._fill(files[index], chunks[index], error)

        return self._queue.submit(chunks, rest, check, early=early)

    def read_small(self, shard: int, offsets: Sequence[int], nbytes: int) -> bytes:
        file = self._files[shard]
        try:
            # Asked for all at once, the drive serves them side by side.
            for offset in offsets[1:]:
                os.posix_fadvise(file.buffered, offset, nbytes, os.POSIX_FADV_WILLNEED)
            data = b"".join(os.pread(file.buffered, nbytes, offset) for offset in offsets)
        except OSError as error:
            raise file.failure(error) from error
        if len(data) < len(offsets) * nbytes:
            raise file.changed()
        file.check()
        return data

    def cancel(self) -> None:
        self._queue.cancel()

    def close(self) -> None:
        self._queue.close()
        while self._files:
            self._files.pop().close()

    def _open_direct(self, file: OpenFile) -> None:
        if not hasattr(os, "O_DIRECT"):
            self._fall_back(file, "this system has none")
            return
        try:
            file.direct = os.open(file.path, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            self._fall_back(file, error.strerror)

    def _fall_back(self, file: OpenFile, reason: str | None) -> None:
        with self._lock:
            was_direct, self.direct = self.direct, False
        if was_direct and not self._quiet:
            log.warning("No direct reads from %s (%s); using buffered reads.", file.path, reason)

    def _descriptor(self, file: OpenFile, address: int) -> int:
        return file.direct if self.direct and file.direct is not None else NOT_DIRECT

    def _fill(self, file: OpenFile, chunk: Chunk, code: int) -> None:
        """What the queue has not read directly. `code` is the errno, if it has tried."""
        buffer = view(chunk.address, -(-chunk.needed // BLOCK) * BLOCK)
        try:
            if code in NO_DIRECT_IO:
                # Some file systems and kinds of memory refuse only at the first real read.
                self._fall_back(file, os.strerror(code))
            elif code:
                raise OSError(code, os.strerror(code))
            elif chunk.descriptor != NOT_DIRECT:
                raise file.changed()
            complete = _read_into(file.buffered, buffer, chunk.offset, chunk.needed)
            if not self._keep_cached:
                file.advise(chunk.offset, len(buffer), "POSIX_FADV_DONTNEED")
            if not complete:
                raise file.changed()
        except OSError as error:
            raise file.failure(error) from error


def _read_into(descriptor: int, buffer: memoryview, offset: int, needed: int) -> bool:
    done = 0
    while done < needed:
        count = os.preadv(descriptor, [buffer[done:]], offset + done)
        if count == 0:
            return False
        done += count
    return True
