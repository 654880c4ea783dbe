"""The threads that keep the rings full: disk to RAM, and RAM or the disk to VRAM.

They follow the schedule round and round and know nothing of steps, so the next pass loads while
this one samples.
"""

import threading
from collections.abc import Callable, Collection

from ntransformer.devices.base import Executor, Link
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import pack
from ntransformer.planning.schedule import Schedule
from ntransformer.program.ops import Program, matrices
from ntransformer.runtime.ring import Ring, RingClosedError
from ntransformer.runtime.weights import Weights, extents
from ntransformer.storage.memory import THREAD_PREFIX
from ntransformer.storage.reader import Reader


class Stream:
    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        weights: Weights,
        reader: Reader,
        link: Link | None,
        executor: Executor,
    ) -> None:
        self._ops, self._weights = program.ops, weights
        self._reader, self._link, self._executor = reader, link, executor
        self._disk, self._device = Ring(schedule.disk), Ring(schedule.link)
        self._nearest = self._disk if link is None else self._device
        self._schedule = schedule
        self._threads: list[threading.Thread] = []
        self._lap = -1
        self._left_out: tuple[int, Collection[int]] = (-1, ())
        self.spared_bytes = 0
        """Of this pass, what never came into the device's ring because it was left out in time."""

    def start(self) -> None:
        if self._schedule.disk and not self._weights.landing:
            self._start("read", self._read_next)
        if (link := self._link) is not None and self._schedule.link:
            self._start("copy", lambda: self._copy_next(link))

    def begin_pass(self) -> None:
        self._lap += 1
        self.spared_bytes = 0

    def leave_out(self, ops: Collection[int]) -> None:
        """This pass will not run these ops. Their slots still go round in order, but empty."""
        self._left_out = (self._lap, ops)

    def wait_for_slot(self) -> None:
        """Work submitted to the executor next finds the next streamed op's weights in place."""
        slot, filled = self._nearest.take()
        # A device's queue cannot wait for a read.
        if self._link is None or slot.op in self._weights.landing:
            filled.wait()
        else:
            self._executor.wait_for(filled)

    def release_slot(self) -> None:
        self._nearest.release(self._executor.fence())

    def stop(self) -> None:
        """Returns once nothing reads or writes either ring. If interrupted, call it again."""
        self._fail(RingClosedError())
        # The first cancel frees a thread that waits for the disk; the second catches late reads.
        self._reader.cancel()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        self._reader.cancel()
        for queue in (self._link, self._executor):
            if queue is not None:
                queue.fence().wait()

    def _start(self, name: str, transfer_next: Callable[[], None]) -> None:
        def pump() -> None:
            try:
                while True:
                    transfer_next()
            except BaseException as error:
                self._fail(error)

        self._threads.append(threading.Thread(target=pump, name=THREAD_PREFIX + name, daemon=True))
        self._threads[-1].start()

    def _fail(self, error: BaseException) -> None:
        self._disk.fail(error)
        self._device.fail(error)

    def _wanted(self, ring: Ring, op: int) -> tuple[Tensor, ...]:
        lap, left_out = self._left_out
        if op not in left_out or ring.lap != lap:
            return matrices(self._ops[op])
        if ring is self._nearest:
            self.spared_bytes += sum(tensor.nbytes for tensor in matrices(self._ops[op]))
        return ()

    def _read_next(self) -> None:
        slot, emptied = self._disk.claim()
        if emptied is not None:
            emptied.wait()
        tensors = self._wanted(self._disk, slot.op)
        targets = pack(tensors, self._weights.disk_ring + slot.offset, on_host=True)
        self._disk.publish(self._reader.read(extents(tensors, targets)))

    def _copy_next(self, link: Link) -> None:
        slot, emptied = self._device.claim()
        targets = self._weights.in_slot(slot)
        if slot.op in self._weights.landing:
            if emptied is not None:
                emptied.wait()
            wanted = self._wanted(self._device, slot.op)
            self._device.publish(self._reader.read(extents(wanted, targets)))
            return
        tensors = matrices(self._ops[slot.op])
        sources = self._weights.on_host
        from_disk = tensors[0].name not in sources
        if from_disk:
            staged, filled = self._disk.take()
            filled.wait()
            sources = pack(tensors, self._weights.disk_ring + staged.offset, on_host=True)
        if emptied is not None:
            link.wait_for(emptied)
        for tensor in self._wanted(self._device, slot.op):
            link.copy(targets[tensor.name], sources[tensor.name], tensor.nbytes)
        copied = link.fence()
        if from_disk:
            self._disk.release(copied)
        self._device.publish(copied)
