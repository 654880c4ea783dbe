"""Which experts a pass is expected to want, if the nearest tiers hold the likeliest."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.planning.experts import ExpertPool
from ntransformer.planning.rates import Rates

SKEW = 2.44
"""Makes the likeliest quarter of the experts serve half of the uses, as in Granite 3.1."""

MANY_EXPERTS, SKEW_OF_MANY = 64, 3.2
"""Models with so many have more marked favourites: a third take about 85% of the uses."""

TAIL = 5.0
"""Beyond `SKEW`, the last experts fade faster than the rest. Fitted to the routers of `synth`."""

MOST_SKEW = 16.0


class Demand(NamedTuple):
    """Of one layer in one pass. The first three count the experts in use in each tier."""

    vram: float
    ram: float
    disk: float
    deviation: float
    """Of the count that VRAM lacks."""
    rows_each: float
    """That an expert in use multiplies."""
    missed_so_far: NDArray[np.float64]
    """A running share of the experts that VRAM lacks, from the least used on."""
    rows_so_far: NDArray[np.float64]
    """Their running rows, for each one that it lacks in all."""

    @property
    def missed(self) -> float:
        return self.ram + self.disk


def skew_of(pool: ExpertPool, rates: Rates) -> float:
    """How steeply the chances of a layer's experts fall, from the likeliest on. 0 is even."""
    if rates.skew is not None:
        return rates.skew
    return SKEW_OF_MANY if pool.ops[0].count >= MANY_EXPERTS else SKEW


def demand(pool: ExpertPool, rows: int, skew: float, *, borrows: bool = False) -> Demand:
    """The slots that a pass `borrows` held the likely experts as much as any other slots did."""
    op, held = pool.ops[0], (pool.share(pool.vram), pool.share(pool.vram + pool.ram))
    return _demand(op.count, op.used, rows, skew, *held, borrows * pool.lent / max(1, pool.vram))


def skew_from(count: int, used: int, held: float, hits: float) -> float:
    """That with which a tier that holds that share of the experts serves `hits` of the uses."""
    low, high = 0.0, MOST_SKEW
    for _ in range(12):
        skew = (low + high) / 2
        enough = _demand(count, used, 1, skew, held, 1.0).vram >= hits * used
        low, high = (low, skew) if enough else (skew, high)
    return high


@lru_cache(4096)
def _demand(
    count: int, used: int, rows: int, skew: float, near: float, in_ram: float, lent: float = 0
) -> Demand:
    chances = _chances(count, used, skew)
    wanted = 1 - (1 - chances) ** rows
    in_vram, nearer = (np.clip(share * count - np.arange(count), 0, 1) for share in (near, in_ram))
    in_vram *= 1 - lent
    missed, missed_rows = wanted * (1 - in_vram), rows * chances * (1 - in_vram)
    total = max(1e-9, missed.sum())
    # The choices have a fixed total, which takes away the variance that would go with theirs.
    covariance, of_total = (missed_rows * (1 - wanted)).sum(), rows * chances @ (1 - chances)
    variance = (missed * (1 - wanted)).sum() - covariance**2 / max(1e-9, of_total)
    return Demand(
        float((wanted * in_vram).sum()),
        float((wanted * (nearer - in_vram)).sum()),
        float((wanted * (1 - nearer)).sum()),
        math.sqrt(max(0.0, variance)),
        float(rows * used / wanted.sum()),
        np.cumsum([0, *missed[::-1]]) / total,
        np.cumsum([0, *missed_rows[::-1]]) / total,
    )


@lru_cache(64)
def _chances(count: int, used: int, skew: float) -> NDArray[np.float64]:
    """That a row chooses each expert, the likeliest first. What exceeds 1 goes to the others."""
    place = np.arange(count) / count
    weights = np.exp(-skew * place - TAIL * max(0.0, skew - SKEW) * place**2)
    sure = next(n for n in range(used) if (used - n) * weights[n] <= weights[n:].sum())
    chances: NDArray[np.float64] = (used - sure) * weights / weights[sure:].sum()
    return chances.clip(max=1)
