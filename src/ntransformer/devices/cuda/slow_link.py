"""A link that is held to a lower rate, so that a benchmark can stand in for another machine."""

import threading

from ntransformer.devices.base import Fence
from ntransformer.devices.cuda.gpu import CopyQueue


class SlowLink:
    """Copies run at the `real` rate, and the queue then pauses for the time that they still owe.

    Nothing sees a copy but through a fence, so the pause comes before the next fence. A pause takes
    `overhead` seconds more than it is asked for, and a smaller debt than that is carried on.
    """

    def __init__(self, queue: CopyQueue, rate: float, real: float, overhead: float) -> None:
        self.rate, self._queue, self._overhead = rate, queue, overhead
        self._owed_per_byte, self._owed = 1 / rate - 1 / real, 0.0
        self._lock = threading.Lock()

    def pin(self, address: int, nbytes: int) -> bool:
        return self._queue.pin(address, nbytes)

    def unpin(self, address: int) -> None:
        self._queue.unpin(address)

    def reaches(self, address: int) -> bool:
        return self._queue.reaches(address)

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        with self._lock:
            self._queue.copy(dst, src, nbytes)
            self._owed += nbytes * self._owed_per_byte

    def copy_back(self, dst: int, src: int, nbytes: int) -> None:
        with self._lock:
            self._queue.copy_back(dst, src, nbytes)
            self._owed += nbytes * self._owed_per_byte

    def fence(self) -> Fence:
        self._pay()
        return self._queue.fence()

    def wait_for(self, fence: Fence) -> None:
        self._pay()
        self._queue.wait_for(fence)

    def _pay(self) -> None:
        with self._lock:
            if self._owed > self._overhead:
                self._queue.pause(self._owed - self._overhead)
                self._owed = 0.0
