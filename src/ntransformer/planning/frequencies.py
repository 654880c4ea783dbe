"""Which experts deserve the nearer tier: those used most, with old uses fading.

Recency alone would do badly, because every pass scans the layers in the same order.
"""

import numpy as np
from numpy.typing import NDArray

DECAY = 0.97
"""What a use is worth one token later."""

MARGIN = 1.0
"""A swap costs as much as two misses, so the newcomer must lead by this many uses."""

Numbers = NDArray[np.intp]
"""Of experts, counted on from layer to layer."""


class Frequencies:
    def __init__(self, layers: int, count: int) -> None:
        self.scores = np.zeros(layers * count)
        self._count = count

    def record(self, first_layer: int, chosen: NDArray[np.intp]) -> None:
        """`chosen` is [layers, rows, used], the last row being the newest."""
        layers, rows, _ = chosen.shape
        scores = self.scores[first_layer * self._count :][: layers * self._count]
        numbers = chosen + self._count * np.arange(layers)[:, None, None]
        worth = np.broadcast_to(DECAY ** np.arange(rows)[::-1, None], chosen.shape)
        scores *= DECAY**rows
        scores += np.bincount(numbers.ravel(), worth.ravel(), len(scores))

    def swaps(self, far: Numbers, near: Numbers, most: int) -> list[tuple[int, int]]:
        """Pairs of one to bring near and one to give way, the most rewarding first."""
        most = min(most, len(far), len(near))
        if not most:
            return []
        coming, going = (
            _lowest(far, -self.scores[far], most),
            _lowest(near, self.scores[near], most),
        )
        worthwhile = self.scores[coming] > self.scores[going] + MARGIN
        return list(zip(coming[worthwhile].tolist(), going[worthwhile].tolist(), strict=True))

    def weaker(self, newcomer: int, held: Numbers) -> int | None:
        """Whom an expert that has just been read may replace. That costs nothing: no margin."""
        if not len(held):
            return None
        weakest = int(held[self.scores[held].argmin()])
        return weakest if self.scores[weakest] < self.scores[newcomer] else None


def _lowest(numbers: Numbers, keys: NDArray[np.float64], count: int) -> Numbers:
    some = np.argpartition(keys, count - 1)[:count]
    return numbers[some[np.argsort(keys[some])]]
