"""Threads that read chunks of files in order. A direct read that succeeds takes no Python."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from ctypes import c_bool, c_int, c_int64, c_void_p
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ntransformer.errors import StorageError
from ntransformer.storage.memory import THREAD_PREFIX

LIBRARY = Path(__file__).with_name("libread_queue.so")

PATIENCE_NANOSECONDS = 100_000_000
"""Of one wait, since Python sees Ctrl-C only between two native calls."""

NOT_DIRECT = -1


class Chunk(NamedTuple):
    """It starts on a block, and is read to the end of the block that has its last needed byte."""

    descriptor: int
    """Opened with O_DIRECT, or `NOT_DIRECT`."""
    offset: int
    needed: int
    address: int


Rest = Callable[[int, int], None]
"""Given a chunk's index and the errno of its direct read, if any, reads it or raises."""


class Job:
    """A `Reading`. `check` raises if what has been read cannot be trusted."""

    def __init__(
        self, queue: object, chunks: Sequence[Chunk], rest: Rest, check: Callable[[], None]
    ) -> None:
        self._queue, self._check, self.rest = queue, check, rest
        self.handle = _room_for("job")()
        self.chunks = (c_int64 * (len(Chunk._fields) * len(chunks)))(*chain(*chunks))
        self.error: BaseException | None = None

    def wait(self) -> None:
        self.settle()
        if self.error is not None:
            raise self.error
        self._check()

    def has_ended(self, nanoseconds: int = 0) -> bool:
        return bool(_library().nt_reads_wait(self._queue, self.handle, nanoseconds))

    def settle(self) -> None:
        while not self.has_ended(PATIENCE_NANOSECONDS):
            pass

    def cancel(self) -> None:
        if not self.has_ended():
            self.error = self.error or CancelledError()
            _library().nt_reads_drop(self._queue, self.handle)


class ReadQueue:
    """Early jobs take at most `most_early` of the threads, and only those that no other wants."""

    def __init__(self, threads: int, most_early: int) -> None:
        self._handle, self._lock = _room_for("queue")(), threading.Lock()
        _library().nt_reads_open(self._handle, most_early)
        self._jobs: dict[int, Job] = {}
        """Those that may not have ended, by their addresses and from the oldest on."""
        self._threads = [
            threading.Thread(target=self._serve, name=THREAD_PREFIX + "file", daemon=True)
            for _ in range(threads)
        ]
        self._unstarted = iter(self._threads)

    def submit(
        self, chunks: Sequence[Chunk], rest: Rest, check: Callable[[], None], *, early: bool
    ) -> Job:
        job, jobs = Job(self._handle, chunks, rest, check), self._jobs
        with self._lock:
            for thread in islice(self._unstarted, len(chunks)):
                thread.start()
            while jobs and jobs[oldest := next(iter(jobs))].has_ended():
                del jobs[oldest]
            jobs[ctypes.addressof(job.handle)] = job
            arguments = job.handle, job.chunks, len(chunks), early
            if not _library().nt_reads_submit(self._handle, *arguments):
                raise StorageError("The model's files have been closed. Load it again.")
        return job

    def cancel(self) -> None:
        """Drops what is queued, and returns once nothing more will be written to memory."""
        with self._lock:
            jobs = list(self._jobs.values())
        # From the back, or the threads would go on to the next as each is dropped.
        for job in reversed(jobs):
            job.cancel()
        for job in jobs:
            job.settle()

    def close(self) -> None:
        _library().nt_reads_close(self._handle)
        self.cancel()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _serve(self) -> None:
        turn = (c_int64 * 3)()
        while _library().nt_reads_serve(self._handle, turn):
            address, index, errno = turn
            job = self._jobs[address]
            try:
                job.rest(index, errno)
            except BaseException as error:
                job.error = job.error or error


@functools.cache
def _room_for(struct: str) -> type[ctypes.Array[c_int64]]:
    return c_int64 * -(-c_int.in_dll(_library(), f"nt_reads_{struct}_bytes").value // 8)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise StorageError(
            f"The reader of files cannot be loaded ({error}). Install the package again with gcc "
            "or clang at hand, or run `python setup.py build_ext --inplace` in a checkout."
        ) from error
    for name, result, arguments in (
        ("open", None, [c_int]),
        ("submit", c_bool, [c_void_p, c_void_p, c_int, c_bool]),
        ("serve", c_bool, [c_void_p]),
        ("wait", c_bool, [c_void_p, c_int]),
        ("drop", None, [c_void_p]),
        ("close", None, []),
    ):
        function = getattr(library, f"nt_reads_{name}")
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    return library
