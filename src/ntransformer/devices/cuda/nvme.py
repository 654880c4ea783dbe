"""Launches the kernel that drives an NVMe queue. It is told addresses, and knows no drive."""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import sizeof
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence
from ntransformer.devices.cuda.gpu import STRUCTS, Gpu, Kernel, Launch
from ntransformer.program.memory import align
from ntransformer.storage.memory import view

NVME_READ = Kernel("nvme_read")
PAGE = 4096
MOST_RUNS = STRUCTS.constants["MOST_RUNS"]
STATE_BYTES = align(sizeof(STRUCTS.NvmeState), 128)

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
            self._state = STRUCTS.NvmeState.from_address(state)
            self._state.phase = 1
            self._arguments = STRUCTS.NvmeRead(
                submissions=memory,
                completions=memory + PAGE,
                lists=memory + 2 * PAGE,
                submission_bell=queue.submission_bell + shift,
                completion_bell=queue.completion_bell + shift,
                list_pages=state + STATE_BYTES,
                pages=state + STATE_BYTES + queue.list_pages.nbytes,
                state=state,
                patience=round(patience_seconds * 1e9),
                entries=queue.entries,
                depth=queue.depth,
                most_pages=queue.most_pages,
                blocks_per_page=queue.blocks_per_page,
                space=queue.namespace,
            )
            self._queue = gpu.side_queue()
            cleanup.callback(self._queue.close)
            # Compiles and loads it now, while nothing else runs and on the caller's thread.
            self.start(())[1].wait()
            self._cleanup = cleanup.pop_all()

    def start(self, runs: Sequence[tuple[int, int, int]]) -> tuple[int, Fence]:
        """A run is a block, the ring's page for it and a page count. Returns a serial."""
        arguments = self._arguments
        structs = [STRUCTS.NvmeRun(block=b, page=page, pages=n) for b, page, n in runs if n]
        for first in range(0, max(1, len(structs)), MOST_RUNS):
            arguments.serial += 1
            arguments.runs = (STRUCTS.NvmeRun * MOST_RUNS)(*structs[first : first + MOST_RUNS])
            self._queue.launch([Launch(NVME_READ, (1, 1, 1), 32, SHARED_BYTES, bytes(arguments))])
        return arguments.serial, self._queue.fence()

    def outcome(self) -> Outcome:
        """Final for each launch whose fence has been reached."""
        state = self._state
        failure = Failure(state.failure)
        block = state.block_high << 32 | state.block_low
        return Outcome(state.finished, failure, state.status, block)

    def stop(self) -> None:
        """Launches submit no more, and end once their commands are in. Waits for that."""
        self._state.stop = 1
        self._queue.fence().wait()

    def resume(self) -> None:
        """After `stop`, and only if every command is accounted for."""
        self._state.failure = self._state.stop = 0

    def close(self) -> None:
        self._cleanup.close()
