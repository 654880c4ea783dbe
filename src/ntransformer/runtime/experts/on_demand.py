"""Runs a layer's experts once its router has chosen, and reads those that lie on the disk."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Fence
from ntransformer.planning.frequencies import Frequencies, Numbers
from ntransformer.runtime.experts.arrivals import Arrivals
from ntransformer.runtime.experts.store import Slots, Store
from ntransformer.runtime.experts.swaps import Swaps
from ntransformer.runtime.experts.workers import Worker

FEW_ROWS = 16
"""A pass of more wants so many of a layer's experts that predicting them gains nothing."""

RIVALS = 1024
"""The most experts that one from the disk is compared with. Going through tens of thousands for the
very weakest would take about as long as reading it."""


class OnDemand:
    """`foresee` names the experts that a layer is likely to choose. `score` brings the frequencies
    up to the end of a layer, since they decide whether what is read stays in RAM."""

    def __init__(
        self,
        store: Store,
        arrivals: Arrivals,
        frequencies: Frequencies,
        swaps: Swaps | None,
        foresee: Callable[[int], Numbers],
        score: Callable[[int], None],
    ) -> None:
        self._store, self._arrivals, self._frequencies = store, arrivals, frequencies
        self._swaps, self._foresee, self._score = swaps, foresee, score
        self.from_disk = self._rows = self._dismissed = 0
        """The first counts the uses in this pass."""
        self._vacant: dict[Slots, int] = {}
        """Of RAM, as when KV has given slots back."""

    def begin(self, rows: int) -> None:
        store, self._rows, self.from_disk = self._store, rows, 0
        for slots in store.slots if store.has_disk else ():
            self._vacant[slots] = slots.pool.ram - int(np.count_nonzero(store.ram[slots.members]))

    def supply(self, layer: int, chosen: NDArray[np.int32], worker: Worker) -> None:
        store, arrivals = self._store, self._arrivals
        numbers, uses = np.unique(chosen + np.intp(store.first(layer)), return_counts=True)
        in_ram, on_disk = store.only_in_ram(numbers), store.is_on_disk(numbers)
        self.from_disk += int(uses[on_disk].sum())
        cold: list[int] = numbers[on_disk].tolist()
        arrivals.drop_all_but(cold)
        arrivals.request(cold)
        likely = self._foresee(layer + 1)
        foreseen: list[int] = likely[store.is_on_disk(likely)].tolist()
        arrivals.request(foreseen, early=True)
        worker.run(layer, in_ram.tolist(), store.ram[in_ram].tolist())
        if cold:
            self._score(layer)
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

    def _dismiss(self, number: int, busy: Fence | None) -> None:
        store, slots = self._store, self._store.slots_of(number)
        if self._vacant[slots] > 0:
            self._vacant[slots] -= 1
            self._arrivals.keep(number)
            return
        stride, self._dismissed = -(-len(slots.members) // RIVALS), self._dismissed + 1
        rivals = slots.members[self._dismissed % stride :: stride]
        may_go = store.ram[rivals] != 0
        if self._rows > FEW_ROWS:
            # Such a pass is about to want nearly all experts of the later layers.
            may_go &= rivals // store.count <= number // store.count
        for coming in self._swaps.coming if self._swaps else ():
            may_go &= rivals != coming
        self._arrivals.dismiss(number, self._frequencies.weaker(number, rivals[may_go]), busy)
