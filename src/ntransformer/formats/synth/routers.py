"""Routers with favourites, as trained ones have.

Most families' routers have no bias, so the favour is in the lengths of their rows. A long row gives
logits that vary more, and so is more often among the largest, whatever the input is.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

FAVOURED, FAVOURED_PICKS = 1 / 3, 0.85
"""That share of the experts takes this share of the picks."""

_TOKENS, _BISECTIONS, _MOST_SPREAD = 1024, 12, 8.0


@cache
def row_gains(count: int, used: int) -> NDArray[np.float32]:
    """From the longest row down, with a mean square of 1.

    With few experts the share is out of reach, and these come as near as they can.
    """
    logits = np.random.default_rng(0).standard_normal((_TOKENS, count), np.float32)
    low, high = 0.0, _MOST_SPREAD
    for _ in range(_BISECTIONS):
        spread = (low + high) / 2
        gains = np.exp(np.linspace(0, -spread, count, dtype=np.float32))
        picks = np.argpartition(logits * gains, -used)[:, -used:]
        enough = np.mean(picks < FAVOURED * count) >= FAVOURED_PICKS
        low, high = (low, spread) if enough else (spread, high)
    return np.asarray(gains / np.sqrt(np.mean(gains**2)), np.float32)
