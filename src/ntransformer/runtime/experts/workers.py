"""Runs experts that lie in RAM: on the CPU in place, or over the link on the GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ntransformer.devices.base import Executor, Fence, Link, Subgraph
from ntransformer.program.ops import pointer_table, vectors
from ntransformer.runtime.experts.store import Entries, Store


class Worker(Protocol):
    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        """Returns the fence after which no slot in RAM that it was ever given is still read."""


def bind_layers(
    store: Store, executor: Executor, addresses: Mapping[str, int], table: int
) -> list[Subgraph]:
    """Each layer's Experts op, with its pointer table at the given address."""
    return [executor.bind([op], {**addresses, pointer_table(op.layer): table}) for op in store.ops]


def vectors_of(store: Store, addresses: Mapping[str, int]) -> dict[str, int]:
    return {vector.name: addresses[vector.name] for op in store.ops for vector in vectors(op)}


class InPlace:
    def __init__(self, store: Store, cpu: Executor, addresses: Mapping[str, int]) -> None:
        self._store, self._entries = store, store.extra_row(2)[0]
        self._subgraphs = bind_layers(store, cpu, addresses, self._entries.ctypes.data)

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> None:
        if numbers:
            self._entries[:] = 0
            for number, slot in zip(numbers, slots, strict=True):
                self._entries[number % self._store.count] = self._store.in_ram(number, slot)
            self._subgraphs[layer].run()


@dataclass
class _Stage:
    """The pointer table of half of the slots that experts pass through."""

    entries: Entries
    on_device: int
    subgraphs: list[Subgraph]
    copied: Fence | None = None
    used: Fence | None = None


class OverLink:
    """One stage fills while the GPU multiplies the other."""

    def __init__(
        self, store: Store, link: Link, gpu: Executor, addresses: Mapping[str, int]
    ) -> None:
        self._store, self._link, self._gpu, self._turn = store, link, gpu, 0
        self._stages = [
            _Stage(entries, address, bind_layers(store, gpu, addresses, address))
            for entries, address in map(store.extra_row, range(2))
        ]
        self.borrowed: Sequence[Sequence[int]] = ()
        """The slots of each stage, in place of the spare ones."""
        self.moved_bytes = 0

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        """Returns once all but the last two waves have been copied."""
        # Even waves, so that each copy has as long a matmul to hide behind.
        waves = -(-len(numbers) // min(map(len, self._halves(layer))))
        for wave in range(waves):
            self.copy(layer, numbers[wave::waves], slots[wave::waves])
            self.multiply(layer)
        return self._stages[self._turn].copied if waves else None

    def copy(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> None:
        """One wave. It may come before the layer's router has run."""
        store, link, self._turn = self._store, self._link, self._turn ^ 1
        stage, targets = self._stages[self._turn], self._halves(layer)[self._turn]
        if stage.copied is not None:
            stage.copied.wait()
        if stage.used is not None:
            link.wait_for(stage.used)
        stage.entries[:] = 0
        for target, number, slot in zip(targets[: len(numbers)], numbers, slots, strict=True):
            stage.entries[number % store.count] = store.in_vram(number, target)
            for there, here, size in store.pieces(number, target, slot):
                link.copy(there, here, size)
        link.copy(stage.on_device, stage.entries.ctypes.data, stage.entries.nbytes)
        stage.copied = link.fence()
        self.moved_bytes += len(numbers) * store.slots_of(layer * store.count).pool.expert_bytes

    def multiply(self, layer: int) -> None:
        """The wave that was copied last."""
        stage = self._stages[self._turn]
        assert stage.copied is not None
        self._gpu.wait_for(stage.copied)
        stage.subgraphs[layer].run()
        stage.used = self._gpu.fence()

    def _halves(self, layer: int) -> Sequence[Sequence[int]]:
        memory = self._store.slots_of(layer * self._store.count)
        return self.borrowed or (memory.passing, memory.free_vram)
