"""Reads experts from the disk into spare slots of RAM, and keeps those that have earned it."""

from collections.abc import Collection, Iterable

from ntransformer.devices.base import Fence
from ntransformer.runtime.experts.store import Store
from ntransformer.storage.reader import Extent, Reader, Reading


class Arrivals:
    def __init__(self, store: Store, reader: Reader) -> None:
        self._store, self._reader = store, reader
        self._under_way: dict[int, tuple[int, Reading]] = {}
        self.read_bytes = 0

    def __contains__(self, number: int) -> bool:
        return number in self._under_way

    def request(self, numbers: Iterable[int], *, early: bool = False) -> None:
        """Starts reading them in order, as far as there are slots."""
        store = self._store
        for number in numbers:
            if number in self._under_way:
                continue
            slots = store.slots_of(number)
            if not slots.free_ram:
                return
            slot = slots.take_ram()
            targets = zip(store.matrices(number), store.in_ram(number, slot).tolist(), strict=True)
            extents = [Extent(t.shard, t.offset, t.nbytes, address) for t, address in targets]
            self._under_way[number] = slot, self._reader.read(extents, early=early)
            self.read_bytes += slots.pool.expert_bytes

    def wait(self, number: int) -> int:
        """Returns the slot."""
        slot, reading = self._under_way[number]
        reading.wait()
        return slot

    def dismiss(self, number: int, replaced: int | None, busy: Fence | None) -> None:
        """The expert stays in place of another, or goes. `busy` follows all readers of either."""
        store, (slot, _) = self._store, self._under_way.pop(number)
        if replaced is not None:
            slot, kept = store.drop(replaced), slot
            store.set_ram(number, kept)
        store.slots_of(number).free_ram.append((slot, busy))

    def keep(self, number: int) -> None:
        self._store.set_ram(number, self._under_way.pop(number)[0])

    def drop_all_but(self, wanted: Collection[int]) -> None:
        """For predictions that were wrong. Their slots are free once their reads end."""
        for number in self._under_way.keys() - wanted:
            self.dismiss(number, None, self._under_way[number][1])

    def settle(self) -> None:
        """Leaves no read that a later `Reader.cancel` could turn into an error."""
        self.drop_all_but(())
        for slots in self._store.slots:
            for _ in range(len(slots.free_ram)):
                slots.free_ram.append((slots.take_ram(), None))

    def forget(self) -> None:
        self._under_way.clear()
