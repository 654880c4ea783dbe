"""Launches the kernel that drives an NVMe queue. It is told addresses, and knows no drive."""

import struct
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence
from ntransformer.devices.cuda.gpu import Gpu, Kernel, Launch
from ntransformer.storage.memory import view

NVME_READ = Kernel("nvme_read")
PAGE = 4096
MOST_RUNS = 8
FIXED, RUN = struct.Struct("<9Q6I"), struct.Struct("<Q2I")
STATE_BYTES = 128
TAIL, HEAD, PHASE, STOP, FINISHED, FAILURE, STATUS, BLOCK_LOW, BLOCK_HIGH = range(9)

SHARED_BYTES = 16
"""Unused. With any, the kernel gets the same split of shared memory and L1 as the others, so they
can run beside it on its multiprocessor."""


class Failure(IntEnum):
    NONE = 0
    CANCELLED = 1
    READ_ERROR = 2
    SILENT = 3
    UNKNOWN_TAG = 4


class Outcome(NamedTuple):
    finished: int
    """The serial of the last launch that read all it should."""
    failure: Failure
    status: int
    block: int


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueLayout:
    memory: range
    """Host addresses: a page of submissions, a page of completions, then the lists."""
    list_pages: NDArray[np.uint64]
    submission_bell: int
    completion_bell: int
    bells_are_mmio: bool
    entries: int
    depth: int
    most_pages: int
    blocks_per_page: int
    namespace: int


class NvmeKernel:
    """For a queue that has not been used yet. One thread at a time may call it."""

    def __init__(
        self, gpu: Gpu, queue: QueueLayout, pages: NDArray[np.uint64], patience_seconds: float
    ) -> None:
        with ExitStack() as cleanup:

            def mapped(address: int, nbytes: int, mmio: bool) -> int:
                seen_at = gpu.map_host(address, nbytes, mmio=mmio)
                cleanup.callback(gpu.unmap_host, address)
                return seen_at

            memory = mapped(queue.memory.start, len(queue.memory), False)
            # Only the doorbells' pages: the registers that reset the drive stay out of reach.
            first = queue.submission_bell // PAGE * PAGE
            span = queue.completion_bell // PAGE * PAGE + PAGE - first
            shift = mapped(first, span, queue.bells_are_mmio) - first

            tables = np.concatenate([queue.list_pages, pages]).tobytes()
            state = gpu.allocate_mapped(STATE_BYTES + len(tables))
            cleanup.callback(gpu.free, state)
            view(state, STATE_BYTES + len(tables))[:] = bytes(STATE_BYTES) + tables
            self._state = view(state, STATE_BYTES).cast("I")
            self._state[PHASE] = 1
            self._fixed = (
                *(memory, memory + PAGE, memory + 2 * PAGE),
                *(queue.submission_bell + shift, queue.completion_bell + shift),
                *(state + STATE_BYTES, state + STATE_BYTES + queue.list_pages.nbytes, state),
                round(patience_seconds * 1e9),
                *(queue.entries, queue.depth, queue.most_pages, queue.blocks_per_page),
                queue.namespace,
            )
            self._serial = 0
            self._queue = gpu.side_queue()
            cleanup.callback(self._queue.close)
            # Compiles and loads it now, while nothing else runs and on the caller's thread.
            self.start(())[1].wait()
            self._cleanup = cleanup.pop_all()

    def start(self, runs: Sequence[tuple[int, int, int]]) -> tuple[int, Fence]:
        """A run is a block, the ring's page for it and a page count. Returns a serial."""
        packed = [RUN.pack(*run) for run in runs if run[2]]
        for first in range(0, max(1, len(packed)), MOST_RUNS):
            self._serial += 1
            some = b"".join(packed[first : first + MOST_RUNS]).ljust(MOST_RUNS * RUN.size, b"\0")
            arguments = FIXED.pack(*self._fixed, self._serial) + some
            self._queue.launch([Launch(NVME_READ, (1, 1, 1), 32, SHARED_BYTES, arguments)])
        return self._serial, self._queue.fence()

    def outcome(self) -> Outcome:
        """Final for each launch whose fence has been reached."""
        state = self._state
        failure = Failure(state[FAILURE])
        block = state[BLOCK_HIGH] << 32 | state[BLOCK_LOW]
        return Outcome(state[FINISHED], failure, state[STATUS], block)

    def stop(self) -> None:
        """Launches submit no more, and end once their commands are in. Waits for that."""
        self._state[STOP] = 1
        self._queue.fence().wait()

    def resume(self) -> None:
        """After `stop`, and only if every command is accounted for."""
        self._state[FAILURE] = self._state[STOP] = 0

    def close(self) -> None:
        self._cleanup.close()
