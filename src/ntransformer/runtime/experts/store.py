"""Where each expert lies, and the slots that are free.

`vram` and `ram` are the truth: each expert's slot in that tier, or 0. A slot is reused only after
its entry there is cleared, so all else can be rebuilt from them after an interruption.

An expert lies in one tier only, unless it has a slot that wide passes borrow.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import WEIGHT_ALIGNMENT, Device, Fence, Link
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.experts import (
    ENTRY_BYTES,
    EXTRA_ROWS,
    ExpertPool,
    matrix_bytes,
    pointer_table_bytes,
    rooms,
)
from ntransformer.planning.frequencies import Numbers
from ntransformer.planning.packing import BLOCK
from ntransformer.planning.placement import Placement
from ntransformer.program.ops import (
    AT_HAND,
    FOR_CPU,
    foreseen_places,
    passing_slots,
    pointer_table,
    ram_table,
)
from ntransformer.runtime.loader import Loader
from ntransformer.storage.memory import view

PINNED_PIECE = 256 << 20

Entries = NDArray[np.int64]
"""Rows of a pointer table."""


@dataclass(eq=False)
class Slots:
    """A pool's memory."""

    pool: ExpertPool
    members: Numbers
    home: range = range(0)
    """All that it had of the device at load. KV takes them from the end."""
    in_vram: range = range(0)
    passing: range = range(0)
    """Of VRAM, beside those. No expert stays in them."""
    gained: range = range(0)
    """Of VRAM, from a draft that has given it up."""
    in_ram: range = range(0)
    most_ram: range = range(0)
    """Those that it may come to have."""
    pinned: int = 0
    """So many of them have been touched."""
    free_vram: list[int] = field(default_factory=list)
    free_ram: deque[tuple[int, Fence | None]] = field(default_factory=deque)
    """Each with what must be waited for before it is overwritten."""

    @property
    def lent(self) -> range:
        return self.in_vram[: self.pool.lent]

    def take_ram(self) -> int:
        slot, busy = self.free_ram.popleft()
        if busy is not None:
            busy.wait()
        return slot


