"""What a pass costs by its number of rows, and so which guesses are worth a row."""

from collections import deque
from collections.abc import Callable
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

SET_UP_SECONDS = 0.006
"""What a shape of batch that is new to a device may still add to a pass that is timed."""

_SAMPLES = 6
_SETTLED = 4
_STALE = 256
"""Passes after which an unused size is given another chance."""
_LONGEST_LEAP = 16
_LEAST_SHARE, _LEAST_SECONDS = 0.1, 0.03
"""What rounding up to the next size must be able to waste, for one between to be worth timing."""


def doublings(least: int, most: int) -> list[int]:
    return [least << step for step in range(max(1, most // least).bit_length())]


def distinct_sizes(least: int, most: int, predict: Callable[[int], float]) -> list[int]:
    """Few, since a GPU keeps graphs for few shapes: doublings, and more where rows are dear."""

    def between(low: int, high: int) -> list[int]:
        middle, dearer = (low + high) // 2, predict(high)
        if middle == low or dearer - predict(low + 1) < max(_LEAST_SHARE * dearer, _LEAST_SECONDS):
            return []
        return [*between(low, middle), middle, *between(middle, high)]

    sizes = doublings(least, most)
    return sorted([*sizes, *(size for pair in pairwise(sizes) for size in between(*pair))])


class Costs:
    """A size that has not been timed costs its prediction, corrected by the timed one below it."""

    def __init__(self, sizes: list[int], predict: Callable[[int], float]) -> None:
        self.sizes = sizes
        self._predicted = [predict(rows) for rows in self.sizes]
        self._samples = {rows: deque[float](maxlen=_SAMPLES) for rows in self.sizes}
        self._last_used = dict.fromkeys(self.sizes, 0)
        self._passes = 0

    @property
    def known(self) -> bool:
        """Whether the smallest size has been timed well enough to judge the others by."""
        samples = self._samples[self.sizes[0]]
        return len(samples) >= _SETTLED or min(samples, default=0) > 10 * SET_UP_SECONDS

    def record(self, rows: int, seconds: float) -> None:
        self._passes += 1
        if rows in self._samples:
            self._samples[rows].append(seconds)
            self._last_used[rows] = self._passes

    def seconds(self) -> list[float]:
        """For each size. Disturbances only ever add time, so a low sample is the truer one."""
        estimates: list[float] = []
        scale = 0.0
        for rows, predicted in zip(self.sizes, self._predicted, strict=True):
            if estimates and self._passes - self._last_used[rows] > _STALE:
                self._samples[rows].clear()
            estimate = predicted * scale
            if samples := sorted(self._samples[rows]):
                timed = samples[(len(samples) - 1) // 3]
                if estimates and len(samples) < _SETTLED - 1:
                    timed = max(min(estimate, timed), timed - SET_UP_SECONDS)
                estimate, scale = timed, timed / predicted
            estimates.append(max(estimate, estimates[0]) if estimates else estimate)
        return estimates

    def at_worst(self, estimates: list[float]) -> list[float]:
        """An untimed size may cost twice its estimate, and one far from any timed, anything."""
        worst, timed = [], self.sizes[0]
        for rows, seconds in zip(self.sizes, estimates, strict=True):
            if self._samples[rows]:
                timed = rows
            doubt = 1 if rows == timed else 2 if rows <= _LONGEST_LEAP * timed else inf
            worst.append(seconds * doubt)
        return worst


class AllowedLoss(NamedTuple):
    """The seconds that a pass may lose against a plain one, if every guess is wrong."""

    likely: float
    at_worst: float


class MarginalCosts:
    """Costs in tokens: a second is worth as many as decoding has lately been giving in one."""

    def __init__(
        self, sizes: list[int], seconds: list[float], worst: list[float], tokens_per_second: float
    ) -> None:
        """For each number of rows, from that of a plain pass up: its time, likely and at worst."""
        least = sizes[0]
        self.plain_seconds = seconds[0]
        self.rate = max(tokens_per_second, least / seconds[0])
        self._trees = [
            (
                rows - least,
                (time - seconds[0]) * self.rate,
                AllowedLoss(time - seconds[0], most - seconds[0]),
            )
            for rows, time, most in zip(sizes, seconds, worst, strict=True)
        ][1:]
        self.cheapest = min((price for _, price, _ in self._trees), default=inf)

    def within(self, allowed: AllowedLoss) -> list[tuple[int, float]]:
        """(nodes, what verifying them costs beyond a plain pass), from the smallest tree up.

        The smallest is held only to the worst case, or a small balance could never grow.
        """
        return [
            (nodes, price)
            for index, (nodes, price, loss) in enumerate(self._trees)
            if loss.at_worst <= allowed.at_worst and (loss.likely <= allowed.likely or not index)
        ]

    def by_rank(self, allowed: AllowedLoss) -> list[float]:
        """The least that a row can cost for the likeliest node, for the next, and so on."""
        prices: list[float] = []
        slope = inf
        for (more, dearer), (fewer, cheaper) in pairwise(
            reversed([(0, 0.0), *self.within(allowed)])
        ):
            slope = min(slope, max(0.0, dearer - cheaper) / (more - fewer))
            prices += [slope] * (more - fewer)
        return prices[::-1]

    def best_size(self, chances: list[float], margin: float, allowed: AllowedLoss) -> int:
        """The number of nodes that gains most, or 0 if none gains `margin` tokens."""
        gains = [0.0, *accumulate(chances)]
        best, most = 0, margin
        for nodes, price in self.within(allowed):
            if (gain := gains[min(nodes, len(chances))] - price) > most:
                best, most = nodes, gain
            if nodes >= len(chances):
                break
        return best
