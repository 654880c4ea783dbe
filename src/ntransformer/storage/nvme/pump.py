"""Keeps a queue full from a thread of the CPU."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from ntransformer.storage.memory import THREAD_PREFIX
from ntransformer.storage.nvme.bus import PAGE, Pages
from ntransformer.storage.nvme.controller import Controller
from ntransformer.storage.reader import Reading

SILENT_SECONDS = 30.0
POLL_SECONDS = 0.0002
"""A full queue lasts a drive three times as long, even with commands of only 128 KiB."""


class Run(NamedTuple):
    """Consecutive blocks of the drive, for consecutive pages of the buffer."""

    block: int
    page: int
    pages: int


class Submitter(Protocol):
    """Whoever writes the commands for one buffer: the CPU here, or a kernel on the GPU."""

    def start(self, runs: Sequence[Run]) -> Reading: ...

    def cancel(self) -> None:
        """Returns once the drive will write no more."""

    def close(self) -> None: ...


class _Job:
    def __init__(self, commands: Iterator[Run], epoch: int) -> None:
        self.commands, self.epoch = commands, epoch
        self.in_flight = 0
        self.error: BaseException | None = None
        self._over = False
        self._signal: SimpleQueue[None] = SimpleQueue()

    def finish(self) -> None:
        self._over = True
        self._signal.put(None)

    def join(self) -> None:
        if not self._over:
            self._signal.get()

    def wait(self) -> None:
        self.join()
        if self.error is not None:
            raise self.error


class Pump:
    def __init__(self, controller: Controller, pages: Pages) -> None:
        self._controller, self._pages = controller, pages
        self._queue = controller.new_queue()
        self._epoch = 0
        self._inbox: SimpleQueue[_Job | None] = SimpleQueue()
        # These belong to the thread. Jobs finish in order, so an empty one waits for all before it.
        self._unsent: deque[_Job] = deque()
        self._unfinished: deque[_Job] = deque()
        self._in_flight: dict[int, tuple[_Job, int]] = {}
        self._free_tags = list(range(self._queue.depth))
        self._thread = threading.Thread(
            target=self._serve, name=THREAD_PREFIX + "nvme", daemon=True
        )
        self._thread.start()

    def start(self, runs: Sequence[Run]) -> _Job:
        job = _Job(self._split(runs), self._epoch)
        self._inbox.put(job)
        return job

    def cancel(self) -> None:
        self._epoch += 1
        if self._thread.is_alive():
            self.start(()).join()

    def close(self) -> None:
        self.cancel()
        self._inbox.put(None)
        self._thread.join()

    def _split(self, runs: Sequence[Run]) -> Iterator[Run]:
        most, block_bytes = self._controller.most_pages, self._controller.drive.block_bytes
        for block, page, pages in runs:
            for skip in range(0, pages, most):
                yield Run(block + skip * PAGE // block_bytes, page + skip, min(most, pages - skip))

    def _serve(self) -> None:
        try:
            self._pump()
        except BaseException as error:
            if self._in_flight:
                self._controller.abandon("was left in mid-read")
            for job in self._unfinished:
                job.error = error
                job.finish()
            while late := self._inbox.get():
                late.error = error
                late.finish()

    def _pump(self) -> None:
        silence = 0.0
        while True:
            while not self._unfinished or not self._inbox.empty():
                if (job := self._inbox.get()) is None:
                    return
                self._unsent.append(job)
                self._unfinished.append(job)
            self._submit()
            if self._reap() or not self._in_flight:
                silence = 0.0
            elif silence > SILENT_SECONDS:
                raise self._controller.abandon(f"was silent for {SILENT_SECONDS:g} s")
            else:
                began = time.monotonic()
                time.sleep(POLL_SECONDS)
                silence += time.monotonic() - began
            while len(self._unfinished) > len(self._unsent) and not self._unfinished[0].in_flight:
                self._unfinished.popleft().finish()

    def _submit(self) -> None:
        controller, free = self._controller, len(self._free_tags)
        while self._unsent and self._free_tags:
            job = self._unsent[0]
            command = next(job.commands, None)
            if command is not None and job.epoch != self._epoch:
                job.error = job.error or CancelledError()
            if command is None or job.error is not None:
                self._unsent.popleft()
                continue
            tag, blocks = (
                self._free_tags.pop(),
                command.pages * PAGE // controller.drive.block_bytes,
            )
            pages = self._pages[command.page : command.page + command.pages]
            self._queue.put_read(tag, controller.namespace, command.block, blocks, pages)
            self._in_flight[tag] = (job, command.block)
            job.in_flight += 1
        if len(self._free_tags) < free:
            self._queue.ring()

    def _reap(self) -> bool:
        free = len(self._free_tags)
        for tag, status in self._queue.reap():
            if tag not in self._in_flight:
                raise self._controller.abandon("completed a command that it was never given")
            job, block = self._in_flight.pop(tag)
            if status:
                job.error = job.error or self._controller.read_error(block, status)
            job.in_flight -= 1
            self._free_tags.append(tag)
        return len(self._free_tags) > free