class Store:
    def __init__(self, placement: Placement, device: Device, loader: Loader) -> None:
        pools, self._loader = placement.experts, loader
        self.ops = sorted((op for pool in pools for op in pool.runs), key=lambda op: op.layer)
        self.count, self.link = self.ops[0].count, device.link
        total = len(self.ops) * self.count
        self.vram, self.ram = np.zeros(total, np.int64), np.zeros(total, np.int64)
        self.has_disk = any(pool.disk for pool in pools)
        self.slots = [Slots(pool, pool.members()) for pool in pools]
        self._by_layer = {op.layer: slots for slots in self.slots for op in slots.pool.runs}
        self._in_ram_slot = np.concatenate([self._places(op.layer) for op in self.ops])
        self._in_vram_slot = self._in_ram_slot // WEIGHT_ALIGNMENT * WEIGHT_ALIGNMENT

        nbytes, layers = pointer_table_bytes(self.ops), len(self.ops)
        self._table = _entries(loader.host_memory(nbytes), 2 * total + EXTRA_ROWS * self.count)
        """The host's copy of the one on the device. It has a row of each layer's experts in VRAM,
        a row of each layer's in RAM, and the extra rows."""
        self._on_device = self._table.ctypes.data
        self.is_fetchable = np.array_equal(self._in_ram_slot, self._in_vram_slot)
        """Whether a kernel can copy any slot of RAM as it is."""
        if self.link is not None:
            loader.pin(self._on_device, nbytes)
            self._load_vram(self.link, device, loader, nbytes)
        # With no GPU and no cache, the device computes from RAM.
        first = 0 if self.link or any(pool.spare_ram for pool in pools) else layers
        self.pointer_tables = {
            pointer_table(op.layer): self._on_device + self._row_offset(first + op.home)
            for op in self.ops
        }
        """For `Executor.bind`."""
        for slots, top in zip(self.slots, placement.top.experts, strict=True):
            self._load_ram(slots, max(slots.pool.ram_slots, top.ram_slots), loader)
        self.rebuild()

    def for_dealing(self, *, fetches: bool) -> dict[str, int]:
        """What `Deal` is bound to."""
        found = {AT_HAND: self.extra_row(2)[1], FOR_CPU: self.extra_row(3)[1]}
        found |= {foreseen_places(n): found[FOR_CPU] + 4 * self.count * (1 + n) for n in range(2)}
        for layer, slots in self._by_layer.items():
            found[ram_table(layer)] = self._on_device + self._ram_offset(layer)
            found[passing_slots(layer)] = slots.passing.start * fetches
        return found

    def regions(self, pools: Sequence[ExpertPool], size: int) -> list[range]:
        """The frames of that size in the slots that such smaller pools would have left."""
        found = []
        for slots, pool in zip(self.slots, pools, strict=True):
            left = slots.home[self._kept(slots, pool) :]
            found.append(range(left.stop - size, left.start - 1, -size))
        return found

    def reshape(self, slots: Slots, pool: ExpertPool) -> None:
        """Gives it the slots of that pool. Experts may still lie outside, and `rebuild` is due."""
        kept, slots.pool = slots.home[: self._kept(slots, pool)], pool
        if self.link is None:
            slots.in_ram = kept
            return
        slots.passing, slots.in_vram = kept[: pool.passing], kept[pool.passing :]
        slots.in_ram = slots.most_ram[: max(len(slots.in_ram), pool.ram_slots)]

    def pin_for(self, pools: Sequence[ExpertPool]) -> None:
        """The RAM that such pools would have."""
        for slots, pool in zip(self.slots, pools, strict=True):
            more = slots.most_ram[slots.pinned : pool.ram_slots]
            self._pin(self._loader, more.start, len(more) * pool.slot_bytes)
            slots.pinned += len(more)

    def _kept(self, slots: Slots, pool: ExpertPool) -> int:
        return pool.vram + pool.spare_vram - len(slots.gained) if self.link else pool.ram_slots

    def ram_table(self, layer: int) -> int:
        """On the host."""
        return self._table.ctypes.data + self._ram_offset(layer)

    def extra_row(self, index: int) -> tuple[Entries, int]:
        """The host's copy, and its address on the device. The first two are for `OverLink`."""
        row = 2 * len(self.ops) + index
        return self._table[row * self.count :][: self.count], self._on_device + self._row_offset(
            row
        )

    def first(self, layer: int) -> int:
        """The number of its expert 0."""
        return self.ops[layer].home * self.count

    def slots_of(self, number: int) -> Slots:
        return self._by_layer[number // self.count]

    def held_twice(self, slots: Slots) -> Numbers:
        held = self.vram[slots.members]
        numbers: Numbers = slots.members[(slots.lent.start <= held) & (held < slots.lent.stop)]
        return numbers

    def only_in_ram(self, numbers: Numbers) -> Numbers:
        return np.extract((self.ram[numbers] != 0) & (self.vram[numbers] == 0), numbers)

    def is_on_disk(self, numbers: Numbers) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = (self.ram[numbers] | self.vram[numbers]) == 0
        return found

    def vacancies(self, slots: Slots) -> int:
        """What VRAM lacks of its share."""
        return max(0, slots.pool.vram - int(np.count_nonzero(self.vram[slots.members])))

    def matrices(self, number: int) -> list[Tensor]:
        layer, expert = divmod(number, self.count)
        return [stack.matrix(expert) for stack in self.ops[layer].stacks]

    def in_ram(self, number: int, slot: int) -> Entries:
        """The addresses of the expert's matrices, if it lay in that slot."""
        addresses: Entries = slot + self._in_ram_slot[number]
        return addresses

    def in_vram(self, number: int, slot: int) -> Entries:
        addresses: Entries = slot + self._in_vram_slot[number]
        return addresses

    def pieces(self, number: int, vram: int, ram: int) -> Iterator[tuple[int, int, int]]:
        """The address in either slot and the length of each copy that moves the expert."""
        sizes = matrix_bytes(self.ops[number // self.count])
        there, here = self.in_vram(number, vram).tolist(), self.in_ram(number, ram).tolist()
        if there[0] - here[0] == there[1] - here[1] == there[2] - here[2]:
            yield there[0], here[0], here[2] + sizes[2] - here[0]
        else:
            yield from zip(there, here, sizes, strict=True)

    def set_vram(self, number: int, slot: int) -> None:
        """The GPU learns of it from `publish`."""
        self.vram[number] = slot
        self._table[number] = self.in_vram(number, slot) if slot else 0

    def set_ram(self, number: int, slot: int) -> None:
        """One that leaves for VRAM keeps its entry, which a pass under way may still use. Only
        those on the disk have none, and that is how the CPU knows them."""
        self.ram[number] = slot
        if slot:
            self._table[len(self.ram) + number] = self.in_ram(number, slot)

    def drop(self, number: int) -> int:
        """From RAM, which leaves it to the disk. Returns its slot."""
        slot = int(self.ram[number])
        self.ram[number] = self._table[len(self.ram) + number] = 0
        return slot

    def publish(self, link: Link) -> Fence:
        link.copy(self._on_device, self._table.ctypes.data, self._row_offset(2 * len(self.ops)))
        return link.fence()

    def rebuild(self) -> None:
        """Only while no copy, read or kernel is under way."""
        only_near = self.vram != 0
        for slots in self.slots:
            only_near[self.held_twice(slots)] = False
        self.ram[only_near] = 0
        held = np.concatenate((self.vram, self.ram))[:, None]
        places = np.concatenate((self._in_vram_slot, self._in_ram_slot))
        self._table[: len(held)] = np.where(held != 0, held + places, 0)
        for slots in self.slots:
            slots.free_vram = sorted({*slots.in_vram, *slots.gained} - set(self.vram.tolist()))
            free = sorted(set(slots.in_ram) - set(self.ram.tolist()))
            slots.free_ram = deque((slot, None) for slot in free)
        if self.link is not None:
            self.publish(self.link).wait()

    def _ram_offset(self, layer: int) -> int:
        return self._row_offset(len(self.ops) + self.ops[layer].home)

    def _row_offset(self, row: int) -> int:
        return row * self.count * ENTRY_BYTES

    def _places(self, layer: int) -> Entries:
        op = self.ops[layer]
        starts = list(accumulate(rooms(op)[:-1], initial=0))
        firsts = [stack.matrix(0).offset for stack in op.stacks]
        strides = [stack.tensor.nbytes // self.count for stack in op.stacks]
        places: Entries = starts + (firsts + np.arange(self.count)[:, None] * strides) % BLOCK
        return places

    def _load_vram(self, link: Link, device: Device, loader: Loader, reserved: int) -> None:
        pools = [slots.pool for slots in self.slots]
        sizes = [(pool.vram + pool.spare_vram) * pool.slot_bytes for pool in pools]
        start = self._on_device = device.allocate(reserved + sum(sizes))
        start += reserved
        for slots, size in zip(self.slots, sizes, strict=True):
            slots.home = every = range(start, start + size, slots.pool.slot_bytes)
            slots.passing, slots.in_vram = every[: slots.pool.passing], every[slots.pool.passing :]
            start += size
            # The slots that are lent start empty, and get what the first passes use.
            numbers = np.sort(slots.members[: slots.pool.vram - slots.pool.lent])
            self.vram[numbers] = slots.in_vram[slots.pool.lent :][: len(numbers)]
            loader.upload(link, *self._targets(numbers, self.vram, self._in_vram_slot))

    def _load_ram(self, slots: Slots, most: int, loader: Loader) -> None:
        pool, size = slots.pool, slots.pool.slot_bytes
        start = loader.host_memory(most * size)
        slots.most_ram = range(start, start + most * size, size)
        slots.in_ram, slots.pinned = slots.most_ram[: pool.ram_slots], pool.ram_slots
        slots.home = slots.home if self.link else slots.in_ram
        numbers = np.sort(slots.members[pool.vram - pool.lent :][: pool.ram + pool.lent])
        self.ram[numbers] = slots.in_ram[: len(numbers)]
        # Whole slots at a time, since no copy may span two pinned ranges.
        piece, pinned = max(1, PINNED_PIECE // size) * size, start
        tensors, addresses = self._targets(numbers, self.ram, self._in_ram_slot)
        for tensor in loader.fill(tensors, addresses):
            if addresses[tensor.name] >= pinned + piece:
                self._pin(loader, pinned, piece)
                pinned += piece
        self._pin(loader, pinned, slots.in_ram.stop - pinned)

    def _pin(self, loader: Loader, address: int, nbytes: int) -> None:
        if nbytes and not (
            loader.pin(address, nbytes) and self.link and self.link.reaches(address)
        ):
            self.is_fetchable = False

    def _targets(
        self, numbers: Numbers, held: Entries, places: Entries
    ) -> tuple[list[Tensor], dict[str, int]]:
        tensors = [matrix for number in numbers.tolist() for matrix in self.matrices(number)]
        addresses = (held[numbers, None] + places[numbers]).ravel().tolist()
        return tensors, {t.name: address for t, address in zip(tensors, addresses, strict=True)}


def _entries(address: int, count: int) -> Entries:
    return np.frombuffer(view(address, count * ENTRY_BYTES), np.int64).reshape(count, 3)
