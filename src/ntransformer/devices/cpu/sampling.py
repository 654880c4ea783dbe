"""Chooses a token from a row of logits, as `Draw` lays down."""

import numpy as np
from numpy.typing import NDArray

from ntransformer.program.batch import Draw

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15

_NOISE_SPAN = 20.0
"""The noise lies between -2.82 and 16.64, so a token this far below the best cannot win."""


def draw_token(logits: NDArray[np.float32], draw: Draw) -> int:
    logits = _penalized(logits, draw)
    if draw.temperature <= 0:
        return int(logits.argmax())
    tokens = _top_k(logits, draw.top_k)
    z = (logits[tokens].astype(np.float64) - float(logits.max())) / draw.temperature
    floor = max(-_NOISE_SPAN, _top_p_floor(z, draw.top_p))
    if draw.min_p > 0:
        floor = max(floor, float(np.log(min(draw.min_p, 1.0))))
    kept = np.flatnonzero(z >= floor)
    return int(tokens[kept[(z[kept] + _noise(draw.key, tokens[kept])).argmax()]])


def _penalized(logits: NDArray[np.float32], draw: Draw) -> NDArray[np.float32]:
    if draw.penalty == 1 or not draw.penalized:
        return logits
    logits, tokens = logits.copy(), list(draw.penalized)
    chosen = logits[tokens]
    logits[tokens] = np.where(chosen > 0, chosen / draw.penalty, chosen * draw.penalty)
    return logits


def _top_k(logits: NDArray[np.float32], k: int) -> NDArray[np.intp]:
    if not 0 < k < len(logits):
        return np.arange(len(logits))
    return np.flatnonzero(logits >= np.partition(logits, -k)[-k])


def _top_p_floor(z: NDArray[np.float64], p: float) -> float:
    """The z of the token that brings the share of the largest to p."""
    if p >= 1:
        return -np.inf
    total = np.exp(z).sum()
    # Tokens below this hold less than 1 - p together, so they need no sorting.
    negligible = min(0.0, np.log((1 - p) * total / len(z)))
    ranked = np.sort(z[z >= negligible])[::-1]
    last = np.searchsorted(np.exp(ranked).cumsum(), p * total)
    return float(ranked[min(last, len(ranked) - 1)])


def _noise(key: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Gumbel noise from SplitMix64's finalizer."""
    h = (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN_GAMMA) + np.uint64(
        key % 2**64
    )
    h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    h = (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    h ^= h >> np.uint64(31)
    uniform = ((h >> np.uint64(41)).astype(np.float64) + 0.5) / 2**23
    return -np.log(-np.log(uniform))
