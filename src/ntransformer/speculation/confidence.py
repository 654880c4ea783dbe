"""Turns a draft's own confidence into the share of such guesses that have proved right."""

from bisect import bisect

MOST = 0.995
"""No guess is certain, so a node always ranks below its parent."""

_EDGES = (0.001, 0.005, 0.02, 0.06, 0.2, 0.4, 0.6, 0.8, 0.93, 0.99)
_PRIOR = 3.0
"""Before any evidence, a draft is believed as if this many hits had come as it foretold."""
_MEMORY = 80.0


class Calibration:
    """Keeps hits against expected hits for each band of confidence."""

    def __init__(self) -> None:
        bands = len(_EDGES) + 1
        self._hits, self._expected = [0.0] * bands, [0.0] * bands
        self._ratios = [1.0] * bands

    def chance(self, confidence: float) -> float:
        chance = confidence * self._ratios[bisect(_EDGES, confidence)]
        return chance if chance < MOST else MOST

    def observe(self, confidence: float, hit: bool) -> None:
        band = bisect(_EDGES, confidence)
        kept = 1 - confidence / _MEMORY
        hits = self._hits[band] = self._hits[band] * kept + hit
        expected = self._expected[band] = self._expected[band] * kept + confidence
        self._ratios[band] = (hits + _PRIOR) / (expected + _PRIOR)
