"""Which experts deserve the nearer tier: those used most, with old uses fading.

Recency alone would do badly, because every pass scans the layers in the same order.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.program.batch import Span

DECAY = 0.97
"""What a use is worth one token later."""

TREE_TOKENS = 3
"""What a round of speculation usually gives."""

MARGIN = 1.0
"""A swap costs as much as two misses, so the newcomer must lead by this many uses."""

CLEAR_MARGIN, HURRY = 3.0, 3
"""Newcomers that lead by this much, as after a change of subject, may be so many times as many."""

PAYING = 2 * (1 - DECAY)
"""The extra hits in each pass with which a swap wins those two misses back in time."""

PROBE_PASSES = 8
"""While swaps do not pay, they are tried only once in so many passes."""

Numbers = NDArray[np.intp]
"""Of experts, counted on from layer to layer. One that repeats another leaves its own unused."""


class Recency(NamedTuple):
    """What a pass does to the scores."""

    decay: float
    worth: NDArray[np.float64]
    """Of a use by each row."""

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Recency":
        """Scores age by tokens, not by rows: a tree gives only a few, which its nodes share.

        Sequences run side by side, so the last in the batch counts no more than the first.
        """
        tokens, worth = 0, list[float]()
        for span in spans:
            rows = len(span.tokens)
            if span.parents is None:
                tokens, worth = tokens + rows, worth + _powers(rows)[::-1]
            else:
                kept = min(rows, TREE_TOKENS)
                tokens, worth = tokens + kept, worth + [kept / rows] * rows
        *fading, decay = _powers(tokens + 1)
        return cls(decay, np.array(worth) * (math.fsum(fading) / math.fsum(worth)))


ONE_TOKEN = Recency(DECAY, np.ones(1))


class Frequencies:
    """Equal scores are told apart by their place in the arguments, so every CPU chooses alike."""

    def __init__(self, layers: int, count: int, homes: Sequence[int] = ()) -> None:
        """`homes` has each layer's `Experts.home`, if any is not its own."""
        self.scores = np.zeros(layers * count)
        self._firsts = count * np.array(homes or range(layers))
        self._count = count
        # Of recent swaps, all fading alike: who came (1) or went (-1), how many there were, the
        # hits that they added, and the chances that they had to.
        self._moved = np.zeros(layers * count)
        self._swaps = self._gained = self._chances = 0.0
        self._passes = 0

    def record(self, first_layer: int, chosen: NDArray[np.integer], recency: Recency) -> None:
        """`chosen` is [layers, rows, used]."""
        firsts = self._firsts[first_layer:][: len(chosen)]
        self.scores[first_layer * self._count :][: len(chosen) * self._count] *= recency.decay
        numbers, lowest = chosen + firsts[:, None, None], int(firsts.min())
        worth = np.broadcast_to(recency.worth[:, None], chosen.shape)
        uses = np.bincount((numbers - lowest).ravel(), worth.ravel())
        self.scores[lowest : lowest + len(uses)] += uses
        self._gained += self._moved[numbers[:, -1]].sum()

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

    def swaps(self, far: Numbers, near: Numbers, most: int, slots: int) -> list[tuple[int, int]]:
        """Pairs of one to bring near and one to give way, the most rewarding first. Make them."""
        usual, most = most, min(HURRY * most, len(far), len(near), slots)
        if not most:
            return []
        coming, going = (
            _lowest(far, -self.scores[far], most),
            _lowest(near, self.scores[near], most),
        )
        margins = np.where(np.arange(most) < usual, MARGIN, CLEAR_MARGIN)
        worthwhile = self.scores[coming] > self.scores[going] + margins
        coming, going = coming[worthwhile], going[worthwhile]
        self._moved[coming] += 1
        self._moved[going] -= 1
        self._swaps += len(coming)
        return list(zip(coming.tolist(), going.tolist(), strict=True))

    def best(self, numbers: Numbers, count: int) -> Numbers:
        return _lowest(numbers, -self.scores[numbers], count) if count else numbers[:0]

    def weaker(self, newcomer: int, held: Numbers) -> int | None:
        """Whom an expert that has just been read may replace. That costs nothing: no margin."""
        if not len(held):
            return None
        weakest = int(held[self.scores[held].argmin()])
        return weakest if self.scores[weakest] < self.scores[newcomer] else None


def _powers(count: int) -> list[float]:
    """Of DECAY, from 1 down. NumPy's power rounds differently from one CPU to another."""
    return list(accumulate(repeat(DECAY, count - 1), mul, initial=1.0))


def _lowest(numbers: Numbers, keys: NDArray[np.float64], count: int) -> Numbers:
    # Sorting thousands at every pass is slow, and argpartition breaks ties by instruction set.
    some = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    return numbers[some[np.argsort(keys[some], kind="stable")[:count]]]
