"""Hands a ring's slots back and forth between the thread that fills and the one that uses them."""

from collections.abc import Sequence
from queue import SimpleQueue

from ntransformer.devices.base import Fence
from ntransformer.planning.schedule import Slot


class RingClosedError(Exception):
    """Tells a waiter that the stream is being stopped."""


class Ring:
    """Transfers are numbered on from pass to pass, and each side takes them in order.

    The two sides exchange fences, not finished work: a slot is published when its fill has been
    submitted, and released when its reader has. Whoever receives the fence must wait for it, or
    make a queue wait, before touching the slot. So both sides can run ahead of their devices.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        # Not a Condition, which is Python code: Ctrl-C in the middle of it leaves its lock held.
        self._filled: SimpleQueue[Fence | None] = SimpleQueue()
        self._emptied: SimpleQueue[Fence | None] = SimpleQueue()
        self._error: BaseException | None = None
        self._taken = 0
        # These belong to the side that fills.
        self._published = 0
        self._released = 0
        self._last_readers: dict[int, Fence] = {}

    @property
    def lap(self) -> int:
        """The pass that the side that fills has got to."""
        return self._published // len(self._slots)

    def claim(self) -> tuple[Slot, Fence | None]:
        """The next slot to fill, and the fence after the last reader of its bytes."""
        count = len(self._slots)
        slot = self._slots[self._published % count]
        previous = self._published - slot.lag
        while self._released <= previous:
            self._last_readers[self._released % count] = self._receive(self._emptied)
            self._released += 1
        self._check()
        return slot, self._last_readers[previous % count] if previous >= 0 else None

    def publish(self, filled: Fence) -> None:
        self._published += 1
        self._filled.put(filled)

    def take(self) -> tuple[Slot, Fence]:
        """The next slot to use, and the fence after its fill."""
        slot = self._slots[self._taken % len(self._slots)]
        self._taken += 1
        return slot, self._receive(self._filled)

    def release(self, emptied: Fence) -> None:
        self._emptied.put(emptied)

    def fail(self, error: BaseException) -> None:
        """Raises the first error in every waiter, now and later."""
        self._error = self._error or error
        self._filled.put(None)
        self._emptied.put(None)

    def _receive(self, fences: SimpleQueue[Fence | None]) -> Fence:
        while True:
            self._check()
            if (fence := fences.get()) is not None:
                return fence

    def _check(self) -> None:
        if self._error is not None:
            raise self._error
