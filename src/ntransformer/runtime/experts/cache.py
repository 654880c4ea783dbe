"""Supplies, layer by layer, the experts that the device does not hold.

A pass is cut after each Experts op, which has then run the experts in the device's pointer table.
`supply` runs the others. The routers' choices are never changed.
"""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Executor, Fence
from ntransformer.planning.experts import reads_ahead
from ntransformer.planning.frequencies import ONE_TOKEN, Frequencies, Recency
from ntransformer.planning.plan import Plan
from ntransformer.program.batch import Batch, ExpertUses
from ntransformer.program.ops import CombineExperts, Op, pointer_table
from ntransformer.runtime.experts.arrivals import Arrivals
from ntransformer.runtime.experts.prefetcher import ExpertPrefetcher
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.swaps import Swaps
from ntransformer.runtime.experts.workers import (
    InPlace,
    OverLink,
    Split,
    Worker,
    bind_layers,
    vectors_of,
)
from ntransformer.runtime.hand_off import HandOff
from ntransformer.runtime.weights import Weights
from ntransformer.storage.reader import Reader

FEW_ROWS = 16
"""A pass of more wants so many of a layer's experts that predicting them gains nothing."""


class Misses(Enum):
    """Who computes the experts that the device lacks."""

    DEVICE = auto()
    CPU = auto()
    BOTH = auto()


