"""Lends part of the cache's VRAM to wide passes, and fills it again for the reply."""

from ntransformer.devices.base import BorrowingExecutor, Link
from ntransformer.planning.experts import stage_slots
from ntransformer.planning.frequencies import Frequencies
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.swaps import evict, fill


class Loan:
    """The slots hold two stages and then the scratch. No swap may be under way at any call."""

    def __init__(self, store: Store, link: Link, executor: BorrowingExecutor) -> None:
        self._store, self._link = store, link
        self._slots = next(slots for slots in store.slots if slots.pool.lent)
        self._lent = self._slots.in_vram[: self._slots.pool.lent]
        pools = [slots.pool for slots in store.slots]
        size, count = max(pool.slot_bytes for pool in pools), stage_slots(pools)
        staging = range(self._lent.start, self._lent.start + 2 * count * size, size)
        self.stages = staging[:count], staging[count:]
        executor.borrow_from(staging.stop)
        self.is_out = False
        self.moved_bytes = 0

    def take(self) -> None:
        if self.is_out:
            return
        store, slots, self.is_out = self._store, self._slots, True
        held = store.vram[slots.members]
        going = slots.members[(self._lent.start <= held) & (held < self._lent.stop)]
        left = store.vram[going].tolist()
        evict(store, self._link, slots, going.tolist())
        slots.free_vram += left
        store.publish(self._link).wait()

    def repay(self, frequencies: Frequencies) -> None:
        """With the experts that the end of the prompt has used most."""
        self.moved_bytes += fill(self._store, self._link, self._slots, frequencies)
        self.is_out = False

    def recover(self, frequencies: Frequencies) -> None:
        """After `Store.rebuild`, since a loan may have been only half taken or half repaid."""
        if self.is_out:
            self.repay(frequencies)
