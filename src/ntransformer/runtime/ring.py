"""Hands a ring's slots back and forth between the thread that fills and the one that uses them."""

import threading
from collections.abc import Sequence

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
        self._changed = threading.Condition()
        self._filled: dict[int, Fence] = {}
        self._emptied: dict[int, Fence] = {}
        self._published = 0
        self._released = 0
        self._error: BaseException | None = None

    def claim(self) -> tuple[Slot, Fence | None]:
        """The next slot to fill, and the fence after the last reader of its bytes."""
        with self._changed:
            slot = self._slots[self._published % len(self._slots)]
            previous = self._published - slot.lag
            while self._error is None and previous >= self._released:
                self._changed.wait()
            if self._error is not None:
                raise self._error
            return slot, self._emptied[previous % len(self._slots)] if previous >= 0 else None

    def publish(self, filled: Fence) -> None:
        with self._changed:
            self._filled[self._published] = filled
            self._published += 1
            self._changed.notify_all()

    def take(self) -> tuple[Slot, Fence]:
        """The next slot to use, and the fence after its fill."""
        with self._changed:
            while self._error is None and self._released >= self._published:
                self._changed.wait()
            if self._error is not None:
                raise self._error
            return self._slots[self._released % len(self._slots)], self._filled.pop(self._released)

    def release(self, emptied: Fence) -> None:
        with self._changed:
            self._emptied[self._released % len(self._slots)] = emptied
            self._released += 1
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Raises the first error in every waiter, now and later."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
