"""Chooses a token from a row of logits, as `SamplingParams` lays down.

Each stage first drops the tokens that cannot matter to it, since sorting a whole vocabulary, or
taking its logarithms, would cost as much as a small model's step.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ntransformer.program.batch import SamplingParams

_NOISE_SPAN = 19.5
"""The noise lies between -2.82 and 16.64, so a token this far below the best cannot win."""

_LUCKY = 1023 << 54
_SPAN_WITHOUT_LUCK = 9.8
"""A hash below `_LUCKY` gives noise below 6.94."""


def draw_token(logits: NDArray[np.float32], draw: SamplingParams) -> int:
    logits = _penalized(logits, draw)
    if draw.temperature <= 0:
        return int(logits.argmax())
    if not 0 < draw.top_k < len(logits):
        return _sample(logits, None, draw)
    tokens = _largest(logits, draw.top_k)
    return _sample(logits[tokens], tokens, draw)


def rank_tokens(
    logits: NDArray[np.float32], draw: SamplingParams, count: int
) -> list[tuple[int, float]]:
    """The draw's best tokens with their scores, as in `StepResult.ranked`."""
    logits = _penalized(logits, draw)
    greedy = draw.temperature <= 0
    tokens = _largest(logits, count if greedy else draw.top_k)
    if greedy:
        scores = logits[tokens].astype(np.float64) - logits.max()
    else:
        z = _scaled(logits[tokens], draw)
        kept = np.flatnonzero(z >= _floor(z, draw))
        tokens = tokens[kept]
        scores = draw.temperature * (z[kept] + _noise(_hashes(draw.key, tokens)))
    best = _largest(scores, count)
    best = best[np.argsort(-scores[best], kind="stable")[:count]]
    return list(zip(tokens[best].tolist(), scores[best].tolist(), strict=True))


def _largest(values: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """Where the `count` largest are, and any equal to the last of them. 0 takes all."""
    if not 0 < count < len(values):
        return np.arange(len(values))
    return np.flatnonzero(values >= np.partition(values, -count)[-count])


def _penalized(logits: NDArray[np.float32], draw: SamplingParams) -> NDArray[np.float32]:
    if draw.penalty == 1 or not draw.penalized:
        return logits
    logits, tokens = logits.copy(), list(draw.penalized)
    chosen = logits[tokens]
    logits[tokens] = np.where(chosen > 0, chosen / draw.penalty, chosen * draw.penalty)
    return logits


def _sample(
    logits: NDArray[np.float32], tokens: NDArray[np.intp] | None, draw: SamplingParams
) -> int:
    """`tokens` says whose logits these are, if not the whole vocabulary's."""
    z = _scaled(logits, draw)
    kept = np.flatnonzero(z >= max(-_NOISE_SPAN, _floor(z, draw)))
    z, tokens = z[kept], kept if tokens is None else tokens[kept]
    hashes = _hashes(draw.key, tokens)
    rivals = np.flatnonzero((z > -_SPAN_WITHOUT_LUCK) | (hashes >= _LUCKY))
    return int(tokens[rivals[(z[rivals] + _noise(hashes[rivals])).argmax()]])


def _scaled(logits: NDArray[np.float32], draw: SamplingParams) -> NDArray[np.float64]:
    z = logits.astype(np.float64)
    z -= z.max()
    with np.errstate(over="ignore"):
        z /= draw.temperature
    return z


def _floor(z: NDArray[np.float64], draw: SamplingParams) -> float:
    """The least z that `top_p` and `min_p` keep."""
    least_share = math.log(min(draw.min_p, 1.0)) if draw.min_p > 0 else -math.inf
    return max(least_share, _top_p_floor(z, draw.top_p))


def _noise(hashes: NDArray[np.uint64]) -> NDArray[np.float64]:
    noise: NDArray[np.float64] = -np.log(-np.log(((hashes >> 41).astype(np.float64) + 0.5) / 2**23))
    return noise


def _top_p_floor(z: NDArray[np.float64], p: float) -> float:
    """The z of the token that brings the share of the largest to p."""
    if p >= 1:
        return -math.inf
    total = float(np.exp(z.clip(-80, None).astype(np.float32)).sum(dtype=np.float64))
    # Together, the tokens below this hold less than 1 - p.
    negligible = min(0.0, math.log((1 - p) * total / len(z)))
    ranked = np.sort(z[z >= negligible])[::-1]
    last = np.searchsorted(np.exp(ranked.astype(np.float32)).cumsum(dtype=np.float64), p * total)
    return float(ranked[min(int(last), len(ranked) - 1)])


def _hashes(key: int, tokens: NDArray[np.intp]) -> NDArray[np.uint64]:
    """SplitMix64."""
    gamma = 0x9E3779B97F4A7C15
    h = tokens.astype(np.uint64)
    h *= np.uint64(gamma)
    h += np.uint64((key + gamma) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        h ^= h >> np.uint64(shift)
        h *= np.uint64(factor)
    h ^= h >> np.uint64(31)
    return h
