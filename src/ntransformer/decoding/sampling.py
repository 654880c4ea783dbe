"""A request's sampler settings, and the `SamplingParams` they make for each token."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from ntransformer.errors import InputError
from ntransformer.program.batch import MAX_PENALIZED, SamplingParams

GREEDY = SamplingParams()

_MASK = 2**64 - 1
_MAX_TOP_K = 2**31 - 1
# Devices sample in F32, where anything outside this range would overflow a logit.
_SMALLEST, _LARGEST = 1e-6, 1e6


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.9
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    seed: int = 42

    def __post_init__(self) -> None:
        _check("The temperature", self.temperature, Real, -math.inf, _LARGEST, "up to 1e6")
        _check("Top-k", self.top_k, Integral, 0, math.inf, "of 0 (off) or more")
        _check("Top-p", self.top_p, Real, 0, 1, "from 0 to 1 (off)")
        _check("Min-p", self.min_p, Real, 0, 1, "from 0 (off) to 1")
        _check("The repeat penalty", self.repeat_penalty, Real, 1e-3, 1e3, "from 0.001 to 1000")
        _check("The seed", self.seed, Integral, -(2**63), _MASK, "of at most 64 bits")


class Sampler:
    """Makes the draws of one sequence. They depend on its tokens alone, never on its batch."""

    def __init__(self, settings: Sampling, choice: int = 0) -> None:
        self._greedy = settings.temperature < _SMALLEST or settings.top_p < _SMALLEST
        self._filters = (
            float(settings.temperature),
            min(int(settings.top_k), _MAX_TOP_K),
            float(settings.top_p),
            float(settings.min_p),
        )
        self._penalty = float(settings.repeat_penalty)
        self.penalizes = self._penalty != 1
        self._stream = _mix(_mix(int(settings.seed)) + choice)

    def draw(self, tokens: list[int], length: int | None = None) -> SamplingParams:
        """For the token that follows `tokens`, which may be just the end of `length` tokens."""
        penalized = tuple(set(tokens[-MAX_PENALIZED:])) if self.penalizes else ()
        if self._greedy:
            return (
                SamplingParams(penalty=self._penalty, penalized=penalized) if penalized else GREEDY
            )
        key = _mix(self._stream + (len(tokens) if length is None else length))
        return SamplingParams(*self._filters, key, self._penalty, penalized)


def _mix(value: int) -> int:
    """One step of SplitMix64, so that neighbouring inputs give unrelated keys."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def _check(name: str, value: float, kind: type, low: float, high: float, bounds: str) -> None:
    if not (isinstance(value, kind) and low <= value <= high):
        noun = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} must be {noun} {bounds}, not {value!r:.40}.")
