"""The two ways to run experts that lie in RAM: on the CPU in place, or over the link on the GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ntransformer.devices.base import Executor, Fence, Link, Subgraph
from ntransformer.program.ops import pointer_table, vectors
from ntransformer.runtime.experts.store import Entries, Store


class Worker(Protocol):
    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        """Returns the fence after which the slots in RAM are no longer read."""


def bind_layers(
    store: Store, executor: Executor, addresses: Mapping[str, int], directories: Sequence[int]
) -> list[Subgraph]:
    """Each layer's Experts op, with its directory at the given address."""
    return [
        executor.bind([op], {**addresses, pointer_table(op.layer): address})
        for op, address in zip(store.ops, directories, strict=True)
    ]


def vectors_of(store: Store, addresses: Mapping[str, int]) -> dict[str, int]:
    return {vector.name: addresses[vector.name] for op in store.ops for vector in vectors(op)}


class InPlace:
    def __init__(self, store: Store, cpu: Executor, addresses: Mapping[str, int]) -> None:
        layers, self._store = len(store.ops), store
        self._entries = store.cpu_directory[layers * store.count :][: store.count]
        self._subgraphs = bind_layers(store, cpu, addresses, [self._entries.ctypes.data] * layers)

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> None:
        if numbers:
            self._entries[:] = 0
            for number, slot in zip(numbers, slots, strict=True):
                self._entries[number % self._store.count] = self._store.in_ram(number, slot)
            self._subgraphs[layer].run()


@dataclass
class _Stage:
    """Half of the spare slots, with a directory for them."""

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
            entries = store.gpu_directory[row * store.count :][: store.count]
            self._stages.append(_Stage(entries, address, subgraphs))
        self.moved_bytes = 0

    def run(self, layer: int, numbers: Sequence[int], slots: Sequence[int]) -> Fence | None:
        store, link, copied = self._store, self._link, None
        pool = store.slots_of(layer * store.count)
        half = len(pool.free_vram) // 2
        for first in range(0, len(numbers), half):
            self._turn ^= 1
            stage, targets = self._stages[self._turn], pool.free_vram[self._turn * half :][:half]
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
        self.moved_bytes += len(numbers) * pool.pool.expert_bytes
        return copied
