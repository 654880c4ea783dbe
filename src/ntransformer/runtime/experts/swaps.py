"""Trades experts between RAM and VRAM, in the background of a pass.

Both copies go to spare slots, so both experts stay usable where they were until `settle`.
"""

from typing import NamedTuple

import numpy as np

from ntransformer.devices.base import Executor, Fence, Link
from ntransformer.planning.frequencies import Frequencies
from ntransformer.planning.plan import Plan
from ntransformer.runtime.experts.store import Slots, Store


class _Swap(NamedTuple):
    coming: int
    vram_slot: int
    going: int
    ram_slot: int


def fill(store: Store, link: Link, slots: Slots, frequencies: Frequencies) -> int:
    """Brings the most used experts from RAM until VRAM has its share, and returns their bytes."""
    lacking = slots.pool.vram - int(np.count_nonzero(store.vram[slots.members]))
    far = slots.members[store.ram[slots.members] != 0]
    coming = frequencies.best(far, max(0, min(lacking, len(far)))).tolist()
    moves = [(number, slots.free_vram.pop(), int(store.ram[number])) for number in coming]
    for number, vram, ram in moves:
        for there, here, size in store.pieces(number, vram, ram):
            link.copy(there, here, size)
    link.fence().wait()
    for number, vram, ram in moves:
        store.set_vram(number, vram)
        store.set_ram(number, 0)
        slots.free_ram.append((ram, None))
    store.publish(link).wait()
    return len(moves) * slots.pool.expert_bytes


def evict(store: Store, link: Link, slots: Slots, going: list[int]) -> None:
    """From VRAM to RAM, since none is held twice."""
    moves = [(number, int(store.vram[number]), slots.take_ram()) for number in going]
    for number, vram, ram in moves:
        for there, here, size in store.pieces(number, vram, ram):
            link.copy_back(here, there, size)
    link.fence().wait()
    for number, _, ram in moves:
        store.set_ram(number, ram)
        store.set_vram(number, 0)


class Swaps:
    def __init__(self, store: Store, link: Link, executor: Executor, plan: Plan) -> None:
        self._store, self._link, self._executor = store, link, executor
        self._limits = dict(
            zip(store.slots, map(plan.most_swaps, plan.placement.experts), strict=True)
        )
        self._under_way: list[_Swap] = []
        self._copied: Fence | None = None
        self._published: Fence | None = None
        self.moved_bytes = 0

    @property
    def coming(self) -> list[int]:
        """Their slots in RAM are being read."""
        return [swap.coming for swap in self._under_way]

    def settle(self) -> None:
        """Completes the swaps under way. It takes effect after the work submitted so far."""
        store, swaps = self._store, self._under_way
        self._link.wait_for(self._executor.fence())
        if self._copied is None:
            return
        self._copied.wait()
        self.forget()
        for coming, vram_slot, going, ram_slot in swaps:
            slots = store.slots_of(coming)
            emptied_vram, emptied_ram = int(store.vram[going]), int(store.ram[coming])
            store.set_vram(coming, vram_slot)
            store.set_ram(going, ram_slot)
            store.set_vram(going, 0)
            store.set_ram(coming, 0)
            slots.free_vram.append(emptied_vram)
            slots.free_ram.append((emptied_ram, None))
        self._published = store.publish(self._link)

    def hold_back_executor(self) -> None:
        """Until the GPU's pointer table is the one that the host goes by."""
        if self._published is not None:
            self._executor.wait_for(self._published)
            self._published = None

    def start(self, frequencies: Frequencies, rows: int) -> None:
        """After `settle`. A pass of more rows takes longer, and so has time for more."""
        store, link = self._store, self._link
        for slots in store.slots:
            for coming, going in self._choose(slots, frequencies, rows):
                swap = _Swap(coming, slots.free_vram.pop(), going, slots.take_ram())
                self._under_way.append(swap)
                for there, here, size in store.pieces(coming, swap.vram_slot, store.ram[coming]):
                    link.copy(there, here, size)
                for there, here, size in store.pieces(going, store.vram[going], swap.ram_slot):
                    link.copy_back(here, there, size)
                self.moved_bytes += slots.pool.expert_bytes
        if self._under_way:
            self._copied = link.fence()

    def forget(self) -> None:
        self._under_way, self._copied = [], None

    def _choose(self, slots: Slots, frequencies: Frequencies, rows: int) -> list[tuple[int, int]]:
        store, members = self._store, slots.members
        far, near = members[store.ram[members] != 0], members[store.vram[members] != 0]
        return frequencies.swaps(far, near, rows * self._limits[slots], slots.pool.swapping)
