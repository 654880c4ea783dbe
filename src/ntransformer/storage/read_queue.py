"""Threads that read chunks of files in order. A direct read that succeeds takes no Python."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from ctypes import c_bool, c_int, c_int64, c_void_p
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ntransformer.errors import StorageError
from ntransformer.storage.memory import THREAD_PREFIX

LIBRARY = Path(__file__).with_name("libread_queue.so")

PATIENCE_NANOSECONDS = 100_000_000
"""Of one wait, since Python sees Ctrl-C only between two native calls."""

NOT_DIRECT = -1
UNDER_WAY, READ, DROPPED = range(3)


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
        self.is_submitted = False

    def wait(self) -> None:
        if self.settle() == DROPPED:
            raise CancelledError
        if self.error is not None:
            raise self.error
        self._check()

    def state(self, nanoseconds: int = 0) -> int:
        return int(_library().nt_reads_wait(self._queue, self.handle, nanoseconds))

    def settle(self) -> int:
        while (state := self.state(PATIENCE_NANOSECONDS)) == UNDER_WAY:
            pass
        return state


class ReadQueue:
    """Early jobs take at most `most_early` of the threads, and only those that no other wants.

    Any thread may submit or cancel. It takes no lock for that, since Ctrl-C can leave one held.
    """

    def __init__(self, threads: int, most_early: int) -> None:
        self._handle, self._most_threads, self._prune_at = _room_for("queue")(), threads, 0
        _library().nt_reads_open(self._handle, most_early)
        self._jobs: dict[int, Job] = {}
        """Those that may not have ended, by their addresses and from the oldest on."""
        self._threads: list[threading.Thread] = []

    def submit(
        self, chunks: Sequence[Chunk], rest: Rest, check: Callable[[], None], *, early: bool
    ) -> Job:
        job, jobs = Job(self._handle, chunks, rest, check), self._jobs
        for _ in range(min(len(chunks), self._most_threads - len(self._threads))):
            thread = threading.Thread(target=self._serve, name=THREAD_PREFIX + "file", daemon=True)
            thread.start()
            self._threads.append(thread)
        if len(jobs) >= self._prune_at:
            for address, old in jobs.copy().items():
                if old.is_submitted and old.state() != UNDER_WAY:
                    jobs.pop(address, None)
            self._prune_at = 2 * len(jobs)
        jobs[ctypes.addressof(job.handle)] = job
        if not _library().nt_reads_submit(self._handle, job.handle, job.chunks, len(chunks), early):
            raise StorageError("The model's files have been closed. Load it again.")
        job.is_submitted = True
        return job

    def cancel(self) -> None:
        """Drops what is queued, and returns once nothing more will be written to memory."""
        jobs = list(self._jobs.copy().values())
        # From the back, or the threads would go on to the next as each is dropped.
        for job in reversed(jobs):
            _library().nt_reads_drop(self._handle, job.handle)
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
        ("wait", c_int, [c_void_p, c_int]),
        ("drop", None, [c_void_p]),
        ("close", None, []),
    ):
        function = getattr(library, f"nt_reads_{name}")
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    return library
