"""Supplies, layer by layer, the experts that the device does not hold.

A pass is cut after each Experts op, which has then run the experts in the device's directory.
`supply` runs the others. The routers' choices are never changed.
"""

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Device, Executor, Fence
from ntransformer.planning.experts import reads_ahead
from ntransformer.planning.frequencies import Frequencies
from ntransformer.planning.plan import Plan
from ntransformer.program.batch import Batch, ExpertUses
from ntransformer.program.mailbox import MAILBOX_ROWS
from ntransformer.runtime.experts.arrivals import Arrivals
from ntransformer.runtime.experts.hand_off import HandOff
from ntransformer.runtime.experts.prefetcher import ExpertPrefetcher
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.swaps import Swaps
from ntransformer.runtime.experts.workers import InPlace, OverLink, Worker, vectors_of
from ntransformer.runtime.weights import Weights
from ntransformer.storage.reader import Reader


class ExpertCache:
    def __init__(
        self,
        plan: Plan,
        store: Store,
        weights: Weights,
        device: Device,
        executor: Executor,
        reader: Reader,
        cpu: Device | None,
    ) -> None:
        self._store, self._executor, self._reader = store, executor, reader
        self._frequencies = Frequencies(len(store.ops), store.count)
        self._arrivals = Arrivals(store, reader)
        foresees = reads_ahead(plan.placement.experts)
        self._prefetcher = ExpertPrefetcher(plan.placement.program, reader) if foresees else None
        self._swaps = self.hand_off = None
        self._own: InPlace | OverLink
        if store.link is None:
            self._own = InPlace(store, executor, vectors_of(store, weights.on_device))
        else:
            self._own = OverLink(store, store.link, executor, vectors_of(store, weights.on_device))
            self._swaps = Swaps(store, store.link, executor, plan)
            if cpu is not None and plan.cpu_takes_experts:
                self.hand_off = HandOff(store, device, executor, cpu, weights.on_host)
        self.uses = ExpertUses()
        self._firsts = store.count * np.arange(len(store.ops))[:, None, None]
        self._batch, self._chosen = Batch(()), np.empty((0, 0, 0), np.intp)
        self._mailed: HandOff | None = None
        self._misses, self._in_pass = 0, False

    @property
    def streamed_bytes(self) -> int:
        """A running count of what has entered the device's memory."""
        if isinstance(self._own, OverLink) and self._swaps is not None:
            return self._own.moved_bytes + self._swaps.moved_bytes
        return self._arrivals.read_bytes

    def mailbox_for(self, rows: int) -> HandOff | None:
        return self.hand_off if rows <= MAILBOX_ROWS else None

    def begin(self, batch: Batch) -> None:
        store, rows = self._store, batch.rows
        if self._in_pass:
            self._recover()
        self._in_pass = True
        self._batch, self._misses, self._mailed = batch, 0, self.mailbox_for(rows)
        self._chosen = np.empty((len(store.ops), rows, store.ops[0].used), np.intp)
        if self._mailed is not None:
            self._mailed.begin(rows)
        if self._swaps is not None:
            if self._mailed is None:
                # This pass needs the spare slots for itself.
                self._swaps.settle()
            self._swaps.hold_back_executor()

    def supply(self, layer: int) -> None:
        mailed, op = self._mailed, self._store.ops[layer]
        if mailed is None:
            self._chosen[layer] = self._executor.read(op.choices)[:, : op.used]
        else:
            mailed.receive()
            self._chosen[layer] = mailed.chosen
        if mailed is None or self._store.has_disk:
            self._frequencies.record(layer, self._chosen[layer : layer + 1])
            self._supply_one_by_one(layer, mailed.worker if mailed else self._own)
        else:
            mailed.all_in_ram[layer].run()

    def end(self) -> None:
        """After the pass has been submitted, so this runs while the GPU finishes it."""
        store, chosen = self._store, self._chosen
        if self._mailed is not None and not store.has_disk:
            self._frequencies.record(0, chosen)
        hits = int(np.count_nonzero(store.vram[chosen + self._firsts]))
        self.uses = ExpertUses(
            self.uses.vram + hits,
            self.uses.ram + chosen.size - hits - self._misses,
            self.uses.disk + self._misses,
            self._arrivals.read_bytes,
        )
        if store.has_disk:
            self._arrivals.settle()
        if self._swaps is not None:
            self._swaps.settle()
            if self._frequencies.time_to_swap():
                self._swaps.start(self._frequencies)
        self._in_pass = False

    def close(self) -> None:
        if self.hand_off is not None:
            self.hand_off.close()
        self._halt()

    def _recover(self) -> None:
        """The last pass failed at some point. Experts on their way stay where they were."""
        self._halt()
        self._arrivals.forget()
        if self._swaps is not None:
            self._swaps.forget()
        self._store.rebuild()

    def _halt(self) -> None:
        self._reader.cancel()
        for queue in (self._executor, self._store.link):
            if queue is not None:
                queue.fence().wait()

    def _supply_one_by_one(self, layer: int, worker: Worker) -> None:
        store, arrivals = self._store, self._arrivals
        numbers, uses = np.unique(self._chosen[layer] + layer * store.count, return_counts=True)
        in_ram, on_disk = store.ram[numbers] != 0, (store.ram[numbers] | store.vram[numbers]) == 0
        self._misses += int(uses[on_disk].sum())
        cold: list[int] = numbers[on_disk].tolist()
        arrivals.drop_all_but(cold)
        arrivals.request(cold)
        foreseen = self._foresee(layer + 1)
        arrivals.request(foreseen, early=True)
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
        if self._prefetcher is None or layer == len(store.ops) or self._batch.rows > MAILBOX_ROWS:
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
        if self._batch.rows > MAILBOX_ROWS:
            # Such a pass is about to want nearly all experts of the later layers.
            held = held[held // store.count <= number // store.count]
        if self._swaps is not None and (coming := self._swaps.coming):
            held = held[~np.isin(held, coming)]
        self._arrivals.dismiss(number, self._frequencies.weaker(number, held), busy)
