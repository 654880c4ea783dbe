"""Reads a model's files on a pool of threads, past the page cache or through it.

Threads with `preadv` reach a disk's limit, and work in containers that block io_uring.
"""

import errno
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from queue import SimpleQueue

from ntransformer.errors import StorageError
from ntransformer.storage.memory import THREAD_PREFIX, view
from ntransformer.storage.reader import Extent

log = logging.getLogger(__name__)

BLOCK = 4096
CHUNK = 4 << 20
THREADS = 16
EARLY_THREADS = 4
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

    def check(self, complete: bool) -> None:
        """Bytes from a file that is being rewritten would give wrong text without any error."""
        if not complete or self._stat() != self._identity:
            raise StorageError(
                f"{self.path} was cut short or changed while in use. Restore it and load it again."
            )

    def failure(self, error: OSError) -> StorageError:
        return StorageError(f"Reading {self.path} failed: {error.strerror}. Check the drive.")

    def close(self) -> None:
        os.close(self.buffered)
        if self.direct is not None:
            os.close(self.direct)


class _Chunks:
    """One thread may wait. It touches no future, since Ctrl-C there can leave a lock held."""

    def __init__(self, futures: list[Future[None]]) -> None:
        self._count = len(futures)
        self._outcomes: list[BaseException | None] = []
        self._changed: SimpleQueue[None] = SimpleQueue()
        for future in futures:
            future.add_done_callback(self._record)

    def wait(self) -> None:
        while len(self._outcomes) < self._count:
            self._changed.get()
        for error in filter(None, self._outcomes):
            raise error

    def _record(self, future: Future[None]) -> None:
        self._outcomes.append(CancelledError() if future.cancelled() else future.exception())
        self._changed.put(None)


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
        self._unfinished: deque[Future[None]] = deque()
        self._pool = ThreadPoolExecutor(THREADS, THREAD_PREFIX + "file")
        self._early_pool = ThreadPoolExecutor(EARLY_THREADS, THREAD_PREFIX + "early")
        self._files: list[OpenFile] = []
        try:
            for path in paths:
                self._files.append(OpenFile(path))
                if self.direct:
                    self._open_direct(self._files[-1])
        except BaseException:
            self.close()
            raise

    def read(self, extents: Sequence[Extent], *, early: bool = False) -> _Chunks:
        pool, futures = self._early_pool if early else self._pool, []
        for extent in extents:
            lead = extent.offset % BLOCK
            for skip in range(-lead, extent.nbytes, CHUNK):
                chunk = (
                    extent.offset + skip,
                    min(CHUNK, extent.nbytes - skip),
                    extent.address + skip,
                )
                futures.append(self._submit(pool, self._files[extent.shard], *chunk))
        return _Chunks(futures)

    def read_small(self, shard: int, offsets: Sequence[int], nbytes: int) -> bytes:
        file = self._files[shard]
        try:
            # Asked for all at once, the drive serves them side by side.
            for offset in offsets[1:]:
                os.posix_fadvise(file.buffered, offset, nbytes, os.POSIX_FADV_WILLNEED)
            data = b"".join(os.pread(file.buffered, nbytes, offset) for offset in offsets)
            file.check(len(data) == len(offsets) * nbytes)
        except OSError as error:
            raise file.failure(error) from error
        return data

    def cancel(self) -> None:
        with self._lock:
            futures = list(self._unfinished)
        wait([future for future in futures if not future.cancel()])

    def close(self) -> None:
        for pool in (self._early_pool, self._pool):
            pool.shutdown(cancel_futures=True)
        while self._files:
            self._files.pop().close()

    def _submit(
        self, pool: ThreadPoolExecutor, file: OpenFile, offset: int, needed: int, address: int
    ) -> Future[None]:
        with self._lock:
            while self._unfinished and self._unfinished[0].done():
                self._unfinished.popleft()
            self._unfinished.append(pool.submit(self._fill, file, offset, needed, address))
            return self._unfinished[-1]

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

    def _fill(self, file: OpenFile, offset: int, needed: int, address: int) -> None:
        buffer = view(address, -(-needed // BLOCK) * BLOCK)
        try:
            if self.direct and file.direct is not None:
                try:
                    return file.check(_read_into(file.direct, buffer, offset, needed))
                except OSError as error:
                    # Some file systems and kinds of memory refuse only at the first real read.
                    if error.errno not in NO_DIRECT_IO:
                        raise
                    self._fall_back(file, error.strerror)
            complete = _read_into(file.buffered, buffer, offset, needed)
            if not self._keep_cached:
                file.advise(offset, len(buffer), "POSIX_FADV_DONTNEED")
            return file.check(complete)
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
