"""A submission queue and its completion queue, with room for each command's page list."""

import struct
from collections.abc import Iterator

import numpy as np

from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.bus import PAGE, Bus, Pages

MOST_ENTRIES = 64
"""So that a queue is one page, and need not be contiguous in physical memory."""

MOST_IN_FLIGHT = 32
LIST_ENTRIES = PAGE // 8
LIST_PAGES = 2
MOST_PAGES = LIST_PAGES * LIST_ENTRIES
"""Of one command: the first is in the command itself, and one entry chains the list's two pages."""

FIRST_DOORBELL = 0x1000
READ = 0x02
COMMAND = struct.Struct("<BxHI16x2Q3I12x")


class Queue:
    """Its memory is the submissions' page, the completions' page, then the lists."""

    def __init__(self, bus: Bus, number: int, entries: int, doorbell_stride: int) -> None:
        self.number, self.entries = number, entries
        self.depth = min(MOST_IN_FLIGHT, entries - 1)
        self.memory = HostBuffer((2 + LIST_PAGES * self.depth) * PAGE)
        self.pages = bus.map(self.memory.address, self.memory.nbytes)
        self.submission_bell = FIRST_DOORBELL + 2 * number * doorbell_stride
        self.completion_bell = self.submission_bell + doorbell_stride
        self._bus = bus
        self._completions = self.memory.array[PAGE : 2 * PAGE].data.cast("I")
        self._lists = self.memory.array[2 * PAGE :].view(np.uint64).reshape(self.depth, -1)
        self._tail, self._head, self._phase = 0, 0, 1

    def put(
        self, opcode: int, tag: int, namespace: int, pointers: tuple[int, int], *words: int
    ) -> None:
        """`words` are the command's 10th to 12th."""
        at = self._tail * COMMAND.size
        COMMAND.pack_into(self.memory.array.data, at, opcode, tag, namespace, *pointers, *words)
        self._tail = (self._tail + 1) % self.entries

    def put_read(self, tag: int, namespace: int, block: int, blocks: int, pages: Pages) -> None:
        pointers = (int(pages[0]), self._rest(tag, pages[1:]))
        self.put(READ, tag, namespace, pointers, block & 0xFFFFFFFF, block >> 32, blocks - 1)

    def ring(self) -> None:
        self._bus.registers[self.submission_bell // 4] = self._tail

    def reap(self) -> Iterator[tuple[int, int]]:
        """The tag and status of each command that has completed. Must be run to its end."""
        before = self._head
        while (word := self._completions[4 * self._head + 3]) >> 16 & 1 == self._phase:
            self._head = (self._head + 1) % self.entries
            self._phase ^= self._head == 0
            yield word & 0xFFFF, word >> 17 & 0x7FF
        if self._head != before:
            self._bus.registers[self.completion_bell // 4] = self._head

    def _rest(self, tag: int, pages: Pages) -> int:
        """PRP2: nothing, the second page, or a list."""
        if len(pages) < 2:
            return int(pages[0]) if len(pages) else 0
        entries, first = self._lists[tag], 2 + LIST_PAGES * tag
        if len(pages) <= LIST_ENTRIES:
            entries[: len(pages)] = pages
        else:
            entries[: LIST_ENTRIES - 1] = pages[: LIST_ENTRIES - 1]
            entries[LIST_ENTRIES - 1] = self.pages[first + 1]
            entries[LIST_ENTRIES : len(pages) + 1] = pages[LIST_ENTRIES - 1 :]
        return int(self.pages[first])
