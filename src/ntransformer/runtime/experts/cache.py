"""Keeps the likeliest experts nearest, and supplies those that the GPU cannot deal out by itself.

For that a pass is cut after each Experts op, which has then run the experts in the device's
pointer table. `supply` runs the others. A pass that is dealt out needs no cut: the CPU's thread
calls `supply_on_cpu` if it lacks an expert, and may change the store until the pass has ended.
The routers' choices are never changed.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import BorrowingExecutor, Device, Executor
from ntransformer.planning.experts import ExpertPool, choice_log_bytes, reads_ahead
from ntransformer.planning.frequencies import ONE_TOKEN, Frequencies, Numbers, Recency
from ntransformer.planning.misses import Dealing
from ntransformer.planning.plan import Plan
from ntransformer.program.batch import Batch, ExpertUses
from ntransformer.program.ops import choice_log
from ntransformer.runtime.experts.arrivals import Arrivals
from ntransformer.runtime.experts.loan import Loan
from ntransformer.runtime.experts.on_demand import FEW_ROWS, OnDemand
from ntransformer.runtime.experts.prefetcher import ExpertPrefetcher
from ntransformer.runtime.experts.resizing import resize
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.swaps import Swaps, fill
from ntransformer.runtime.experts.wide import WideSupply
from ntransformer.runtime.experts.workers import (
    InPlace,
    OverLink,
    Worker,
    vectors_of,
)
from ntransformer.runtime.hand_off import HandOff
from ntransformer.runtime.weights import Weights
from ntransformer.storage.memory import view
from ntransformer.storage.reader import Reader

FADED = 1e-6


class ExpertCache:
    """A draft head's experts are its last layer, which only the draft's passes use."""

    def __init__(
        self,
        plan: Plan,
        store: Store,
        weights: Weights,
        device: Device,
        executor: Executor,
        reader: Reader,
        hand_off: HandOff | None,
    ) -> None:
        self._store, self._executor, self._reader = store, executor, reader
        homes = [op.home for op in store.ops]
        self._frequencies = Frequencies(len(homes), store.count, homes)
        self._arrivals = Arrivals(store, reader)
        foresees = reads_ahead(plan.placement.experts)
        self._prefetcher = ExpertPrefetcher(plan.placement.program, reader) if foresees else None
        self._swaps = self._loan = None
        self._hand_off, self._log = hand_off, {}
        shape = len(store.ops), plan.placement.capacity.rows, store.ops[0].used
        vectors = vectors_of(store, weights.on_device)
        self._on_device: Worker
        if store.link is None:
            self._on_device = InPlace(store, executor, vectors)
            self._choices = np.empty(shape, np.int32)
        else:
            self._on_device = self._copier = OverLink(store, store.link, executor, vectors)
            self._swaps = Swaps(store, store.link, executor, plan)
            nbytes = choice_log_bytes(store.ops, shape[1])
            self._choices = np.ndarray(
                shape, np.int32, view(device.allocate_mapped(nbytes), nbytes)
            )
            self._log = {choice_log(n): each.ctypes.data for n, each in enumerate(self._choices)}
            if any(slots.pool.lent for slots in store.slots):
                self._loan = Loan(store, store.link, cast("BorrowingExecutor", executor))
                self._wide = WideSupply(store, self._copier, executor, self._frequencies)
        self._on_cpu: Worker = self._on_device
        if hand_off is not None and store.has_disk:
            on_host = vectors_of(store, weights.on_host) | hand_off.addresses
            self._on_cpu = InPlace(store, hand_off.cpu, on_host)
        self.uses, self.last_hits, self.missed_bytes = ExpertUses(), (0, 0), 0
        """The last two are of the last pass: its hits and uses, and the slots that it missed."""
        sizes = [store.slots_of(op.layer * store.count).pool.slot_bytes for op in store.ops]
        self._sizes = np.repeat(sizes, store.count)
        self._firsts = store.count * np.array(homes)[:, None, None]
        self._batch, self._chosen, self._resident = Batch(()), self._choices, store.vram != 0
        self._layers, self._recency = range(0), ONE_TOKEN
        self._dealing: Dealing | None = None
        self._unrecorded: list[tuple[int, NDArray[np.int32], Recency]] = []
        self._noted = 0
        self._on_demand = OnDemand(
            store, self._arrivals, self._frequencies, self._swaps, self._foresee, self._score
        )
        self._is_wide = self._may_swap = self._cpu_reads = False

    @property
    def streamed_bytes(self) -> int:
        """A running count of what has entered the device's memory."""
        if self._swaps is None:
            return self._arrivals.read_bytes
        moved = self._copier.moved_bytes + self._swaps.moved_bytes
        return moved + (self._hand_off.fetched_bytes if self._hand_off else 0)

    @property
    def is_fetchable(self) -> bool:
        return self._store.is_fetchable

    def addresses(self, dealing: Dealing | None) -> dict[str, int]:
        """What the device's ops are bound to, beside their weights and the mailbox."""
        if dealing is None:
            return self._log
        return self._log | self._store.for_dealing(fetches=not dealing.borrows)

    def begin(
        self, batch: Batch, layers: range, dealing: Dealing | None, *, may_swap: bool
    ) -> None:
        rows = batch.rows
        self._batch, self._layers, self._dealing = batch, layers, dealing
        self._recency = Recency.of(batch.spans) if rows > 1 else ONE_TOKEN
        self._chosen, self._noted = self._choices[:, :rows], layers.start
        self._is_wide = self._executor.capacity.borrows(rows)
        self._cpu_reads = dealing is not None and self._store.has_disk
        self._may_swap = may_swap and not self._is_wide
        if self._swaps is not None:
            if self._cpu_reads:
                self._swap()
            elif dealing is None or self._is_wide:
                # This pass needs the spare slots for itself, or lent ones.
                self._swaps.settle()
            self._swaps.hold_back_executor()
        if self._loan is not None:
            self._copier.borrowed = self._loan.stages if self._is_wide else ()
            if self._is_wide:
                self._loan.take()
                self._wide.begin(layers, dealing)
        self._resident = self._store.vram != 0
        self._on_demand.begin(rows)

    def mark_deal(self) -> None:
        self._wide.mark_deal()

    def supply(self, layer: int) -> None:
        if self._dealing and self._hand_off:
            self._wide.supply(layer, self._chosen[layer], self._hand_off.choices)
        elif self._is_wide:
            self._wide.sweep(layer)
        else:
            op = self._store.ops[layer]
            self._chosen[layer] = self._executor.read(op.choices)[:, : op.used]
            self._on_demand.supply(layer, self._chosen[layer], self._on_device)

    def supply_on_cpu(self, layer: int) -> None:
        self._on_demand.supply(layer, self._chosen[layer], self._on_cpu)

    def end(self) -> None:
        """After the pass has been submitted, so this runs while the GPU does."""
        if not self._cpu_reads:
            self._swap()

    def count(self) -> None:
        """Once the CPU has done its part, by when every router has run unless the pass is wide."""
        if self._is_wide:
            self._executor.fence().wait()
        layers = slice(self._layers.start, self._layers.stop)
        chosen = self._chosen[layers]
        numbers = chosen + self._firsts[layers]
        hits, from_disk = int(np.count_nonzero(self._resident[numbers])), self._on_demand.from_disk
        if self._is_wide:
            self._wide.count(numbers)
        self.uses = ExpertUses(
            self.uses.vram + hits,
            self.uses.ram + chosen.size - hits - from_disk,
            self.uses.disk + from_disk,
            self._arrivals.read_bytes,
        )
        self._note(layers.stop)
        if self._store.has_disk:
            self._arrivals.settle()
        self.last_hits = (hits if self._swaps else chosen.size - from_disk), chosen.size
        if self._dealing and self._batch.rows <= FEW_ROWS:
            missed = numbers[~self._resident[numbers]]
            missed = np.unique(missed) if self._batch.rows > 1 else missed
            self.missed_bytes = int(self._sizes[missed].sum())

    def grow(self, pools: Sequence[ExpertPool], device: Device) -> None:
        """To those larger shares of VRAM."""
        if self._swaps is not None and (link := self._store.link) is not None:
            self._swaps.settle()
            for slots, pool in zip(self._store.slots, pools, strict=True):
                if size := (pool.vram - slots.pool.vram) * pool.slot_bytes:
                    start = device.allocate(size)
                    slots.gained, slots.pool = range(start, start + size, pool.slot_bytes), pool
                    slots.free_vram += slots.gained
                    fill(self._store, link, slots, self._frequencies)

    def resize(self, pools: Sequence[ExpertPool]) -> None:
        """To those of another level."""
        if self._swaps is not None:
            self._swaps.settle()
        self.halt()
        self._arrivals.forget()
        self._record()
        for slots, pool in zip(self._store.slots, pools, strict=True):
            resize(self._store, slots, pool, self._frequencies)

    def recover(self) -> None:
        """The last pass failed at some point. Experts on their way stay where they were."""
        self.halt()
        self._arrivals.forget()
        if self._swaps is not None:
            self._swaps.forget()
        self._store.rebuild()
        for slots in self._store.slots:
            # A swap that was half entered has left both its experts in VRAM, one in a spare slot.
            if np.count_nonzero(self._store.vram[slots.members]) > slots.pool.vram:
                resize(self._store, slots, slots.pool, self._frequencies)

    def halt(self) -> None:
        self._reader.cancel()
        for queue in (self._executor, self._store.link):
            if queue is not None:
                queue.fence().wait()

    def _swap(self) -> None:
        """The pass's own choices are not known yet, so this goes by those before it."""
        self._record()
        if self._swaps is not None and self._may_swap:
            self._swaps.settle()
            self._swaps.start(self._frequencies, self._batch.rows)

    def _note(self, end: int) -> None:
        """The choices of the layers before that one, for `_record`."""
        if (first := self._noted) < end:
            # Most of a long prompt has faded before its end.
            rows = np.flatnonzero(self._recency.worth > FADED)
            recency = self._recency._replace(worth=self._recency.worth[rows])
            self._unrecorded.append((first, self._chosen[first:end, rows], recency))
            self._noted = end

    def _record(self) -> None:
        while self._unrecorded:
            self._frequencies.record(*self._unrecorded.pop(0))

    def _score(self, layer: int) -> None:
        self._note(layer + 1)
        self._record()

    def _foresee(self, layer: int) -> Numbers:
        store, routing, rows = self._store, self._batch.routing, self._batch.rows
        if self._prefetcher is None or layer not in self._layers or rows > FEW_ROWS:
            return np.empty(0, np.intp)
        mailed = self._hand_off if self._dealing else None
        likely: NDArray[np.integer] | None = mailed.foreseen(layer) if mailed else None
        if likely is None or rows > 1:
            x = mailed.inputs if mailed else self._executor.read(store.ops[layer - 1].src)
            likely = self._prefetcher.predict(layer, x)
            likely = routing.foreseen[layer] if routing else likely
        return np.unique(likely).astype(np.intp) + store.first(layer)
