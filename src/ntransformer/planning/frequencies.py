"""Which experts deserve the nearer tier: those used most, with old uses fading.

Recency alone would do badly, because every pass scans the layers in the same order.
"""

import numpy as np
from numpy.typing import NDArray

DECAY = 0.97
"""What a use is worth one token later."""

MARGIN = 1.0
"""A swap costs as much as two misses, so the newcomer must lead by this many uses."""

PAYING = 2 * (1 - DECAY)
"""The extra hits in each pass with which a swap wins those two misses back in time."""

PROBE_PASSES = 8
"""While swaps do not pay, they are tried only once in so many passes."""

Numbers = NDArray[np.intp]
"""Of experts, counted on from layer to layer."""


class Frequencies:
    def __init__(self, layers: int, count: int) -> None:
        self.scores = np.zeros(layers * count)
        self._count = count
        # Of recent swaps, all fading alike: who came (1) or went (-1), how many there were, the
        # hits that they added, and the chances that they had to.
        self._moved = np.zeros(layers * count)
        self._swaps = self._gained = self._chances = 0.0
        self._passes = 0

    def record(self, first_layer: int, chosen: NDArray[np.intp]) -> None:
        """`chosen` is [layers, rows, used], the last row being the newest."""
        layers, rows, _ = chosen.shape
        scores = self.scores[first_layer * self._count :][: layers * self._count]
        numbers = chosen + self._count * np.arange(layers)[:, None, None]
        worth = np.broadcast_to(DECAY ** np.arange(rows)[::-1, None], chosen.shape)
        scores *= DECAY**rows
        scores += np.bincount(numbers.ravel(), worth.ravel(), len(scores))
        self._gained += self._moved[first_layer * self._count + numbers[:, -1]].sum()

    def time_to_swap(self) -> bool:
        """Ask once after each pass.

        Among thousands of experts some always lead by chance. Swapping those gains nothing and
        takes RAM's bandwidth from the CPU, so swaps go on only while the recent ones have paid.
        """
        self._passes += 1
        self._chances += self._swaps
        paying = self._gained >= PAYING * self._chances
        self._moved *= DECAY
        self._swaps, self._gained, self._chances = (
            DECAY * x for x in (self._swaps, self._gained, self._chances)
        )
        return paying or self._passes % PROBE_PASSES == 0

    def swaps(self, far: Numbers, near: Numbers, most: int) -> list[tuple[int, int]]:
        """Pairs of one to bring near and one to give way, the most rewarding first. Make them."""
        most = min(most, len(far), len(near))
        if not most:
            return []
        coming, going = (
            _lowest(far, -self.scores[far], most),
            _lowest(near, self.scores[near], most),
        )
        worthwhile = self.scores[coming] > self.scores[going] + MARGIN
        coming, going = coming[worthwhile], going[worthwhile]
        self._moved[coming] += 1
        self._moved[going] -= 1
        self._swaps += len(coming)
        return list(zip(coming.tolist(), going.tolist(), strict=True))

    def weaker(self, newcomer: int, held: Numbers) -> int | None:
        """Whom an expert that has just been read may replace. That costs nothing: no margin."""
        if not len(held):
            return None
        weakest = int(held[self.scores[held].argmin()])
        return weakest if self.scores[weakest] < self.scores[newcomer] else None


def _lowest(numbers: Numbers, keys: NDArray[np.float64], count: int) -> Numbers:
    some = np.argpartition(keys, count - 1)[:count]
    return numbers[some[np.argsort(keys[some])]]
