"""Lends part of the cache's VRAM to wide passes. `Swaps` fills it again behind the reply."""

from ntransformer.devices.base import BorrowingExecutor, Link
from ntransformer.planning.experts import stage_slots
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.swaps import evict


class Loan:
    """The slots hold two stages and then the scratch."""

    def __init__(self, store: Store, link: Link, executor: BorrowingExecutor) -> None:
        self._store, self._link = store, link
        self._slots = next(slots for slots in store.slots if slots.pool.lent)
        pools, start = [slots.pool for slots in store.slots], self._slots.lent.start
        size, count = max(pool.slot_bytes for pool in pools), stage_slots(pools)
        staging = range(start, start + 2 * count * size, size)
        self.stages = staging[:count], staging[count:]
        executor.borrow_from(staging.stop)

    def take(self) -> None:
        """While no swap is under way. It copies nothing, as RAM has those experts too."""
        store, slots = self._store, self._slots
        if going := store.held_twice(slots).tolist():
            left = store.vram[going].tolist()
            evict(store, self._link, slots, going)
            slots.free_vram += left
            store.publish(self._link).wait()
