"""Runs experts that lie in RAM: on the CPU in place, over the link on the GPU, or both at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Executor, Fence, Link, Subgraph
from ntransformer.planning.frequencies import Numbers
from ntransformer.program.ops import pointer_table, vectors
from ntransformer.runtime.experts.store import Entries, Store


class Worker(Protocol):
    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        """Returns the fence after which no slot in RAM that it was ever given is still read."""


def bind_layers(
    store: Store, executor: Executor, addresses: Mapping[str, int], tables: Sequence[int]
) -> list[Subgraph]:
    """Each layer's Experts op, with its pointer table at the given address."""
    return [
        executor.bind([op], {**addresses, pointer_table(op.layer): address})
        for op, address in zip(store.ops, tables, strict=True)
    ]


def vectors_of(store: Store, addresses: Mapping[str, int]) -> dict[str, int]:
    return {vector.name: addresses[vector.name] for op in store.ops for vector in vectors(op)}


class InPlace:
    def __init__(self, store: Store, cpu: Executor, addresses: Mapping[str, int]) -> None:
        layers, self._store = len(store.ops), store
        self._entries = store.cpu_table[layers * store.count :][: store.count]
        self._subgraphs = bind_layers(store, cpu, addresses, [self._entries.ctypes.data] * layers)

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> None:
        if numbers:
            self._entries[:] = 0
            for number, slot in zip(numbers, slots, strict=True):
                self._entries[number % self._store.count] = self._store.in_ram(number, slot)
            self._subgraphs[layer].run()


@dataclass
class _Stage:
    """Half of the spare slots, with a pointer table for them."""

    entries: Entries
    on_device: int
    subgraphs: list[Subgraph]
    copied: Fence | None = None
    used: Fence | None = None


class OverLink:
    """One half of the spare slots fills while the GPU multiplies the other."""

    def __init__(
        self, store: Store, link: Link, gpu: Executor, addresses: Mapping[str, int]
    ) -> None:
        self._store, self._link, self._gpu, self._turn = store, link, gpu, 0
        self._stages = []
        for row in (len(store.ops), len(store.ops) + 1):
            address = store.on_device + store.row_offset(row)
            subgraphs = bind_layers(store, gpu, addresses, [address] * len(store.ops))
            entries = store.gpu_table[row * store.count :][: store.count]
            self._stages.append(_Stage(entries, address, subgraphs))
        self.moved_bytes = 0

    def wave_size(self, layer: int) -> int:
        """`run` returns once all but the last two waves of this many experts have been copied."""
        return len(self._store.slots_of(layer * self._store.count).free_vram) // 2

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        store, link, copied = self._store, self._link, None
        memory, half = store.slots_of(layer * store.count), self.wave_size(layer)
        for first in range(0, len(numbers), half):
            self._turn ^= 1
            stage, targets = self._stages[self._turn], memory.free_vram[self._turn * half :][:half]
            if stage.copied is not None:
                stage.copied.wait()
            if stage.used is not None:
                link.wait_for(stage.used)
            stage.entries[:] = 0
            for target, number, slot in zip(targets, numbers[first:], slots[first:], strict=False):
                stage.entries[number % store.count] = store.in_vram(number, target)
                for there, here, size in store.pieces(number, target, slot):
                    link.copy(there, here, size)
            link.copy(stage.on_device, stage.entries.ctypes.data, stage.entries.nbytes)
            copied = stage.copied = link.fence()
            self._gpu.wait_for(copied)
            stage.subgraphs[layer].run()
            stage.used = self._gpu.fence()
        self.moved_bytes += len(numbers) * memory.pool.expert_bytes
        return copied


class Split:
    """The CPU takes some of a layer's misses while the link brings the others."""

    def __init__(
        self, store: Store, link: Link, gpu: Executor, cpu: InPlace, rest: OverLink
    ) -> None:
        self._store, self._link, self._gpu, self._cpu, self._rest = store, link, gpu, cpu, rest
        row = len(store.ops) + 2
        self._entries = store.gpu_table[row * store.count :][: store.count]
        self.table = store.on_device + store.row_offset(row)
        """For CombineExperts, which asks only whether an entry is 0: it lacks the CPU's experts."""
        self._for_cpu: set[int] = set()
        self._copied: Fence | None = None

    def divide(self, missing: Numbers, uses: NDArray[np.intp], share: float) -> None:
        """Once the layer's Route has posted, so the layer before has done with the table.

        The CPU gets the least used: its time grows with an expert's rows, and the link's does not.
        """
        for_cpu = missing[np.argsort(uses, kind="stable")[: round(share * len(missing))]]
        self._for_cpu = set(for_cpu.tolist())
        self._entries[:] = self.table
        self._entries[for_cpu % self._store.count] = 0
        self._link.copy(self.table, self._entries.ctypes.data, self._entries.nbytes)
        self._gpu.wait_for(self._link.fence())

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        """The CPU holds this thread, so it works in turns, and between them the link is fed."""
        places, size = dict(zip(numbers, slots, strict=True)), self._rest.wave_size(layer)
        kept = [number for number in numbers if number in self._for_cpu]
        sent = [number for number in numbers if number not in self._for_cpu]

        def give(worker: Worker, some: Sequence[int]) -> None:
            self._copied = worker.run(layer, some, [places[n] for n in some]) or self._copied

        give(self._rest, sent[:size])
        turns = max(1, (len(sent) - 1) // size)
        for turn in range(turns):
            give(self._rest, sent[(turn + 1) * size :][:size])
            give(self._cpu, kept[turn::turns])
        return self._copied
