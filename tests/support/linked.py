"""The CPU's kernels behind a link, so that a GPU's tiers can be tried quickly and to the bit."""

import ctypes
import threading

from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.devices.cpu.executor import Reached


class Link:
    """Copies take place only at the next fence."""

    def __init__(self):
        self.pinned, self._queued, self._lock = {}, [], threading.Lock()
        self.may_pin = True
        self.before_copy = lambda: None

    def pin(self, address, nbytes):
        if self.may_pin:
            self.pinned[address] = nbytes
        return self.may_pin

    def unpin(self, address):
        del self.pinned[address]

    def reaches(self, address):
        return address in self.pinned

    def copy(self, dst, src, nbytes):
        self.before_copy()
        self._queued.append((dst, src, nbytes))

    copy_back = copy

    def fence(self):
        with self._lock:
            while self._queued:
                ctypes.memmove(*self._queued.pop(0))
        return Reached()

    def wait_for(self, fence):
        fence.wait()


class LinkedCpu(CpuDevice):
    link = None

    def __init__(self):
        super().__init__(1)
        self.link, self.allocated = Link(), 0

    def allocate(self, nbytes):
        """Fresh memory on a GPU is not zeroed."""
        self.allocated += nbytes
        ctypes.memset(address := super().allocate(nbytes), 0xFF, nbytes)
        return address

    def allocate_mapped(self, nbytes):
        return super().allocate(nbytes)
