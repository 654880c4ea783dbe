"""Trades experts between RAM and VRAM, in the background of a pass.

Both copies go to spare slots, so both experts stay usable where they were until `settle`. What a
wide pass has borrowed is filled again in the same way, with no expert leaving.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ntransformer.devices.base import Executor, Fence, Link
from ntransformer.planning.frequencies import Frequencies
from ntransformer.planning.plan import Plan
from ntransformer.runtime.experts.store import Slots, Store


class _Swap(NamedTuple):
    coming: int
    vram_slot: int
    going: int | None
    ram_slot: int


def fill(store: Store, link: Link, slots: Slots, frequencies: Frequencies) -> None:
    """Brings the most used experts from RAM until VRAM has its share.

    A pool that lends is left to `Swaps`, since the next pass may empty it again.
    """
    if slots.lent:
        return
    far = store.only_in_ram(slots.members)
    coming = frequencies.best(far, min(store.vacancies(slots), len(far))).tolist()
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


def evict(store: Store, link: Link, slots: Slots, going: list[int]) -> None:
    """From VRAM to RAM."""
    copies = [_copy_to_ram(store, link, slots, number) for number in going]
    link.fence().wait()
    for number, ram in zip(going, copies, strict=True):
        store.set_ram(number, ram)
        store.set_vram(number, 0)


def _copy_to_ram(store: Store, link: Link, slots: Slots, number: int) -> int:
    """Unless it is there already. Returns the slot."""
    if not (ram := int(store.ram[number])):
        ram = slots.take_ram()
        for there, here, size in store.pieces(number, int(store.vram[number]), ram):
            link.copy_back(here, there, size)
    return ram


class Swaps:
    def __init__(self, store: Store, link: Link, executor: Executor, plan: Plan) -> None:
        self._store, self._link, self._executor = store, link, executor
        pools = dict(zip(store.slots, plan.placement.experts, strict=True))
        self._limits = {slots: plan.most_swaps(pool) for slots, pool in pools.items()}
        self._most_refills = plan.most_refills(max(pools.values(), key=lambda pool: pool.lent))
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
            store.set_vram(coming, vram_slot)
            if going is not None:
                emptied = int(store.vram[going])
                store.set_ram(going, ram_slot)
                store.set_vram(going, 0)
                slots.free_vram.append(emptied)
            if vram_slot not in slots.lent:
                emptied = int(store.ram[coming])
                store.set_ram(coming, 0)
                slots.free_ram.append((emptied, None))
        self._published = store.publish(self._link)

    def hold_back_executor(self) -> None:
        """Until the GPU's pointer table is the one that the host goes by."""
        if self._published is not None:
            self._executor.wait_for(self._published)
            self._published = None

    def start(self, frequencies: Frequencies, rows: int) -> None:
        """After `settle`. A pass of more rows takes longer, and so has time for more."""
        store, link, trades = self._store, self._link, frequencies.time_to_swap()
        for slots in store.slots:
            for coming, going in self._choose(slots, frequencies, rows * trades):
                vram = slots.free_vram.pop()
                for there, here, size in store.pieces(coming, vram, store.ram[coming]):
                    link.copy(there, here, size)
                ram = 0 if going is None else _copy_to_ram(store, link, slots, going)
                self._under_way.append(_Swap(coming, vram, going, ram))
                self.moved_bytes += slots.pool.expert_bytes
        if self._under_way:
            self._copied = link.fence()

    def forget(self) -> None:
        self._under_way, self._copied = [], None

    def _choose(
        self, slots: Slots, frequencies: Frequencies, rows: int
    ) -> Sequence[tuple[int, int | None]]:
        """None trade places before a pool that lends is full, or RAM could run out of slots."""
        store, members = self._store, slots.members
        if slots.lent and (vacancies := store.vacancies(slots)):
            best = frequencies.best(store.only_in_ram(members), min(vacancies, self._most_refills))
            return [(number, None) for number in best.tolist()]
        if not rows:
            return []
        far, near = store.only_in_ram(members), members[store.vram[members] != 0]
        return frequencies.swaps(far, near, rows * self._limits[slots], slots.pool.swapping)
