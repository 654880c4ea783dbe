"""Host memory for checkpoints of recurrent states, which kernels read and write where it lies."""

import mmap
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from ntransformer.devices.cuda.gpu import Gpu
from ntransformer.errors import BudgetError, DeviceError
from ntransformer.program.memory import align
from ntransformer.storage.memory import THREAD_PREFIX, HostBuffer, view

PINNED_AT_LOAD = 64 << 20
"""But one slot at least, which shows whether the system pins at all. Pinning gigabytes takes
seconds, and a short run needs few of them, so the others are pinned when they are first used."""

SLOTS_AHEAD = 4
"""Pinning must first fault the pages in, so a thread does that for the slots that come next:
so many more than the last pass took."""


class Checkpoints:
    def __init__(self, gpu: Gpu, slots: range, slot_bytes: int) -> None:
        self._gpu, self._slot_bytes = gpu, slot_bytes
        self._stride = align(max(1, slot_bytes), mmap.PAGESIZE)
        self._memory = HostBuffer(len(slots) * self._stride)
        self._pinned: dict[int, int] = {}
        self._faulter = ThreadPoolExecutor(1, THREAD_PREFIX + "checkpoints")
        self._faulted: dict[int, Future[None] | None] = {}
        self.slots = slots
        """Fewer than were asked for, if the system refused some at load."""
        for slot in slots[: max(1, PINNED_AT_LOAD // self._stride)]:
            if not self._pin(slot):
                self.slots = range(slots.start, slot)
                break
        self._fault_from(slots.start + len(self._pinned), SLOTS_AHEAD)

    def on_host(self, slot: int) -> memoryview:
        return view(self._take(slot), self._slot_bytes)

    def on_device(self, slots: Collection[int]) -> dict[int, int]:
        """The slots' addresses, which hold for all work that is queued before the next call."""
        for slot in slots:
            while slot not in self._pinned and not self._pin(slot):
                spare = next((each for each in self._pinned if each not in slots), None)
                if spare is None:
                    raise BudgetError(
                        "The system refused to pin RAM for a checkpoint of the recurrent state. "
                        "Pass a lower --ram."
                    )
                self._gpu.synchronize()
                self._unpin(spare)
            self._fault_from(slot + 1, len(slots) + SLOTS_AHEAD)
        return {slot: self._pinned[slot] for slot in slots}

    def close(self) -> None:
        self._faulter.shutdown(cancel_futures=True)
        for slot in list(self._pinned):
            self._unpin(slot)

    def _address(self, slot: int) -> int:
        return self._memory.address + self.slots.index(slot) * self._stride

    def _fault_from(self, first: int, count: int) -> None:
        for slot in range(first, min(first + count, self.slots.stop)):
            if slot not in self._faulted:
                pages = self._memory.array.reshape(-1, self._stride)[self.slots.index(slot)]
                self._faulted[slot] = self._faulter.submit(pages.fill, 0)

    def _take(self, slot: int) -> int:
        """The slot's address, once the thread is sure to leave it alone."""
        if (faulting := self._faulted.get(slot)) and not faulting.cancel():
            faulting.result()
        self._faulted[slot] = None
        return self._address(slot)

    def _pin(self, slot: int) -> bool:
        try:
            self._pinned[slot] = self._gpu.map_host(self._take(slot), self._stride, mmio=False)
        except (BudgetError, DeviceError):
            return False
        return True

    def _unpin(self, slot: int) -> None:
        del self._pinned[slot]
        self._gpu.unmap_host(self._take(slot))