class ExpertCache:
    """A draft head's experts are its last layer, which only the draft's passes use."""

    def __init__(
        self,
        plan: Plan,
        store: Store,
        weights: Weights,
        executor: Executor,
        reader: Reader,
        hand_off: HandOff | None,
    ) -> None:
        self._plan, self._store, self._executor, self._reader = plan, store, executor, reader
        self._frequencies = Frequencies(len(store.ops), store.count)
        self._arrivals = Arrivals(store, reader)
        foresees = reads_ahead(plan.placement.experts)
        self._prefetcher = ExpertPrefetcher(plan.placement.program, reader) if foresees else None
        self._hand_off = hand_off if plan.cpu_takes_experts else None
        self._swaps = self._split = None
        self._workers: dict[Misses, Worker] = {}
        vectors = vectors_of(store, weights.on_device)
        if store.link is None:
            self._workers[Misses.DEVICE] = InPlace(store, executor, vectors)
        else:
            self._workers[Misses.DEVICE] = copier = OverLink(store, store.link, executor, vectors)
            self._swaps = Swaps(store, store.link, executor, plan)
            if self._hand_off is not None:
                cpu = self._hand_off.cpu
                on_host = vectors_of(store, weights.on_host) | self._hand_off.addresses
                rows = [
                    store.cpu_table.ctypes.data + store.row_offset(op.layer) for op in store.ops
                ]
                self._all_in_ram = bind_layers(store, cpu, on_host, rows)
                in_place = InPlace(store, cpu, on_host)
                self._split = Split(store, store.link, executor, in_place, copier)
                self._workers |= {Misses.CPU: in_place, Misses.BOTH: self._split}
        self.uses = ExpertUses()
        self._firsts = store.count * np.arange(len(store.ops))[:, None, None]
        self._batch, self._chosen = Batch(()), np.empty((0, 0, 0), np.intp)
        self._layers, self._recency = range(0), ONE_TOKEN
        self._worker = self._workers[Misses.DEVICE]
        self._mailed: HandOff | None = None
        self._from_disk, self._at_once = 0, False

    @property
    def streamed_bytes(self) -> int:
        """A running count of what has entered the device's memory."""
        if isinstance(copier := self._workers[Misses.DEVICE], OverLink) and self._swaps is not None:
            return copier.moved_bytes + self._swaps.moved_bytes
        return self._arrivals.read_bytes

    def misses_at(self, rows: int) -> Misses:
        share = self._plan.cpu_share(rows) if self._hand_off else 0
        return Misses.DEVICE if share == 0 else Misses.CPU if share == 1 else Misses.BOTH

    def addresses(self, ops: Sequence[Op], misses: Misses) -> dict[str, int]:
        """What the device's ops are bound to, beside their weights, if the CPU takes any misses."""
        if self._hand_off is None or self._split is None or misses == Misses.DEVICE:
            return {}
        split = (op for op in ops if misses == Misses.BOTH and isinstance(op, CombineExperts))
        return self._hand_off.addresses | {
            pointer_table(op.layer): self._split.table for op in split
        }

    def begin(self, batch: Batch, layers: range, misses: Misses) -> None:
        store, rows = self._store, batch.rows
        self._batch, self._layers, self._from_disk = batch, layers, 0
        self._recency = Recency.of(batch.spans) if rows > 1 else ONE_TOKEN
        self._chosen = np.empty((len(store.ops), rows, store.ops[0].used), np.intp)
        self._worker = self._workers[misses]
        self._mailed = None if misses == Misses.DEVICE else self._hand_off
        self._at_once = misses == Misses.CPU and not store.has_disk
        if self._swaps is not None:
            if misses != Misses.CPU:
                # This pass needs the spare slots for itself.
                self._swaps.settle()
            self._swaps.hold_back_executor()

    def supply(self, layer: int) -> None:
        if (mailed := self._mailed) is None:
            op = self._store.ops[layer]
            self._chosen[layer] = self._executor.read(op.choices)[:, : op.used]
        else:
            mailed.wait_for_gpu()
            self._chosen[layer] = mailed.chosen
        if self._at_once:
            self._all_in_ram[layer].run()
        else:
            self._supply_one_by_one(layer)

    def end(self, *, may_swap: bool) -> None:
        """After the pass has been submitted, so this runs while the GPU finishes it."""
        store, layers = self._store, slice(self._layers.start, self._layers.stop)
        chosen = self._chosen[layers]
        if not store.has_disk:
            self._frequencies.record(layers.start, chosen, self._recency)
        hits = int(np.count_nonzero(store.vram[chosen + self._firsts[layers]]))
        self.uses = ExpertUses(
            self.uses.vram + hits,
            self.uses.ram + chosen.size - hits - self._from_disk,
            self.uses.disk + self._from_disk,
            self._arrivals.read_bytes,
        )
        if store.has_disk:
            self._arrivals.settle()
        if self._swaps is not None and may_swap:
            self._swaps.settle()
            if self._frequencies.time_to_swap():
                self._swaps.start(self._frequencies)

    def recover(self) -> None:
        """The last pass failed at some point. Experts on their way stay where they were."""
        self.halt()
        self._arrivals.forget()
        if self._swaps is not None:
            self._swaps.forget()
        self._store.rebuild()

    def halt(self) -> None:
        self._reader.cancel()
        for queue in (self._executor, self._store.link):
            if queue is not None:
                queue.fence().wait()

    def _supply_one_by_one(self, layer: int) -> None:
        store, arrivals, worker = self._store, self._arrivals, self._worker
        if store.has_disk:
            # What is read below is kept or not by its score.
            self._frequencies.record(layer, self._chosen[layer : layer + 1], self._recency)
        numbers, uses = np.unique(self._chosen[layer] + layer * store.count, return_counts=True)
        in_ram, on_disk = store.ram[numbers] != 0, (store.ram[numbers] | store.vram[numbers]) == 0
        self._from_disk += int(uses[on_disk].sum())
        cold: list[int] = numbers[on_disk].tolist()
        arrivals.drop_all_but(cold)
        arrivals.request(cold)
        foreseen = self._foresee(layer + 1)
        arrivals.request(foreseen, early=True)
        if isinstance(worker, Split):
            missing, share = in_ram | on_disk, self._plan.cpu_share(self._batch.rows)
            worker.divide(numbers[missing], uses[missing], share)
        worker.run(layer, numbers[in_ram].tolist(), store.ram[numbers[in_ram]].tolist())
        # A quarter at a time, so that the disk has reads queued while these are multiplied.
        most = max(1, store.slots_of(layer * store.count).pool.spare_ram // 4)
        while cold:
            wave = [number for number in cold if number in arrivals][:most]
            busy = worker.run(layer, wave, [arrivals.wait(number) for number in wave])
            for number in wave:
                self._dismiss(number, busy)
                cold.remove(number)
            arrivals.request(cold)
            arrivals.request(foreseen, early=True)

    def _foresee(self, layer: int) -> list[int]:
        """The experts on the disk that the layer is likely to choose."""
        store, routing = self._store, self._batch.routing
        if self._prefetcher is None or layer not in self._layers or self._batch.rows > FEW_ROWS:
            return []
        x = self._mailed.inputs if self._mailed else self._executor.read(store.ops[layer - 1].src)
        likely: NDArray[np.integer] = self._prefetcher.predict(layer, x)
        numbers = np.unique(routing.foreseen[layer] if routing else likely) + layer * store.count
        on_disk: list[int] = numbers[(store.ram[numbers] | store.vram[numbers]) == 0].tolist()
        return on_disk

    def _dismiss(self, number: int, busy: Fence | None) -> None:
        store = self._store
        members = store.slots_of(number).members
        held = members[store.ram[members] != 0]
        if self._batch.rows > FEW_ROWS:
            # Such a pass is about to want nearly all experts of the later layers.
            held = held[held // store.count <= number // store.count]
        if self._swaps is not None and (coming := self._swaps.coming):
            held = held[~np.isin(held, coming)]
        self._arrivals.dismiss(number, self._frequencies.weaker(number, held), busy)
